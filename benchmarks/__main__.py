"""python -m benchmarks"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import tyro

from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.protocol.devices import environment, pick_device
from avalanche_robust.experiments.store.results import read_results
from avalanche_robust.experiments.store.saved import load_model
from benchmarks import measuring, scaling, start_up, to_accuracy, training, whole_run
from benchmarks.timing import HEADER, Row

Part = Literal[
    "resnet",
    "other-nets",
    "small-nets",
    "pgd",
    "herding",
    "scaling",
    "start-up",
    "whole-run",
    "to-accuracy",
    "trained-pgd",
    "margin",
    "autoattack",
]


@dataclass
class Speed:
    """Time each path beside Avalanche with torchattacks, plain and tuned, as a Markdown table."""

    run: Path | None = None
    """A finished run at eps 8/255, whose model and data serve the last three parts."""
    data: str | None = None
    """For whole-run and to-accuracy."""
    preset: str = "cpu"
    """Of those two."""
    only: tuple[Part, ...] = ()
    """By default every part that can run."""
    rounds: int = 2
    autoattack_samples: int = 250
    epochs: int = 2
    """Of those two, in each stage."""
    device: str = "auto"

    def execute(self) -> None:
        parts = self._parts()
        if missing := set(self.only) - set(parts):
            raise ValueError(f"{' and '.join(sorted(missing))} cannot run without --run or --data.")
        logging.disable(logging.WARNING)
        facts = environment(pick_device(self.device))
        print(facts["hardware"], facts["versions"], "", HEADER, sep="\n")
        for name in self.only or [part for part in get_args(Part) if part in parts]:
            for row in parts[name]():
                print(row.line(), flush=True)

    def _parts(self) -> dict[str, Callable[[], Iterator[Row]]]:
        device = pick_device(self.device)
        on_random_data = {
            "resnet": training.resnet,
            "other-nets": training.other_nets,
            "small-nets": training.small_nets,
            "pgd": measuring.untrained_pgd,
            "herding": measuring.herding,
            "scaling": scaling.scaling,
            "start-up": start_up.start_up,
        }
        parts: dict = {k: partial(part, device, self.rounds) for k, part in on_random_data.items()}
        if self.data is not None:
            options = self.data, self.preset, self.epochs, device
            parts["whole-run"] = partial(whole_run.whole_run, *options)
            parts["to-accuracy"] = partial(to_accuracy.to_accuracy, *options)
        if self.run is not None:
            source = read_results(self.run / "results.json")["config"]["data"]
            trained = measuring.TrainedModel(
                load_model(self.run), load_data(source), self.autoattack_samples, device
            )
            parts["trained-pgd"] = partial(trained.pgd, self.rounds)
            parts["margin"] = partial(trained.beside_pyautoattack, MarginAttack())
            parts["autoattack"] = partial(trained.beside_pyautoattack, AutoAttack())
        return parts


if __name__ == "__main__":
    tyro.cli(Speed, prog="python -m benchmarks").execute()
