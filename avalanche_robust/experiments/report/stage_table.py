"""One run's figures, stage by stage, for the terminal."""

from typing import Any

import pandas as pd

from avalanche_robust.experiments.protocol.names import threat_name
from avalanche_robust.metrics.intervals import interval

from .measures import title

NEW_CLASSES_ONLY = (
    "The test set has no inherited class, so these figures say nothing of forgetting."
)


def stage_table(results: dict[str, Any]) -> str:
    config, stages = results["config"], results["stages"]
    rows = [
        {
            "stage": number,
            "classes": stage["classes_seen"],
            "clean": f"{100 * stage['clean']:.1f}",
            **{_title(name): _cell(stage, name) for name in stage["robust"]},
        }
        for number, stage in enumerate(stages, start=1)
    ]
    images = "held-out training images" if config["holdout"] else "test images"
    memory = f", with a {config['mem_codec']} memory" if config["mem_codec"] else ""
    own = results["method"]["options"].get("trained_under")
    notes = [f"It trained under {own}."] if own else []
    if (old := stages[-1].get("inherited")) is not None:
        figures = ", ".join(f"{_title(k)} {100 * v:.1f}" for k, v in old.items() if v is not None)
        notes.append(f"On the inherited classes: {figures}." if figures else NEW_CLASSES_ONLY)
    if collapsed := [str(n) for n, stage in enumerate(stages, 1) if stage.get("collapsed")]:
        notes.append(f"Robustness collapsed in training, in stage {', '.join(collapsed)}.")
    threat = threat_name(config["norm"], config["eps"])
    heading = (
        f"{config['method']} on {config['data']}{memory}, {threat}, trained in "
        f"{results['train_seconds']:.0f} s. Accuracy in % on the {images} of the stages so far:"
    )
    return "\n".join([heading, pd.DataFrame(rows).fillna("").to_string(index=False), *notes])


def _title(measure: str) -> str:
    return title(measure).replace("PGD", "PGD-7")


def _cell(stage: dict[str, Any], attack: str) -> str:
    accuracy, count = stage["robust"][attack], stage["samples"][attack]
    if count == stage["samples"]["clean"]:
        return f"{100 * accuracy:.1f}"
    low, high = interval(accuracy, count)
    return f"{100 * accuracy:.1f} [{100 * low:.1f}, {100 * high:.1f}] n={count}"
