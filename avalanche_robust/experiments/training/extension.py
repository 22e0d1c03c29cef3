"""Teaching a finished run new classes, without its data."""

import hashlib
from pathlib import Path
from typing import Any

from avalanche_robust.experiments.data.labels import some
from avalanche_robust.experiments.methods import METHODS
from avalanche_robust.experiments.protocol.config import Protocol, stored_config
from avalanche_robust.experiments.protocol.names import Call, labelled, source
from avalanche_robust.experiments.protocol.preparation import prepared
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.experiments.store.saved import own_model
from avalanche_robust.experiments.training.inheritance import Inheritance
from avalanche_robust.experiments.training.runner import run as start


def extend(
    run: Path | str,
    data: str,
    out: Path | str,
    *,
    stages: int = 1,
    method: Any = None,
    model: str | None = None,
    trust_checkpoint: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Go on from a finished run's saved model and memory, as a new run in `out`.

    Args:
        run: The finished run's folder, which stays as it is.
        data: The new classes, under names that the run does not have yet. Its test split may
            hold the old classes too; if not, the figures are of the new classes alone.
        out: The new run's folder.
        stages: How many the new classes come in.
        method: The run's method again, if it is your own.
        model: FILE.py:FUNCTION, if the run used a network of your own.
        trust_checkpoint: As for `run`.
        changes: Other values for the run's options, such as `epochs`.
    """
    folder = RunFolder(Path(run).expanduser())
    results = folder.whole_results()
    if not results["finished"]:
        raise ValueError(f"{run} is not finished. Give its own command again first.")
    if not folder.memory_file.exists():
        raise ValueError(f"{run} has no {folder.memory_file.name}; runs save one since 0.4.0.")
    if results["config"]["domains"] or results["data"].get("tasks"):
        raise ValueError(f"{run} is not class-incremental, so it cannot take new classes.")
    record = results["method"]
    if method is None and (isinstance(record["revision"], str) or record["name"] not in METHODS):
        raise ValueError(
            f"{run} was trained with {results['config']['method']!r}. A folder never chooses what "
            "code runs, so name that method yourself: --method FILE.py:FUNCTION."
        )
    listed = ", ".join(f"{name}={value!r}" for name, value in record["arguments"].items())
    method = labelled(method or f"{record['name']}({listed})".removesuffix("()"))
    if Call.of(method).target.partition("+")[0] in ("ewc", "joint", "gdumb"):
        raise ValueError(f"{method} rests on more of the old data than a model and a memory hold.")

    fresh: dict[str, Any] = {"setting": 1, "first_stage": None, "class_order": None, "holdout": 0.0}
    fresh |= {"data": source(data), "stages": stages, "model": own_model(run, results, model)}
    config = stored_config(
        results["config"] | fresh | {"device": Protocol.device} | changes, method
    )
    weights, known = folder.weights(len(results["stages"])), results["data"]["class_names"]
    images = prepared(config, known)
    if list(images.x_train.shape[1:]) != weights["shape"]:
        raise ValueError(
            f"{run} takes images of shape {tuple(weights['shape'])}, but those of {data} have "
            f"{tuple(images.x_train.shape[1:])}."
        )
    memory = folder.memory()
    if lacking := set(weights["classes"]) - set(memory["y"].tolist() or weights["classes"]):
        names = some(known[label] for label in sorted(lacking))
        raise ValueError(f"{run}'s memory has no exemplar of {names}, which would be lost.")
    digest = hashlib.sha256(folder.weights_file(len(results["stages"])).read_bytes()).hexdigest()
    parent = {"weights": digest[:16], "class_names": known, "classes": weights["classes"]}
    inheritance = Inheritance(weights, memory, parent)
    return start(config, out, data=images, trust_checkpoint=trust_checkpoint, extends=inheritance)
