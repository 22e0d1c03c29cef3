"""A run's folder. `results.json` is written last, so whatever it lists is whole."""

import hashlib
import hmac
import io
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from avalanche_robust.experiments.results import read_results

SIGNATURE_BYTES = 32


class RunFolder:
    """Stages are numbered from 1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lifts the lock when its process dies, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(
                f"{self.path} is in use by a live run. Wait for it, or choose another folder."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def results(self) -> dict[str, Any] | None:
        return read_results(self.results_file) if self.results_file.exists() else None

    def save_results(self, results: dict[str, Any]) -> None:
        write_atomically(self.results_file, json.dumps(results, indent=1).encode())

    def weights_file(self, stage: int) -> Path:
        return self.path / f"stage-{stage}.pt"

    def marks(self, stage: int) -> dict[str, np.ndarray]:
        with np.load(self.path / f"stage-{stage}.marks.npz") as file:
            return dict(file)

    def save_marks(self, stage: int, marks: dict[str, Any]) -> None:
        np.savez_compressed(file := io.BytesIO(), **marks)
        write_atomically(self.path / f"stage-{stage}.marks.npz", file.getvalue())

    def checkpoint(self, stage: int) -> bytes:
        """A checkpoint is a pickle and can run code, so only this user's own are opened."""
        file = self._checkpoint_file(stage)
        content = file.read_bytes()
        signature, pickled = content[:SIGNATURE_BYTES], content[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, _signature(pickled)):
            raise ValueError(
                f"{file} is damaged, or was written by someone else, and opening it could run "
                f"their code. To go on with your own run from another machine, copy its "
                f"{_key_file()} here; else start again in a new folder."
            )
        return pickled

    def save_checkpoint(self, stage: int, pickled: bytes) -> None:
        write_atomically(self._checkpoint_file(stage), _signature(pickled) + pickled)

    def drop_checkpoints_before(self, stage: int) -> None:
        for earlier in range(1, stage):
            self._checkpoint_file(earlier).unlink(missing_ok=True)

    def _checkpoint_file(self, stage: int) -> Path:
        return self.path / f"stage-{stage}.checkpoint"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _key_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "avalanche-robust" / "checkpoint.key"


def _signature(content: bytes) -> bytes:
    file = _key_file()
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            write_atomically(file, secrets.token_bytes(32))
    return hmac.digest(file.read_bytes(), content, hashlib.sha256)
