"""One run, from its first stage or from where it stopped."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from avalanche_robust.experiments.benchmark import held_out, stage_classes
from avalanche_robust.experiments.config import Config
from avalanche_robust.experiments.data import Data, load_data
from avalanche_robust.experiments.folder import RunFolder, write_atomically
from avalanche_robust.experiments.methods import find_method
from avalanche_robust.experiments.models import find_model
from avalanche_robust.experiments.results import FORMAT
from avalanche_robust.experiments.stage import StageJob, StageOutcome, train_stage
from avalanche_robust.experiments.user_code import UserFunction

# The data are told apart by their content, and a run may go on on another device of its kind.
FREE_TO_DIFFER = ("data", "device")


def run(
    config: Config,
    out: Path | str,
    *,
    data: Data | None = None,
    progress: bool = True,
    train: Callable[[StageJob, Data], StageOutcome] = train_stage,
) -> dict[str, Any]:
    """Train what `out` still lacks of this run, and return its results.

    data: the run's data, loaded and with the holdout taken, to save doing that again.
    train: runs one stage, here or on another machine.
    """
    method, make_features = find_method(config.method), find_model(config.model)
    data = data or held_out(load_data(config.data), config.holdout)
    config = config.resolved(len(data.y_train))
    stages = len(stage_classes(config, len(data.class_names)))
    fresh = _fresh_results(config, data, {"method": method, "model": make_features})
    folder = RunFolder(Path(out))
    with folder.locked():
        results = folder.results() or fresh
        _refuse_another_run(folder, results, fresh)
        for index in range(len(results["stages"]), stages):
            checkpoint = folder.checkpoint(index) if index else None
            # The number of threads decides how sums are rounded, so a resumed run keeps its own.
            threads = results["environment"].get("hardware", {}).get("threads")
            job = StageJob(config, method, make_features, index, checkpoint, threads, progress)
            _save(folder, results, train(job, data))
    return results


def _fresh_results(config: Config, data: Data, functions: dict[str, Any]) -> dict[str, Any]:
    code = {f"{k}_code": f.digest for k, f in functions.items() if isinstance(f, UserFunction)}
    return {
        "format": FORMAT,
        "finished": False,
        "config": json.loads(json.dumps(asdict(config) | code)),
        "data": {
            "fingerprint": data.fingerprint(),
            "train": len(data.y_train),
            "test": len(data.y_test),
            "classes": len(data.class_names),
            "shape": list(data.x_train.shape[1:]),
            "class_names": data.class_names,
        },
        "environment": {},
        "train_seconds": 0.0,
        "stages": [],
    }


def _refuse_another_run(folder: RunFolder, results: dict[str, Any], fresh: dict[str, Any]) -> None:
    there, here = (
        {**r["config"], "data content": r["data"]["fingerprint"]} for r in (results, fresh)
    )
    differences = [
        f"{name} is {there.get(name)!r} there and {here.get(name)!r} here"
        for name in here | there
        if name not in FREE_TO_DIFFER and there.get(name) != here.get(name)
    ]
    if differences:
        raise ValueError(
            f"{folder.path} holds another run: {'; '.join(differences)}. "
            "Choose another folder, or delete that one."
        )


def _save(folder: RunFolder, results: dict[str, Any], outcome: StageOutcome) -> None:
    results["stages"].append(outcome.entry)
    results["train_seconds"] += outcome.entry["train_seconds"]
    results["environment"] = outcome.environment
    results["finished"] = outcome.checkpoint is None
    stage = len(results["stages"])
    write_atomically(folder.weights_file(stage), outcome.weights)
    folder.save_marks(stage, outcome.marks)
    if outcome.checkpoint is not None:
        folder.save_checkpoint(stage, outcome.checkpoint)
    folder.save_results(results)
    folder.drop_checkpoints_before(stage)
