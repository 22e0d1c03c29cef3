"""The networks. Each takes pixels in [0, 1] and returns flat features; methods add the head."""

from collections.abc import Callable
from itertools import pairwise

import torchvision
from torch import Tensor, nn

Shape = tuple[int, ...]  # channels, height, width


class Centre(nn.Module):
    """Normalises inside the model, so that a saved model takes plain pixels."""

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.5).mul_(4)


def small_cnn(shape: Shape) -> nn.Module:
    layers: list[nn.Module] = [Centre()]
    channels, side = shape[0], min(shape[1:])
    for width, stride in [(32, 2), (64, 1), (128, 2), (128, 2)]:
        stride = _stride(stride, side)
        side = -(-side // stride)
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, _pool(shape), nn.Flatten())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet8(shape: Shape, widths: tuple[int, int, int] = (64, 160, 320)) -> nn.Module:
    """Made for a CPU: it halves the image at once, and spends its work on wide, small maps."""

    def layer(channels: int, width: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.SiLU())

    layers = [Centre(), layer(shape[0], widths[0], 2), layer(widths[0], widths[0])]
    side = -(-min(shape[1:]) // 2)
    for channels, width in pairwise(widths):
        stride = _stride(2, side)
        side = -(-side // stride)
        layers += [
            layer(channels, width, stride),
            Residual(layer(width, width), layer(width, width)),
        ]
    return nn.Sequential(*layers, _pool(shape), nn.Flatten())


def _stride(wanted: int, side: int) -> int:
    return wanted if side > 2 else 1  # on a single pixel, BatchNorm fails when a batch has one row


def _pool(shape: Shape) -> nn.Module:
    # On CIFAR's 4x4 map both pool alike, and the fixed one has the faster gradient.
    return nn.AvgPool2d(2) if shape[1:] == (32, 32) else nn.AdaptiveAvgPool2d(2)


def resnet18(shape: Shape) -> nn.Module:
    """With a 3x3 stem and no first pooling, as usual for CIFAR, on images of up to 64 pixels."""
    net = torchvision.models.resnet18()
    net.fc = nn.Identity()
    if max(shape[1:]) <= 64:
        net.conv1, net.maxpool = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), nn.Identity()
    else:
        net.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return nn.Sequential(Centre(), net)


MODELS: dict[str, Callable[[Shape], nn.Module]] = {
    "small-cnn": small_cnn,
    "resnet8": resnet8,
    "resnet18": resnet18,
}
