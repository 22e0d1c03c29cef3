"""Robust accuracy by stage and experience, and what follows from that matrix."""

from dataclasses import dataclass, field
from statistics import mean


@dataclass
class History:
    """Of one attack on one stream. A later evaluation in the same stage replaces an earlier one."""

    matrix: dict[int, dict[int, float]] = field(default_factory=dict)  # [stage][experience]
    on_trained: dict[int, float] = field(default_factory=dict)  # [stage]

    def record(self, stage: int, experience: int, accuracy: float) -> None:
        self.matrix.setdefault(stage, {})[experience] = accuracy

    def forgetting(self, stage: int, experience: int) -> float | None:
        """Accuracy just after the experience was learnt, less accuracy now; None if unknown."""
        learnt = self.matrix.get(experience, {}).get(experience)
        if learnt is None or experience == stage:
            return None
        return learnt - self.matrix[stage][experience]

    def average_incremental(self) -> float:
        return mean(self.on_trained.values())
