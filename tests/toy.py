"""A few digits as Avalanche benchmarks, and small models for them."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import BaseModel, MultiHeadClassifier, MultiTaskModule
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms import Normalize

from avalanche_robust.experiments import preset

MEAN, STD = 0.3, 0.4
NORMALIZE = Normalize([MEAN], [STD])
CLASSES = 6
RELEASED = Path(__file__).parent / "released"
script = torch.jit._script.script  # torch.jit.script, for users whose torch is older than 2.16


@cache
def digits(per_class=16, skip=0, classes=CLASSES):
    """Pixels on a grid of sixteenths, and labels."""
    data = load_digits()
    x, y = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    rows = torch.cat([(y == c).nonzero().flatten()[skip:][:per_class] for c in range(classes)])
    return x[rows], y[rows]


def dataset(x, y):
    data = TensorDataset(x, y)
    data.targets = y.tolist()
    return data


def splits(per_class=16, change=lambda x: x):
    pairs = digits(per_class), digits(10, skip=100)
    return [dataset(change(x), y) for x, y in pairs]


def benchmark(per_class=16, transform=NORMALIZE, change=lambda x: x, stages=3, **options):
    options = {"task_labels": False, "shuffle": False, "train_transform": transform} | options
    return nc_benchmark(*splits(per_class, change), stages, eval_transform=transform, **options)


def conv_features(channels=1):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(72, 16),
        nn.Tanh(),
    )


class Net(nn.Module, BaseModel):
    def __init__(self, body=None, classifier=None):
        super().__init__()
        self.body = body or conv_features()
        self.classifier = classifier or nn.Linear(16, CLASSES)

    def get_features(self, x):
        return self.body(x)

    def forward(self, x):
        return self.classifier(self.body(x))


class MultiHeadNet(MultiTaskModule):
    def __init__(self, body=None):
        super().__init__()
        self.body = body or conv_features()
        self.classifier = MultiHeadClassifier(16)

    def forward(self, x, task_labels):
        return self.classifier(self.body(x), task_labels)


def options(*plugins, metrics=(), loggers=(), **changes):
    return {
        "train_mb_size": 8,
        "train_epochs": 2,
        "eval_mb_size": 32,
        "plugins": list(plugins),
        "evaluator": EvaluationPlugin(*metrics, loggers=list(loggers)),
    } | changes


def strategy(*plugins, kind=Naive, model=None, lr=0.05, **changes):
    model = Net() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr)
    changes = {"criterion": nn.CrossEntropyLoss()} | changes
    return kind(model=model, optimizer=optimizer, **options(*plugins, **changes))


def trained(*plugins, stream=None, **changes):
    learner = strategy(*plugins, **changes)
    for experience in benchmark().train_stream if stream is None else stream:
        learner.train(experience)
    return learner


def weights(model):
    return torch.cat([t.detach().flatten().float() for t in model.state_dict().values()])


def protocol(folder, **changes):
    """Three short stages of the digits, which are saved in `folder`."""
    (x, y), (x_test, y_test) = digits(12), digits(6, skip=100)
    np.savez(folder / "toy.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    sizes = {"stages": 3, "epochs": 2, "batch_size": 8, "mem_size": 18, "mixed_rows": 4}
    attacks = {"eps": 0.05, "attack_steps": 1, "attacks": ("pgd",), "augment": "crop"}
    return preset("cpu", str(folder / "toy.npz"), **sizes | attacks | changes)
