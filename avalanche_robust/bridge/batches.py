"""Where a batch keeps its inputs and labels, be it a list or a dict."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.training.templates.problem_type import SupervisedProblem
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from avalanche_robust.attacks.examined import as_labels
from avalanche_robust.checks.containers import mapped, replaced
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.method.rows import Rows


@dataclass(frozen=True)
class Layout:
    """The keys of a batch's fields. `extras` are those that a strategy's own `forward` may read."""

    x: Any = 0
    y: Any = 1
    task: Any = None  # for a multi-head model
    extras: tuple[Any, ...] = ()
    blank: Any = (None, None, None)  # a batch, without its tensors

    @classmethod
    def of(cls, strategy: Any, many_heads: bool) -> Layout:
        """That of the strategy's `mbatch`, going by what its `mb_x` and `mb_y` return."""
        batch = strategy.mbatch
        fields = dict(_items(batch))

        def key(name: str) -> Any:
            value = getattr(strategy, name)
            keys = [
                k for k, field in fields.items() if field is value and isinstance(field, Tensor)
            ]
            if not keys:
                raise Unfit(
                    f"{type(strategy).__name__}.{name} is no tensor that its minibatch holds, so "
                    "that cannot be attacked. Make batches (x, y, ...), or dicts with x and y as "
                    "tensors of their own."
                )
            return keys[0]

        x, y, task = key("mb_x"), key("mb_y"), None
        if many_heads:
            task = key("mb_task_id") if isinstance(batch, Mapping) else -1
        others = [k for k in fields if k not in (x, y, task, len(fields) - 1 if task == -1 else x)]
        extras = [k for k in others if isinstance(fields[k], Tensor) and fields[k].ndim]
        blank = mapped(batch, lambda tensor: torch.empty(0))
        return cls(x, y, task, tuple(extras) * has_own_forward(strategy), blank)

    def rows(self, batch: Any, device: torch.device) -> Rows:
        """The batch's samples, with their inputs as they come."""
        x = batch[self.x].detach().to(device)

        def field(key: Any) -> Tensor:
            # SCR has two views for each label; AR1 appends the labels of its latent replay.
            values = batch[key].to(device)
            return values if len(values) == len(x) else cycled(values, len(x))

        y = as_labels(field(self.y), len(x))
        heads = x.new_zeros(len(x)) if self.task is None else field(self.task)
        return Rows(x, y, heads.long(), tuple(map(field, self.extras)))

    def batch(self, rows: Rows, like: Any = None) -> Any:
        """A batch of `rows`, whose `x` are inputs. Other fields repeat those of `like`."""
        if like is None:
            like = mapped(self.blank, lambda tensor: rows.heads)
            like = replaced(like, {key: rows.heads for key, v in _items(like) if v is None})
        batch = editable(like)
        for key, values in _items(like):
            if isinstance(values, Tensor) and values.ndim and key != self.x:
                batch[key] = values if len(values) >= len(rows) else cycled(values, len(rows))
        extras = dict(zip(self.extras, rows.extras, strict=True))
        ours = {self.x: rows.x, self.task: rows.heads, **extras}
        for key, values in ours.items():
            if key is not None:
                batch[key] = values
        return batch


def editable(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, Mapping) else list(batch)


def has_own_forward(agent: Any) -> bool:
    return (
        getattr(type(agent), "forward", SupervisedProblem.forward) is not SupervisedProblem.forward
    )


def cycled(values: Tensor, count: int) -> Tensor:
    return values[torch.arange(count, device=values.device) % len(values)]


def unaugmented(
    agent: Any, dataset: Any, batch_size: int, many_heads: bool
) -> Iterator[tuple[Layout, Rows]]:
    """A dataset's batches as `agent` would unpack them, on its model's device."""
    device = next(agent.model.parameters(), torch.empty(0)).device
    collate = getattr(dataset, "collate_fn", None) or default_collate
    # A generator of its own, or the loader would draw its seed from the global one.
    options: dict[str, Any] = {"collate_fn": collate, "generator": torch.Generator()}
    for batch in DataLoader(dataset.eval(), batch_size, **options):
        layout = Layout(task=-1 if many_heads else None)
        if hasattr(type(agent), "mb_x"):
            stand_in = copy.copy(agent)
            stand_in.mbatch = batch
            stand_in._unpack_minibatch()
            batch, layout = stand_in.mbatch, Layout.of(stand_in, many_heads)
        yield layout, layout.rows(batch, device)


def _items(batch: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(batch, Mapping | Sequence):
        yield from batch.items() if isinstance(batch, Mapping) else enumerate(batch)
