"""A narrow resnet8, on which long schedules fit a CPU: `--model benchmarks/narrow.py:net`."""

from torch import nn

from avalanche_robust.experiments.models.nets import Shape, resnet8


def net(shape: Shape) -> nn.Module:
    return resnet8(shape, widths=(32, 96, 192))
