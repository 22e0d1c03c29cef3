"""Replaying many small operations, such as a whole attack, as one CUDA graph.

A graph holds addresses and numbers as they were at its capture, so it has to earn trust: its model
must look unchanged, and its result is compared with the eager one. On any doubt it is given up.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

Search = Callable[..., Tensor]

WARM_UP_CALLS = 3  # cuDNN picks its kernels first, and a rare batch shape is never captured
REPLAYS_BETWEEN_COMPARISONS = 128  # once it has passed at replays 1, 2, 4, 8 and so on
TOLERANCE = 0.02  # of the attack's movement, beyond what two eager runs differ by
FEWEST_USEFUL_REPLAYS, MOST_WASTED_CAPTURES = 16, 3
_MODULE_STATE = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


class GraphCache:
    """One graph for each batch shape, all in one memory pool."""

    def __init__(self) -> None:
        self.has_replayed = self.given_up = False
        self._wasted = 0
        self.clear()

    def __reduce__(self) -> tuple:
        return GraphCache, ()

    def clear(self) -> None:
        self._captured_for: list[Any] = []
        self._calls: Counter[tuple] = Counter()
        self._graphs: dict[tuple, _Graph] = {}
        self._pool: Any = None

    def run(
        self, search: Search, model: nn.Module | None, *inputs: Tensor, setup: object = None
    ) -> Tensor:
        """`search(*inputs)`, which draws nothing at random and perturbs the first input."""
        if self.given_up or not inputs[0].is_cuda:
            return search(*inputs)
        state = [setup] if model is None else [setup, *_state(model)]
        then = self._captured_for
        if len(state) != len(then) or not all(map(_same, state, then, strict=True)):
            replays = sum(graph.replays for graph in self._graphs.values())
            self._wasted += bool(self._graphs) and replays < FEWEST_USEFUL_REPLAYS
            self.clear()
            self._captured_for = state  # which also keeps alive each tensor that a graph reads
            if self._wasted >= MOST_WASTED_CAPTURES:
                self._give_up("the model's attributes keep changing")
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        self._calls[key] += 1
        if self._calls[key] <= WARM_UP_CALLS:
            return search(*inputs)
        try:
            return self._replayed(key, search, inputs)
        except Exception as error:  # such as a branch on data, or too little memory for a pool
            self._give_up(str(error))
        return search(*inputs)

    def _replayed(self, key: tuple, search: Search, inputs: tuple[Tensor, ...]) -> Tensor:
        with torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                self._pool = self._pool or torch.cuda.graph_pool_handle()
                self._graphs[key] = _Graph(search, inputs, self._pool)
            result = (graph := self._graphs[key]).replay(inputs)
        if graph.replays.bit_count() == 1 or graph.replays % REPLAYS_BETWEEN_COMPARISONS == 0:
            eager = search(*inputs)
            error, allowed = _distance(result, eager), TOLERANCE * _distance(eager, inputs[0])
            # A GPU's sums vary in their order, and a gradient near 0 then changes its sign.
            if not (error <= allowed or error <= allowed + 2 * _distance(search(*inputs), eager)):
                raise RuntimeError("a replay differed from the eager result")
        self.has_replayed = True
        return result

    def _give_up(self, reason: str) -> None:
        log.info("Training goes on without this CUDA graph: %s", reason)
        self.has_replayed, self.given_up = False, True
        self.clear()


class _Graph:
    def __init__(self, search: Search, inputs: tuple[Tensor, ...], pool: Any) -> None:
        self.inputs, self.replays = [tensor.clone() for tensor in inputs], 0
        self.graph = torch.cuda.CUDAGraph()
        # Without a stream of its own, it would get that of the first GPU that ever captured.
        main, side = torch.cuda.current_stream(), torch.cuda.Stream(inputs[0].device)
        side.wait_stream(main)
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with torch.cuda.stream(side):  # a capture that fails would not leave its stream
                torch.cuda.set_sync_debug_mode("error")  # a graph cannot follow a branch on data
                search(*self.inputs)
                torch.cuda.set_sync_debug_mode(mode)
                # A data loader's thread may pin memory meanwhile, which the default mode forbids.
                with torch.cuda.graph(
                    self.graph, pool=pool, stream=side, capture_error_mode="thread_local"
                ):
                    self.result = search(*self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            main.wait_stream(side)

    def replay(self, inputs: tuple[Tensor, ...]) -> Tensor:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        self.replays += 1
        return self.result.clone()  # the next graph in the pool may write here


def _state(model: nn.Module) -> Iterator[Any]:
    """Every tensor, with its address, and every number that the model's modules hold."""
    waiting = [v for m in model.modules() for k, v in vars(m).items() if k not in _MODULE_STATE]
    for value in waiting:
        if isinstance(value, Tensor):
            yield from (value.data_ptr(), value.untyped_storage())
            if value.is_cpu and value.numel() == 1:
                yield value.item()  # kernels take it as a number
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, Number | str | None):
            yield value


def _same(now: Any, then: Any) -> bool:
    return isinstance(now, torch.UntypedStorage) or now == then


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())
