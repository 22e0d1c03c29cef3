"""How the strategies that train in an unusual way get adversarial rows all the same.

Each adapter is a context that lasts one epoch. `bridge.traits` says whose it is.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from avalanche_robust.bridge.overrides import override, wrap


class Loop(Protocol):
    strategy: Any

    def attacked(self, batch: Any) -> Any: ...

    def clean_batch(self) -> AbstractContextManager[None]: ...


Adapter = Callable[[Any, Loop], AbstractContextManager[None]]


def hidden_batches(owner: Any, path: str, loop: Loop) -> AbstractContextManager[None]:
    """Attack each `(x, y, ...)` that the iterator, loader or method at `path` hands out."""
    try:
        attrgetter(path)(owner)
    except AttributeError:
        raise AttributeError(
            f"{type(owner).__name__} declares hidden batches in {path!r}, but has no such "
            "attribute when an epoch starts. Set it, to None if need be, in __init__."
        ) from None

    def attacking(source: Any) -> Any:
        if source is None:
            return None
        if isinstance(source, Iterator):
            return map(loop.attacked, source)
        if callable(source):
            return lambda *args, **options: loop.attacked(source(*args, **options))
        return _AttackedLoader(source, loop)

    return override(owner, path, attacking)


def icarl_teacher(plugin: Any, loop: Loop) -> AbstractContextManager[None]:
    """Its teacher runs in `before_forward`; hold that back until the batch is adversarial."""
    run_teacher = plugin.before_forward

    def teacher_first(forward: Callable[[], Tensor]) -> Tensor:
        if loop.strategy.is_training:
            run_teacher(loop.strategy)
        return forward()

    @contextmanager
    def adapted() -> Iterator[None]:
        with wrap(plugin, "before_forward", _skip), wrap(loop.strategy, "forward", teacher_first):
            yield

    return adapted()


def gss_selection(plugin: Any, loop: Loop) -> AbstractContextManager[None]:
    """It stores the batch that it sees, and leaves the gradient of its last probe behind."""

    def select(after_forward: Callable[..., None], strategy: Any, **options: Any) -> None:
        with loop.clean_batch():
            after_forward(strategy, **options)
        strategy.model.zero_grad()

    return wrap(plugin, "after_forward", select)


def gem_memory(plugin: Any, loop: Loop) -> AbstractContextManager[None]:
    class AttackedMemory(dict):
        def __getitem__(self, stage: int) -> Tensor:
            x = super().__getitem__(stage)
            return loop.attacked([x, plugin.memory_y[stage], plugin.memory_tid[stage]])[0]

    return override(plugin, "memory_x", AttackedMemory)


def mer_buffer(strategy: Any, loop: Loop) -> AbstractContextManager[None]:
    """Its batches start with the current rows, which are adversarial already."""

    def get_batch(original: Callable[..., Any], x: Tensor, y: Tensor, tasks: Tensor) -> tuple:
        joined = original(x, y, tasks)
        replayed = loop.attacked([field[len(x) :] for field in joined])
        return torch.cat([x, replayed[0]]), *joined[1:]

    return wrap(strategy, "buffer.get_batch", get_batch)


def aml_pairs(strategy: Any, loop: Loop) -> AbstractContextManager[None]:
    """It loads a batch for each class, but trains only on the pairs that it picks from them."""

    def pick(original: Callable[..., Any], y: Tensor, tasks: Tensor, *memory: Tensor) -> tuple:
        positive, positive_y, negative, negative_y = original(y, tasks, *memory)
        pairs = [torch.cat([positive, negative]), torch.cat([positive_y, negative_y])]
        positive, negative = loop.attacked([*pairs, tasks.repeat(2)])[0].chunk(2)
        return positive, positive_y, negative, negative_y

    return wrap(strategy, "aml_criterion._AMLCriterion__sample_pos_neg", pick)


def rar_perturbation(plugin: Any, loop: Loop) -> AbstractContextManager[None]:
    """Its replayed rows are attacked already; its own step would take them beyond eps."""
    return wrap(plugin, "mifgsm_attack", lambda original, x, gradient: x.detach())


@contextmanager
def ar1_lower_layers(strategy: Any, loop: Loop) -> Iterator[None]:
    """It stops training them once it replays their activations, so our rows must too."""
    replays = strategy.clock.train_exp_counter > 0
    trainable = [p for p in strategy.model.lat_features.parameters() if p.requires_grad and replays]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


class _AttackedLoader:
    def __init__(self, loader: Any, loop: Loop) -> None:
        self.loader = loader
        self.loop = loop

    def __iter__(self) -> Iterator[Any]:
        return map(self.loop.attacked, self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def _skip(*args: Any, **options: Any) -> None:
    pass
