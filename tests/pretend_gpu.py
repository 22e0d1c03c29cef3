"""A GPU to test on where there is none: CPU numbers in storages that remember a CUDA device.

It refuses what CUDA refuses: mixed devices, NumPy on a GPU tensor, a wait or another GPU's stream
in a capture, a replay that reads freed memory, cuDNN's recurrent backward pass in eval mode. It
knows nothing of kernels, so it says nothing of speed, rounding or memory use.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
HOST = torch.device("cpu")
# The host needs these operators' results, or their sizes, before it can go on.
BLOCKING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
BLOCKING |= {aten._unique2, aten.unique_dim, aten._linalg_svd, aten._linalg_check_errors}
SUBSCRIPTS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CROSSING = {aten.copy_, aten._foreach_copy_, aten.set_}
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@dataclass
class Machine:
    """What a test may set, and what it may read."""

    capability: tuple = (7, 0)
    free_bytes: int = 2**33
    capture_error: Exception | None = None
    waits: int = 0
    replays: int = 0
    pools: list = field(default_factory=list)  # that of each capture
    current: int = 0
    forbids_waits: object = 0
    recording: list | None = None

    def device(self, name):
        device = torch.device(name)
        return torch.device("cuda", self.current) if device == torch.device("cuda") else device

    def wait(self, reason):
        if self.recording is not None or self.forbids_waits in (2, "error"):
            raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")
        self.waits += 1


def home(tensor):
    """None for a tensor that autograd or an operator made for itself, which may be anywhere."""
    return getattr(tensor.untyped_storage(), "pretends_to_be_on", None)


def settle(tensor, device):
    tensor.untyped_storage().pretends_to_be_on = device
    return tensor


def is_on_gpu(tensor):
    return home(tensor) not in (None, HOST)


def dense(*trees):
    return [t for t in tree_leaves(trees) if isinstance(t, Tensor) and t.layout is torch.strided]


class Operators(TorchDispatchMode):
    """Below autograd, so that it sees backward passes too."""

    def __init__(self, machine):
        super().__init__()
        self.machine, self.checks_on_the_host = machine, False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        operands = dense(arguments, options)
        homes = {home(t) for t in operands if t.ndim or is_on_gpu(t)} - {None}
        if homes - {HOST} and not self.checks_on_the_host:
            self.enforce(operator, arguments, homes)
        result = operator(*arguments, **options)
        if homes:
            device = next(iter(homes - {HOST}), HOST)
            for tensor in dense(result):
                settle(tensor, home(tensor) or device)
        is_kernel = not (operator.is_view or torch.Tag.inplace_view in operator.tags)
        if self.machine.recording is not None and is_kernel:
            call = tree_map_only(Tensor, aten.alias, (arguments, options, result))
            self.machine.recording.append((operator, *call))
        return result

    def enforce(self, operator, arguments, homes):
        kind = operator.overloadpacket
        if kind in SUBSCRIPTS and is_on_gpu(arguments[0]):
            if any(home(t) == HOST and t.ndim for t in dense(arguments[2:])):
                raise RuntimeError(f"Expected all tensors to be on the same device: {operator}")
            if HOST in homes or any(index.dtype == torch.bool for index in dense(arguments[1])):
                self.machine.wait("a mask, or an index from the host")
        elif kind in CROSSING or (
            kind in SUBSCRIPTS and not any(t.ndim for t in dense(arguments) if is_on_gpu(t))
        ):
            if HOST in homes:
                self.machine.wait("a copy between host and device")
        elif len(homes) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device: {operator}, {homes}"
            )
        if kind in BLOCKING:
            self.machine.wait(kind.__name__)


class Functions(TorchFunctionMode):
    """Above autograd: where a tensor says that it is, and how it gets there."""

    def __init__(self, machine, operators):
        super().__init__()
        self.machine, self.operators = machine, operators
        self.handlers = {
            Tensor.device.__get__: lambda t: home(t) or HOST,
            Tensor.is_cuda.__get__: is_on_gpu,
            Tensor.is_cpu.__get__: lambda t: not is_on_gpu(t),
            Tensor.to: self.move,
            Tensor.type_as: self.move,
            Tensor.cpu: lambda t: self.move(t, "cpu"),
            Tensor.cuda: lambda t, device=None, **_: self.move(t, device or "cuda"),
        }

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in self.handlers:
            return self.handlers[function](*arguments, **options)
        if function in (Tensor.untyped_storage, torch.device, torch._C._nn._parse_to):
            return function(*arguments, **options)
        if function in (Tensor.numpy, Tensor.__array__) and is_on_gpu(arguments[0]):
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if function is Tensor.tolist and is_on_gpu(arguments[0]):
            self.machine.wait("tolist")
        device = (
            home(arguments[0]) if function in (Tensor.__deepcopy__, Tensor.new_tensor) else None
        )
        if options.get("device") is not None:
            device, options["device"] = self.machine.device(options["device"]), HOST
            if function in (torch.tensor, torch.as_tensor):
                return self.move(function(*arguments, **options), device)
        # On the CPU, one_hot looks at its labels; on a GPU it does not.
        self.operators.checks_on_the_host = function in (
            torch.nn.functional.one_hot,
            Tensor.__deepcopy__,
        )
        try:
            result = function(*arguments, **options)
        finally:
            self.operators.checks_on_the_host = False
        for tensor in dense(result):
            settle(tensor, device or home(tensor) or HOST)
        if function in RECURRENT and is_on_gpu(arguments[0]) and result[0].requires_grad:
            is_training = arguments[6 if isinstance(arguments[3], bool) else 7]
            if torch.backends.cudnn.enabled and not is_training:
                result[0].register_hook(refuse_backward)
        return result

    def move(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], Tensor):
            device = home(arguments[0]) or HOST
        source = home(tensor) or HOST
        target = source if device is None else self.machine.device(device)
        if target != source and not (non_blocking and self.machine.recording is None):
            self.machine.wait("a blocking copy")
        layout, copy = layout or torch.preserve_format, copy or target != source
        return settle(tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout), target)


def refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class Stream:
    def __init__(self, device):
        self.device = device

    def wait_stream(self, other):
        assert other.device == self.device


class Graph:
    """It runs the recorded operators again on the very same memory."""

    def __init__(self, machine):
        self.machine = machine

    def record(self, calls):
        self.calls, written, self.read = calls, set(), {}
        for _, arguments, options, result in calls:
            storages = [t.untyped_storage() for t in dense(arguments, options) if is_on_gpu(t)]
            self.read |= {s._cdata: s for s in storages if s._cdata not in written}
            written |= {t.untyped_storage()._cdata for t in dense(result)}
        self.own_uses = Counter(t.untyped_storage()._cdata for t in dense([c[1:] for c in calls]))

    def replay(self):
        self.machine.replays += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            if any(torch._C._storage_Use_Count(s) <= self.own_uses[s] + 1 for s in self.read):
                raise FreedMemory
            for operator, arguments, options, result in self.calls:
                fresh = operator(*arguments, **options)
                for recorded, values in zip(dense(result), dense(fresh), strict=True):
                    if recorded.data_ptr() != values.data_ptr():
                        recorded.copy_(values)


class FreedMemory(BaseException):
    """A real GPU raises nothing here, so the product must not be able to catch it."""


def cuda_module(machine):
    """The functions of torch.cuda, for two GPUs."""
    first_capture = []

    @contextmanager
    def device(name):
        before, machine.current = machine.current, machine.device(name).index
        try:
            yield
        finally:
            machine.current = before

    @contextmanager
    def graph(recorder, pool=None, stream=None, **options):
        first_capture.append(Stream(machine.device("cuda")))
        assert (stream or first_capture[0]).device == machine.device("cuda")
        if machine.capture_error:
            raise machine.capture_error
        machine.pools.append(pool or object())
        machine.recording = calls = []
        try:
            yield
        finally:
            machine.recording = None
        recorder.record(calls)

    def constant(value):
        return lambda *arguments, **options: value

    return {
        "is_available": constant(True),
        "device_count": constant(2),
        "current_device": lambda: machine.current,
        "get_device_capability": lambda device=None: machine.capability,
        "get_device_name": constant("pretend GPU"),
        "mem_get_info": lambda device=None: (machine.free_bytes, machine.free_bytes),
        "memory_reserved": constant(0),
        "memory_allocated": constant(0),
        "device": device,
        "graph": graph,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(machine),
        "Stream": lambda device="cuda": Stream(machine.device(device)),
        "current_stream": lambda device="cuda": Stream(machine.device(device)),
        "stream": lambda stream: ExitStack(),
        "is_current_stream_capturing": lambda: machine.recording is not None,
        "get_sync_debug_mode": lambda: machine.forbids_waits,
        "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_waits", mode),
        # Its tensors are drawn by the CPU's generator.
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        **dict.fromkeys(
            ["set_rng_state", "manual_seed", "manual_seed_all", "synchronize"], constant(None)
        ),
    }


@contextmanager
def pretend_gpu():
    machine = Machine()
    operators = Operators(machine)

    class Autocast(torch.autocast):
        def __init__(self, device_type, *arguments, **options):
            super().__init__("cpu", *arguments, **options)

    def location(storage):
        return str(getattr(storage, "pretends_to_be_on", None) or HOST)

    def moved(storage, device):
        storage.pretends_to_be_on = machine.device(device)
        return storage

    not_capturing = mock.Mock(is_capturing=lambda: False)
    with (
        mock.patch.multiple(torch.cuda, **cuda_module(machine)),
        mock.patch.multiple(
            torch.accelerator, is_available=lambda: False, current_stream=lambda *a: not_capturing
        ),
        mock.patch("torch.autocast", Autocast),
        mock.patch("torch.backends.cudnn.is_acceptable", lambda tensor: False),
        mock.patch("torch.serialization._package_registry", [(0, location, moved)]),
        mock.patch.object(torch.UntypedStorage, "to", moved),
        Functions(machine, operators),
        operators,
    ):
        yield machine
