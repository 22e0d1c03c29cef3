"""A run's figures in TensorBoard or Weights & Biases, stage by stage."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, get_args

from avalanche_robust.experiments.protocol.config import LogName


def check_logs(names: Sequence[str]) -> None:
    if unknown := set([names] if isinstance(names, str) else names) - set(get_args(LogName)):
        raise ValueError(f"There is no log {min(unknown)!r}; choose from {get_args(LogName)}.")


@contextmanager
def logbook(
    names: Sequence[str], folder: Path, results: dict[str, Any]
) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    """Gives a function that logs a stage's entry. TensorBoard's files go into the run's folder."""
    writers: list[Callable[[dict[str, float], int], Any]] = []
    with ExitStack() as stack:
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard")))

            def to_board(figures: dict[str, float], stage: int) -> None:
                for name, value in figures.items():
                    board.add_scalar(name, value, stage)
                board.flush()

            writers.append(to_board)
        if "wandb" in names:
            import wandb

            config = results["config"]
            identity = f"{folder.resolve()} {results['data']['fingerprint']} {config}"
            tracked = wandb.init(
                id=hashlib.sha256(identity.encode()).hexdigest()[:16],
                name=f"{config['method']}, seed {config['seed']}",
                config=config,
                dir=folder,
                resume="allow",
                reinit="create_new",  # a comparison logs several runs at once
            )
            writers.append(stack.enter_context(tracked).log)

        def log(stage: int, entry: dict[str, Any]) -> None:
            figures = {name: entry[name] for name in ("clean", "classes_seen", "train_seconds")}
            figures |= {f"robust/{attack}": value for attack, value in entry["robust"].items()}
            for write in writers:
                write(figures, stage)

        yield log
