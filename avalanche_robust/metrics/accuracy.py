"""Robust accuracy and forgetting as Avalanche metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean
from typing import Any

import torch
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import stream_type
from torch import Tensor

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.bridge.stages import checked_class_keys, experiences_in_training
from avalanche_robust.method.pixels import Bounds, PixelScale
from avalanche_robust.method.rows import ClassKey, class_codes
from avalanche_robust.metrics.curve import at_strengths, falling
from avalanche_robust.metrics.history import History
from avalanche_robust.metrics.judge import Attacks, Verdicts, named
from avalanche_robust.metrics.measurement import RobustMetric, Settings, metric_value
from avalanche_robust.metrics.sampling import share, share_interval

Figure = tuple[str, str, float | int]  # the name, the end of the key, the value


def robust_accuracy_metrics(
    attack: Attacks = None,
    *,
    experience: bool = False,
    stream: bool = False,
    trained_experience: bool = False,
    forgetting: bool = False,
    backward_transfer: bool = False,
    average_incremental: bool = False,
    by_class: bool = False,
    matrix: bool = False,
    samples_per_class: int | None = None,
    seed: int = 0,
    normalization: Any = None,
    bounds: Bounds | None = None,
    fast: bool = True,
) -> list[RobustAccuracy]:
    """Metrics for an `EvaluationPlugin`.

    Args:
        attack: `MarginAttack()` by default. Several, as a list or a dict by name, each get their
            own figures, and `WorstCase` counts the samples that survive them all.
        experience: Robust accuracy on each experience.
        stream: On all that `eval` was given.
        trained_experience: On the classes seen so far, in the experiences trained so far.
        forgetting: The figure just after an experience was learnt, less the figure now.
        backward_transfer: Minus the forgetting.
        average_incremental: The mean of `trained_experience` over the stages.
        by_class: On each class.
        matrix: On each experience after each stage.
        samples_per_class: Attack only a seeded sample, and report its size and 95% interval too.
            Each class is weighted by its share of the data.
        seed: Of the sample and the attacks.
        normalization: The inputs' `Normalize`, where it cannot be found.
        bounds: `(low, high)` of inputs that are not images.
        fast: False attacks in plain fp32.
    """
    switches = {
        "experience": experience,
        "stream": stream,
        "trained_experience": trained_experience,
        "forgetting": forgetting,
        "backward_transfer": backward_transfer,
        "average_incremental": average_incremental,
        "by_class": by_class,
        "matrix": matrix,
    }
    if not any(switches.values()):
        raise ValueError(f"No figure is asked for. Set at least one of {', '.join(switches)}.")
    scale = PixelScale.given(normalization, bounds)
    settings = Settings(named(attack), scale, samples_per_class, seed, fast)
    return [RobustAccuracy(settings, {name for name, on in switches.items() if on})]


def robust_curve_metrics(
    eps: Sequence[float],
    attack: Attack | None = None,
    *,
    samples_per_class: int | None = None,
    seed: int = 0,
    normalization: Any = None,
    bounds: Bounds | None = None,
    fast: bool = True,
) -> list[RobustAccuracy]:
    """The stream's robust accuracy at each eps, as `RobustAcc_Margin_eps0.1_Stream/...`."""
    scale = PixelScale.given(normalization, bounds)
    settings = Settings(at_strengths(attack, eps), scale, samples_per_class, seed, fast)
    return [RobustCurve(settings, {"stream"})]


class RobustAccuracy(RobustMetric):
    def __init__(self, settings: Settings, wanted: set[str]) -> None:
        super().__init__(settings)
        self.wanted = wanted
        self.histories: dict[tuple[str, str], History] = defaultdict(History)  # [attack, stream]
        self._stage: int | None = None
        self._trained: set[int] = set()
        self._seen: set[ClassKey] = set()

    def survivors(self, verdicts: Verdicts) -> dict[str, Tensor]:
        worst_case = {"WorstCase": verdicts.worst_case()} if len(verdicts.robust) > 1 else {}
        return verdicts.robust | worst_case

    def before_training_exp(self, strategy: Any) -> None:
        for index, dataset in experiences_in_training(strategy).items():
            self._stage = index
            self._trained.add(index)
            self._seen.update(checked_class_keys(dataset, strategy))

    def experience_values(self, strategy: Any, verdicts: Verdicts) -> list[MetricValue]:
        index = strategy.experience.current_experience
        figures: list[Figure] = []
        for attack, robust in self.survivors(verdicts).items():
            if "experience" in self.wanted:
                figures += self._accuracy(f"{attack}_Exp", robust, verdicts.weights)
            if self._stage is not None:
                history = self.histories[attack, stream_type(strategy.experience)]
                history.record(self._stage, index, share(robust, verdicts.weights))
                figures += self._change(f"{attack}_Exp", [history.forgetting(self._stage, index)])
        return [
            metric_value(self, strategy, n, v, end, add_experience=True) for n, end, v in figures
        ]

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        if (verdicts := self.result()) is None:
            return []
        values = []
        for attack, robust in self.survivors(verdicts).items():
            figures: list[Figure] = []
            if "stream" in self.wanted:
                figures += self._accuracy(f"{attack}_Stream", robust, verdicts.weights)
            if self._stage is not None:
                figures += self._over_stages(strategy, attack, robust, verdicts)
            values += [metric_value(self, strategy, n, v, end) for n, end, v in figures]
            if "by_class" in self.wanted:
                values += self._by_class(strategy, attack, robust, verdicts)
        return values

    def _over_stages(
        self, strategy: Any, attack: str, robust: Tensor, verdicts: Verdicts
    ) -> Iterator[Figure]:
        assert self._stage is not None
        stage, history = self._stage, self.histories[attack, stream_type(strategy.experience)]
        yield from self._change(
            f"{attack}_Stream", [history.forgetting(stage, i) for i in self.verdicts]
        )
        if "matrix" in self.wanted:
            for index in self.verdicts:
                cell = f"/Stage{stage:03}/Exp{index:03}"
                yield f"RobustAcc_{attack}_Matrix", cell, history.matrix[stage][index]

        trained = [torch.full(v.y.shape, i in self._trained) for i, v in self.verdicts.items()]
        seen = class_codes(*torch.tensor(sorted(self._seen)).T)
        counted = torch.cat(trained) & torch.isin(class_codes(verdicts.heads, verdicts.y), seen)
        robust, weights = robust[counted], verdicts.weights[counted]
        if len(robust) and "trained_experience" in self.wanted:
            yield from self._accuracy(f"{attack}_TrainedExp", robust, weights)
        if len(robust) and "average_incremental" in self.wanted:
            # A stage that was measured on its own classes alone would lift the average.
            in_stream = len(strategy.experience.origin_stream)
            if all(index in self.verdicts for index in self._trained if index < in_stream):
                history.on_trained[stage] = share(robust, weights)
                yield f"RobustAcc_{attack}_AvgIncremental", "", history.average_incremental()

    def _by_class(
        self, strategy: Any, attack: str, robust: Tensor, verdicts: Verdicts
    ) -> Iterator[MetricValue]:
        own_heads = bool(verdicts.heads.any())
        for head, label in sorted(
            set(zip(verdicts.heads.tolist(), verdicts.y.tolist(), strict=True))
        ):
            members = (verdicts.heads == head) & (verdicts.y == label)
            value = share(robust[members], verdicts.weights[members])
            name, end = f"RobustAcc_{attack}_Class", f"/Class{label:03}"
            yield metric_value(
                self, strategy, name, value, end, add_task=head if own_heads else True
            )

    def _accuracy(self, name: str, robust: Tensor, weights: Tensor) -> Iterator[Figure]:
        yield f"RobustAcc_{name}", "", share(robust, weights)
        if self.settings.samples_per_class is not None:
            low, high = share_interval(robust, weights)
            yield f"RobustSamples_{name}", "", len(robust)
            yield f"RobustLow95_{name}", "", low
            yield f"RobustHigh95_{name}", "", high

    def _change(self, name: str, drops: list[float | None]) -> Iterator[Figure]:
        """Nothing where no earlier figure exists: 0 would claim that nothing was forgotten."""
        known = [drop for drop in drops if drop is not None]
        if known and "forgetting" in self.wanted:
            yield f"RobustForgetting_{name}", "", mean(known)
        if known and "backward_transfer" in self.wanted:
            yield f"RobustBWT_{name}", "", -mean(known)


class RobustCurve(RobustAccuracy):
    def survivors(self, verdicts: Verdicts) -> dict[str, Tensor]:
        return falling(verdicts)
