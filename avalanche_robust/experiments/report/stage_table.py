"""One run's figures, stage by stage, for the terminal."""

from typing import Any

import pandas as pd

from avalanche_robust.metrics.intervals import interval

TITLES = {"pgd": "PGD-7", "margin": "Margin", "autoattack": "AutoAttack"}


def stage_table(results: dict[str, Any]) -> str:
    config, stages = results["config"], results["stages"]
    rows = [
        {
            "stage": number,
            "classes": stage["classes_seen"],
            "clean": f"{100 * stage['clean']:.1f}",
            **{TITLES[name]: _cell(stage, name) for name in stage["robust"]},
        }
        for number, stage in enumerate(stages, start=1)
    ]
    images = "held-out training images" if config["holdout"] else "test images"
    return (
        f"{config['method']} on {config['data']}, eps {config['eps']:.4g}, trained in "
        f"{results['train_seconds']:.0f} s. Accuracy in % on the {images} of the classes seen:\n"
        + pd.DataFrame(rows).fillna("").to_string(index=False)
    )


def _cell(stage: dict[str, Any], attack: str) -> str:
    accuracy, count = stage["robust"][attack], stage["samples"][attack]
    if count == stage["samples"]["clean"]:
        return f"{100 * accuracy:.1f}"
    low, high = interval(accuracy, count)
    return f"{100 * accuracy:.1f} [{100 * low:.1f}, {100 * high:.1f}] n={count}"
