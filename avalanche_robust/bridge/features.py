"""The features that a model's last layer classifies."""

from typing import Any, Self

import torch
from avalanche.models import MultiHeadClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_robust.attacks.modes import eval_mode
from avalanche_robust.bridge.scorer import has_many_heads, training_net
from avalanche_robust.fast.twin import twin

BATCH_VALUES = 2**19  # 170 CIFAR images, or 3 at 224x224


class HeadInputs:
    """Within its block, notes what the model's last linear layer or multi-head classifier gets."""

    def __init__(self, model: nn.Module, many_heads: bool = False, enabled: bool = True) -> None:
        kind = MultiHeadClassifier if many_heads else nn.Linear
        self._heads = [m for m in model.modules() if isinstance(m, kind)] if enabled else []
        self.last: Tensor | None = None

    def __enter__(self) -> Self:
        self._hooks = [head.register_forward_pre_hook(self._note) for head in self._heads]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def features(self, rows: int) -> Tensor | None:
        """None unless one such layer saw all the rows."""
        return None if self.last is None or len(self.last) != rows else self.last.flatten(1)

    def _note(self, head: nn.Module, inputs: tuple) -> None:
        self.last = inputs[0] if inputs else None


@torch.no_grad()
def extract_features(model: nn.Module, dataset: Any) -> Tensor:
    """One row for each unaugmented sample. The model is left exactly as it was.

    Features are the output of `model.feature_extractor` if there is one, and else the input of
    the last linear layer that runs.
    """
    device = next(model.parameters()).device
    extractor = getattr(model, "feature_extractor", None)
    has_extractor = isinstance(extractor, nn.Module) and not has_many_heads(model)
    dataset = dataset.eval()
    batch_size = max(16, BATCH_VALUES // dataset[0][0].numel())
    # A generator of its own, or the loader would draw its seed from the global one.
    loader = DataLoader(dataset, batch_size, generator=torch.Generator())
    features = []
    with eval_mode(model):
        net: Any = extractor if has_extractor else twin(training_net(model), lambda _, copy: copy)
        for x, *_, last in loader:
            inputs = (x.to(device), last.to(device)) if has_many_heads(model) else (x.to(device),)
            with HeadInputs(net, enabled=not has_extractor) as taken:
                output = net(*inputs)
            features.append((output if taken.last is None else taken.last).flatten(1))
    return torch.cat(features)
