"""Where cuDNN's defaults would change a verdict, or refuse an attack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextmanager
def true_fp32(device: torch.device, wanted: bool = True) -> Iterator[None]:
    """On a GPU, fp32 has all its bits and not TF32's ten, and convolutions are deterministic."""
    if device.type != "cuda" or not wanted:
        yield
        return
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    # The older switches cannot be read once the newer have been set, but setting them sets both.
    precisions = [(owner, owner.fp32_precision) for owner in (cudnn.conv, cudnn.rnn, matmul)]
    habits = cudnn.deterministic, cudnn.benchmark
    try:
        cudnn.allow_tf32 = matmul.allow_tf32 = False
        cudnn.deterministic, cudnn.benchmark = True, False
        for owner, _ in precisions:
            owner.fp32_precision = "ieee"
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = habits
        cudnn.allow_tf32, matmul.allow_tf32 = precisions[0][1] == "tf32", precisions[2][1] == "tf32"
        for owner, precision in precisions:
            owner.fp32_precision = precision


class RecurrentBackward(TorchFunctionMode):
    """cuDNN has no backward pass in eval mode, but train mode without dropout is the same."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in RECURRENT:
            place = 5 if isinstance(args[3], bool) else 6  # packed sequences have one more argument
            if not args[place + 1]:
                args = (*args[:place], 0.0, True, *args[place + 2 :])
        return func(*args, **(kwargs or {}))
