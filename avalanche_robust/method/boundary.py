"""The boundary set: clean samples that the model gets wrong under attack."""

import torch
from torch import Tensor

from avalanche_robust.method.rows import Rows

OLD, NEW = 0, 1


class SamplePool:
    """A uniform sample of the old rows added so far and one of the new, each of bounded size.

    Every shape is known in advance, so neither adding nor drawing makes a GPU wait.
    """

    def __init__(self, like: Rows, capacity: int) -> None:
        self.capacity = capacity
        self.counts = like.heads.new_zeros(2)
        # The old side, the new side, and one slot that takes the rows that are not kept.
        slots = 2 * capacity + 1
        x, y, heads = (t.new_zeros(slots, *t.shape[1:]) for t in like.fields[:3])
        self.rows = Rows(x, y, heads)

    def add(self, rows: Rows, is_old: Tensor, keep: Tensor) -> None:
        """Offer the rows where `keep` is true, by reservoir sampling."""
        rows = self.room_for(rows)
        offered = torch.stack([keep & is_old, keep & ~is_old])
        arrival = ((offered.cumsum(dim=1) + self.counts[:, None] - 1) * offered).sum(dim=0)
        self.counts += offered.sum(dim=1)
        slot = torch.where(arrival < self.capacity, arrival, _uniform_below(arrival + 1))
        discard = 2 * self.capacity
        slot = torch.where(keep & (slot < self.capacity), slot + self.capacity * ~is_old, discard)
        # Of two rows that draw one slot the later wins, in all three tensors alike.
        slot = slot.masked_fill((slot[:, None] == slot).triu(1).any(dim=1), discard)
        for store, values in zip(self.rows.fields, rows.fields, strict=False):
            store.index_copy_(0, slot, values)

    def room_for(self, rows: Rows) -> Rows:
        """`rows` in the form of those held, which take on any greater length or soft labels."""
        shape = torch.Size(map(max, rows.x.shape[1:], self.rows.x.shape[1:], strict=True))
        self.rows, rows = self.rows.resized(shape), rows.resized(shape)
        if widths := [each.y.shape[1] for each in (rows, self.rows) if each.y.ndim == 2]:
            self.rows, rows = self.rows.softened(widths[0]), rows.softened(widths[0])
        return rows

    def draw(self, count: int, side: int | None = None) -> Rows:
        """Draw from one side, or from both by their sizes. An empty side borrows the other."""
        if side is None:
            sides = (_uniform_below(self.counts.sum().expand(count)) >= self.counts[OLD]).long()
        else:
            sides = torch.where(self.counts[side] > 0, side, 1 - side).expand(count)
        held = self.counts.clamp(max=self.capacity)[sides]
        return self.rows[sides * self.capacity + _uniform_below(held)]

    def side(self, side: int) -> Rows:
        """A view of the rows held on one side."""
        start = side * self.capacity
        return self.rows[start : start + min(int(self.counts[side]), self.capacity)]


class BoundarySet:
    """The set that pairs are drawn from in this epoch, and the one gathered for the next.

    Before the first epoch the boundary is everything. Batches carry no sample ids, so in that
    epoch it is every sample that has passed so far.
    """

    def __init__(self, like: Rows, capacity: int) -> None:
        self.current = SamplePool(like, capacity)
        self.upcoming = SamplePool(like, capacity)
        self.first_epoch = True

    def meet(self, rows: Rows, is_old: Tensor) -> None:
        if self.first_epoch:
            self.current.add(rows, is_old, keep=torch.ones_like(is_old))

    def judge(self, rows: Rows, is_old: Tensor, fooled: Tensor) -> None:
        self.upcoming.add(rows, is_old, keep=fooled)

    def next_epoch(self) -> None:
        """A side on which nothing was fooled keeps the samples that it had."""
        for side in (OLD, NEW):
            if self.upcoming.counts[side] > 0:
                self.current.counts[side] = self.upcoming.counts[side]
                gathered = self.current.room_for(self.upcoming.side(side))
                for held, values in zip(
                    self.current.side(side).fields, gathered.fields, strict=True
                ):
                    held.copy_(values)
        self.upcoming.counts.zero_()
        self.first_epoch = False


def _uniform_below(limits: Tensor) -> Tensor:
    return torch.randint(2**62, limits.shape, device=limits.device) % limits.clamp(min=1)
