"""Adversarial weight perturbation (Wu, Xia and Wang, 2020), as a part for any strategy.

Each update follows the gradient at the worst weights nearby. List `AWP()` beside `TABAPlugin()` or
any other plugin that attacks, or compare it with a baseline:

    avalanche-robust compare --methods taba 'examples/awp.py:taba_awp(gamma=0.005)'
"""

from contextlib import contextmanager

import torch

from avalanche_robust import StepPlugin


class AWP(StepPlugin):
    """Each weight matrix moves uphill by `gamma` times its own norm, until after backward."""

    def __init__(self, gamma=0.01):
        super().__init__()
        self.gamma = gamma

    @contextmanager
    def around_update(self, step):
        weights = [w for w in step.model.parameters() if w.ndim > 1 and w.requires_grad]
        gradients = weights and torch.autograd.grad(step.loss(), weights, materialize_grads=True)
        shifts = [
            gradient * (self.gamma * weight.detach().norm() / (gradient.norm() + 1e-12))
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.data += shift
        try:
            yield
        finally:
            for weight, shift in zip(weights, shifts, strict=True):
                weight.data -= shift


def taba_awp(setup, gamma=0.01):
    return setup.method("taba", AWP(gamma))


if __name__ == "__main__":
    from avalanche_robust.experiments import compare, preset, write_report

    compare(preset(data="digits"), ["taba", taba_awp], seeds=[0], out="runs/awp")
    print(write_report("runs/awp"))
