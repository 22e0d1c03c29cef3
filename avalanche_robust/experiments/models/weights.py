"""A stage's model as tensors, and as a plain module again."""

from typing import Any

import torch
from avalanche.models import CosineLinear, IncrementalClassifier, TrainEvalModel
from torch import nn

from avalanche_robust.experiments.models.backbones import Backbone, Frozen
from avalanche_robust.experiments.models.heads import Classifier, NearestMean
from avalanche_robust.experiments.models.nets import Shape

Weights = dict[str, Any]  # tensors and numbers only


def saved_weights(model: Any, shape: Shape, classes: list[int], by_means: bool) -> Weights:
    """`classes` are the data's labels in the order of the outputs, as far as they are seen."""
    layer, features = _trained_layer(model), _bare(model.feature_extractor)
    trained = {name: t[: len(classes)].clone() for name, t in layer.state_dict().items()}
    heads = {"head": trained}
    if by_means:
        if (means := model.eval_classifier.class_means) is None:
            raise ValueError("Nothing set this method's class means; add MemoryNCMUpdate to it.")
        heads = {"head": {"means": means[: len(classes)].clone()}, "training_head": trained}
    learning = {name for name, weight in features.named_parameters() if weight.requires_grad}
    is_partly_frozen = len(learning) < len(list(features.parameters()))
    return {
        "features": {name: t.cpu() for name, t in features.state_dict().items()},
        **{name: {key: t.cpu() for key, t in head.items()} for name, head in heads.items()},
        "frozen": [
            name for name in features.state_dict() if is_partly_frozen and name not in learning
        ],
        "shape": list(shape),
        "classes": classes,
    }


def restored(weights: Weights, backbone: Backbone) -> Classifier:
    """The saved model in eval mode. Its output i scores the data's label `model.classes[i]`."""
    features, tensors = backbone(tuple(weights["shape"]), pretrained=False), weights["head"]
    features.load_state_dict(weights["features"])
    if "means" in tensors:
        head: nn.Module = NearestMean(tensors["means"])
    else:
        head = (CosineLinear if "sigma" in tensors else nn.Linear)(
            *reversed(tensors["weight"].shape)
        )
        head.load_state_dict(tensors)
    model: Any = Classifier(features, head).eval()
    model.classes = weights["classes"]
    return model


@torch.no_grad()
def load_into(model: Any, weights: Weights) -> None:
    """Give a model in training, which may have outputs for more classes, these weights."""
    _bare(model.feature_extractor).load_state_dict(weights["features"])
    saved = weights.get("training_head") or weights["head"]
    for name, tensor in _trained_layer(model).state_dict().items():
        tensor[: len(saved[name])] = saved[name].to(tensor)
    if (means := weights["head"].get("means")) is not None:
        device = next(model.parameters()).device
        model.eval_classifier.replace_class_means_dict(dict(enumerate(means.to(device))))


def _trained_layer(model: Any) -> nn.Module:
    head = getattr(model, "train_classifier", None) or getattr(model, "classifier", None)
    if not (
        isinstance(model, TrainEvalModel | Classifier) and isinstance(head, IncrementalClassifier)
    ):
        raise ValueError("A method's strategy must train the model that setup.model() returned.")
    return head.classifier


def _bare(features: nn.Module) -> nn.Module:
    return features.net if isinstance(features, Frozen) else features
