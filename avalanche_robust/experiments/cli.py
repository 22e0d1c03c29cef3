"""The `avalanche-robust` command. Subcommands import what they need, so --help is quick."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, arg

from avalanche_robust import experiments
from avalanche_robust.experiments.noise import dependencies_quiet
from avalanche_robust.experiments.protocol.config import (
    AttackName,
    Config,
    LogName,
    NormName,
    Protocol,
    preset,
)
from avalanche_robust.experiments.protocol.names import run_folder
from avalanche_robust.experiments.store.results import find_results

EXPECTED = (ValueError, OSError, FloatingPointError)
LISTS = ("--seeds", "--methods", "--attacks", "--log", "--leave-out")


@dataclass
class Run:
    """Train one method, and measure it after each stage. Run it again to go on after a stop."""

    config: Annotated[Config, arg(name="")]
    out: Path | None = None
    """By default runs/DATA-PRESET/METHOD/seed-N."""
    trust_checkpoint: bool = False
    """Open a checkpoint that was signed elsewhere, as in another container. It can run code."""
    log: tuple[LogName, ...] = ()
    """Where each stage's figures go too."""

    def execute(self) -> None:
        config = self.config
        out = self.out or run_folder(_default_folder(config), config.method, config.seed)
        _show(experiments.run(config, out, trust_checkpoint=self.trust_checkpoint, log=self.log))
        print(f"Saved in {out}")


@dataclass
class Compare:
    """Run methods by seeds, then write the report."""

    protocol: Annotated[Protocol, arg(name="")]
    methods: tuple[str, ...] = ("rcl", "taba")
    """Names or FILE.py:FUNCTION, each with any arguments: 'taba(mixed_rows=8)'."""
    seeds: tuple[int, ...] = (0,)
    out: Path | None = None
    """By default runs/DATA-PRESET."""
    workers: int | None = None
    """Runs at once on this machine; by default one for each GPU, or else for each core."""
    ray_address: str | None = None
    """Train on this Ray cluster, such as auto or HOST:6379."""
    trust_checkpoint: bool = False
    """Open checkpoints that were signed elsewhere, as in another container. They can run code."""
    log: tuple[LogName, ...] = ()
    """Where each stage's figures go too."""

    def execute(self) -> None:
        out = self.out or _default_folder(self.protocol)
        options: dict[str, Any] = vars(self) | {"out": out}
        failures = experiments.compare(**options)
        if len(failures) < len(set(self.methods)) * len(set(self.seeds)):
            Report(out).execute()
        _exit_if_any(failures)


@dataclass
class Report:
    """Write tables, figures and an HTML page for the runs in a folder."""

    folder: Positional[Path]
    rename: tuple[str, ...] = ()
    """Other labels for methods, as in 'best=Ours'."""
    leave_out: tuple[str, ...] = ()
    """Methods that the report does without."""

    def execute(self) -> None:
        pairs = [re.fullmatch(r"((?:[^(=]|\(.*?\))+)=(.+)", pair) for pair in self.rename]
        if not all(pairs):
            raise ValueError(f"--rename takes OLD=NEW, but got {self.rename}.")
        rename = {pair[1]: pair[2] for pair in pairs if pair}
        print(experiments.write_report(self.folder, rename=rename, leave_out=self.leave_out))
        print(f"The report is in {self.folder / 'report'}")


@dataclass
class Evaluate:
    """Attack the saved models of the runs in a folder, and add the figures to their results."""

    folder: Positional[Path]
    attacks: tuple[AttackName, ...] = ("autoattack",)
    samples: int | None = None
    """The size of a sample of the test set; by default the run's own limits."""
    all_stages: bool = False
    """By default only the last stage is attacked."""
    eps: float | None = None
    """Another radius than the run's."""
    norm: NormName | None = None
    """Another norm than the run's."""
    data: str | None = None
    """Where the run's data are now, if they have moved."""
    model: str | None = None
    """FILE.py:FUNCTION, if the run used a network of your own."""
    device: str = "auto"

    def execute(self) -> None:
        options = {name: value for name, value in vars(self).items() if name != "folder"}
        failures: dict[Path, BaseException] = {}
        for folder in [f.parent for f in find_results(self.folder.expanduser())] or [self.folder]:
            try:
                _show(experiments.evaluate(folder, **options))
            except EXPECTED as error:
                failures[folder] = error
        _exit_if_any(failures)


@dataclass
class Extend:
    """Teach a finished run new classes, from its saved model and memory, as a new run."""

    folder: Positional[Path]
    data: str
    """The new classes. Its test split may hold the old ones too."""
    out: Path
    stages: int = 1
    epochs: int | None = None
    """By default the run's."""
    holdout: float = 0.0
    method: str | None = None
    """FILE.py:FUNCTION, if the run used a method of your own."""
    model: str | None = None
    """FILE.py:FUNCTION, if the run used a network of your own."""
    device: str = "auto"
    trust_checkpoint: bool = False

    def execute(self) -> None:
        options = {name: value for name, value in vars(self).items() if value is not None}
        _show(experiments.extend(options.pop("folder"), **options))
        print(f"Saved in {self.out}")


@dataclass
class Export:
    """Write a run's model as a file that torch.export.load opens without this package."""

    folder: Positional[Path]
    out: Path | None = None
    """By default model.pt2 in the run's folder."""
    stage: int | None = None
    """By default the last."""
    model: str | None = None
    """FILE.py:FUNCTION, if the run used a network of your own."""

    def execute(self) -> None:
        print(f"Saved as {experiments.export(self.folder, self.out, self.stage, self.model)}")


@dataclass
class Check:
    """Compare the fast path with plain fp32 on this hardware, and print its speed-up."""

    model: str | None = None
    """By default resnet18 on a GPU, and small-cnn on a CPU."""
    device: str = "auto"
    batch_size: int = 64
    steps: int = 12

    def execute(self) -> None:
        print(result := experiments.check(**vars(self)))
        if not result.passed:
            sys.exit(1)


def main(arguments: list[str] | None = None) -> None:
    with dependencies_quiet():
        _main(arguments)


def _main(arguments: list[str] | None) -> None:
    arguments = _as_tyro_reads_them(sys.argv[1:] if arguments is None else arguments)
    try:
        # These decide the other options' defaults, so they are read first.
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--data", default="digits")
        early.add_argument("--freeze", action="store_true")
        for option in ("--preset", "--norm", "--optimizer", "--model"):
            early.add_argument(option)
        for option in ("--mem-size", "--mem-per-class"):
            early.add_argument(option, type=int)
        chosen = {k: v for k, v in vars(early.parse_known_args(arguments)[0]).items() if v}
        protocol = preset(chosen.pop("preset", None), chosen.pop("data", ""), **chosen)
        commands = (
            Annotated[Run, tyro.conf.subcommand("run", default=Run(protocol.config("taba", 0)))]
            | Annotated[Compare, tyro.conf.subcommand("compare", default=Compare(protocol))]
            | Annotated[Report, tyro.conf.subcommand("report")]
            | Annotated[Evaluate, tyro.conf.subcommand("evaluate")]
            | Annotated[Extend, tyro.conf.subcommand("extend")]
            | Annotated[Export, tyro.conf.subcommand("export")]
            | Annotated[Check, tyro.conf.subcommand("check")]
        )
        tyro.cli(commands, args=arguments, prog="avalanche-robust").execute()
    except EXPECTED as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last finished stage.")


def _show(results: dict[str, Any]) -> None:
    from avalanche_robust.experiments.report.stage_table import stage_table

    print(stage_table(results))


def _exit_if_any(failures: dict[Path, BaseException]) -> None:
    if failures:
        sys.exit("\n".join(f"error: {folder}: {error}" for folder, error in failures.items()))


def _default_folder(protocol: Protocol) -> Path:
    return Path("runs") / f"{Path(protocol.data).expanduser().resolve().stem}-{protocol.preset}"


def _as_tyro_reads_them(arguments: list[str]) -> list[str]:
    """`--eps 8/255` and `--seeds 0,1,2`, as everyone writes them."""
    result, option = [], ""
    for argument in arguments:
        if argument.startswith("--"):
            option, _, value = argument.partition("=")
            if option not in (*LISTS, "--eps") or not value:
                result.append(argument)
                continue
            result.append(option)
            argument = value
        if option == "--eps" and (match := re.fullmatch(r"(\d+\.?\d*)/([1-9]\d*)", argument)):
            argument = repr(float(match[1]) / int(match[2]))
        if option == "--class-order" and result[-1:] != [option] and argument != option:
            result[-1] += f",{argument}"
            continue
        is_list = option in LISTS and "(" not in argument and ".py:" not in argument
        result += filter(None, argument.split(",")) if is_list else [argument]
    return result
