"""A batch, as the method sees it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from avalanche_robust.attacks.examined import likeliest

ClassKey = tuple[int, int]  # (head, label); a single-head model has only head 0


@dataclass(frozen=True)
class Rows:
    """Samples. Index it like a tensor.

    Attributes:
        x: Pixels in [0, 1].
        y: Class indices, or a row of class weights for each sample.
        heads: The task label of each sample under a multi-head model, and else 0.
        extras: Further fields that a strategy's own `forward` may read, such as lengths.
    """

    x: Tensor
    y: Tensor
    heads: Tensor
    extras: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor | slice) -> Rows:
        x, y, heads, *extras = (field[index] for field in self.fields)
        return Rows(x, y, heads, tuple(extras))

    @property
    def fields(self) -> tuple[Tensor, ...]:
        return self.x, self.y, self.heads, *self.extras

    @property
    def labels(self) -> Tensor:
        """Each sample's class, or its likeliest."""
        return likeliest(self.y)

    def classes(self) -> Tensor:
        """One number for each row's head and label together."""
        return class_codes(self.heads, self.labels)

    def unlabelled(self) -> Rows:
        """The same rows with blank labels, so that hard- and soft-labelled ones can be joined."""
        return replace(self, y=torch.zeros_like(self.heads))

    def softened(self, classes: int) -> Rows:
        """The same rows, with labels as class weights."""
        if self.y.ndim == 2:
            return self
        return replace(self, y=one_hot(self.y, classes).to(self.x.dtype))

    def resized(self, shape: torch.Size) -> Rows:
        """Sequences cut to another length, or padded with their last value."""
        x = self.x
        for axis, size in enumerate(shape, start=1):
            if size != x.shape[axis]:
                places = torch.arange(size, device=x.device).clamp(max=x.shape[axis] - 1)
                x = x.index_select(axis, places)
        return replace(self, x=x)

    def fitted_to(self, batch: Rows) -> Rows:
        """These rows as they can join `batch`: as long as its longest, in any length or mask."""
        extras = (field.amax(0).expand(len(self), *field.shape[1:]) for field in batch.extras)
        return replace(self.resized(batch.x.shape[1:]), extras=tuple(extras))


def class_codes(heads: Tensor, labels: Tensor) -> Tensor:
    return heads * 2**32 + labels


def join(*batches: Rows) -> Rows:
    if len(batches) == 1:
        return batches[0]
    x, y, heads, *extras = map(torch.cat, zip(*(batch.fields for batch in batches), strict=True))
    return Rows(x, y, heads, tuple(extras))
