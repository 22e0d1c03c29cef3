"""Counts the rows that training sends a gradient through, by where they lie.

Digits lie on a grid of sixteenths and their even blends on one of thirty-seconds. With an eps far
below that, a row's distance from the grid tells whether it was attacked never, once or twice.
"""

from collections import Counter
from copy import deepcopy

import torch
from torch import nn

from avalanche_robust import PGD, AdversarialTrainingPlugin, BestPlugin, TABAPlugin

import toy

EPS = 0.004


class Audit:
    def __init__(self):
        self.trained = Counter()  # clean, twice, once; and of those: mixed, replayed
        self.taught_clean = 0
        self.muted = False
        self.current_classes = set()
        x, y = toy.digits(per_class=40)
        self._labels = {_key(image): int(label) for image, label in zip(x, y, strict=True)}

    def __deepcopy__(self, memo):
        return self

    def kinds(self, inputs):
        for pixels in inputs.detach().float().flatten(1) * toy.STD + toy.MEAN:
            nearest = (pixels * 32).round()
            distance = (pixels - nearest / 32).abs().max()
            if distance < 1e-5 or distance > EPS + 1e-5:
                yield ["clean" if distance < 1e-5 else "twice"]
            elif (nearest % 2).any():
                yield ["once", "mixed"]
            else:
                label = self._labels.get(_key(nearest / 32))
                is_old = label is not None and label not in self.current_classes
                yield ["once", "replayed"] if is_old else ["once"]

    def record(self, inputs, gradient):
        if not self.muted:
            for kinds in self.kinds(inputs[gradient.flatten(1).abs().amax(dim=1) > 0]):
                self.trained.update(kinds)

    def mute(self, owner, name):
        """For passes that estimate something, such as EWC's importances, and train nothing."""
        method = getattr(owner, name)

        def muted(*args, **kwargs):
            self.muted = True
            try:
                return method(*args, **kwargs)
            finally:
                self.muted = False

        setattr(owner, name, muted)

    def train(self, strategy, stream, **options):
        """Returns the counts of the last experience alone; `trained` has those of all."""
        before = Counter()
        for experience in stream:
            before = self.trained.copy()
            self.current_classes = {int(y) for y in experience.dataset.targets}
            strategy.train(experience, **options)
        return self.trained - before

    def assert_all_attacked_once(self):
        assert self.trained["once"] > 0
        assert (self.trained["clean"], self.trained["twice"]) == (0, 0)


class Probe(nn.Module):
    """A first layer that reports to an audit. A deep copy of it is somebody's teacher."""

    def __init__(self, audit):
        super().__init__()
        self.audit = audit
        self.is_copy = False
        self.one = torch.ones(())

    def __deepcopy__(self, memo):
        copy = Probe(self.audit)
        copy.is_copy, copy.one = True, deepcopy(self.one, memo)
        return copy

    def forward(self, x):
        if not torch.is_grad_enabled():
            if self.is_copy and not self.audit.muted:
                self.audit.taught_clean += sum(kinds == ["clean"] for kinds in self.audit.kinds(x))
            return x
        if x.requires_grad:  # an attack's pass
            return x
        one = self.one if self.one.requires_grad else self.one.clone().requires_grad_()
        output = x + (one - one.detach())
        output.register_hook(lambda gradient: self.audit.record(x, gradient))
        return output


def probed(audit, body=None):
    return nn.Sequential(Probe(audit), body or toy.conv_features())


def adversarial(**options):
    return AdversarialTrainingPlugin(PGD(EPS, steps=2), **options)


def taba(**options):
    return TABAPlugin(PGD(EPS, steps=2), **{"mem_size": 24, "lam_range": (0.5, 0.5)} | options)


def best(**options):
    return BestPlugin(PGD(EPS, steps=2), **{"mem_size": 24} | options)


def _key(image):
    return tuple((image.flatten() * 32).round().int().tolist())
