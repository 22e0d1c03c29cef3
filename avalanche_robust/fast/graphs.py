"""Replaying a whole attack as one CUDA graph, so that Python launches nothing in between."""

from collections import Counter
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

Search = Callable[[Tensor, Tensor], Tensor]

WARM_UP_CALLS = 3  # cuDNN picks its kernels first, and a rare batch shape is never captured


class GraphCache:
    """One graph for each batch shape. A graph reads the model's weights where they lie."""

    def __init__(self) -> None:
        self.has_replayed = False
        self.clear()

    def clear(self) -> None:
        self._captured_for: object = None
        self._calls: Counter[tuple] = Counter()
        self._graphs: dict[tuple, Search] = {}

    def __reduce__(self) -> tuple:
        return GraphCache, ()

    def run(
        self, search: Search, model: nn.Module, x: Tensor, y: Tensor, setup: object = None
    ) -> Tensor:
        """`search(x, y)`, which depends on nothing but these, `model`'s tensors and `setup`."""
        if not x.is_cuda:
            return search(x, y)
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
        if self._captured_for != (addresses, setup):  # each graph holds memory, so none is kept
            self._captured_for, self._calls, self._graphs = (addresses, setup), Counter(), {}
        key = (x.shape, y.shape, y.dtype)
        self._calls[key] += 1
        if self._calls[key] == WARM_UP_CALLS + 1:
            self._graphs[key] = _captured(search, x, y)
        return self._graphs.get(key, search)(x, y)


def _captured(search: Search, x: Tensor, y: Tensor) -> Search:
    static_x, static_y = x.clone(), y.clone()
    with torch.cuda.device(x.device):
        if _waits_for_device(search, static_x, static_y):
            return search
        graph = torch.cuda.CUDAGraph()
        # A data loader's thread may pin memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            static_result = search(static_x, static_y)

    def replay(x: Tensor, y: Tensor) -> Tensor:
        static_x.copy_(x)
        static_y.copy_(y)
        graph.replay()
        return static_result.clone()

    return replay


def _waits_for_device(search: Search, x: Tensor, y: Tensor) -> bool:
    """Whether the model branches on its data, which a graph cannot follow."""
    mode = torch.cuda.get_sync_debug_mode()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            search(x, y)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(side)
    return False
