"""The networks. Each takes pixels in [0, 1] and returns flat features; methods add the head."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from avalanche.models import IncrementalClassifier, NCMClassifier, TrainEvalModel
from torch import Tensor, nn
from torch.nn.functional import normalize

from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.experiments.user_code import look_up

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


def resnet8(shape: Shape) -> nn.Module:
    """Made for a CPU: it halves the image at once, and spends its work on wide, small maps."""

    def layer(channels: int, width: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.SiLU())

    layers = [Centre(), layer(shape[0], 64, 2), layer(64, 64)]
    side = -(-min(shape[1:]) // 2)
    for channels, width in [(64, 160), (160, 320)]:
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


class Classifier(nn.Module):
    def __init__(self, feature_extractor: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.feature_extractor = feature_extractor
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self.feature_extractor(pixels))


class NearestMean(nn.Module):
    """Minus the distance of the L2-normalised features to each class mean, with a gradient."""

    means: Tensor

    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.register_buffer("means", means)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return -torch.cdist(normalize(features.float()), self.means)


def with_head(
    features: nn.Module, shape: Shape, classes: int, nearest_mean: bool, masked: bool = True
) -> Any:
    """A model to train: a linear head, and Avalanche's nearest-mean head to predict with if asked.

    masked: classes stay out of the softmax until they arrive. Otherwise their logits are pushed
        far down, and the loss with which they then start wrecks the last layer's features.
    """
    with eval_mode(features), torch.no_grad():
        output = features(torch.zeros(2, *shape))
    if output.ndim != 2:
        raise ValueError(f"The model returns shape {tuple(output.shape)}; end it with Flatten().")
    head = IncrementalClassifier(output.shape[1], classes, masking=masked)
    if nearest_mean:
        return TrainEvalModel(features, head, NCMClassifier())
    return Classifier(features, head)


def saved_weights(model: Any, shape: Shape, classes: list[int], seen: int) -> bytes:
    """Tensors and numbers only. `classes` are the data's labels in the order of the outputs."""
    if isinstance(model, TrainEvalModel):
        if model.eval_classifier.class_means is None:
            raise ValueError("Nothing set this method's class means; add MemoryNCMUpdate to it.")
        head = {"means": model.eval_classifier.class_means[:seen]}
    elif isinstance(model, Classifier) and isinstance(model.classifier, IncrementalClassifier):
        linear = model.classifier.classifier
        head = {name: tensor[:seen] for name, tensor in linear.state_dict().items()}
    else:
        raise ValueError("A method's strategy must train the model that setup.model() returned.")
    content = {
        "features": model.feature_extractor.state_dict(),
        "head": {name: tensor.clone() for name, tensor in head.items()},
        "shape": list(shape),
        "classes": classes[:seen],
    }
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def restored(weights: bytes | Path, make_features: Callable[[Shape], nn.Module]) -> Classifier:
    """The saved model in eval mode. Its output i scores the data's label `model.classes[i]`."""
    file = io.BytesIO(weights) if isinstance(weights, bytes) else weights
    content = torch.load(file, map_location="cpu", weights_only=True)
    features, tensors = make_features(tuple(content["shape"])), content["head"]
    features.load_state_dict(content["features"])
    if "means" in tensors:
        head: nn.Module = NearestMean(tensors["means"])
    else:
        head = nn.Linear(*reversed(tensors["weight"].shape))
        head.load_state_dict(tensors)
    model: Any = Classifier(features, head).eval()
    model.classes = content["classes"]
    return model


def find_model(spec: str) -> Callable[[Shape], nn.Module]:
    return look_up(spec, MODELS, "model")
