"""A user's file. The stored runs know it by a hash of its text, so it must never change."""

from avalanche.training import Naive
from torch import nn

from avalanche_robust import TRADES


class Tiny(nn.Sequential):
    pass


def tiny(shape):
    return Tiny(nn.Conv2d(shape[0], 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten())


def ours(setup):
    return setup.strategy(Naive, setup.taba(objective=TRADES(1.0)))
