"""Distilling the model of the last stage."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avalanche_robust.bridge.features import FeatureLayer, feature_layer
from avalanche_robust.bridge.scorer import Index, Scorer
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.fast.frozen import FastPath, FrozenModel
from avalanche_robust.fast.twin import independent_copy
from avalanche_robust.method.losses import distillation, feature_distance
from avalanche_robust.method.rows import ClassKey, Rows, join
from avalanche_robust.method.step import Group, Step
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.state import Versioned
from avalanche_robust.plugins.step import StepPlugin

CLEAN_TEACHER_WEIGHT = 3.0


class Teacher(Versioned):
    """A frozen copy of a model, and the classes that each of its heads has learnt."""

    transient = ("_frozen", "_layer")

    def __init__(self, scorer: Scorer, classes: set[ClassKey], fast: bool) -> None:
        self.scorer: Any = independent_copy(scorer)
        device = scorer.scale.mean.device
        self.classes = {
            head: torch.tensor(sorted(y for h, y in classes if h == head), device=device)
            for head in {head for head, _ in classes}
        }
        self._fast = fast
        self._frozen: dict[int, FrozenModel] | None = None
        self._layer: FeatureLayer | None = None

    def logits(self, rows: Rows) -> Tensor:
        """The logits of the classes that it has learnt, for rows of one head."""
        with torch.no_grad():
            scorer, _ = next(self.scorer.by_head(rows))
            self._frozen = self._frozen or {}
            if scorer.task not in self._frozen or rows.extras:
                self._frozen[scorer.task] = FastPath(self._fast).freeze(scorer, rows.x)
            return self._frozen[scorer.task](rows.x)[:, self.classes[scorer.task]]

    def logits_and_features(self, rows: Rows, named: str | None) -> tuple[Tensor, Tensor]:
        self._layer = layer = self._layer or feature_layer(self.scorer, rows[:2], named)
        with layer.watched(self.scorer.model) as seen:
            logits = self.logits(rows)
        return logits, layer.features(seen, logits, rows.heads)

    def teach(self, rows: Rows, logits: Tensor, loss: Callable[[Tensor, Index], Tensor]) -> Tensor:
        """`loss(the student's old logits, index)` for each head's rows; 0 for a new head."""

        def one_head(scorer: Scorer, index: Index) -> Tensor:
            student = logits[index]
            if scorer.task not in self.classes:
                return student.new_zeros(len(student))
            return loss(student[:, self.classes[scorer.task]], index)

        return self.scorer.gather(rows, one_head)


class TeacherPlugin(StepPlugin):
    """A part that keeps `teacher`: the model as the last stage left it, or None in the first."""

    teacher: Teacher | None = None
    _student: Scorer | None = None

    def begin_stage(self, strategy: Any, stages: Stages) -> None:
        # Copied only now, after early stopping or the user has put the best weights back.
        self.teacher = None
        if stages.index > 0 and self._student is not None:
            fast = find_plugins(strategy, AdversarialTrainingPlugin)[0].fast
            self.teacher = Teacher(self._student, stages.earlier, fast)

    def end_epoch(self, strategy: Any) -> None:
        attacker = find_plugins(strategy, AdversarialTrainingPlugin)[0].attacker
        self._student = getattr(attacker, "scorer", self._student)


class DistillationPlugin(TeacherPlugin):
    """Adds cross-entropy against the teacher's softmax over the old classes, on the same inputs."""

    def __init__(self, weight: float = 1.0, temperature: float = 2.0) -> None:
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

        def taught(student: Tensor, index: Index) -> Tensor:
            return distillation(student, teacher.logits(rows[index]), self.temperature)

        losses = teacher.teach(rows, logits, taught).split([len(g.rows) for g in groups])
        means = [group.weight * loss.mean() for group, loss in zip(groups, losses, strict=True)]
        return self.weight * torch.stack(means).sum()


class CleanDistillationPlugin(DistillationPlugin):
    """Teaches the model to see in an attacked image what the teacher sees in the clean one.

    Args:
        weight: Of the cross-entropy against the teacher's softmax over the old classes.
        feature_weight: Of the cosine distance between their features.
        temperature: Of both softmaxes.
    """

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
    def needs_features(self) -> bool:  # type: ignore[override]
        return self.feature_weight > 0

    @property
    def teaches(self) -> bool:
        return self.weight > 0 or self.feature_weight > 0

    def loss(self, step: Step) -> Tensor | None:
        if self.teacher is None:
            return None
        return self.distance(step, step.clean.rows, step.adversarial)

    def distance(self, step: Step, clean: Rows, student: Group) -> Tensor:
        """The mean loss of a scored group, whose samples were `clean` before the attack."""
        teacher = self.teacher
        assert teacher is not None

        def ask(rows: Rows) -> tuple[Tensor, Tensor]:
            if self.needs_features:
                return teacher.logits_and_features(rows, step.attacker.features)
            return (logits := teacher.logits(rows)), logits

        # The loss may be computed twice, and the teacher's answers stay the same.
        answers, turns = step.notes.setdefault((self, id(clean)), {}), itertools.count()

        def taught(old_logits: Tensor, index: Index) -> Tensor:
            turn = next(turns)  # one for each head
            logits, features = answers[turn] = answers.get(turn) or ask(clean[index])
            loss = self.weight * distillation(old_logits, logits, self.temperature)
            if features is logits:  # not wanted, or hidden in TorchScript
                return loss
            # A model that grows, as DER does, keeps its old features first.
            own = student.features[index][:, : features.shape[1]]
            return loss + self.feature_weight * feature_distance(own, features)

        return teacher.teach(clean, student.logits, taught).mean()
