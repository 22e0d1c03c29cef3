"""iCaRL's memory as an Avalanche buffer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training.storage_policy import ExemplarsBuffer
from torch import Tensor, nn

from avalanche_robust.bridge.features import extract_features, layer_name
from avalanche_robust.bridge.stages import check_targets, class_keys
from avalanche_robust.method.herding import herding_order, quotas
from avalanche_robust.method.rows import ClassKey
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.state import Versioned


class HerdingBuffer(Versioned, ExemplarsBuffer):
    """`max_size` samples in all, shared equally by the classes seen and chosen by herding.

    Each class's samples stand in order of priority, so a shrinking quota keeps the head. A class
    that comes back is herded anew from its kept and its new samples.

    Args:
        max_size: How many samples it holds.
        per_class: Whether that is the size for each class, so that the memory grows.
        herding: False chooses the samples at random.
        features: As for `AdversarialTrainingPlugin`, whose choice it follows by default.
    """

    buffer: Any
    per_class, herding = False, True
    features: str | nn.Module | None = None

    def __init__(
        self,
        max_size: int,
        *,
        per_class: bool = False,
        herding: bool = True,
        features: str | nn.Module | None = None,
    ) -> None:
        super().__init__(checked_size(max_size))
        self.per_class, self.herding, self.features = per_class, herding, features
        self.clear()

    def clear(self) -> None:
        self.buffer = concat_datasets([])
        self.positions: dict[ClassKey, Sequence[int]] = {}  # of each class's samples in `buffer`

    def capacity(self, classes: int) -> int:
        return self.max_size * (classes if self.per_class else 1)

    def update(self, strategy: Any, **kwargs: Any) -> None:
        self.post_adapt(strategy, strategy.experience)

    def post_adapt(self, agent: Any, exp: Any) -> None:
        self.update_from_dataset(agent, exp.dataset)

    def update_from_dataset(self, agent: Any, dataset: Any) -> None:
        data, candidates, arrivals = self._candidates(agent, dataset)
        for key, quota in self._quotas(candidates).items():
            if key in arrivals and quota:
                order = self.priorities(agent, data.subset(candidates[key]), quota)
                candidates[key] = [candidates[key][i] for i in order]
        self._keep(data, candidates)

    def priorities(self, agent: Any, samples: Any, count: int) -> list[int]:
        """The best `count` of one class's samples, best first."""
        if not self.herding:
            return torch.randperm(len(samples))[:count].tolist()
        return herding_order(features_of(agent, samples, self.features), count)

    def resize(self, strategy: Any, new_size: int) -> None:
        self.max_size = checked_size(new_size)
        if self.positions:
            self._keep(self.buffer, self.positions)

    def _candidates(
        self, agent: Any, dataset: Any
    ) -> tuple[Any, dict[ClassKey, Any], list[ClassKey]]:
        """The memory and `dataset` as one, each class's places there, and the classes that came."""
        arrivals = defaultdict(list)
        for position, key in enumerate(class_keys(dataset, agent), start=len(self.buffer)):
            arrivals[key].append(position)
        joined = {key: [*self.positions.get(key, []), *arrivals[key]] for key in sorted(arrivals)}
        data = self.buffer.concat(dataset) if len(self.buffer) else dataset
        return data, self.positions | joined, list(joined)

    def _quotas(self, candidates: dict[ClassKey, Any]) -> dict[ClassKey, int]:
        sizes = [len(positions) for positions in candidates.values()]
        if self.per_class:
            sizes = [min(size, self.max_size) for size in sizes]
        shares = quotas(self.capacity(len(sizes)), sizes)
        return dict(zip(candidates, shares, strict=True))

    def _keep(self, data: Any, candidates: dict[ClassKey, Any]) -> None:
        kept: list[int] = []
        self.positions = {}
        for key, quota in self._quotas(candidates).items():
            self.positions[key] = list(range(len(kept), len(kept) + quota))
            kept += candidates[key][:quota]
        self.buffer = data.subset(kept)


def features_of(agent: Any, samples: Any, layer: str | nn.Module | None = None) -> Tensor:
    """From `layer`, or else from where the agent's adversarial plugin takes its features."""
    for plugin in find_plugins(agent, AdversarialTrainingPlugin) if layer is None else ():
        layer = plugin.features
    features, labels = extract_features(agent, samples, layer_name(agent.model, layer))
    check_targets([label for _, label in class_keys(samples, agent)], labels.tolist())
    return features


def checked_size(size: int) -> int:
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"The memory's size is {size!r}; it must be a whole number of 0 or more.")
    return size
