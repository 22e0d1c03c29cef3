"""Distilling the model of the last stage."""

from typing import Any

import torch
from torch import Tensor

from avalanche_robust.bridge.features import HeadInputs
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.fast.frozen import FastPath, FrozenModel
from avalanche_robust.fast.twin import independent_copy
from avalanche_robust.method.losses import distillation, feature_distance
from avalanche_robust.method.rows import ClassKey, join
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.step import Step, StepPlugin, find_plugins

CLEAN_TEACHER_WEIGHT = 3.0


class Teacher:
    """A frozen copy of a model, and the classes that each of its heads has learnt."""

    def __init__(self, scorer: Scorer, classes: set[ClassKey], fast: bool) -> None:
        self.scorer: Any = independent_copy(scorer)
        device = scorer.scale.mean.device
        self.classes = {
            head: torch.tensor(sorted(y for h, y in classes if h == head), device=device)
            for head in {head for head, _ in classes}
        }
        self._fast = fast
        self._frozen: dict[int, FrozenModel] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frozen": {}}  # large, and made again when needed

    @torch.no_grad()
    def __call__(self, scorer: Scorer, x: Tensor) -> Tensor:
        """The old classes' logits from `scorer`, which is one of `self.scorer.by_head`."""
        if scorer.task not in self._frozen:
            self._frozen[scorer.task] = FastPath(self._fast).freeze(scorer, x)
        return self._frozen[scorer.task](x)[:, self.classes[scorer.task]]


class TeacherPlugin(StepPlugin):
    """Keeps `teacher`: the model as the last stage left it, or None in the first."""

    def __init__(self) -> None:
        super().__init__()
        self.teacher: Teacher | None = None
        self._student: Scorer | None = None

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        # Copied only now, after early stopping or the user has put the best weights back.
        self.teacher = None
        if stages.index > 0 and self._student is not None:
            fast = find_plugins(strategy, AdversarialTrainingPlugin)[0].fast
            self.teacher = Teacher(self._student, stages.earlier, fast)

    def end_epoch(self, strategy: Any, scorer: Scorer) -> None:
        self._student = scorer


class DistillationPlugin(TeacherPlugin):
    """Adds cross-entropy against the teacher's softmax over the old classes, on the same rows."""

    def __init__(self, weight: float = 1.0, temperature: float = 2.0) -> None:
        super().__init__()
        if not (weight >= 0 and temperature > 0):
            raise ValueError(
                f"Distillation has weight {weight} and temperature {temperature}; the weight must "
                "be 0 or more, and the temperature above 0."
            )
        self.weight = weight
        self.temperature = temperature

    @property
    def teaches(self) -> bool:
        return self.weight > 0

    def loss(self, step: Step) -> Tensor | None:
        if (teacher := self.teacher) is None:
            return None
        groups = step.attacked
        rows = join(*(group.rows.unlabelled() for group in groups))
        logits = torch.cat([group.logits for group in groups])

        def one_head(scorer: Scorer, index: Tensor | slice) -> Tensor:
            student = logits[index]
            if scorer.task not in teacher.classes:
                return student.new_zeros(len(student))
            old_logits = student[:, teacher.classes[scorer.task]]
            return distillation(old_logits, teacher(scorer, rows.x[index]), self.temperature)

        losses = teacher.scorer.gather(rows.heads, one_head).split([len(g.rows) for g in groups])
        means = [group.weight * loss.mean() for group, loss in zip(groups, losses, strict=True)]
        return self.weight * torch.stack(means).sum()


class CleanDistillationPlugin(DistillationPlugin):
    """Teaches the model to see in an attacked image what the teacher sees in the clean one.

    weight: of the cross-entropy against the teacher's softmax over the old classes.
    feature_weight: of the cosine distance between the inputs of their last linear layers.
    """

    needs_features = True

    def __init__(
        self,
        weight: float = CLEAN_TEACHER_WEIGHT,
        feature_weight: float = CLEAN_TEACHER_WEIGHT,
        temperature: float = 2.0,
    ) -> None:
        super().__init__(weight, temperature)
        if not feature_weight >= 0:
            raise ValueError(f"feature_weight is {feature_weight}; it must be 0 or more.")
        self.feature_weight = feature_weight

    @property
    def teaches(self) -> bool:
        return self.weight > 0 or self.feature_weight > 0

    def loss(self, step: Step) -> Tensor | None:
        if (teacher := self.teacher) is None:
            return None
        clean, student = step.clean.rows, step.adversarial

        def one_head(scorer: Scorer, index: Tensor | slice) -> Tensor:
            logits = student.logits[index]
            if scorer.task not in teacher.classes:
                return logits.new_zeros(len(logits))
            with HeadInputs(scorer, scorer.is_multi_head) as taken:
                taught = teacher(scorer, clean.x[index])
            old_logits = logits[:, teacher.classes[scorer.task]]
            loss = self.weight * distillation(old_logits, taught, self.temperature)
            if student.features is None or (features := taken.features(len(logits))) is None:
                return loss
            return loss + self.feature_weight * feature_distance(student.features[index], features)

        return teacher.scorer.gather(clean.heads, one_head).mean()
