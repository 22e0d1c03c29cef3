"""The `avalanche-robust` command."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Positional, arg

from avalanche_robust.experiments.comparison import compare, run_folder
from avalanche_robust.experiments.config import AttackName, Config, Protocol, preset
from avalanche_robust.experiments.report import write_report
from avalanche_robust.experiments.runner import run
from avalanche_robust.experiments.saved import evaluate
from avalanche_robust.experiments.speed.command import Speed
from avalanche_robust.experiments.table import stage_table


@dataclass
class Run:
    """Train one method, and measure it after each stage. Run it again to go on after a stop."""

    config: Annotated[Config, arg(name="")]
    out: Path | None = None
    """By default runs/DATA-PRESET/METHOD/seed-N."""

    def execute(self) -> None:
        config = self.config
        out = self.out or run_folder(_default_folder(config), config.method, config.seed)
        print(stage_table(run(config, out)), f"Saved in {out}", sep="\n")


@dataclass
class Compare:
    """Run methods by seeds, then write the report."""

    protocol: Annotated[Protocol, arg(name="")]
    methods: tuple[str, ...] = ("rcl", "taba")
    seeds: tuple[int, ...] = (0,)
    out: Path | None = None
    """By default runs/DATA-PRESET."""
    workers: int | None = None
    """Runs at once on this machine; by default one for each GPU, or else for each core."""
    ray_address: str | None = None
    """Train on this Ray cluster, such as auto or HOST:6379."""

    def execute(self) -> None:
        out = self.out or _default_folder(self.protocol)
        failures = compare(
            self.protocol,
            self.methods,
            self.seeds,
            out,
            workers=self.workers,
            ray_address=self.ray_address,
        )
        if len(failures) < len(set(self.methods)) * len(set(self.seeds)):
            Report(out).execute()
        if failures:
            sys.exit("\n".join(f"error: {folder}: {error}" for folder, error in failures.items()))


@dataclass
class Report:
    """Write tables, figures and an HTML page for the runs in a folder."""

    folder: Positional[Path]

    def execute(self) -> None:
        print(write_report(self.folder), f"The report is in {self.folder / 'report'}", sep="\n")


@dataclass
class Evaluate:
    """Attack the saved models of the runs in a folder, and add the figures to their results."""

    folder: Positional[Path]
    attacks: tuple[AttackName, ...] = ("autoattack",)
    samples: int | None = None
    """The size of a class-balanced sample; by default the run's own limits."""
    all_stages: bool = False
    """By default only the last stage is attacked."""
    data: str | None = None
    """Where the run's data are now, if they have moved."""
    model: str | None = None
    """FILE.py:FUNCTION, if the run used a network of your own."""
    device: str = "auto"

    def execute(self) -> None:
        options = {name: value for name, value in vars(self).items() if name != "folder"}
        folders = [file.parent for file in sorted(self.folder.rglob("results.json"))]
        for folder in folders or [self.folder]:
            print(stage_table(evaluate(folder, **options)))


def main(arguments: list[str] | None = None) -> None:
    arguments = _with_decimal_eps(sys.argv[1:] if arguments is None else arguments)
    try:
        # The preset decides the other options' defaults, so it is read first.
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--preset")
        early.add_argument("--data", default="digits")
        chosen = early.parse_known_args(arguments)[0]
        protocol = preset(chosen.preset, chosen.data)
        commands = (
            Annotated[Run, tyro.conf.subcommand("run", default=Run(protocol.config("taba", 0)))]
            | Annotated[Compare, tyro.conf.subcommand("compare", default=Compare(protocol))]
            | Annotated[Report, tyro.conf.subcommand("report")]
            | Annotated[Evaluate, tyro.conf.subcommand("evaluate")]
            | Annotated[Speed, tyro.conf.subcommand("speed")]
        )
        tyro.cli(commands, args=arguments, prog="avalanche-robust").execute()
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last finished stage.")


def _default_folder(protocol: Protocol) -> Path:
    return Path("runs") / f"{Path(protocol.data).resolve().stem}-{protocol.preset}"


def _with_decimal_eps(arguments: list[str]) -> list[str]:
    """`--eps 8/255`, as everyone writes it."""
    text = "\0".join(arguments)
    fraction = r"(?<=--eps[\0=])(\d+\.?\d*)/([1-9]\d*)"
    text = re.sub(fraction, lambda match: repr(float(match[1]) / int(match[2])), text)
    return text.split("\0") if arguments else []
