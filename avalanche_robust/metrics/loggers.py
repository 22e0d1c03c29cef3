"""Loggers for where Avalanche's own lose these metrics."""

import csv
import os
import secrets
from numbers import Real
from pathlib import Path
from typing import Any

from avalanche.evaluation.metric_results import AlternativeValues, TensorImage
from avalanche.logging import BaseLogger, WandBLogger
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

HEADER = ["step", "metric", "value"]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class CSVMetricsLogger(BaseLogger):
    """Appends every numeric metric to one file, as rows of step, metric and value."""

    def __init__(self, path: Path | str = "metrics.csv") -> None:
        super().__init__()
        self.path = Path(path).resolve()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists() or self.path.stat().st_size == 0:
            self._append(HEADER)
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline().strip() != ",".join(HEADER):
                raise ValueError(f"{self.path} holds something else; choose another file.")

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, Real):
            # A spreadsheet would run such a name as a formula.
            self._append([x_plot, f"'{name}" if name.startswith(FORMULA_STARTS) else name, value])

    def _append(self, row: list[Any]) -> None:
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(row)


class WandBMetricsLogger(WandBLogger):
    """Avalanche's `WandBLogger`, without its calls of two names that wandb no longer has."""

    def before_run(self) -> None:
        self.init_kwargs.setdefault("id", os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4))
        super().before_run()

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if name.startswith("WeightCheckpoint"):
            super().log_single_metric(name, value, x_plot)
            return
        self.step = x_plot
        if isinstance(value, AlternativeValues):
            value = value.best_supported_value(Image, Tensor, TensorImage, Figure, float, int)
        if isinstance(value, TensorImage):
            value = to_pil_image(value.image)
        if isinstance(value, Image | Figure):
            self.wandb.log({name: self.wandb.Image(value)}, step=x_plot)
        elif isinstance(value, Tensor):
            self.wandb.log({name: self.wandb.Histogram(value.flatten().tolist())}, step=x_plot)
        elif isinstance(value, Real):
            self.wandb.log({name: value}, step=x_plot)
