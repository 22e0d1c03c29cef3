"""Random linear classifiers, whose worst case is known exactly."""

import torch
from torch import nn


def linear_problem(classes, *, scale=1.0, shape=(3, 4, 4), samples=200, seed=0, inset=0.0):
    """A model, inputs, and its own predictions as labels. Leaves the global generator alone.

    Some pixels lie at 0 and 1, so the box matters, unless `inset` keeps all that far inside it.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        x = (1.2 * torch.rand(samples, *shape) - 0.1).clamp(0, 1) * (1 - 2 * inset) + inset
        layer = nn.Linear(x[0].numel(), classes)
        with torch.no_grad():
            layer.weight.normal_().mul_(scale)
            layer.bias.copy_(-0.5 * layer.weight.sum(1))  # grey is a tie, so all classes occur
            model = nn.Sequential(nn.Flatten(), layer)
            return model, x, model(x).argmax(1)


def worst_margin(model, x, y, eps, norm="linf"):
    """The most by which any wrong logit can exceed the label's within `eps` of each input.

    For L-infinity the [0, 1] box is respected. For L2 it must be out of reach.
    """
    weight, bias = model[-1].weight.detach().double(), model[-1].bias.detach().double()
    x = x.flatten(1).double()[:, None]
    slope, offset = weight - weight[y][:, None], bias - bias[y][:, None]
    if norm == "linf":
        margins = (slope * (x + eps * slope.sign()).clamp(0, 1)).sum(2) + offset
    else:
        assert eps <= x.min() and x.max() <= 1 - eps
        margins = (slope * x).sum(2) + offset + eps * slope.norm(dim=2)
    return margins.scatter(1, y[:, None], -torch.inf).amax(1)


def truly_robust(model, x, y, eps, norm="linf"):
    return worst_margin(model, x, y, eps, norm) < 0


def survivors(attack, model, x, y):
    """Which samples withstand `attack`, having checked that it kept to its threat model."""
    original = x.clone()
    x_adv = attack(model, x, y)
    assert torch.equal(x, original)
    assert (x_adv.shape, x_adv.dtype, x_adv.requires_grad) == (x.shape, x.dtype, False)
    assert x_adv.min() >= 0 and x_adv.max() <= 1
    order = torch.inf if attack.norm == "linf" else 2
    assert (x_adv - x).flatten(1).norm(order, dim=1).max() <= attack.eps + 1e-6
    with torch.no_grad():
        return getattr(model, "exact", model)(x_adv).argmax(1) == y


class Head(nn.Module):
    """A model whose logits pass through `change`."""

    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, x):
        return self.change(self.model(x))
