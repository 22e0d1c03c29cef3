"""The experiment harness behind the `avalanche-robust` command."""

from avalanche_robust.experiments.benchmark import split_benchmark
from avalanche_robust.experiments.comparison import compare
from avalanche_robust.experiments.config import preset
from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.methods import Setup
from avalanche_robust.experiments.report import write_report
from avalanche_robust.experiments.runner import run
from avalanche_robust.experiments.saved import evaluate, load_model

__all__ = [
    "Setup",
    "compare",
    "evaluate",
    "load_data",
    "load_model",
    "preset",
    "run",
    "split_benchmark",
    "write_report",
]
