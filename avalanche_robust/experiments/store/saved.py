"""Loading a finished run's models, and attacking them again. No code from the folder runs."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.models import MODELS, Classifier, find_model
from avalanche_robust.experiments.models.weights import restored
from avalanche_robust.experiments.protocol.benchmark import held_out
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.devices import pick_device
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.experiments.training.scoring import score, summary


def load_model(run: Path | str, stage: int | None = None, model: str | None = None) -> Classifier:
    """A run's model after `stage` (from 1; the last by default), on the CPU and in eval mode.

    It takes pixels in [0, 1], and its output i scores the data's label `model.classes[i]`.
    model: FILE.py:FUNCTION, if the run used a network of your own.
    """
    folder = RunFolder(Path(run).expanduser())
    results = _results(folder)
    saved = len(results["stages"])
    if stage is not None and not 1 <= stage <= saved:
        raise ValueError(f"stage is {stage}, but {run} holds stages 1 to {saved}.")
    recorded = results["config"]["model"]
    if model is None and recorded not in MODELS:
        raise ValueError(
            f"{run} was trained with {recorded!r}. A folder never chooses what code runs, so "
            "name that function yourself: --model FILE.py:FUNCTION."
        )
    file = folder.weights_file(stage or saved)
    try:
        return restored(file, find_model(model or recorded))
    except UnpicklingError:
        raise ValueError(f"{file} holds more than weights, so it was not loaded.") from None
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{file} is damaged, or is for another network: {error}") from None


def evaluate(
    run: Path | str,
    attacks: Sequence[str] = ("autoattack",),
    *,
    samples: int | None = None,
    all_stages: bool = False,
    data: str | None = None,
    model: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Add these attacks' figures to a run's results. Images already attacked keep their verdict."""
    folder = RunFolder(Path(run).expanduser())
    _results(folder)
    with folder.locked():
        results = _results(folder)
        config = Config(**{field.name: results["config"][field.name] for field in fields(Config)})
        if samples is not None:
            config = replace(config, eval_samples=samples, autoattack_samples=samples)
        images = held_out(load_data(data or config.data), config.holdout)
        if images.fingerprint() != results["data"]["fingerprint"]:
            raise ValueError(f"{data or config.data} does not hold the data that {run} was run on.")
        entries = results["stages"]
        for stage in range(1 if all_stages else len(entries), len(entries) + 1):
            net = load_model(run, stage, model).to(pick_device(device))
            marks = score(net, images, config, attacks, folder.marks(stage))
            entries[stage - 1] |= summary(marks, images, [e["classes"] for e in entries[:stage]])
            folder.save_marks(stage, marks)
            folder.save_results(results)
    return results


def _results(folder: RunFolder) -> dict[str, Any]:
    if (results := folder.results()) is None:
        raise FileNotFoundError(f"{folder.path} has no results.json, so it is no run's folder.")
    missing = [field.name for field in fields(Config) if field.name not in results["config"]]
    if "fingerprint" not in results.get("data", {}):
        missing.append("the data's fingerprint")
    if missing:
        raise ValueError(f"{folder.path}'s results.json is damaged: it lacks {', '.join(missing)}.")
    return results
