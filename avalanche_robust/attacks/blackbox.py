"""A short search that uses no gradient, to see whether the gradient has misled another."""

import torch
from torch import Tensor

from avalanche_robust.attacks.logits import margins, predict
from avalanche_robust.attacks.norms import Ball
from avalanche_robust.attacks.threat import Classifier

TRIES = 4  # for each row in each round


def random_search(
    model: Classifier, x: Tensor, y: Tensor, start: Tensor, ball: Ball, rounds: int, batch_size: int
) -> Tensor:
    """How far each row's margin rises from `start`, by keeping the random changes that raise it."""
    rows = torch.arange(len(x), device=x.device)
    clean, labels = torch.cat([x] * TRIES), y.repeat(TRIES)
    project = ball.projection(clean)

    def margin(points: Tensor) -> Tensor:
        logits = predict(model, points, batch_size)
        return margins(logits, labels[: len(points)]).amax(1).view(-1, len(x))

    best, first = start, margin(start)[0]
    highest = first
    for done in range(rounds):
        redrawn = torch.rand_like(clean) < 0.3 * 0.5 ** (done % 4)
        far = clean + ball.eps * ball.norm.steepest_ascent(torch.randn_like(clean))
        tried = project(far.where(redrawn, torch.cat([best] * TRIES)))
        highest, which = torch.cat([highest[None], margin(tried)]).max(0)
        best = torch.cat([best, tried])[which * len(x) + rows]
    return highest - first
