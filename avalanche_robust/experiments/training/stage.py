"""Training one stage: a function from a checkpoint to the next, which any machine can run."""

import pickle
import platform
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from avalanche_robust.bridge import pickling
from avalanche_robust.bridge.traits import any_trait
from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.methods import Setup
from avalanche_robust.experiments.methods.spec import Method
from avalanche_robust.experiments.models import Shape
from avalanche_robust.experiments.models.weights import restored, saved_weights
from avalanche_robust.experiments.protocol.benchmark import make_benchmark, sources, stage_classes
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.devices import pick_device
from avalanche_robust.experiments.protocol.names import as_data
from avalanche_robust.experiments.schedule import ProgressBar
from avalanche_robust.experiments.training.scoring import Marks, score, summary
from avalanche_robust.experiments.user_code.loading import UserFunction
from avalanche_robust.fast.frozen import has_bf16
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.recipe import find_plugins

PACKAGES = ("avalanche-robust", "avalanche-lib", "torch", "torchvision", "pyautoattack", "numpy")


@dataclass(frozen=True)
class StageJob:
    config: Config
    method: Method
    make_features: Callable[[Shape], torch.nn.Module]
    index: int
    checkpoint: bytes | None
    threads: int | None
    progress: bool

    def placed(self, device: str, threads: int) -> "StageJob":
        config = replace(self.config, device=device)
        return replace(self, config=config, threads=self.threads or threads)


@dataclass(frozen=True)
class StageOutcome:
    entry: dict[str, Any]
    weights: bytes
    marks: Marks
    checkpoint: bytes | None  # None after the last stage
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
    shape, stages = tuple(data.x_train.shape[1:]), stage_classes(config, len(data.class_names))
    images = sources(data)
    own = replace(config, **job.method.options_of_the_run())
    experience = make_benchmark(own, *images).train_stream[job.index]
    _seed(config.seed, job.index)
    options: dict[str, Any] = {}
    strategy = _strategy(job, shape, len(data.class_names), device, images, options)

    started = time.perf_counter()
    strategy.train(experience, pin_memory=False)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - started

    for tracker in find_plugins(strategy, BoundaryTrackingPlugin):
        tracker.boundary = None  # most of a checkpoint's size, and the next stage starts anew
    so_far = stages[: job.index + 1]
    order = [label for stage in stages for label in stage]
    weights = saved_weights(strategy.model, shape, order, seen=sum(map(len, so_far)))
    # What is measured is what was saved.
    marks = score(restored(weights, job.make_features).to(device), data, config, config.attacks, {})
    return StageOutcome(
        entry={**summary(marks, data, so_far), "train_seconds": seconds},
        weights=weights,
        marks=marks,
        checkpoint=pickling.dumps(strategy, images) if so_far != stages else None,
        environment=environment(device),
        options=as_data(options),
    )


def _strategy(
    job: StageJob, shape: Shape, classes: int, device: Any, images: list, options: dict[str, Any]
) -> Any:
    if job.checkpoint is None:
        features = job.make_features(shape)
        strategy = job.method.build(
            Setup(job.config, features, shape, classes, device, (), options)
        )
    else:
        for function in (job.method.function, job.make_features):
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
    for logger in strategy.evaluator.loggers:
        if isinstance(logger, ProgressBar):
            logger.shown = job.progress
    return strategy


def _seed(seed: int, stage: int) -> None:
    state = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.manual_seed(state)


def environment(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "versions": {"python": platform.python_version(), **{p: version(p) for p in PACKAGES}},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if on_gpu else _processor(),
            "type": device.type,
            "bf16": has_bf16(device),
            "threads": torch.get_num_threads(),
        },
    }


def _processor() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))
