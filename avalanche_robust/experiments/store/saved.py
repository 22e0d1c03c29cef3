"""Loading a finished run's models, and attacking them again. No code from the folder runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_robust.experiments.models import MODELS, Classifier
from avalanche_robust.experiments.models.backbones import TIMM, find_model
from avalanche_robust.experiments.models.heads import in_label_order
from avalanche_robust.experiments.models.weights import restored
from avalanche_robust.experiments.protocol.config import stored_config, with_defaults
from avalanche_robust.experiments.protocol.devices import pick_device
from avalanche_robust.experiments.protocol.names import source
from avalanche_robust.experiments.protocol.preparation import prepared
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.experiments.training.scoring import TestSet


def load_model(run: Path | str, stage: int | None = None, model: str | None = None) -> Classifier:
    """A run's model, on the CPU and in eval mode.

    It takes pixels in [0, 1], and its output i scores the data's label i. A class that it has not
    learnt yet scores -inf.

    Args:
        run: The run's folder.
        stage: After which stage, from 1; by default the last.
        model: FILE.py:FUNCTION, if the run used a network of your own.
    """
    return in_label_order(_stage_model(run, stage, model))


def evaluate(
    run: Path | str,
    attacks: Sequence[str] = ("autoattack",),
    *,
    samples: int | None = None,
    all_stages: bool = False,
    eps: float | None = None,
    norm: str | None = None,
    data: Any = None,
    model: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Add these attacks' figures to a run's results. Images already attacked keep their verdict.

    Args:
        run: The run's folder.
        attacks: Any of "pgd", "margin" and "autoattack".
        samples: The size of a sample of the test set; by default the run's own limits.
        all_stages: By default only the last stage is attacked.
        eps: Another radius than the run's. Its figures are stored as `ATTACK@NORM=EPS`.
        norm: Another norm than the run's, "linf" or "l2".
        data: Where the run's data are now, or its benchmark.
        model: FILE.py:FUNCTION, if the run used a network of your own.
        device: Where to attack.
    """
    folder = RunFolder(Path(run).expanduser())
    folder.whole_results()
    with folder.locked():
        results = folder.whole_results()
        config = stored_config(results["config"])
        config = replace(config, data=source(config.data if data is None else data))
        if samples is not None:
            config = replace(config, eval_samples=samples, autoattack_samples=samples)
        changes = {k: v for k, v in {"eps": eps, "norm": norm}.items() if v is not None}
        threat = replace(config, **with_defaults(changes, config))
        parent = results.get("extends", {})
        images = prepared(config, parent.get("class_names"))
        if images.fingerprint() != results["data"]["fingerprint"]:
            raise ValueError(f"{config.data} does not hold the data that {run} was run on.")
        entries = results["stages"]
        for stage in range(1 if all_stages else len(entries), len(entries) + 1):
            net = _stage_model(run, stage, model).to(pick_device(device))
            classes = [entry["classes"] for entry in entries[:stage]]
            test = TestSet(config, images, classes, parent.get("classes", []))
            marks = test.marked(net, attacks, folder.marks(stage), threat)
            entries[stage - 1] |= test.summary(marks)
            folder.save_marks(stage, marks)
            folder.save_results(results)
    return results


def own_model(run: Path | str, results: dict[str, Any], named: str | None) -> str:
    recorded = results["config"]["model"]
    if named is None and recorded not in MODELS and not recorded.startswith(TIMM):
        raise ValueError(
            f"{run} was trained with {recorded!r}. A folder never chooses what code runs, so "
            "name that function yourself: --model FILE.py:FUNCTION."
        )
    return named or recorded


def _stage_model(run: Path | str, stage: int | None, model: str | None) -> Classifier:
    folder = RunFolder(Path(run).expanduser())
    results = folder.whole_results()
    saved = len(results["stages"])
    if stage is not None and not 1 <= stage <= saved:
        raise ValueError(f"stage is {stage}, but {run} holds stages 1 to {saved}.")
    backbone = find_model(own_model(run, results, model), results["config"]["input_size"])
    try:
        return restored(folder.weights(stage or saved), backbone)
    except (RuntimeError, KeyError) as error:
        file = folder.weights_file(stage or saved)
        raise ValueError(f"{file} is damaged, or is for another network: {error}") from None
