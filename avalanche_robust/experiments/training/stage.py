"""Training one stage: a function from a checkpoint to the next, which any machine can run."""

import pickle
import random
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from avalanche_robust.attacks.threat import declared_ball
from avalanche_robust.bridge import pickling
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.checks.cudnn import true_fp32
from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.methods import Setup
from avalanche_robust.experiments.methods.spec import Method
from avalanche_robust.experiments.models.backbones import Backbone
from avalanche_robust.experiments.models.weights import Weights, restored, saved_weights
from avalanche_robust.experiments.protocol.benchmark import Images, make_benchmark, new_classes
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.devices import environment, pick_device
from avalanche_robust.experiments.protocol.names import as_data, threat_name
from avalanche_robust.experiments.schedule import ProgressBar
from avalanche_robust.experiments.training.inheritance import Inheritance, inherit, memory_of
from avalanche_robust.experiments.training.scoring import Marks, TestSet
from avalanche_robust.experiments.user_code.loading import UserFunction
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.recipe import find_plugins


@dataclass(frozen=True)
class StageJob:
    config: Config
    method: Method
    backbone: Backbone
    index: int
    checkpoint: bytes | None
    threads: int | None
    progress: bool
    announces: bool = False  # its device, and how long the run will take
    extends: Inheritance | None = None

    def placed(self, device: str, threads: int) -> StageJob:
        config = replace(self.config, device=device)
        return replace(self, config=config, threads=self.threads or threads)


@dataclass(frozen=True)
class StageOutcome:
    entry: dict[str, Any]
    weights: Weights
    marks: Marks
    checkpoint: bytes | None  # None after the last stage
    memory: dict[str, torch.Tensor] | None  # only after the last
    environment: dict[str, Any]
    options: dict[str, Any]  # what the method chose, in its first stage


def train_stage(job: StageJob, data: Data) -> StageOutcome:
    """Every stage starts from pickled state and its own seed, so a stop changes nothing."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(job.threads or threads_before)
    try:
        return _train_stage(job, data)
    finally:
        torch.set_num_threads(threads_before)


def _train_stage(job: StageJob, data: Data) -> StageOutcome:
    config, device = job.config, pick_device(job.config.device)
    inherited = job.extends.classes if job.extends else []
    stages, images = new_classes(config, data, len(inherited)), _sources(job, data)
    own = job.method.configured(config, len(data.class_names))
    plan = [inherited] * bool(inherited) + stages
    stream = list(make_benchmark(own, images[0], images[0], plan, data.stage_train).train_stream)
    _seed(config.seed, job.index)
    strategy, options = _strategy(job, data, device, images)
    if job.extends and job.index == 0:
        inherit(strategy, stream[0], job.extends.weights)
    experience, *later = stream[job.index + bool(inherited) :]
    for bar in strategy.evaluator.loggers:
        if isinstance(bar, ProgressBar):
            bar.shown, bar.later = job.progress, [len(each.dataset) for each in later]
            bar.announced_as = f"{config.method}, seed {config.seed}" if job.announces else None
    if job.announces:
        hardware = environment(device)["hardware"]["device"]
        print(f"{config.method}, seed {config.seed}: on {device} ({hardware})", flush=True)

    started = time.perf_counter()
    with true_fp32(device, wanted=not config.fast):
        strategy.train(experience, pin_memory=False)
    if device.type != "cpu":
        torch.zeros((), device=device).item()  # waits for it
    seconds = time.perf_counter() - started

    for tracker in find_plugins(strategy, BoundaryTrackingPlugin):
        tracker.boundary = None  # most of a checkpoint's size, and the next stage starts anew
    so_far = [inherited + stages[0], *stages[1 : job.index + 1]]
    order = [label for stage in so_far for label in stage]
    by_means = hasattr(strategy.model, "eval_classifier") and own.head in (None, "nearest-mean")
    weights = saved_weights(strategy.model, data.x_train.shape[1:], order, by_means)
    # What is measured is what was saved.
    test = TestSet(config, data, so_far, inherited)
    marks = test.marked(restored(weights, job.backbone).to(device), config.attacks, {})
    entry = test.summary(marks) | {"train_seconds": seconds}
    if any(plugin.has_collapsed for plugin in find_plugins(strategy, AdversarialTrainingPlugin)):
        entry["collapsed"] = True
    return StageOutcome(
        entry=entry,
        weights=weights,
        marks=marks,
        checkpoint=pickling.dumps(strategy, images) if later else None,
        memory=None if later else memory_of(strategy, order, data),
        environment=environment(device),
        options=as_data(options),
    )


def _sources(job: StageJob, data: Data) -> list[Images]:
    x, y = data.x_train, data.y_train
    if job.extends:
        old_x, old_y = job.extends.samples(like=x)
        x, y = torch.cat([old_x, x]), torch.cat([old_y, y])
    return [Images(x, y), Images(data.x_test, data.y_test)]


def _strategy(job: StageJob, data: Data, device: Any, images: list) -> tuple[Any, dict[str, Any]]:
    shape, options = tuple(data.x_train.shape[1:]), {}
    if job.checkpoint is None:
        features = job.backbone(shape, pretrained=job.extends is None)
        setup = Setup(job.config, features, shape, len(data.class_names), device)
        strategy = job.method.build(setup)
        options = setup.used | _other_threat(strategy, job.config)
    else:
        for function in (job.method.function, job.backbone.make):
            if isinstance(function, UserFunction):
                function.load()  # the checkpoint may refer to its file's classes
        try:
            strategy = pickling.loads(job.checkpoint, images, device)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"The checkpoint of stage {job.index} is damaged: {error}") from None
    if any_trait(strategy, "prediction_head"):
        raise ValueError(
            f"{type(strategy).__name__} predicts outside its model, which is all that a run "
            "saves. Measure it in a script of your own, with robust_accuracy_metrics."
        )
    return strategy, options


def _other_threat(strategy: Any, config: Config) -> dict[str, str]:
    listed = find_plugins(strategy, AdversarialTrainingPlugin)
    for plugin in sorted(listed, key=lambda plugin: plugin not in strategy.plugins)[:1]:
        if (ball := declared_ball(plugin.attack)) is None:
            return {"trained_under": "an attack of unstated threat"}
        threat = threat_name(getattr(ball.norm, "name", type(ball.norm).__name__), ball.eps)
        if threat != threat_name(config.norm, config.eps):
            return {"trained_under": threat}
    return {}


def _seed(seed: int, stage: int) -> None:
    state = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.manual_seed(state)
