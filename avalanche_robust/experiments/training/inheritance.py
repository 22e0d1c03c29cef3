"""What a finished run hands on to one that extends it: its model and its memory."""

from dataclasses import dataclass
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust.bridge.traits import stored_samples
from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.models.weights import Weights, load_into


@dataclass(frozen=True)
class Inheritance:
    weights: Weights
    memory: dict[str, Tensor]  # "x" and "y", with the data's labels
    record: dict[str, Any]  # for results.json

    @property
    def classes(self) -> list[int]:
        return list(self.weights["classes"])

    def samples(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The memory. Without one, a blank image for each class makes the old classes known."""
        if len(self.memory["y"]):
            return convert_image_dtype(self.memory["x"], like.dtype), self.memory["y"]
        return like.new_zeros(len(self.classes), *like.shape[1:]), torch.tensor(self.classes)


def memory_of(strategy: Any, classes: list[int], data: Data) -> dict[str, Tensor]:
    """The exemplars that a strategy holds, as the data have their images and labels."""
    stores = stored_samples(strategy)
    batches = [batch[:2] for store in stores for batch in DataLoader(store.eval(), 1024)]
    if not batches:
        return {"x": data.x_train[:0].clone(), "y": data.y_train[:0].clone()}
    x, y = (torch.cat(field).cpu() for field in zip(*batches, strict=True))
    x = (x * 255).round().byte() if data.x_train.dtype == torch.uint8 else x
    return {"x": x, "y": torch.tensor(classes)[y]}


def inherit(strategy: Any, experience: Any, weights: Weights) -> None:
    """Make any strategy as if it had learnt these weights from `experience`, the old memory.

    It takes one pass over it with the weights held, and fills its memory and teacher as ever.
    """

    class Hold(SupervisedPlugin):
        def hold(self, strategy: Any, **kwargs: Any) -> None:
            load_into(strategy.model, weights)

        before_training_exp = after_training_iteration = after_training_epoch = hold
        after_training_exp = hold

    epochs, strategy.train_epochs = strategy.train_epochs, min(1, strategy.train_epochs)
    strategy.plugins.insert(0, Hold())
    strategy.train(experience, pin_memory=False)
    load_into(strategy.model, weights)
    strategy.train_epochs = epochs
    del strategy.plugins[0]
