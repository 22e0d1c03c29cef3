"""A user's file whose checkpoints hold bytecode. As mine.py, it must never change."""

from avalanche.training import Naive
from torch.nn.functional import cross_entropy


def smoothed(setup):
    strategy, shares = setup.strategy(Naive, setup.taba()), (0, 0.1)
    strategy._criterion = lambda z, y: sum([cross_entropy(z, y, label_smoothing=s) for s in shares])
    return strategy
