"""Loggers for where Avalanche's own lose these metrics."""

import csv
from numbers import Real
from pathlib import Path
from typing import Any

from avalanche.logging import BaseLogger
from torch import Tensor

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
