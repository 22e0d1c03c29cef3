"""Avalanche's own normalised SplitCIFAR10, on real images. Skipped where they are absent."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from avalanche.benchmarks import SplitCIFAR10
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import ICaRL, Naive, Replay

from avalanche_robust import PGD, TABAPlugin, robust_accuracy_metrics
from avalanche_robust.bridge.resident import ResidentLoader

import toy

UNPACK = Path(__file__).parents[2] / "shared" / "data" / "unpack.py"
STD = torch.tensor([0.2023, 0.1994, 0.2010])
pytestmark = pytest.mark.skipif(not UNPACK.exists(), reason="the CIFAR images are not here")


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, UNPACK, root, "--archive"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *arguments: True)
        return SplitCIFAR10(5, shuffle=False, dataset_root=root)


class Watch(SupervisedPlugin):
    moved = torch.zeros(3)

    def before_training_iteration(self, strategy, **kwargs):
        self.clean, self.loader = strategy.mb_x, strategy.dataloader

    def after_forward(self, strategy, **kwargs):
        self.moved = self.moved.maximum((strategy.mb_x - self.clean).abs().amax(dim=(0, 2, 3)))


@pytest.mark.parametrize("kind", [Naive, Replay, pytest.param(ICaRL, marks=pytest.mark.slow)])
def test_split_cifar10_as_it_comes(benchmark, kind):
    model = toy.Net(toy.conv_features(3), torch.nn.Linear(16, 10))
    metrics = [accuracy_metrics(stream=True), robust_accuracy_metrics(PGD(), stream=True)]
    watch = Watch()
    options = toy.options(watch, TABAPlugin(PGD(steps=1), 200), metrics=metrics, train_mb_size=100)
    options["optimizer"] = torch.optim.Adam(model.parameters(), 0.003)
    if kind is ICaRL:
        memory = {"memory_size": 200, "buffer_transform": None, "fixed_memory": True}
        strategy = ICaRL(
            feature_extractor=model.body, classifier=model.classifier, **memory, **options
        )
    else:
        strategy = kind(model=model, criterion=torch.nn.CrossEntropyLoss(), **options)
    strategy.train(benchmark.train_stream[:2])
    clean, robust = strategy.eval(benchmark.test_stream[:2]).values()
    torch.testing.assert_close(watch.moved * STD, torch.full((3,), 8 / 255))
    assert clean > 0.25 and 0.1 < robust < clean
    assert isinstance(watch.loader, ResidentLoader) == (kind is not ICaRL)
