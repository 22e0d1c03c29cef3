"""A stage's model as tensors, and as a plain module again."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from avalanche.models import IncrementalClassifier, TrainEvalModel
from torch import nn

from avalanche_robust.experiments.models.heads import Classifier, NearestMean
from avalanche_robust.experiments.models.nets import Shape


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
