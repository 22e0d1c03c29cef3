"""Measuring robustness and herding, beside torchattacks, pyautoattack and Avalanche."""

import copy
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyautoattack
import torch
from avalanche.training.storage_policy import HerdingSelectionStrategy
from torch import Tensor, nn
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack
from avalanche_robust.experiments.data import Data
from avalanche_robust.method.herding import herding_order
from avalanche_robust.metrics.sampling import balanced_sample
from avalanche_robust.metrics.standalone import robust_accuracy
from benchmarks import peers
from benchmarks.nets import CLASSES, NETS, SHAPE
from benchmarks.timing import OURS, PLAIN, TUNED, Row, race, seconds

IMAGES = {"ResNet-18": 512, "slim ResNet-18": 1024, "VGG-11": 1024, "WideResNet-16-4": 512}
IMAGES |= {"ViT-Tiny/4": 256, "pretrained ResNet-18 at 224": 128, "resnet8": 1024}
IMAGES |= {"small CNN": 4096, "tiny MLP": 16384}
TEST_SET = 10_000


def untrained_pgd(device: torch.device, rounds: int) -> Iterator[Row]:
    """Labels and eps are set so that each net is about 50% right, and 25% robust."""
    for name, count in IMAGES.items():
        model = NETS[name]().to(device).eval()
        count = count if device.type == "cpu" else min(16 * count, TEST_SET)
        x = torch.rand(count, *SHAPE, device=device)
        with torch.no_grad():
            y = _predictions_of_all_classes(model, x)
        eps = _eps_that_breaks_half(model, x[:32], y[:32])
        if name == "ResNet-18":
            yield _pgd_row(f"{name}, none breaks", model, x, y, rounds, eps / 1e4)
        y[::2] = (y[::2] + 1) % CLASSES
        yield _pgd_row(name, model, x, y, rounds, eps)


def _predictions_of_all_classes(model: nn.Module, x: Tensor) -> Tensor:
    """A fresh net gives every image one class, by one margin, until its logits are centred."""
    logits = torch.cat([model(batch) for batch in x.split(64)])
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    head.bias.sub_(logits.mean(0)).div_(spread := logits.std(0).mean())
    head.weight.div_(spread)
    return (logits - logits.mean(0)).argmax(dim=1)


def _eps_that_breaks_half(model: nn.Module, x: Tensor, y: Tensor) -> float:
    eps = 8 / 255
    while (model(PGD(eps, steps=1)(model, x, y)).argmax(dim=1) == y).float().mean() < 0.5:
        eps /= 2
    return eps


class TrainedModel:
    """A run's last model on its test set. The costly attacks run once, on a balanced sample."""

    def __init__(self, model: Any, data: Data, samples: int, device: torch.device) -> None:
        self.model = model.to(device)
        self.x = convert_image_dtype(data.x_test).to(device)
        self.y = data.y_test.to(device)
        self.sample = balanced_sample(self.y, np.random.default_rng(0).random(len(self.y)), samples)

    def pgd(self, rounds: int) -> Iterator[Row]:
        yield _pgd_row("the run's model", self.model, self.x[:2000], self.y[:2000], rounds)

    def beside_pyautoattack(self, attack: Attack) -> Iterator[Row]:
        x, y, found = self.x[self.sample], self.y[self.sample], []
        ours = seconds(lambda: found.append(robust_accuracy(self.model, [(x, y)], attack)))
        theirs, robust = self._pyautoattack
        note = f"{found[0]:.1%} robust; pyautoattack {robust:.1%}"
        path = f"{type(attack).__name__}, the run's model, {len(x):,} images"
        yield Row(path, {OURS: ours, PLAIN: theirs}, note)

    @cached_property
    def _pyautoattack(self) -> tuple[float, float]:
        x, y, found = self.x[self.sample], self.y[self.sample], []
        ensemble = pyautoattack.AutoAttack(self.model, eps=8 / 255, seed=0, device=x.device)
        elapsed = seconds(lambda: found.extend(ensemble.run_standard_evaluation(x, y)))
        return elapsed, (found[1] == y).float().mean().item()


def herding(device: torch.device, rounds: int) -> Iterator[Row]:
    """From features to an order. Avalanche's always sorts a whole class."""
    theirs = partial(HerdingSelectionStrategy.make_sorted_indices_from_features, None)
    by_class = torch.randn(20, 500, 512, device=device).relu()
    runners = {
        OURS: lambda: [herding_order(features, 100) for features in by_class],
        PLAIN: lambda: [theirs(features) for features in by_class],
    }
    yield Row("Herding 2,000 of 10,000, 20 classes", race(dict(runners), rounds))


def _pgd_row(
    name: str, model: nn.Module, x: Tensor, y: Tensor, rounds: int, eps: float = 8 / 255
) -> Row:
    batches, found = list(zip(x.split(128), y.split(128), strict=True)), {}

    def ours() -> None:
        found[OURS] = robust_accuracy(model, batches, PGD(eps))

    def theirs(stack: str, net: nn.Module) -> None:
        attack, right = peers.pgd(net, eps), 0
        for images, labels in batches:
            attacked = attack(images, labels)
            with torch.no_grad():
                right += int((net(attacked).argmax(dim=1) == labels).sum())
        found[stack] = right / len(x)

    nets = {PLAIN: model, TUNED: peers.Tuned(copy.deepcopy(model), x.device).eval()}
    times = race({OURS: ours, **{k: partial(theirs, k, net) for k, net in nets.items()}}, rounds)
    note = f"{found[OURS]:.1%} robust; torchattacks {found[PLAIN]:.1%}"
    return Row(f"RA(PGD-7), {name}, {len(x):,} images", times, note)
