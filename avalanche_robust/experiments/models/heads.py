"""The heads that turn features into class scores."""

from typing import Any

import torch
from avalanche.models import IncrementalClassifier, NCMClassifier, TrainEvalModel
from torch import Tensor, nn
from torch.nn.functional import normalize

from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.experiments.models.nets import Shape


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
