"""Attacking a strategy's evaluation batches once, for all the metrics that want the verdicts."""

from dataclasses import dataclass
from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name
from torch import Tensor

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.scorer import predicting_scorer
from avalanche_robust.bridge.stages import class_keys
from avalanche_robust.bridge.transforms import pixel_scale
from avalanche_robust.fast.frozen import FrozenModel, Shortcuts
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.judge import Judge, Verdicts, seeded
from avalanche_robust.metrics.sampling import Pool, check_limit

COMPARED_ROWS = 64


@dataclass(frozen=True)
class Settings:
    """All that decides the verdicts. Metrics with equal settings share one measurement."""

    attacks: dict[str, Attack]
    scale: PixelScale | None = None
    samples_per_class: int | None = None
    seed: int = 0
    fast: bool = True

    def __post_init__(self) -> None:
        check_limit("samples_per_class", self.samples_per_class)


class Measurement:
    """The verdicts on one experience."""

    def __init__(self, strategy: Any, settings: Settings) -> None:
        dataset = strategy.adapted_dataset
        self.scorer = predicting_scorer(strategy, settings.scale or pixel_scale(dataset))
        self.judge = Judge(settings.attacks, settings.seed, settings.fast)
        limit = settings.samples_per_class
        if limit is not None:
            limit *= len(set(class_keys(dataset, strategy.model)))
        self.pool = Pool(limit, settings.seed)
        self.parts: list[Verdicts] = []
        self._compared = 0

    def add(self, strategy: Any) -> None:
        x, y = self.scorer.scale.undo(strategy.mb_x), strategy.mb_y.long()
        rows = Rows(x, y, strategy.mb_task_id if self.scorer.is_multi_head else torch.zeros_like(y))
        if self._compared < COMPARED_ROWS:
            self._compare(rows[:COMPARED_ROWS], strategy.mb_output[:COMPARED_ROWS], strategy)
        self.parts += [self.judge(self.scorer, full) for full in self.pool.add(rows)]

    def finish(self) -> Verdicts | None:
        self.parts += [self.judge(self.scorer, rest) for rest in self.pool.drain()]
        return Verdicts.join(self.parts) if self.parts else None

    def _compare(self, rows: Rows, output: Tensor, strategy: Any) -> None:
        """Attacking anything but what the strategy predicts with would give a figure of nothing."""
        self._compared += len(rows)
        with seeded(0, rows.x.device):
            ours = self.scorer.gather(
                rows.heads, lambda scorer, i: FrozenModel(scorer, Shortcuts())(rows.x[i])
            )
        best = ours.amax(dim=1)
        theirs = ours.gather(1, output.argmax(dim=1, keepdim=True)).flatten()
        if (best - theirs > 1e-2 * best.abs() + 1e-4).any():
            raise RuntimeError(
                f"{type(strategy).__name__} predicts other classes than its model does, so "
                "attacking the model would not measure it. If a plugin corrects the outputs, "
                "declare that on its class: robust_traits = Traits(prediction_head=...). A model "
                "that is random in eval mode has no robust accuracy that these attacks can measure."
            )


class RobustMetric(PluginMetric):
    """Gathers `verdicts`, by experience, over one call of `strategy.eval`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.verdicts: dict[int, Verdicts] = {}
        self._leader = self
        self._measurement: Measurement | None = None

    def reset(self) -> None:
        self.verdicts, self._measurement = {}, None

    def result(self) -> Verdicts | None:
        return Verdicts.join(list(self.verdicts.values())) if self.verdicts else None

    def before_eval(self, strategy: Any) -> None:
        self.reset()
        peers = [m for m in (*strategy.evaluator.metrics, self) if isinstance(m, RobustMetric)]
        self._leader = next(peer for peer in peers if peer.settings == self.settings)
        for peer in peers:
            for name in peer.settings.attacks.keys() & self.settings.attacks.keys():
                if peer.settings.attacks[name] != self.settings.attacks[name]:
                    raise ValueError(
                        f"Two metrics use different attacks named {name!r}, so one figure would "
                        "overwrite the other. Name them apart: attack={'Weak': PGD(eps=2/255)}."
                    )

    def before_eval_exp(self, strategy: Any) -> None:
        if self._leader is self:
            self._measurement = Measurement(strategy, self.settings)

    def after_eval_iteration(self, strategy: Any) -> None:
        if self._measurement is not None:
            self._measurement.add(strategy)

    def after_eval_exp(self, strategy: Any) -> list[MetricValue]:
        index = strategy.experience.current_experience
        if self._measurement is None:
            verdicts = self._leader.verdicts.get(index)
        else:
            verdicts, self._measurement = self._measurement.finish(), None
        if verdicts is None:
            return []
        self.verdicts[index] = verdicts
        return self.experience_values(strategy, verdicts)

    def experience_values(self, strategy: Any, verdicts: Verdicts) -> list[MetricValue]:
        return []


def metric_value(
    origin: Any, strategy: Any, name: str, value: Any, suffix: str = "", **parts: Any
) -> MetricValue:
    """A value under an Avalanche key; `parts` are the options of `get_metric_name`."""
    key = get_metric_name(name, strategy, **parts) + suffix
    return MetricValue(origin, key, value, strategy.clock.train_iterations)
