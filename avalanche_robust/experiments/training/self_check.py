"""The fast path beside plain fp32, on the user's own hardware."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, interpolate

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.checks.modes import buffers_kept, eval_mode, random_state_kept, seeded
from avalanche_robust.experiments.models import with_head
from avalanche_robust.experiments.models.backbones import find_model
from avalanche_robust.experiments.protocol.benchmark import Images, make_benchmark
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.devices import environment, pick_device
from avalanche_robust.experiments.schedule import ProgressBar
from avalanche_robust.method.step import Step
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.overview import in_use
from avalanche_robust.plugins.step import StepPlugin

SHAPE, CLASSES = (3, 32, 32), 10
WARM_UP_STEPS, COMPARED_STEPS = 5, 3  # by then a CUDA graph replays
LEAST_STRENGTH, LEAST_COSINE = 0.95, 0.95


@dataclass(frozen=True)
class SelfCheck:
    """The fast path beside plain fp32. Print it.

    Attributes:
        strength: How much its attack raises the fp32 loss, over how much fp32's attack does.
        cosine: Between its gradient for the weights and fp32's.
        speed_up: Of a training step.
    """

    hardware: str
    shortcuts: list[str]
    strength: float
    cosine: float
    speed_up: float

    @property
    def passed(self) -> bool:
        return self.strength >= LEAST_STRENGTH and self.cosine >= LEAST_COSINE

    def __str__(self) -> str:
        verdict = (
            "agrees with fp32" if self.passed else "DIFFERS from fp32; pass --no-fast or fast=False"
        )
        return (
            f"Hardware: {self.hardware}\n"
            f"In use: {', '.join(self.shortcuts) or 'nothing'}\n"
            f"Attack: {self.strength:.1%} as strong as in fp32 (at least {LEAST_STRENGTH:.0%})\n"
            f"Update: cosine {self.cosine:.3f} with fp32's (at least {LEAST_COSINE})\n"
            f"Speed-up: {self.speed_up:.2f}x\n"
            f"The fast path {verdict}."
        )


def check(
    model: str | None = None, device: str = "auto", batch_size: int = 64, steps: int = 12
) -> SelfCheck:
    """Train for a few steps on made-up 32x32 images, with the fast path and without.

    Args:
        model: As for a run; by default `resnet18` on a GPU, and `small-cnn` on a CPU.
        device: As for a run.
        batch_size: Of the steps.
        steps: How many are timed on each side.
    """
    if min(batch_size, steps) < 1:
        raise ValueError(f"batch_size is {batch_size} and steps {steps}; both must be 1 or more.")
    chosen = pick_device(device)
    backbone = find_model(model or ("small-cnn" if chosen.type == "cpu" else "resnet18"))
    with seeded(0, chosen):
        net = with_head(backbone(SHAPE), SHAPE, CLASSES, nearest_mean=False)
        rows = batch_size * (WARM_UP_STEPS + COMPARED_STEPS + steps + 1)
        (ours, fast), (_, plain) = (
            _trained(copy.deepcopy(net), _patterns(rows), batch_size, chosen, fast)
            for fast in (True, False)
        )
    facts = environment(chosen)
    return SelfCheck(
        hardware=f"{facts['hardware']['device']} ({chosen}), torch {facts['versions']['torch']}",
        shortcuts=in_use(ours).shortcuts,
        strength=fmean(fast.strengths),
        cosine=min(fast.cosines),
        speed_up=plain.seconds_a_step() / fast.seconds_a_step(),
    )


class _Probe(StepPlugin):
    """Compares a few steps with fp32, and times those after them."""

    def __init__(self, compares: bool) -> None:
        self.compares = compares
        self.strengths: list[float] = []
        self.cosines: list[float] = []
        self.ends: list[float] = []

    @contextmanager
    def around_update(self, step: Step) -> Iterator[None]:
        if not (self.compares and 0 <= len(self.ends) - WARM_UP_STEPS < COMPARED_STEPS):
            yield
            return
        model, clean, attacked = step.model, step.clean.rows, step.adversarial.rows
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with true_fp32(clean.x.device), random_state_kept(clean.x.device):
            with eval_mode(model), torch.no_grad():
                points = clean.x, attacked.x, PGD()(model, clean.x, clean.y)
                start, ours, theirs = (float(cross_entropy(model(x), clean.y)) for x in points)
            with buffers_kept(model):
                loss = cross_entropy(model(attacked.x), clean.y)
                expected = torch.autograd.grad(loss, weights, materialize_grads=True)
        yield
        found = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        self.strengths.append((ours - start) / (theirs - start))
        self.cosines.append(float(cosine_similarity(_flat(found), _flat(expected), dim=0)))

    def observe(self, step: Step) -> None:
        float(step.strategy.loss.detach())  # waits for the device
        self.ends.append(time.perf_counter())

    def seconds_a_step(self) -> float:
        return median(
            torch.tensor(self.ends[WARM_UP_STEPS + COMPARED_STEPS :], dtype=torch.float64)
            .diff()
            .tolist()
        )


def _trained(
    net: Any, images: Images, batch_size: int, device: torch.device, fast: bool
) -> tuple[Any, _Probe]:
    strategy = Naive(
        model=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.01),
        train_mb_size=batch_size,
        device=device,
        plugins=[AdversarialTrainingPlugin(fast=fast), probe := _Probe(compares=fast)],
        evaluator=EvaluationPlugin(loggers=[ProgressBar(shown=False)]),
    )
    strategy.train(make_benchmark(Config(stages=1), images, images).train_stream, pin_memory=False)
    return strategy, probe


def _patterns(rows: int) -> Images:
    """A faint smooth pattern for each class, under smooth noise."""
    y = torch.arange(max(rows, CLASSES)) % CLASSES
    coarse = 0.3 * torch.rand(CLASSES, 3, 8, 8)[y] + 0.7 * torch.rand(len(y), 3, 8, 8)
    return Images(interpolate(coarse, SHAPE[1:], mode="bilinear"), y)


def _flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
