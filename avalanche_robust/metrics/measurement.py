"""Attacking a strategy's evaluation batches once, for all the metrics that want the verdicts."""

from dataclasses import dataclass, replace
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.batches import Layout
from avalanche_robust.bridge.heads import output_to_device
from avalanche_robust.bridge.scorer import Scorer, has_many_heads, predicting_scorer
from avalanche_robust.bridge.stages import class_keys
from avalanche_robust.bridge.traits import check_plugins_are_called
from avalanche_robust.bridge.transforms import fitted_scale
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics.judge import Judge, Verdicts, check_predictions
from avalanche_robust.metrics.sampling import Pool, check_limit

COMPARED_ROWS, COMPARED_CLASSES = 16, 10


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

    scorer: Scorer

    def __init__(self, strategy: Any, settings: Settings) -> None:
        self.scale = settings.scale
        self.judge = Judge(settings.attacks, settings.seed, settings.fast)
        limit = settings.samples_per_class
        if limit is not None:
            limit *= len(set(class_keys(strategy.adapted_dataset, strategy)))
        self.pool = Pool(limit, settings.seed)
        self.parts: list[Verdicts] = []
        self._compared = 0

    def take_batch(self, strategy: Any) -> None:
        """Before the forward pass, which may overwrite its input or change a statistic."""
        layout = Layout.of(strategy, has_many_heads(strategy.model))
        rows = layout.rows(strategy.mbatch, strategy.device)
        if not hasattr(self, "scorer"):
            scale = fitted_scale(self.scale, strategy.adapted_dataset, rows.x)
            self.scorer = predicting_scorer(strategy, scale, layout)
        self._rows = replace(rows, x=self.scorer.scale.undo(rows.x.clone()))
        if not self._compared:
            self.judge.examine(self.scorer, self._rows)

    def take_output(self, strategy: Any) -> None:
        """Attacking anything but what the strategy predicts with would give a figure of nothing."""
        rows = self._rows
        theirs = self.scorer.reading.ranks(strategy.mb_output, len(rows))
        top = theirs.topk(min(COMPARED_CLASSES, theirs.shape[1]), dim=1)
        preferred = top.indices[:, :-1].masked_fill(top.values[:, :-1] == top.values[:, 1:], -1)
        if self._compared < COMPARED_ROWS:  # a correction shows here even if no prediction changes
            few, self._compared = slice(COMPARED_ROWS), self._compared + len(rows)
            ours = self.judge.scores(self.scorer, rows[few])
            check_predictions(ours, preferred[few], rival=top.indices[few, 1:])
        rows = replace(rows, extras=(*rows.extras, preferred[:, 0]))
        self.parts += map(self._judged, self.pool.add(rows))

    def finish(self) -> Verdicts | None:
        self.parts += map(self._judged, self.pool.drain())
        return self.pool.weighted(Verdicts.join(self.parts)) if self.parts else None

    def _judged(self, rows: Rows) -> Verdicts:
        return self.judge(self.scorer, replace(rows, extras=rows.extras[:-1]), rows.extras[-1])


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

    def before_training(self, strategy: Any) -> None:
        check_plugins_are_called(strategy)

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

    def before_eval_forward(self, strategy: Any) -> None:
        if self._measurement is not None:
            self._measurement.take_batch(strategy)

    def after_eval_forward(self, strategy: Any) -> None:
        output_to_device(strategy)

    def after_eval_iteration(self, strategy: Any) -> None:
        if self._measurement is not None:
            self._measurement.take_output(strategy)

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
