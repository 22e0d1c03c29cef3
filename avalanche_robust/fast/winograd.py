"""Wide 3x3 convolutions with a quarter of the multiplications, for a CPU whose widest is AVX2.

This is Winograd's F(4x4, 3x3), as in Lavin and Gray (2016). Each 6x6 tile of the input and each
kernel is transformed, so that convolving them is a product at each of 36 points. Every part is a
matrix product, so autograd provides the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avalanche_robust.fast.twin import runs_as_written

TILE, POINTS = 4, 6
# With fewer channels or tiles, or on other maps, the transforms cost what the products save.
FEWEST_CHANNELS, FEWEST_TILES, SIDES = 128, 32, (4, 7, 8, 11, 12, 14, 15, 16)

INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_IN_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

# For each weight that will not change, its transform once that was needed.
Constants = dict[Tensor, Tensor | None]


def pays_on(device: torch.device) -> bool:
    """With AVX-512, the direct convolution is as fast."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"


def suits(model: nn.Module) -> bool:
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    return any(_is_wide(c.weight, c.stride, c.padding, c.dilation, c.groups) for c in convolutions)


class Winograd(TorchFunctionMode):
    """Within this context, each `conv2d` that gains by it is computed in Winograd's way."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self.constants = constants

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_from_a_layer = func is torch.conv2d and len(args) == 7  # as nn.Conv2d calls it
        if not (is_from_a_layer and runs_as_written() and _gains(*args)):
            return func(*args, **(kwargs or {}))
        x, weight, bias = args[:3]
        if (kernels := self.constants.get(weight)) is None:
            kernels = transformed(weight)
            if weight in self.constants:
                self.constants[weight] = kernels
        return convolve(x, kernels, bias)


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if x.ndim != 4 or not is_fp32 or not _is_wide(weight, *geometry):
        return False
    batch, _, height, width = x.shape
    tiles = batch * _tiles(height) * _tiles(width)
    return height in SIDES and width in SIDES and tiles >= FEWEST_TILES


def _is_wide(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    is_usual = weight.shape[2:] == (3, 3) and stride == padding == dilation == (1, 1)
    return is_usual and groups == 1 and min(weight.shape[:2]) >= FEWEST_CHANNELS


def transformed(weight: Tensor) -> Tensor:
    """For each of the 36 points, a matrix from input channels to output channels."""
    along_one_axis = weight.new_tensor(KERNEL_IN_24THS) / 24
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (torch.kron(along_one_axis, along_one_axis) @ taps).view(-1, *weight.shape[:2]).mT


def convolve(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` in channels-last, for `transformed(weight)`."""
    batch, channels, height, width = x.shape
    (spread_rows, gather_rows), (spread_columns, gather_columns) = _bands(height), _bands(width)
    pixels = x.permute(2, 3, 0, 1).reshape(height, width, -1)
    tiles = _along_both_axes(spread_rows, spread_columns, pixels)
    by_point = tiles.view(POINTS, _tiles(height), POINTS, -1).transpose(1, 2)
    products = by_point.reshape(POINTS**2, -1, channels) @ kernels
    by_tile = products.view(POINTS, POINTS, _tiles(height), -1).transpose(1, 2)
    pixels = _along_both_axes(gather_rows, gather_columns, by_tile.reshape(*tiles.shape[:2], -1))
    y = pixels.view(height, width, batch, -1).permute(2, 3, 0, 1)
    y = y.contiguous(memory_format=torch.channels_last)
    return y if bias is None else y.add_(bias[:, None, None])


def _along_both_axes(rows: Tensor, columns: Tensor, grid: Tensor) -> Tensor:
    along_rows = (rows @ grid.flatten(1)).view(len(rows), *grid.shape[1:])
    return torch.bmm(columns.expand(len(rows), -1, -1), along_rows)


def _tiles(side: int) -> int:
    return -(-side // TILE)


def _bands(side: int) -> tuple[Tensor, Tensor]:
    """The input and output transforms of all the tiles along an axis. Padding needs no column."""
    tiles = _tiles(side)
    spread = torch.zeros(POINTS, tiles, TILE * tiles + 2, dtype=torch.float32)
    gather = spread.new_zeros(TILE * tiles, POINTS, tiles)
    for tile in range(tiles):
        start = TILE * tile
        spread[:, tile, start : start + POINTS] = torch.tensor(INPUT)
        gather[start : start + TILE, :, tile] = torch.tensor(OUTPUT)
    return spread.flatten(0, 1)[:, 1 : side + 1], gather[:side].flatten(1)
