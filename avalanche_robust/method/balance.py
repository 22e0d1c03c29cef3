"""Correcting for a memory that holds far fewer samples of a class than a new stage does."""

import torch
from torch import Tensor


class ClassPrior:
    """How often each class has been trained on, as offsets for the logits (balanced softmax).

    Trained on logits + log class count, a model's raw logits treat all classes as equally likely.
    It counts the labels that pass, so it is right for whatever sampler the strategy uses.
    """

    def __init__(self, seen: Tensor) -> None:
        self.seen = seen
        self.counts = torch.ones_like(seen, dtype=torch.float32)

    def count(self, weights: Tensor) -> None:
        self.counts += weights.sum(dim=0)

    def offsets(self) -> Tensor:
        # Unseen classes get none, so that training keeps pushing their logits out of the way.
        return (self.counts / self.counts.max()).log() * self.seen
