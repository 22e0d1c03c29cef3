"""The features that a model's last layer classifies."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_robust.attacks.modes import eval_mode
from avalanche_robust.bridge.scorer import has_many_heads, training_net
from avalanche_robust.fast.twin import twin

BATCH_VALUES = 2**19  # 170 CIFAR images, or 3 at 224x224


@torch.no_grad()
def extract_features(model: nn.Module, dataset: Any) -> Tensor:
    """One row for each unaugmented sample. The model is left exactly as it was.

    Features are the output of `model.feature_extractor` if there is one, and else the input of
    the last linear layer that runs.
    """
    device = next(model.parameters()).device
    taken: list[Tensor] = []

    def tapped(name: str, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.Linear):
            module._forward_pre_hooks = module._forward_pre_hooks.copy()
            module.register_forward_pre_hook(lambda module, inputs: taken.append(inputs[0]))
        return module

    extractor = getattr(model, "feature_extractor", None)
    has_extractor = isinstance(extractor, nn.Module) and not has_many_heads(model)
    dataset = dataset.eval()
    batch_size = max(16, BATCH_VALUES // dataset[0][0].numel())
    # A generator of its own, or the loader would draw its seed from the global one.
    loader = DataLoader(dataset, batch_size, generator=torch.Generator())
    features = []
    with eval_mode(model):
        net: Any = extractor if has_extractor else twin(training_net(model), tapped)
        for x, *_, last in loader:
            taken.clear()
            inputs = (x.to(device), last.to(device)) if has_many_heads(model) else (x.to(device),)
            output = net(*inputs)
            features.append((taken[-1] if taken else output).flatten(1))
    return torch.cat(features)
