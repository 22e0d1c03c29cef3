"""A run's folder. `results.json` is written last, so whatever it lists is whole."""

import hashlib
import hmac
import io
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock, Timeout

from avalanche_robust.experiments.store.migration import FIRST_OPTIONS
from avalanche_robust.experiments.store.results import read_results
from avalanche_robust.files import write_atomically

SIGNATURE_BYTES = 32
OWN_FILE = re.compile(r"stage-\d+\.(pt|marks\.npz|checkpoint)|(frozen|memory)\.pt")
MARK = ".avalanche-robust"  # says whose those files are, until there is a results.json


class RunFolder:
    """Stages are numbered from 1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_file = path / "results.json"
        self.memory_file, self._frozen_file = path / "memory.pt", path / "frozen.pt"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lifts the lock when its process dies, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._claim()
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(
                f"{self.path} is in use by a live run. Wait for it, or choose another folder."
            ) from None
        try:
            for left_over in self.path.glob(".stage-*.partial"):
                left_over.unlink()
            yield
        finally:
            lock.release()

    def _claim(self) -> None:
        if self.results() is not None or (self.path / MARK).exists():
            return
        for file in sorted(self.path.iterdir()):
            if OWN_FILE.fullmatch(file.name) or (file.name == ".lock" and file.stat().st_size):
                raise ValueError(
                    f"{self.path} is no run's folder, and a run would overwrite its {file.name}. "
                    "Choose another folder."
                )
        (self.path / MARK).touch()

    def results(self) -> dict[str, Any] | None:
        return read_results(self.results_file) if self.results_file.exists() else None

    def whole_results(self) -> dict[str, Any]:
        if (results := self.results()) is None:
            raise FileNotFoundError(f"{self.path} has no results.json, so it is no run's folder.")
        missing = [name for name in FIRST_OPTIONS if name not in results["config"]]
        if "fingerprint" not in results.get("data", {}):
            missing.append("the data's fingerprint")
        if missing:
            raise ValueError(f"{self.results_file} is damaged: it lacks {', '.join(missing)}.")
        return results

    def save_results(self, results: dict[str, Any]) -> None:
        write_atomically(self.results_file, json.dumps(results, indent=1).encode())

    def weights_file(self, stage: int) -> Path:
        return self.path / f"stage-{stage}.pt"

    def weights(self, stage: int) -> dict[str, Any]:
        weights = _tensors(self.weights_file(stage))
        if weights.get("frozen"):
            weights["features"] = _tensors(self._frozen_file) | weights["features"]
        return weights

    def save_weights(self, stage: int, weights: dict[str, Any]) -> None:
        """Frozen tensors are stored once, for all the stages in which they stay as they are."""
        features, frozen = weights["features"], {}
        if weights["frozen"] and stage == 1:
            _save_tensors(self._frozen_file, {name: features[name] for name in weights["frozen"]})
        if weights["frozen"] and self._frozen_file.exists():
            frozen = _tensors(self._frozen_file)
        same = [name for name, tensor in frozen.items() if torch.equal(tensor, features[name])]
        own = {name: tensor for name, tensor in features.items() if name not in same}
        _save_tensors(self.weights_file(stage), weights | {"features": own, "frozen": same})

    def memory(self) -> dict[str, Any]:
        return _tensors(self.memory_file)

    def save_memory(self, memory: dict[str, Any]) -> None:
        _save_tensors(self.memory_file, memory)

    def marks(self, stage: int) -> dict[str, np.ndarray]:
        path = self.path / f"stage-{stage}.marks.npz"
        try:
            with np.load(path) as file:
                marks = dict(file)
            if {values.shape for values in marks.values()} != {marks["clean"].shape}:
                raise ValueError("its arrays differ in length")
        except (
            OSError,
            ValueError,
            EOFError,
            KeyError,
            TypeError,
            BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{path} is missing or damaged ({error}). It holds each test image's verdicts, so "
                "restore it from a copy."
            ) from None
        return marks

    def save_marks(self, stage: int, marks: dict[str, Any]) -> None:
        np.savez_compressed(file := io.BytesIO(), **marks)
        write_atomically(self.path / f"stage-{stage}.marks.npz", file.getvalue())

    def check_key(self) -> None:
        try:
            _signature(b"")
        except (OSError, RuntimeError) as error:
            raise ValueError(
                f"The key that signs checkpoints cannot be read or made ({error}). Set "
                "XDG_STATE_HOME to a folder that you can write to."
            ) from None

    def checkpoint(self, stage: int, trusted: bool = False) -> bytes:
        """A checkpoint is a pickle and can run code, so only this user's own are opened."""
        file = self._checkpoint_file(stage)
        content = file.read_bytes()
        signature, pickled = content[:SIGNATURE_BYTES], content[SIGNATURE_BYTES:]
        if not trusted and not hmac.compare_digest(signature, _signature(pickled)):
            raise ValueError(
                f"{file} is damaged, or was written by someone else, and opening it could run "
                "their code. If it is your own, as from another machine or container, pass "
                f"--trust-checkpoint or copy its key to {_key_file()}; else start in a new folder."
            )
        return pickled

    def save_checkpoint(self, stage: int, pickled: bytes) -> None:
        write_atomically(self._checkpoint_file(stage), _signature(pickled) + pickled)

    def drop_checkpoints_before(self, stage: int) -> None:
        for earlier in range(1, stage):
            self._checkpoint_file(earlier).unlink(missing_ok=True)

    def _checkpoint_file(self, stage: int) -> Path:
        return self.path / f"stage-{stage}.checkpoint"


def _tensors(file: Path) -> dict[str, Any]:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise ValueError(f"{file} holds more than weights, so it was not loaded.") from None
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{file} is damaged: {error}") from None


def _save_tensors(file: Path, tensors: dict[str, Any]) -> None:
    torch.save(tensors, content := io.BytesIO())
    write_atomically(file, content.getvalue())


def _key_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state).expanduser() / "avalanche-robust" / "checkpoint.key"


def _signature(content: bytes) -> bytes:
    file = _key_file()
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            write_atomically(file, secrets.token_bytes(32))
    return hmac.digest(file.read_bytes(), content, hashlib.sha256)
