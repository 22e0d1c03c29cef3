"""Correcting for a memory that holds far fewer samples of a class than a new stage does."""

import torch
from torch import Tensor
from torch.nn.functional import pad


class ClassPrior:
    """How often each class has been trained on, as offsets for the logits (balanced softmax).

    Trained on logits + log class count, a model's raw logits treat all classes as equally likely.
    It counts the labels that pass, so it is right for whatever sampler the strategy uses.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros(0)

    def count(self, weights: Tensor) -> None:
        self.counts = self._with(weights)

    def offsets(self, weights: Tensor) -> Tensor:
        """log(count / largest count), with a batch of these class weights counted too."""
        # Classes yet to come count once, so their logits are hardly pushed down. Pushed far, they
        # would start their stage with a loss that wrecks the features.
        smoothed = self._with(weights) + 1
        return (smoothed / smoothed.max()).log()

    def _with(self, weights: Tensor) -> Tensor:
        grown = pad(self.counts.to(weights), (0, weights.shape[1] - len(self.counts)))
        return grown + weights.sum(dim=0)
