"""Running methods by seeds, on this machine's cores or GPUs or on a Ray cluster."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context, parent_process
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cloudpickle
import numpy as np
import torch
from tqdm import tqdm

from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.methods.spec import find_method
from avalanche_robust.experiments.models.backbones import find_model
from avalanche_robust.experiments.noise import quieten_dependencies
from avalanche_robust.experiments.protocol.config import Protocol
from avalanche_robust.experiments.protocol.devices import pick_device
from avalanche_robust.experiments.protocol.names import labelled, run_folder
from avalanche_robust.experiments.protocol.preparation import prepared
from avalanche_robust.experiments.training.cluster import ray_trainer
from avalanche_robust.experiments.training.logbook import check_logs
from avalanche_robust.experiments.training.runner import run
from avalanche_robust.experiments.training.stage import StageJob, StageOutcome, train_stage

NameOrFunction = str | Callable[..., Any]
Trainer = Callable[[StageJob, Data], StageOutcome]


def compare(
    protocol: Protocol,
    methods: Sequence[NameOrFunction] | Mapping[str, NameOrFunction],
    seeds: Sequence[int],
    out: Path | str,
    *,
    workers: int | None = None,
    ray_address: str | None = None,
    trust_checkpoint: bool = False,
    log: Sequence[str] = (),
) -> dict[Path, BaseException]:
    """Run each method with each seed into `out/METHOD/seed-N`. Returns the runs that failed.

    Args:
        protocol: From `preset`.
        methods: Names as on the command line, or functions, which `functools.partial` may give
            arguments. In a dict, each has its key for a label.
        seeds: Each method runs once with each.
        out: The comparison's folder.
        workers: How many runs train at once on this machine; by default one for each GPU, or core.
        ray_address: Train on this Ray cluster instead.
        trust_checkpoint: Go on from checkpoints that another user or machine signed.
        log: Any of "tensorboard" and "wandb", which get each stage's figures.
    """
    if not methods or not seeds:
        raise ValueError("A comparison needs at least one method and one seed.")
    if workers is not None and workers < 1:
        raise ValueError(f"workers is {workers}; it must be 1 or more.")
    check_logs(log)
    find_model(protocol.model)
    if isinstance(methods, Mapping):
        labels = [labelled(method, label) for label, method in methods.items()]
    else:
        labels = [labelled(method) for method in dict.fromkeys(methods)]
    found = [find_method(label) for label in labels]
    runs = {
        run_folder(Path(out).expanduser(), label, seed): protocol.config(label, seed)
        for seed in seeds
        for label in labels
    }
    if len({str(folder).casefold() for folder in runs}) < len(labels) * len(set(seeds)):
        raise ValueError(f"Two of {labels} would share a folder; rename a function.")
    data = prepared(protocol)
    for label, method in zip(labels, found, strict=True):
        method.check(protocol.config(label).for_data(data), len(data.class_names))
    if ray_address is None:
        devices = _devices(protocol.device, workers, len(runs))
        trainer, at_once = _local_trainer(devices, data), len(devices)
    else:
        trainer, at_once = ray_trainer(ray_address, data, protocol.device), len(runs)

    failures: dict[Path, BaseException] = {}
    options: dict[str, Any] = {
        "data": data,
        "log": log,
        "progress": False,
        "trust_checkpoint": trust_checkpoint,
    }
    threads = ThreadPoolExecutor(at_once)
    with trainer as train:
        try:
            folders = {
                threads.submit(run, config, folder, train=train, **options): folder
                for folder, config in runs.items()
            }
            for done in tqdm(as_completed(folders), total=len(runs), unit="run"):
                if (error := done.exception()) is not None:
                    failures[folders[done]] = error
                    tqdm.write(f"{folders[done]} failed: {error}")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return failures


def _devices(device: str, workers: int | None, runs: int) -> list[str]:
    """One entry for each worker."""
    if (chosen := pick_device(device)).type == "cpu":
        return ["cpu"] * min(runs, workers or torch.get_num_threads())
    gpus = [str(chosen)]
    if chosen == torch.device("cuda"):
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [gpus[i % len(gpus)] for i in range(min(runs, workers or len(gpus)))]


@contextmanager
def _local_trainer(devices: list[str], data: Data) -> Iterator[Trainer]:
    """Each worker is a pool of one process, so that a crash takes no other run with it."""
    threads = max(1, torch.get_num_threads() // len(devices))
    context = get_context("spawn")
    # As arrays: tensors would go through shared memory, of which containers have little.
    arrays = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in vars(data).items()}
    pools: list[ProcessPoolExecutor] = []

    def new_pool() -> ProcessPoolExecutor:
        pools.append(ProcessPoolExecutor(1, context, quieten_dependencies))
        pools[-1].submit(_start_worker, arrays)  # only now does it import Avalanche
        return pools[-1]

    idle: SimpleQueue[tuple[str, ProcessPoolExecutor]] = SimpleQueue()
    for device in devices:
        idle.put((device, new_pool()))

    def train(job: StageJob, data: Data) -> StageOutcome:
        device, pool = idle.get()
        try:
            sent = cloudpickle.dumps(job.placed(device, threads))
            return cloudpickle.loads(pool.submit(_train_in_worker, sent).result())
        except BrokenProcessPool:
            pool = new_pool()
            raise RuntimeError("Its process died, perhaps for lack of memory.") from None
        finally:
            idle.put((device, pool))

    try:
        yield train
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


_worker_data: list[Data] = []


def _start_worker(arrays: dict) -> None:
    tensors: dict = {
        k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in arrays.items()
    }
    _worker_data.append(Data(**tensors))
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _train_in_worker(job: bytes) -> bytes:
    return cloudpickle.dumps(train_stage(cloudpickle.loads(job), _worker_data[0]))
