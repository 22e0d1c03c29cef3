"""Measuring one stage's model on the test images of the stages that it has seen."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.models.heads import Columns
from avalanche_robust.experiments.protocol.benchmark import stage_of_each
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.names import OTHER_THREAT
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.judge import Judge
from avalanche_robust.metrics.sampling import pool_rows, proportional_order

# For "clean" and each attack, one mark for every test image: 1 right, 0 wrong, or untried.
Marks = dict[str, np.ndarray]
UNTRIED = -1


class TestSet:
    """stages: the classes that each stage so far brought, the `inherited` among the first's."""

    def __init__(
        self, config: Config, data: Data, stages: list[list[int]], inherited: Sequence[int] = ()
    ) -> None:
        self.config, self.data, self.stages, self.inherited = config, data, stages, inherited
        self.stage_of = stage_of_each(config, data.y_test, data.stage_test, stages).numpy()
        seen = torch.from_numpy(np.flatnonzero(self.stage_of < len(stages)))
        if len(seen) == 0:
            raise ValueError(f"The test set has no image of the classes {stages}.")
        lots = np.random.default_rng(0).random(len(data.y_test))[seen.numpy()]
        self.order = seen[proportional_order(data.y_test[seen], lots)]  # a sample is a start of it

    def marked(
        self, model: Any, attacks: Iterable[str], marks: Marks, threat: Config | None = None
    ) -> Marks:
        """`marks` with those added that are missing for these attacks."""
        config, threat, count = self.config, threat or self.config, len(self.data.y_test)
        if any(len(values) != count for values in marks.values()):
            raise ValueError(f"The stage's marks file is not for a test set of {count} images.")
        is_own = (threat.norm, threat.eps) == (config.norm, config.eps)
        suffix = "" if is_own else f"{OTHER_THREAT}{threat.norm}={threat.eps:.6g}"
        size = pool_rows(_device(model), 4 * self.data.x_test[0].numel())
        marks = {name: values.copy() for name, values in marks.items()}
        for name in ["clean", *attacks]:
            limits = {"clean": None, "autoattack": config.autoattack_samples}
            wanted = self.order[: limits.get(name, config.eval_samples)].sort().values
            attack = {} if name == "clean" else {name: threat.measuring_attack(name)}
            done = marks.setdefault(name + suffix * len(attack), np.full(count, UNTRIED, np.int8))
            missing = wanted[torch.from_numpy(done[wanted.numpy()] == UNTRIED)]
            for net, own in self._by_task(model, missing):
                judge = Judge(attack, fast=config.fast)
                for index in own.split(size) if len(own) else []:
                    verdicts = judge(*self._rows(net, model.classes, index))
                    done[index.numpy()] = verdicts.robust.get(name, verdicts.clean).numpy()
        return marks

    def summary(self, marks: Marks) -> dict[str, Any]:
        """A stage's entry in `results.json`."""
        marks = {name: self._proportional_part(values) for name, values in marks.items()}
        attacks = [name for name in marks if name != "clean"]
        figures, own = dict(marks), [marks[name] for name in attacks if OTHER_THREAT not in name]
        if own:  # the minimum is untried unless every attack has tried the image
            figures["worst_case"] = np.min(own, axis=0)
        entry = {
            "classes_seen": sum(map(len, self.stages)),
            "classes": self.stages[-1],
            "clean": _accuracy(marks["clean"]),
            "robust": {name: _accuracy(marks[name]) for name in attacks},
            "worst_case": _accuracy(figures["worst_case"]) if own else None,
            "samples": {name: int((values != UNTRIED).sum()) for name, values in figures.items()},
            "by_experience": {
                name: [_accuracy(values[self.stage_of == i]) for i in range(len(self.stages))]
                for name, values in marks.items()
            },
        }
        if self.inherited:
            is_old = np.isin(self.data.y_test.numpy(), self.inherited)
            entry["inherited"] = {name: _accuracy(values[is_old]) for name, values in marks.items()}
        return entry

    def _by_task(self, model: Any, images: Tensor) -> list[tuple[nn.Module, Tensor]]:
        """With task labels, the model chooses among the classes of each image's own task."""
        if self.data.tasks is None:
            return [(model, images)]
        tasks, places = torch.tensor(self.data.tasks), torch.arange(len(model.classes))
        return [
            (
                nn.Sequential(model, Columns(places.where(tasks[model.classes] == task, -1))),
                images[tasks[self.data.y_test[images]] == task],
            )
            for task in tasks.unique()
        ]

    def _rows(self, net: nn.Module, classes: list[int], index: Tensor) -> tuple[Scorer, Rows]:
        device, places = _device(net), torch.full((len(self.data.class_names),), -1)
        places[classes] = torch.arange(len(classes))
        x, y = self.data.x_test[index].to(device), places[self.data.y_test[index]].to(device)
        return Scorer(net, PixelScale()).to(device), Rows(convert_image_dtype(x), y, 0 * y)

    def _proportional_part(self, marks: np.ndarray) -> np.ndarray:
        """Format 1 sampled equally from each class, and so left verdicts further on too."""
        order, marks = self.order.numpy(), marks.copy()
        if marks[order[0]] != UNTRIED:
            marks[order[np.cumsum(marks[order] == UNTRIED) > 0]] = UNTRIED
        return marks


def _device(net: nn.Module) -> torch.device:
    return [*net.parameters(), *net.buffers()][0].device  # class means may be all that it has


def _accuracy(marks: np.ndarray) -> float | None:
    tried = marks[marks != UNTRIED]
    return float(tried.mean()) if len(tried) else None
