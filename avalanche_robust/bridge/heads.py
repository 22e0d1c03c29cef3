"""Heads that turn what a model outputs into class scores with a gradient."""

from typing import Any

import torch
from avalanche.models import FeCAMClassifier, NCMClassifier
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from avalanche_robust.fast.twin import twin


class Prototypes(nn.Module):
    """Scores an embedding by its dot product with each class's prototype."""

    prototypes: Tensor

    def __init__(self, prototypes: Tensor, temperature: float) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)
        self.temperature = temperature

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.prototypes.T / self.temperature


class BatchPrototypes(Prototypes):
    """Each class's prototype is its mean direction in the last batch that held the class."""

    def __init__(self, classes: int, temperature: float) -> None:
        super().__init__(torch.zeros(classes, 1), temperature)

    def observe(self, embeddings: Tensor, y: Tensor) -> None:
        members = one_hot(y, len(self.prototypes)).T.to(embeddings)
        means = normalize(members @ normalize(embeddings))
        self.prototypes = torch.where(members.any(dim=1, keepdim=True), means, self.prototypes)

    def forward(self, embeddings: Tensor) -> Tensor:
        return super().forward(normalize(embeddings))


class _DistanceHead(nn.Module):
    """One of Avalanche's distance heads, which run under no_grad, with its gradient back."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head
        self.precisions: dict[int, Tensor] = {}

    def forward(self, features: Tensor) -> Tensor:
        # Rival distances differ in digits that bf16 does not have.
        with torch.autocast(features.device.type, enabled=False):
            if features.dtype == torch.bfloat16:
                features = features.float()
            if isinstance(self.head, NCMClassifier):
                return NCMClassifier.forward.__wrapped__(self.head, features)
            return -self._mahalanobis(features)

    def _mahalanobis(self, features: Tensor) -> Tensor:
        head = self.head
        if head.tukey:  # the floor keeps the slope finite where a ReLU gave exactly 0
            floored = features.clamp(min=1e-12)
            features = floored.pow(head.tukey1) if head.tukey1 else floored.log()
        distances = features.new_full((len(features), head.max_class + 1), torch.inf)
        for label, mean in head.class_means_dict.items():
            if label not in self.precisions:
                self.precisions[label] = torch.linalg.pinv(head.class_cov_dict[label]).to(features)
            offset = normalize(features, dim=-1) - normalize(mean, dim=-1)
            distances[:, label] = (offset @ self.precisions[label] * offset).sum(dim=1)
        return distances


def differentiable(model: nn.Module) -> nn.Module:
    """`model` as it predicts in eval mode, with a gradient through its nearest-mean head."""

    def restore_gradient(name: str, module: nn.Module) -> nn.Module:
        is_distance_head = isinstance(module, NCMClassifier | FeCAMClassifier)
        return _DistanceHead(module) if is_distance_head else module

    return twin(model, restore_gradient)


def output_to_device(strategy: Any) -> None:
    """Avalanche's FeCAM head gives its scores on the CPU, where the criterion then fails."""
    if isinstance(strategy.mb_output, Tensor):
        strategy.mb_output = strategy.mb_output.to(strategy.device)
