"""python -m benchmarks.checks RUN"""

import cProfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust import PGD, BestPlugin, MarginAttack, robust_accuracy
from avalanche_robust.attacks.blackbox import is_outdone
from avalanche_robust.bridge.attacker import Attacker
from avalanche_robust.bridge.clean_rows import CleanRowAlarm
from avalanche_robust.bridge.watchdog import Watchdog
from avalanche_robust.experiments import MODELS, ProgressBar, split_benchmark, with_head
from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.store.results import read_results
from avalanche_robust.experiments.store.saved import load_model
from avalanche_robust.metrics.judge import Judge, _had_no_slope

IN_MEASURING = Judge.examine, is_outdone, _had_no_slope
IN_TRAINING = (
    Attacker.open,
    Attacker.has_collapsed,
    Watchdog.passed,
    Watchdog.see_loss,
    CleanRowAlarm._switch,
    CleanRowAlarm._enter,
    CleanRowAlarm._leave,
    CleanRowAlarm.trust,
)


def checks(run: Path, /) -> None:
    """The checks' share of measuring a run's model, and of a stage of `best` with the small net."""
    source, model = read_results(run / "results.json")["config"]["data"], load_model(run)
    data = load_data(source)
    x, y = convert_image_dtype(data.x_test), data.y_test
    batches = list(zip(x.split(256), y.split(256), strict=True))
    for attack in (MarginAttack(), PGD()):
        _report(attack.name, IN_MEASURING, robust_accuracy, model, batches, attack)

    benchmark, shape = split_benchmark(source, 5), tuple(x.shape[1:])
    net = with_head(MODELS["small-cnn"](shape), shape, benchmark.n_classes, nearest_mean=False)
    strategy = Naive(
        model=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.05, 0.9),
        train_mb_size=64,
        train_epochs=12,
        plugins=[BestPlugin()],
        evaluator=EvaluationPlugin(loggers=[ProgressBar(shown=False)]),
    )
    _report("Training", IN_TRAINING, strategy.train, benchmark.train_stream[0])


def _report(name: str, parts: tuple, work: Callable[..., Any], *arguments: Any) -> None:
    profile, started = cProfile.Profile(time.process_time, builtins=False), time.process_time()
    profile.runcall(work, *arguments)
    total, names = time.process_time() - started, {part.__code__: part.__name__ for part in parts}
    spent = {names[e.code]: e.totaltime for e in profile.getstats() if e.code in names}
    each = ", ".join(f"{part} {seconds:.2f}" for part, seconds in spent.items())
    print(f"{name}: {sum(spent.values()) / total:.1%} of {total:.1f} CPU seconds ({each})")


if __name__ == "__main__":
    tyro.cli(checks)
