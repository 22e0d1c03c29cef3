"""The methods by name. Each is a function from a `Setup` to an Avalanche strategy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from avalanche.training import supervised as avalanche
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torchvision.transforms import Compose

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.experiments.benchmark import augmentation
from avalanche_robust.experiments.boundary_exemplars import BoundaryExemplarBuffer
from avalanche_robust.experiments.config import Config
from avalanche_robust.experiments.models import Shape, with_head
from avalanche_robust.experiments.schedule import OneCyclePlugin, ProgressBar
from avalanche_robust.experiments.user_code import look_up
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.best import BestPlugin
from avalanche_robust.plugins.buffer import HerdingBuffer
from avalanche_robust.plugins.distillation import CLEAN_TEACHER_WEIGHT
from avalanche_robust.plugins.flair import FLAIRPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.taba import TABAPlugin

BEST_LR_FACTOR = 3


@dataclass(frozen=True)
class Setup:
    """What a method is handed: the run's options, and the parts that all methods share."""

    config: Config
    features: nn.Module
    shape: Shape
    classes: int
    device: torch.device
    plugins: tuple[Any, ...] = ()

    @property
    def mem_size(self) -> int:
        return self.config.mem_size or 0

    @property
    def binary_lr_factor(self) -> float:
        """A binary loss is a mean over the classes, so its gradient shrinks with their number."""
        return 0.4 * self.classes

    def model(self, nearest_mean: bool = False, masked: bool = True) -> Any:
        return with_head(self.features, self.shape, self.classes, nearest_mean, masked)

    def options(self, model: nn.Module, *plugins: Any, lr_factor: float = 1) -> dict[str, Any]:
        """The arguments of any strategy: optimizer, schedule, batch size, epochs and device.

        `lr_factor` scales the rate, and divides the weight decay so that its pull stays the same.
        """
        config = self.config
        lr, decay = config.lr * lr_factor, config.weight_decay / lr_factor
        return {
            "optimizer": torch.optim.SGD(
                model.parameters(), lr, momentum=0.9, nesterov=True, weight_decay=decay
            ),
            "train_mb_size": config.batch_size,
            "eval_mb_size": 256,
            "train_epochs": config.epochs,
            "device": self.device,
            "plugins": [*self.plugins, *plugins, OneCyclePlugin(lr)],
            "evaluator": EvaluationPlugin(loggers=[ProgressBar()]),
        }

    def strategy(self, kind: type, *plugins: Any, model: Any = None, **own: Any) -> Any:
        """An Avalanche strategy of this kind with these plugins; `own` are its own arguments."""
        model = self.model() if model is None else model
        options = self.options(model, *plugins)
        return kind(model=model, criterion=nn.CrossEntropyLoss(), **options, **own)

    def adversarial_training(self) -> AdversarialTrainingPlugin:
        return AdversarialTrainingPlugin(self.config.training_attack(), fast=self.config.fast)

    def taba(self, **changes: Any) -> TABAPlugin:
        names = ("mixed_rows", "mix_weight", "distillation_weight", "fast")
        options = {name: getattr(self.config, name) for name in names} | changes
        return TABAPlugin(self.config.training_attack(), self.mem_size, **options)

    def best(self, **changes: Any) -> BestPlugin:
        config = self.config
        attack = AdaptivePGD(config.eps, min(2, config.attack_steps), longest=config.attack_steps)
        weight = CLEAN_TEACHER_WEIGHT * config.distillation_weight
        options: dict[str, Any] = {
            "attack": attack,
            "mem_size": self.mem_size,
            "distillation_weight": weight,
            "feature_weight": weight,
            "average": False,  # a rate that falls to zero leaves no noise to average away
            "fast": config.fast,
        }
        return BestPlugin(**options | changes)


Method = Callable[[Setup], Any]


def from_the_paper(setup: Setup, **changes: Any) -> Any:
    return setup.strategy(
        avalanche.Naive, setup.taba(**changes), model=setup.model(nearest_mean=True)
    )


def best(setup: Setup, **changes: Any) -> Any:
    hotter = replace(setup, config=replace(setup.config, lr=BEST_LR_FACTOR * setup.config.lr))
    return hotter.strategy(avalanche.Naive, setup.best(**changes))


def boundary_exemplar(setup: Setup) -> Any:
    config = setup.config
    memory = BoundaryExemplarBuffer(setup.mem_size, config.training_attack(), fast=config.fast)
    return from_the_paper(setup, mixed_rows=0, storage_policy=memory)


def flair(setup: Setup) -> Any:
    model = setup.model(nearest_mean=True)
    parts = setup.adversarial_training(), MemoryPlugin(HerdingBuffer(setup.mem_size)), FLAIRPlugin()
    options = setup.options(model, *parts, lr_factor=setup.binary_lr_factor)
    return avalanche.Naive(model=model, criterion=_no_loss, **options)


def joint(setup: Setup) -> Any:
    return setup.strategy(avalanche.Naive, setup.adversarial_training())


def icarl(setup: Setup) -> Any:
    model = setup.model(masked=False)  # its binary loss trains the unseen classes' outputs too
    return avalanche.ICaRL(
        feature_extractor=model.feature_extractor,
        classifier=model.classifier,
        memory_size=setup.mem_size,
        fixed_memory=True,
        buffer_transform=Compose(augmentation(setup.config, setup.shape)),
        **setup.options(model, lr_factor=setup.binary_lr_factor),
    )


def agem(setup: Setup) -> Any:
    each, batch = setup.mem_size // setup.config.stages, setup.config.batch_size
    return setup.strategy(avalanche.AGEM, patterns_per_exp=each, sample_size=batch)


def with_memory(kind: type, setup: Setup) -> Any:
    return setup.strategy(kind, mem_size=setup.mem_size)


def der(setup: Setup) -> Any:
    # It regresses on stored logits, which must not be masks.
    return with_replay_batches(avalanche.DER, setup, model=setup.model(masked=False))


def with_replay_batches(kind: type, setup: Setup, **own: Any) -> Any:
    rows = min(setup.config.batch_size, setup.mem_size)  # with more, these would never replay
    return setup.strategy(kind, mem_size=setup.mem_size, batch_size_mem=rows, **own)


def without_memory(kind: type, setup: Setup, **own: Any) -> Any:
    return setup.strategy(kind, **own)


def combined(method: Method, make_plugin: Callable[[Setup], Any], setup: Setup) -> Any:
    return method(replace(setup, plugins=(make_plugin(setup),)))


def _no_loss(logits: Tensor, y: Tensor) -> Tensor:
    return logits.new_zeros(())


AVALANCHE: dict[str, Method] = {
    "naive": partial(without_memory, avalanche.Naive),
    "replay": partial(with_memory, avalanche.Replay),
    "ewc": partial(without_memory, avalanche.EWC, ewc_lambda=100.0),
    "lwf": partial(without_memory, avalanche.LwF, alpha=1.0, temperature=2.0),
    "gdumb": partial(with_memory, avalanche.GDumb),
    "agem": agem,
    "der": der,
    "er_ace": partial(with_replay_batches, avalanche.ER_ACE),
    "icarl": icarl,
}
SUFFIXES = {"at": Setup.adversarial_training, "taba": Setup.taba, "best": Setup.best}

METHODS: dict[str, Method] = {
    "rcl": partial(from_the_paper, mixed_rows=0),
    "boundary-exemplar": boundary_exemplar,
    "mixup": partial(from_the_paper, boundary_only=False, task_aware=False, lam_range=(0, 1)),
    "mixup-boundary": partial(from_the_paper, task_aware=False, lam_range=(0, 1)),
    "mixup-task-aware": partial(from_the_paper, lam_range=(0, 1)),
    "taba": from_the_paper,
    "best": best,
    "flair": flair,
    "joint": joint,
    **AVALANCHE,
    **{
        f"{name}+{suffix}": partial(combined, method, make_plugin)
        for name, method in AVALANCHE.items()
        for suffix, make_plugin in SUFFIXES.items()
    },
}


def find_method(spec: str) -> Method:
    return look_up(spec, METHODS, "method")
