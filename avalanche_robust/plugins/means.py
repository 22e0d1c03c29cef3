"""Setting a nearest-mean head."""

from collections import defaultdict
from typing import Any

from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier
from avalanche.training import ICaRL, plugins
from torch import Tensor

from avalanche_robust.bridge.stages import class_keys
from avalanche_robust.bridge.traits import stored_samples
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.herding import class_mean
from avalanche_robust.plugins.buffer import features_of
from avalanche_robust.plugins.recipe import all_plugins, find_plugins
from avalanche_robust.plugins.state import Versioned

MEAN_UPDATERS = (plugins.CurrentDataNCMUpdate, plugins.MemoryNCMUpdate, plugins.NCMOracle)


def features_by_class(strategy: Any, data: Any, layer: Any = None) -> dict[int, Tensor]:
    features, members = features_of(strategy, data, layer), defaultdict(list)
    for position, (_, label) in enumerate(class_keys(data, strategy)):
        members[label].append(position)
    return {label: features[rows] for label, rows in members.items()}


def set_class_means(strategy: Any, datasets: list[Any]) -> None:
    """Of a model with an `NCMClassifier`, for the classes in `datasets`. Others keep theirs."""
    model = unwrapped(strategy.model)
    head = getattr(model, "eval_classifier", None)
    if isinstance(head, NCMClassifier) and not find_plugins(strategy, MEAN_UPDATERS):
        data = concat_datasets([dataset for dataset in datasets if len(dataset)])
        by_class = features_by_class(strategy, data, getattr(model, "train_classifier", None))
        mean = class_mean if head.normalize else lambda rows: rows.mean(dim=0)
        head.replace_class_means_dict({y: mean(rows) for y, rows in by_class.items()})


class ClassMeansPlugin(Versioned, SupervisedPlugin):
    """Sets the head after `train`, from whatever memory the strategy has, or else the stage."""

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        does_so = any(
            getattr(plugin, "sets_class_means", False) for plugin in all_plugins(strategy)
        )
        if not (does_so or isinstance(strategy, ICaRL)):
            stage, stored = strategy.experience.dataset, stored_samples(strategy)
            held = {label for data in stored for _, label in class_keys(data, strategy)}
            others = [i for i, (_, y) in enumerate(class_keys(stage, strategy)) if y not in held]
            set_class_means(strategy, [*stored, stage.subset(others)])
