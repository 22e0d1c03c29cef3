"""python -m benchmarks.checks RUN"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tyro
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust import PGD, BestPlugin, MarginAttack, robust_accuracy
from avalanche_robust.attacks import margin
from avalanche_robust.bridge.attacker import Attacker
from avalanche_robust.bridge.clean_rows import CleanRowAlarm
from avalanche_robust.bridge.watchdog import Watchdog
from avalanche_robust.experiments import MODELS, ProgressBar, split_benchmark, with_head
from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.store.results import read_results
from avalanche_robust.experiments.store.saved import load_model
from avalanche_robust.metrics import judge

Parts = dict[Any, tuple[str, ...]]
IN_MEASURING: Parts = {
    judge.Judge: ("examine",),
    judge: ("is_outdone", "_had_no_slope"),
    margin: ("is_outdone",),
    margin._Search: ("square",),
}
IN_TRAINING: Parts = {
    Attacker: ("open", "has_collapsed"),
    Watchdog: ("passed", "see_loss"),
    CleanRowAlarm: ("_switch", "_enter", "_leave", "trust"),
}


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


def _report(name: str, parts: Parts, work: Callable[..., Any], *arguments: Any) -> None:
    spent: dict[str, float] = defaultdict(float)

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.process_time()
            result = function(*arguments, **options)
            spent[function.__name__] += time.process_time() - started
            return result

        return call

    with ExitStack() as stack:
        for owner, names in parts.items():
            for part in names:
                stack.enter_context(patch.object(owner, part, timed(getattr(owner, part))))
        timed(work)(*arguments)
    total = spent.pop(work.__name__)
    each = ", ".join(f"{part} {seconds:.2f}" for part, seconds in spent.items())
    print(f"{name}: {sum(spent.values()) / total:.1%} of {total:.1f} CPU seconds ({each})")


if __name__ == "__main__":
    tyro.cli(checks)
