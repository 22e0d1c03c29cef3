"""The heads that turn features into class scores."""

from typing import Any

import torch
from avalanche.models import CosineLinear, IncrementalClassifier, NCMClassifier, TrainEvalModel
from torch import Tensor, nn
from torch.nn.functional import normalize

from avalanche_robust.checks.modes import eval_mode
from avalanche_robust.experiments.models.nets import Shape

COSINE_SCALE = 10  # where the learnt factor on the cosines starts


class Classifier(nn.Module):
    classes: list[int]  # of a saved model: the label that each output scores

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
            # One way for every batch size, or an export would hold for only some.
            unit = normalize(features.float())
            return -torch.cdist(unit, self.means, compute_mode="use_mm_for_euclid_dist")


class Columns(nn.Module):
    """Output i is the input's column `sources[i]`, or -inf where that is -1."""

    sources: Tensor

    def __init__(self, sources: Tensor) -> None:
        super().__init__()
        self.register_buffer("sources", sources)

    def forward(self, logits: Tensor) -> Tensor:
        return logits.index_select(1, self.sources.clamp(min=0)).masked_fill(
            self.sources < 0, -torch.inf
        )


def in_label_order(model: Classifier) -> Classifier:
    labels = list(range(max(model.classes) + 1))
    if model.classes != labels:
        sources = torch.full((len(labels),), -1)
        sources[model.classes] = torch.arange(len(model.classes))
        model.classifier, model.classes = nn.Sequential(model.classifier, Columns(sources)), labels
    return model.eval()


def with_head(
    features: nn.Module,
    shape: Shape,
    classes: int,
    nearest_mean: bool,
    masked: bool = True,
    cosine: bool = False,
) -> Any:
    """A model to train: a linear head, and Avalanche's nearest-mean head to predict with if asked.

    Args:
        features: A network that returns flat features.
        shape: Of one image: channels, height, width.
        classes: How many there will be in the end.
        nearest_mean: Whether it predicts by the nearest class mean, as iCaRL does.
        masked: Classes stay out of the softmax until they arrive. Otherwise their logits are
            pushed far down, and the loss with which they then start wrecks the features.
        cosine: Whether the head that it trains compares directions only.
    """
    with eval_mode(features), torch.no_grad():
        output = features(torch.zeros(2, *shape))
    if output.ndim != 2:
        raise ValueError(f"The model returns shape {tuple(output.shape)}; end it with Flatten().")
    head = IncrementalClassifier(output.shape[1], classes, masking=masked)
    if cosine:
        head.classifier = CosineLinear(output.shape[1], classes)
        nn.init.constant_(head.classifier.sigma, COSINE_SCALE)
    if nearest_mean:
        return TrainEvalModel(features, head, NCMClassifier())
    return Classifier(features, head)
