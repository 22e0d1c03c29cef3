"""A run's network: built in, the user's own or timm's; resized and frozen as its options say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from avalanche_robust.experiments.models.nets import MODELS, Shape
from avalanche_robust.experiments.user_code.loading import look_up

TIMM = "timm:"


@dataclass(frozen=True)
class Backbone:
    """Makes the network for images of a shape. It takes pixels in [0, 1] of that very shape."""

    make: Callable[[Shape], nn.Module] | str  # or timm's name
    input_size: int | None = None

    def __call__(self, shape: Shape, pretrained: bool = True) -> nn.Module:
        if isinstance(self.make, str):
            return _from_timm(self.make, shape, self.input_size, pretrained)
        if self.input_size is None:
            return self.make(shape)
        size = self.input_size
        return nn.Sequential(Resize(size), self.make((shape[0], size, size)))


def find_model(spec: str, input_size: int | None = None) -> Backbone:
    if not spec.startswith(TIMM):
        return Backbone(look_up(spec, MODELS, "model"), input_size)
    try:
        import timm
    except ImportError:
        raise ValueError(f"{spec} needs timm: pip install '.[timm]' in the clone.") from None
    # Only timm's own registry: a stored run names its model, and must not point anywhere else.
    name = spec.removeprefix(TIMM)
    if not (timm.is_model(name) and (":" not in name and "/" not in name)):
        raise ValueError(f"timm has no model {name!r}; timm.list_pretrained() lists those it has.")
    return Backbone(name, input_size)


class Resize(nn.Module):
    """Inside the model, so that eps stays on the data's own pixels."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] == (self.size, self.size):
            return x
        shrinks = max(x.shape[2:]) > self.size
        return interpolate(x, (self.size, self.size), mode="bilinear", antialias=shrinks)


class Standardise(nn.Module):
    """Also spreads a grey image over three channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any, std: Any) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class Frozen(nn.Module):
    """Neither its weights nor BatchNorm's statistics change, and its dropout is off."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        if self.net.training:  # Avalanche hands each layer its mode by itself
            self.net.eval()
        return self.net(x)


def _from_timm(name: str, shape: Shape, size: int | None, pretrained: bool) -> nn.Module:
    import timm

    try:
        settings: Any = timm.get_pretrained_cfg(name)
        size = size or settings.input_size[-1]
        sized: dict[str, Any] = {"img_size": size} if settings.fixed_input_size else {}
        net = timm.create_model(name, pretrained, num_classes=0, **sized)
    except Exception as error:  # each of the hub's clients has errors of its own
        raise ValueError(f"timm could not build or download {name}: {error}") from error
    return nn.Sequential(Standardise(settings.mean, settings.std), Resize(size), net)
