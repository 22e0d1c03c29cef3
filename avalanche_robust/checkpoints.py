"""Saving a whole strategy between experiences, and going on from there."""

import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avalanche_robust.bridge import pickling
from avalanche_robust.files import write_atomically

HEADER = b"avalanche-robust checkpoint 1\n"


def save_checkpoint(strategy: Any, path: Path | str) -> None:
    """Save a strategy with its model, plugins and metrics, and the global random state.

    Call it between experiences. If it fails, the file that was there stays as it is.
    """
    if strategy.is_training and strategy.experience is not None:
        raise ValueError("A checkpoint is saved between experiences: call this after train().")
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    state["cpu"] = torch.get_rng_state().numpy()
    if (device := strategy.device).type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    content = pickle.dumps((str(device), state, pickling.dumps(strategy, [])))
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, HEADER + content)


def load_checkpoint(path: Path | str, device: torch.device | str | None = None) -> Any:
    """The strategy that `save_checkpoint` saved. The global random state becomes what it was.

    `strategy.clock.train_exp_counter` is the index of the experience to go on with. A checkpoint
    is a pickle and can run code, so load only those that you trust.

    Args:
        path: The file.
        device: Where it goes on; by default where it was.
    """
    content = Path(path).expanduser().read_bytes()
    if not content.startswith(HEADER):
        raise ValueError(
            f"{path} was not written by this release's save_checkpoint, or an earlier one's. "
            "Avalanche's own checkpoints open with its maybe_load_checkpoint."
        )
    try:
        saved_on, state, pickled = pickle.loads(content[len(HEADER) :])
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    device = torch.device(saved_on if device is None else device)
    strategy = pickling.loads(pickled, [], device)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["cpu"]))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.tensor(state[device.type]), device)
    return strategy
