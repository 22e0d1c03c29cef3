"""How long `best` takes to become as robust as the hand-tuned stack's replay training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from avalanche.training import Replay
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust.experiments.data import Data, load_data
from avalanche_robust.experiments.methods import Setup
from avalanche_robust.experiments.models.backbones import find_model
from avalanche_robust.experiments.protocol.benchmark import make_benchmark, sources
from avalanche_robust.experiments.protocol.config import Config, preset
from avalanche_robust.metrics.standalone import robust_accuracy
from benchmarks import peers
from benchmarks.timing import OURS, TUNED, Row, seconds


def to_accuracy(source: str, name: str, epochs: int, device: torch.device) -> Iterator[Row]:
    """Whole runs of `best`, each an epoch longer than the last, until one is as robust."""
    data = load_data(source)
    config = preset(name, source, epochs=epochs).config("best").for_data(data)
    theirs, goal = _trained(_tuned_replay, config, data, device)
    for length in range(1, epochs + 1):
        ours, robust = _trained(_best, replace(config, epochs=length), data, device)
        yield Row(
            f"Training, with epochs a stage: `best` {length}, PGD-7 replay {epochs}",
            {OURS: ours, TUNED: theirs},
            f"{robust:.2%} robust; replay {goal:.2%}",
        )
        if robust >= goal:
            return


def _best(setup: Setup) -> Any:
    return setup.method("best")


def _tuned_replay(setup: Setup) -> Any:
    model, attacks = peers.Tuned(setup.model(), setup.device), peers.PeerAdversarialTraining()
    return setup.strategy(Replay, attacks, model=model, mem_size=setup.mem_size)


def _trained(
    build: Callable[[Setup], Any], config: Config, data: Data, device: torch.device
) -> tuple[float, float]:
    """The seconds that all stages take, and the last model's accuracy under MarginAttack."""
    torch.manual_seed(0)
    shape, benchmark = tuple(data.x_train.shape[1:]), make_benchmark(config, *sources(data))
    features = find_model(config.model)(shape)
    strategy = build(Setup(config, features, shape, len(data.class_names), device))
    elapsed = seconds(lambda: strategy.train(benchmark.train_stream))
    model = strategy.model.model if isinstance(strategy.model, peers.Tuned) else strategy.model
    return elapsed, robust_accuracy(model, [(convert_image_dtype(data.x_test), data.y_test)])
