"""Compare TABA with Avalanche's baselines, and with a method of your own, from Python."""

import argparse
from pathlib import Path

from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin

from avalanche_robust import TRADES
from avalanche_robust.experiments import Setup, compare, preset, write_report


def replay_trades(setup: Setup) -> Naive:
    """A method is a function from a Setup to an Avalanche strategy."""
    replay = ReplayPlugin(setup.mem_size, storage_policy=setup.buffer())
    return setup.strategy(Naive, replay, setup.adversarial_training(objective=TRADES()))


if __name__ == "__main__":  # the runs train in processes of their own, which import this file
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/baselines"))
    arguments = parser.parse_args()

    methods = ["replay", "replay+at", "taba", replay_trades]
    protocol = preset(data=arguments.data, epochs=arguments.epochs)
    failures = compare(protocol, methods, seeds=[0], out=arguments.out)
    print(write_report(arguments.out))
    raise SystemExit(bool(failures))
