"""Adversarial training as people write it today: torchattacks in an Avalanche plugin."""

import copy
from typing import Any

import torch
import torchattacks
from avalanche.core import SupervisedPlugin
from avalanche.training.storage_policy import HerdingSelectionStrategy, ParametricBuffer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from avalanche_robust.fast.frozen import has_bf16


class Tuned(nn.Module):
    """The usual tuning by hand: channels-last, and bf16 autocast where the hardware has it."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.bf16 = has_bf16(device)
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            return self.model(x.contiguous(memory_format=torch.channels_last)).float()


def pgd(model: nn.Module, eps: float = 8 / 255) -> Any:
    return torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=7)


class PeerAdversarialTraining(SupervisedPlugin):
    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        strategy.mbatch[0] = pgd(strategy.model)(strategy.mb_x, strategy.mb_y)


class PeerTABA(SupervisedPlugin):
    """The same passes over the same numbers of rows as `TABAPlugin`, with no boundary to keep."""

    def __init__(self, classes: int, memory: ParametricBuffer | None = None) -> None:
        super().__init__()
        self.classes = classes
        self.memory = memory
        self.teacher: nn.Module | None = None

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        if self.memory is not None and len(self.memory.buffer):
            strategy.adapted_dataset = strategy.adapted_dataset.concat(self.memory.buffer)

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        x, y, tasks = strategy.mbatch
        y = one_hot(y, self.classes).float()
        if self.teacher is not None:
            first, second = torch.randint(len(x), (2, strategy.train_mb_size // 2), device=x.device)
            x, y = (torch.cat([t, (t[first] + t[second]) / 2]) for t in (x, y))
        strategy.mbatch = [pgd(strategy.model)(x, y), y, tasks]

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self.teacher is not None:
            with torch.no_grad():
                taught = (self.teacher(strategy.mb_x) / 2).softmax(dim=1)
            strategy.loss += cross_entropy(strategy.mb_output / 2, taught)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self.memory is not None:
            self.memory.post_adapt(strategy, strategy.experience)
            strategy.model.train()
        self.teacher = copy.deepcopy(strategy.model).eval()


def herding_buffer(size: int, model: nn.Module, layer: str) -> ParametricBuffer:
    return ParametricBuffer(size, "class", HerdingSelectionStrategy(model, layer))
