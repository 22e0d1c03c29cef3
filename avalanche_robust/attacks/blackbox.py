"""A short search that uses no gradient, to see whether the gradient has misled another."""

import torch
from torch import Tensor

from avalanche_robust.attacks.logits import margins, predict
from avalanche_robust.attacks.norms import Ball
from avalanche_robust.attacks.threat import Classifier, exact

ROWS, ROUNDS, TRIES = 12, 16, 4  # so many tries for each row in each round
SUSPICIOUS_GAIN = 0.02  # of the clean margin, on average


def is_outdone(model: Classifier, x: Tensor, y: Tensor, x_adv: Tensor, ball: Ball) -> bool:
    """Whether random changes still raise the margins of some of an attack's survivors."""
    rows = torch.randperm(len(x), device=x.device)[:ROWS]
    x, y, x_adv = x[rows], y[rows], x_adv[rows]
    clean, rough = (margins(predict(m, x, ROWS), y).amax(1) for m in (exact(model), model))
    noise = (clean - rough).nan_to_num(0).abs().max()
    if noise > -clean.median() / 10:  # the low-precision copy would hide the gain
        model, noise = exact(model), 0 * noise
    gain = (_random_search(model, x, y, x_adv, ball) - 2 * noise).clamp(min=0)
    return bool((gain / -clean).nan_to_num(0).clamp(max=1).mean() > SUSPICIOUS_GAIN)


def _random_search(model: Classifier, x: Tensor, y: Tensor, start: Tensor, ball: Ball) -> Tensor:
    """How far each row's margin rises from `start`, by keeping the random changes that raise it."""
    rows = torch.arange(len(x), device=x.device)
    clean, labels = torch.cat([x] * TRIES), y.repeat(TRIES)
    project = ball.projection(clean)

    def margin(points: Tensor) -> Tensor:
        logits = predict(model, points, ROWS * TRIES)
        return margins(logits, labels[: len(points)]).amax(1).view(-1, len(x))

    best, first = start, margin(start)[0]
    highest = first
    for done in range(ROUNDS):
        redrawn = torch.rand_like(clean) < 0.3 * 0.5 ** (done % 4)
        far = clean + ball.eps * ball.norm.steepest_ascent(torch.randn_like(clean))
        tried = project(far.where(redrawn, torch.cat([best] * TRIES)))
        highest, which = torch.cat([highest[None], margin(tried)]).max(0)
        best = torch.cat([best, tried])[which * len(x) + rows]
    return highest - first
