"""Measuring one stage's model on the test images of the classes that it has seen."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.judge import Judge
from avalanche_robust.metrics.sampling import POOL_ROWS, proportional_order

# For "clean" and each attack, one mark for every test image: 1 right, 0 wrong, or untried.
Marks = dict[str, np.ndarray]
UNTRIED = -1


def score(model: Any, data: Data, config: Config, attacks: Iterable[str], marks: Marks) -> Marks:
    """`marks` with those added that are missing for these attacks."""
    device = next(model.parameters()).device
    scorer = Scorer(model, PixelScale().to(device))
    labels = _output_labels(model.classes, data)
    order = _order(model.classes, data)
    if len(order) == 0:
        raise ValueError(f"The test set has no image of the classes {model.classes}.")
    if any(len(values) != len(labels) for values in marks.values()):
        raise ValueError(f"The stage's marks file is not for a test set of {len(labels)} images.")
    marks = {name: values.copy() for name, values in marks.items()}
    for name in ["clean", *attacks]:
        limits = {"clean": None, "autoattack": config.autoattack_samples}
        wanted = order[: limits.get(name, config.eval_samples)].sort().values
        done = marks.setdefault(name, np.full(len(labels), UNTRIED, dtype=np.int8))
        judge = Judge(
            {} if name == "clean" else {name: config.measuring_attack(name)}, fast=config.fast
        )
        missing = wanted[torch.from_numpy(done[wanted.numpy()] == UNTRIED)]
        for index in missing.split(POOL_ROWS) if len(missing) else []:
            x, y = convert_image_dtype(data.x_test[index].to(device)), labels[index].to(device)
            verdicts = judge(scorer, Rows(x, y, torch.zeros_like(y)))
            done[index.numpy()] = verdicts.robust.get(name, verdicts.clean).numpy()
    return marks


def summary(marks: Marks, data: Data, stages: list[list[int]]) -> dict[str, Any]:
    """A stage's entry in `results.json`. `stages` are the classes of the stages so far."""
    attacks = [name for name in marks if name != "clean"]
    order = _order([label for classes in stages for label in classes], data).numpy()
    marks = {name: _proportional_part(values, order) for name, values in marks.items()}
    figures = dict(marks)
    if attacks:  # the minimum is untried unless every attack has tried the image
        figures["worst_case"] = np.min([marks[name] for name in attacks], axis=0)
    members = [np.isin(data.y_test.numpy(), classes) for classes in stages]
    return {
        "classes_seen": sum(map(len, stages)),
        "classes": stages[-1],
        "clean": _accuracy(marks["clean"]),
        "robust": {name: _accuracy(marks[name]) for name in attacks},
        "worst_case": _accuracy(figures["worst_case"]) if attacks else None,
        "samples": {name: int((values != UNTRIED).sum()) for name, values in figures.items()},
        "by_experience": {
            name: [_accuracy(values[member]) for member in members]
            for name, values in marks.items()
        },
    }


def _order(classes: list[int], data: Data) -> torch.Tensor:
    """The test images of these classes. Every sample is a start of this order."""
    seen = torch.isin(data.y_test, torch.tensor(classes)).nonzero().flatten()
    lots = np.random.default_rng(0).random(len(data.y_test))[seen.numpy()]
    return seen[proportional_order(data.y_test[seen], lots)]


def _proportional_part(marks: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Format 1 sampled equally from each class, which leaves verdicts beyond that start."""
    beyond = order[np.cumsum(marks[order] == UNTRIED) > 0]
    return (
        marks
        if len(beyond) == len(order)
        else np.where(np.isin(np.arange(len(marks)), beyond), UNTRIED, marks)
    )


def _output_labels(classes: list[int], data: Data) -> torch.Tensor:
    """Each test image's place among the model's outputs, or -1 for a class not seen yet."""
    places = torch.full((len(data.class_names),), -1)
    places[classes] = torch.arange(len(classes))
    return places[data.y_test]


def _accuracy(marks: np.ndarray) -> float | None:
    tried = marks[marks != UNTRIED]
    return float(tried.mean()) if len(tried) else None
