"""What a method is handed, and builds its strategy from."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from avalanche.models import NCMClassifier
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.experiments.models import Shape, with_head
from avalanche_robust.experiments.models.backbones import Frozen
from avalanche_robust.experiments.protocol.config import METHOD_OPTIONS, Config, with_defaults
from avalanche_robust.experiments.schedule import OneCyclePlugin, ProgressBar
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.averaging import WeightAveragingPlugin
from avalanche_robust.plugins.best import BestPlugin
from avalanche_robust.plugins.buffer import HerdingBuffer
from avalanche_robust.plugins.compressed import CompressedBuffer
from avalanche_robust.plugins.distillation import CLEAN_TEACHER_WEIGHT
from avalanche_robust.plugins.means import ClassMeansPlugin
from avalanche_robust.plugins.memory import MemoryPlugin
from avalanche_robust.plugins.objectives import MART, TRADES
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.taba import TABAPlugin


@dataclass(frozen=True)
class Setup:
    """A run's options, and helpers that build with them. Keywords override any of their choices.

    Attributes:
        config: The run's options.
        features: The network without its head.
        shape: Of one image: channels, height, width.
        classes: How many the whole run has.
        device: Where it trains.
    """

    config: Config
    features: nn.Module
    shape: Shape
    classes: int
    device: torch.device
    plugins: tuple[Any, ...] = ()
    used: dict[str, Any] = field(default_factory=dict)  # the helpers' choices, for results.json

    @property
    def mem_size(self) -> int:
        return self.config.mem_size or 0

    @property
    def binary_lr_factor(self) -> float:
        """A binary loss is a mean over the classes, so its gradient shrinks with their number."""
        return 0.4 * self.classes if self.config.optimizer == "sgd" else 1

    @property
    def has_special_memory(self) -> bool:
        return bool(self.config.mem_per_class or self.config.mem_codec)

    def require_memory(self, compressed: bool = True) -> None:
        """For a method that has no meaning without one, or cannot use a compressed one."""
        if not self.mem_size:
            raise ValueError(f"{self.config.method} has no meaning without a memory.")
        if self.config.mem_codec and not compressed:
            raise ValueError(
                f"{self.config.method} has a memory of its own, and cannot compress it."
            )

    def method(self, name: str, *plugins: Any, **arguments: Any) -> Any:
        """The strategy of a built-in method, with these plugins added and nothing else changed."""
        from avalanche_robust.experiments.methods.spec import built_in

        return built_in(name, arguments).build(replace(self, plugins=(*self.plugins, *plugins)))

    def with_options(self, **options: Any) -> Setup:
        """The same setup with other values for some of the run's training options."""
        if unknown := options.keys() - set(METHOD_OPTIONS):
            raise ValueError(f"A method may set {', '.join(METHOD_OPTIONS)}; not {min(unknown)}.")
        config = replace(self.config, **with_defaults(options, self.config))
        return replace(self, config=config.resolved(0, self.classes))

    def model(self, nearest_mean: bool = False, masked: bool = True) -> Any:
        """The network with a head, unless the run's `head` names another.

        The strategy must train this model, and predict with it.

        Args:
            nearest_mean: It trains a linear head, and predicts by the nearest class mean.
            masked: Classes stay out of the softmax until they arrive.
        """
        head = self.config.head or ("nearest-mean" if nearest_mean else "linear")
        if head == "nearest-mean" and 0 < self.mem_size < self.classes:
            raise ValueError(
                f"{self.config.method} predicts by the mean of each class's exemplars, but a "
                f"memory of {self.mem_size} cannot hold one of each of {self.classes} classes."
            )
        features = Frozen(self.features) if self.config.freeze else self.features
        self.used["head"] = head
        by_means = head == "nearest-mean"
        model = with_head(
            features, self.shape, self.classes, by_means and nearest_mean, masked, head == "cosine"
        )
        if by_means and not nearest_mean:
            # Only the saved model predicts with it: DER and EWC need the logits in eval mode too.
            model.eval_classifier = NCMClassifier()
        return model

    def options(
        self,
        model: nn.Module,
        *plugins: Any,
        lr_factor: float = 1,
        cycle: bool | None = None,
        **changes: Any,
    ) -> dict[str, Any]:
        """The arguments of any strategy: optimizer, schedule, batch size, epochs and device.

        Args:
            model: What the optimizer trains.
            plugins: The strategy's.
            lr_factor: Scales the rate, and divides the weight decay so that its pull stays.
            cycle: Whether the rate rises and falls in each stage. By default it does, unless a
                `BestPlugin` averages the weights, which pays only at a rate that stays up.
            changes: `lr`, `weight_decay`, or any argument of the strategy.
        """
        config = self.config
        lr = changes.pop("lr", config.lr * lr_factor)
        decay = changes.pop("weight_decay", config.weight_decay / lr_factor)
        kind: Any = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
        kind = torch.optim.AdamW if config.optimizer == "adamw" else kind
        optimizer = changes.pop("optimizer", None) or kind(
            model.parameters(), lr, weight_decay=decay
        )
        listed = [*self.plugins, *plugins]
        if hasattr(model, "eval_classifier"):
            listed.append(ClassMeansPlugin())
        peaks = [group["lr"] for group in optimizer.param_groups]
        schedule = OneCyclePlugin(peaks[0] if len(peaks) == 1 else peaks)
        if cycle is None:
            recipes = (plugin for plugin in listed if isinstance(plugin, BestPlugin))
            cycle = not any(find_plugins(recipe, WeightAveragingPlugin) for recipe in recipes)
        sizes = {"train_mb_size": config.batch_size, "train_epochs": config.epochs}
        self._note(lr=schedule.peak, weight_decay=optimizer.defaults.get("weight_decay"))
        self._note(optimizer=type(optimizer).__name__, cycle=cycle, **sizes | changes)
        return {
            "optimizer": optimizer,
            **sizes,
            "eval_mb_size": 256,
            "device": self.device,
            "plugins": [*listed, schedule] if cycle else listed,
            "evaluator": EvaluationPlugin(loggers=[ProgressBar()]),
        } | changes

    def strategy(self, kind: type, *plugins: Any, model: Any = None, **changes: Any) -> Any:
        """A strategy of this kind with these plugins, and the arguments of `options`."""
        model = self.model() if model is None else model
        options = self.options(model, *plugins, **changes)
        return kind(**{"model": model, "criterion": nn.CrossEntropyLoss()} | options)

    def buffer(self, **changes: Any) -> HerdingBuffer:
        """The run's memory as an Avalanche buffer: herded, and growing or compressed if asked."""
        each = self.config.mem_per_class
        options: dict[str, Any] = {"max_size": each or self.mem_size, "per_class": bool(each)}
        return (CompressedBuffer if self.config.mem_codec else HerdingBuffer)(**options | changes)

    def memory(self, **changes: Any) -> MemoryPlugin:
        """A plugin that replays `buffer(**changes)` with each stage's data."""
        return MemoryPlugin(self.buffer(**changes))

    def adversarial_training(self, **changes: Any) -> AdversarialTrainingPlugin:
        """`AdversarialTrainingPlugin` with the run's attack."""
        return AdversarialTrainingPlugin(**self._plugin_options(changes))

    def taba(self, **changes: Any) -> TABAPlugin:
        """`TABAPlugin` with the run's attack, memory and weights."""
        names = ("mixed_rows", "mix_weight", "distillation_weight", "mem_size")
        options = {name: getattr(self.config, name) or 0 for name in names}
        return self._with_buffer(TABAPlugin(**self._plugin_options(options | changes)), changes)

    def best(self, **changes: Any) -> BestPlugin:
        """`BestPlugin` as the method `best` has it."""
        config = self.config
        weight = CLEAN_TEACHER_WEIGHT * config.distillation_weight
        options: dict[str, Any] = {
            "attack": AdaptivePGD(
                config.eps, min(2, config.attack_steps), config.attack_steps, config.norm
            ),
            "mem_size": self.mem_size,
            "distillation_weight": weight,
            "feature_weight": weight,
        }
        return self._with_buffer(BestPlugin(**self._plugin_options(options | changes)), changes)

    def _with_buffer(self, plugin: Any, changes: dict[str, Any]) -> Any:
        """In place of its default one, so that a strategy's own memory may still replace it."""
        if self.has_special_memory and not changes.keys() & {"mem_size", "storage_policy"}:
            find_plugins(plugin, MemoryPlugin)[0].storage_policy = self.buffer()
        return plugin

    def _plugin_options(self, options: dict[str, Any]) -> dict[str, Any]:
        shared = {"attack": self.config.training_attack(), "fast": self.config.fast}
        if self.config.objective:
            shared["objective"] = {"trades": TRADES, "mart": MART}[self.config.objective]()
        return self._note(**shared | options)

    def _note(self, **options: Any) -> dict[str, Any]:
        self.used.update(options)
        return options
