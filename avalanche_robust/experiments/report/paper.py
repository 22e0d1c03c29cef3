"""What "Towards Adversarially Robust Continual Learning" (2023) reports, and for which protocol."""

import math

from .runs import Run

ABLATION = {
    "mixup": "none",
    "mixup-boundary": "+ boundary samples only",
    "mixup-task-aware": "+ one old and one new",
    "taba": "+ lam in [0.45, 0.55]",
}
METHODS = ("icarl", "rcl", "boundary-exemplar", *ABLATION)
MEASURES = ("clean", "pgd", "autoattack")

PROTOCOL = {"preset": "paper", "model": "resnet18", "mem_size": 2000, "attack_steps": 7}
DEPARTURES = (
    "holdout",
    "first_stage",
    "domains",
    "mem_per_class",
    "mem_codec",
    "freeze",
    "objective",
)
CIFAR = {"train": 50_000, "test": 10_000, "shape": [3, 32, 32]}

# Per cent after the last stage, by number of classes and setting.
PUBLISHED = {
    (10, 1): {
        "icarl": (67.17, 1.00, 0.00),
        "rcl": (60.36, 36.83, 16.71),
        "boundary-exemplar": (66.52, 36.91, 10.88),
        "mixup": (46.96, 33.11, 20.36),
        "mixup-boundary": (54.84, 31.09, 15.45),
        "mixup-task-aware": (59.61, 32.18, 15.87),
        "taba": (65.97, 38.41, 19.74),
    },
    (100, 1): {
        "icarl": (58.31, 0.53, 0.00),
        "rcl": (46.67, 16.67, 9.99),
        "boundary-exemplar": (38.08, 14.15, 6.51),
        "mixup": (46.58, 16.86, 10.03),
        "taba": (45.16, 18.71, 11.21),
    },
    (100, 2): {
        "icarl": (49.68, 0.04, 0.01),
        "rcl": (44.55, 17.49, 9.71),
        "mixup": (28.53, 16.08, 11.77),
        "taba": (42.79, 18.72, 11.43),
    },
}


def published(run: Run) -> dict[str, float]:
    """The paper's figures by measure, or none unless this run follows its protocol."""
    config = run.config
    follows = (
        all(config.get(name) == value for name, value in PROTOCOL.items())
        and all(run.data[name] == value for name, value in CIFAR.items())
        and math.isclose(config["eps"], 8 / 255, abs_tol=1e-4)
        and config.get("norm", "linf") == "linf"
        and not any(config[name] for name in DEPARTURES)
        and not run.method["arguments"]
        and (config["setting"] == 2 or config["stages"] == 5)
    )
    figures = PUBLISHED.get((run.data["classes"], config["setting"]), {}).get(run.method["name"])
    return dict(zip(MEASURES, figures, strict=True)) if follows and figures else {}
