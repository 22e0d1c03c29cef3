"""One run, from its first stage or from where it stopped."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.methods.spec import Method, find_method
from avalanche_robust.experiments.models.backbones import find_model
from avalanche_robust.experiments.protocol.benchmark import new_classes
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.names import as_data
from avalanche_robust.experiments.protocol.preparation import prepared
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.experiments.store.migration import FORMAT
from avalanche_robust.experiments.training.inheritance import Inheritance
from avalanche_robust.experiments.training.logbook import check_logs, logbook
from avalanche_robust.experiments.training.stage import StageJob, StageOutcome, train_stage
from avalanche_robust.experiments.user_code.loading import UserFunction

# Data and code are told apart by their content, and a run may go on on another device.
FREE_TO_DIFFER = ("data", "device", "method")


def run(
    config: Config,
    out: Path | str,
    *,
    data: Data | None = None,
    progress: bool = True,
    trust_checkpoint: bool = False,
    log: Sequence[str] = (),
    extends: Inheritance | None = None,
    train: Callable[[StageJob, Data], StageOutcome] = train_stage,
) -> dict[str, Any]:
    """Train what `out` still lacks of this run, and return its results.

    Args:
        config: From `preset(...).config(method, seed)`.
        out: The run's folder.
        data: The run's data, loaded and with the holdout taken, to save doing that again.
        progress: Whether to show progress bars.
        trust_checkpoint: Go on from a checkpoint that another user or machine signed.
        log: Any of "tensorboard" and "wandb", which get each stage's figures.
        extends: What `extend` takes from a finished run.
        train: Runs one stage, here or on another machine.
    """
    check_logs(log)
    method, backbone = find_method(config.method), find_model(config.model, config.input_size)
    data = data or prepared(config)
    config = config.for_data(data)
    method.check(config, len(data.class_names))
    stages = len(new_classes(config, data, len(extends.classes) if extends else 0))
    fresh = _fresh_results(config, data, method, backbone.make)
    fresh |= {"extends": extends.record} if extends else {}
    folder = RunFolder(Path(out).expanduser())
    with folder.locked():
        results = folder.results() or fresh
        config = _take_up(results, fresh, config, method.function, backbone.make)
        _refuse_another_run(folder, results, fresh)
        if (done := len(results["stages"])) == stages:
            tqdm.write(_nothing_to_do(folder, results, fresh))
            return results
        if stages > 1:
            folder.check_key()
        with logbook(log, folder.path, results) as log_stage:
            for index in range(done, stages):
                checkpoint = folder.checkpoint(index, trust_checkpoint) if index else None
                # The number of threads decides how sums are rounded, so a run keeps its own.
                threads = results["environment"].get("hardware", {}).get("threads")
                job = StageJob(config, method, backbone, index, checkpoint, threads, progress)
                # The second stage is the first with a memory, and shows what the others cost.
                job = replace(job, announces=index in (done, 1), extends=extends)
                _save(folder, results, train(job, data))
                log_stage(index + 1, results["stages"][-1])
    return results


def _fresh_results(config: Config, data: Data, method: Method, model: Any) -> dict[str, Any]:
    code = {"model_code": model.digest} if isinstance(model, UserFunction) else {}
    return {
        "format": FORMAT,
        "finished": False,
        "config": as_data(asdict(config) | code),
        "method": method.record() | {"options": {}},
        "data": {
            "fingerprint": data.fingerprint(),
            "train": len(data.y_train),
            "test": len(data.y_test),
            "classes": len(data.class_names),
            "shape": list(data.x_train.shape[1:]),
            "class_names": data.class_names,
            **({"tasks": data.tasks} if data.tasks else {}),
        },
        "environment": {},
        "trained_by": [],
        "train_seconds": 0.0,
        "stages": [],
    }


def _take_up(
    results: dict[str, Any], fresh: dict[str, Any], config: Config, method: Any, model: Any
) -> Config:
    """A run of format 1 knows a file by a hash of its text, and drew its own order from a seed."""
    for function, part, key in [(method, "method", "revision"), (model, "config", "model_code")]:
        if isinstance(function, UserFunction) and results[part].get(key) == function.file_digest:
            results[part][key] = fresh[part][key]
    if results.get("class_order_seed", -1) != config.class_order:
        return config
    fresh["config"]["class_order"] = order = results["config"]["class_order"]
    return replace(config, class_order=order)


def _refuse_another_run(folder: RunFolder, results: dict[str, Any], fresh: dict[str, Any]) -> None:
    there, here = map(_identity, (results, fresh))
    differences = [
        f"{name} is {there.get(name)!r} there and {here.get(name)!r} here"
        for name in here | there
        if there.get(name) != here.get(name)
    ]
    if differences:
        raise ValueError(
            f"{folder.path} holds another run: {'; '.join(differences)}. "
            "Choose another folder, or delete that one."
        )


def _identity(results: dict[str, Any]) -> dict[str, Any]:
    """A built-in method's revision is no part of it: a run goes on as it began."""
    method = results["method"]
    identity = {k: v for k, v in results["config"].items() if k not in FREE_TO_DIFFER}
    if "model_code" in identity:
        identity["model"] = identity["model"].rpartition(":")[2]
    if isinstance(method["revision"], str):
        identity["the code of the method and its imports"] = method["revision"]
    identity |= {f"the method's {name}": value for name, value in method["arguments"].items()}
    identity["the weights that it extends"] = results.get("extends", {}).get("weights")
    return identity | {"method": method["name"], "data content": results["data"]["fingerprint"]}


def _nothing_to_do(folder: RunFolder, results: dict[str, Any], fresh: dict[str, Any]) -> str:
    text = (
        f"{folder.path} is already finished, so nothing was trained: these are its stored figures."
    )
    then, now = results["method"], fresh["method"]
    if then["revision"] != now["revision"]:
        text += (
            f" They are of revision {then['revision']} of {then['name']}. For revision "
            f"{now['revision']}, which is today's, choose another folder."
        )
    return text


def _save(folder: RunFolder, results: dict[str, Any], outcome: StageOutcome) -> None:
    results["stages"].append(outcome.entry)
    results["train_seconds"] += outcome.entry["train_seconds"]
    results["environment"] = outcome.environment
    results["method"]["options"] |= outcome.options
    results["finished"] = outcome.checkpoint is None
    stage, trainers = len(results["stages"]), results["trained_by"]
    if not trainers or trainers[-1] != trainers[-1] | outcome.environment:
        trainers.append({"stages": [], **outcome.environment})
    trainers[-1]["stages"].append(stage)
    folder.save_weights(stage, outcome.weights)
    if outcome.memory is not None:
        folder.save_memory(outcome.memory)
    folder.save_marks(stage, outcome.marks)
    if outcome.checkpoint is not None:
        folder.save_checkpoint(stage, outcome.checkpoint)
    folder.save_results(results)
    folder.drop_checkpoints_before(stage)
