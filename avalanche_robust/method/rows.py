"""A batch, as the method sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

ClassKey = tuple[int, int]  # (head, label); a single-head model has only head 0


@dataclass(frozen=True)
class Rows:
    """Pixels in [0, 1], their labels (indices or class weights), and the head that scores each."""

    x: Tensor
    y: Tensor
    heads: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(self.x[index], self.y[index], self.heads[index])

    def classes(self) -> Tensor:
        """One number for each row's head and label together."""
        return class_codes(self.heads, self.y)

    def unlabelled(self) -> "Rows":
        """The same rows with blank labels, so that hard- and soft-labelled ones can be joined."""
        return Rows(self.x, torch.zeros_like(self.heads), self.heads)

    def softened(self, classes: int) -> "Rows":
        """The same rows, with labels as class weights."""
        if self.y.ndim == 2:
            return self
        return Rows(self.x, one_hot(self.y, classes).to(self.x.dtype), self.heads)


def class_codes(heads: Tensor, labels: Tensor) -> Tensor:
    return heads * 2**32 + labels


def join(*batches: Rows) -> Rows:
    return Rows(
        *(torch.cat(parts) for parts in zip(*(vars(b).values() for b in batches), strict=True))
    )
