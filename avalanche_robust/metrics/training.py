"""What there is to see during training: the boundary set's size, and the rows themselves."""

from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue, TensorImage
from torchvision.transforms.functional import convert_image_dtype
from torchvision.utils import make_grid

from avalanche_robust.metrics.measurement import metric_value
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.recipe import find_plugins


def boundary_metrics() -> list[PluginMetric]:
    """After each epoch, how many rows were misclassified under attack, and what share that is."""
    return [BoundarySize()]


def adversarial_image_metrics(samples: int = 8) -> list[PluginMetric]:
    """After each experience, a picture: clean rows, the same attacked, and attacked mixed rows."""
    return [AdversarialImages(samples)]


class _Stateless(PluginMetric):
    def result(self) -> None:
        return None

    def reset(self) -> None:
        pass


class BoundarySize(_Stateless):
    def after_training_epoch(self, strategy: Any) -> list[MetricValue]:
        trackers = [t for t in find_plugins(strategy, BoundaryTrackingPlugin) if t.only_fooled]
        if not trackers:
            raise ValueError("boundary_metrics() needs a TABAPlugin or a BoundaryTrackingPlugin.")
        size, seen = trackers[0].size, trackers[0].rows_seen
        return [
            metric_value(self, strategy, "BoundarySize_Epoch", size),
            metric_value(self, strategy, "BoundaryShare_Epoch", size / max(seen, 1)),
        ]


class AdversarialImages(_Stateless):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.samples = samples
        self._picture: TensorImage | None = None

    def after_training_epoch(self, strategy: Any) -> None:
        plugins = find_plugins(strategy, AdversarialTrainingPlugin)
        if not plugins:
            raise ValueError("adversarial_image_metrics() needs a plugin that attacks in training.")
        if (step := plugins[0].last_step) is None:
            return
        lines = [group.rows.x for group in (step.clean, *step.attacked)]
        if lines[0].ndim != 4 or lines[0].shape[1] not in (1, 3):
            raise ValueError(f"Inputs of shape {tuple(lines[0].shape[1:])} are no images to show.")
        width = min(self.samples, *map(len, lines))
        grid = make_grid(torch.cat([line[:width] for line in lines]).cpu(), nrow=width, pad_value=1)
        self._picture = TensorImage(convert_image_dtype(grid.contiguous(), torch.uint8))

    def after_training_exp(self, strategy: Any) -> list[MetricValue]:
        picture, self._picture = self._picture, None
        return [metric_value(self, strategy, "AdversarialImages", picture)] if picture else []
