"""Running convolutions on a CPU with memory in the order height, width, batch, channel.

oneDNN multiplies one image row at a time, which is short work on a 4x4 or 8x8 map. With the batch
as a third spatial axis its rows are as long as the batch, and it skips the padding's zeros too.
Tensors keep their usual shape; only their strides differ, and elementwise layers preserve those.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.fast.folding import is_plain
from avalanche_robust.fast.twin import shallow_copy

SMALLEST_BATCH = 32  # below it, image rows are the longer ones
SMALL_MAP = 64  # positions
LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.BatchNorm1d, nn.Linear)


def suits(model: nn.Module, folded: int) -> bool:
    """Any other layer with weights, or a BatchNorm2d left unfolded, would reorder its input."""
    weighted = [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None]
    convolutions = [module for module in weighted if isinstance(module, nn.Conv2d)]
    return (
        bool(convolutions)
        and sum(isinstance(module, nn.BatchNorm2d) for module in model.modules()) <= folded
        and all(type(module) in LAYERS for module in weighted)
        and all(conv.groups == 1 and conv.padding_mode == "zeros" for conv in convolutions)
        and not any(isinstance(conv.padding, str) for conv in convolutions)
    )


def arrange(x: Tensor) -> Tensor:
    return x.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)


def convert(module: Any) -> None:
    """Make one layer of a frozen copy work in this order."""
    if not is_plain(module):
        return
    kind = type(module)
    if kind is nn.Conv2d:
        weight = module.weight[..., None].contiguous(memory_format=torch.channels_last_3d)
        geometry = (*module.stride, 1), (*module.padding, 0), (*module.dilation, 1)
        module.forward = partial(_convolve, weight, module.bias, geometry)
    elif kind in (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d):
        module.forward = partial(_pool, shallow_copy(module))


def _convolve(weight: Tensor, bias: Tensor | None, geometry: tuple, x: Tensor) -> Tensor:
    return _OnPermutedMemory.apply(x, weight, bias, geometry)


class _OnPermutedMemory(torch.autograd.Function):
    """Hides the permutations from autograd, for which an in-place ReLU on a view means copies."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple
    ) -> Tensor:
        ctx.operands = _as_volume(x.detach().to(weight.dtype)), weight, geometry
        return _as_batch(torch.conv3d(ctx.operands[0], weight, bias, *geometry)).data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        volume, weight, geometry = ctx.operands
        for_input_only = [True, False, False]
        result, _, _ = torch.ops.aten.convolution_backward(
            _as_volume(gradient), volume, weight, None, *geometry, False, [0] * 3, 1, for_input_only
        )
        return _as_batch(result), None, None, None


def _as_volume(x: Tensor) -> Tensor:
    return x.permute(2, 3, 0, 1).contiguous()[None].permute(0, 4, 1, 2, 3)


def _as_batch(volume: Tensor) -> Tensor:
    return volume[0].permute(3, 0, 1, 2)


def _pool(pool: nn.Module, x: Tensor) -> Tensor:
    """In this order, the batch is one channels-last image with very many channels."""
    batch, channels, height, width = x.shape
    positions = x.permute(2, 3, 0, 1).reshape(height * width, -1)
    if isinstance(pool, nn.MaxPool2d) or len(positions) > SMALL_MAP:
        image = positions.view(1, height, width, -1).permute(0, 3, 1, 2)
        pooled = pool.forward(image).permute(0, 2, 3, 1).squeeze(0)
    else:  # an average is a matrix product, and that has by far the faster gradient
        shares = pool.forward(torch.eye(len(positions)).view(-1, height, width))
        pooled = shares.permute(1, 2, 0).to(x.dtype).contiguous() @ positions
    return pooled.reshape(*pooled.shape[:2], batch, channels).permute(2, 3, 0, 1)
