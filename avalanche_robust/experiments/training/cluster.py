"""Training stages on a Ray cluster. Only the driver touches the disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from avalanche_robust.experiments.data import Data
from avalanche_robust.experiments.training.stage import StageJob, StageOutcome, train_stage

RETRIES = 3  # of a stage whose worker or machine died


@contextmanager
def ray_trainer(address: str, data: Data, device: str) -> Iterator[Callable[..., StageOutcome]]:
    """A stand-in for `train_stage` that takes a GPU if the cluster has any, and else a core."""
    try:
        import ray
    except ImportError:
        raise ValueError("A Ray address needs Ray: install avalanche-robust[ray].") from None

    with ray.init(address):
        on_gpu = device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0
        if device.startswith("cuda") and not on_gpu:
            raise ValueError(f"device is {device!r}, but the cluster at {address} has no GPU.")
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_retries=RETRIES)(_train_here)
        shared = ray.put(data)

        def train(job: StageJob, data: Data) -> StageOutcome:
            return ray.get(remote.remote(job, shared))

        yield train


def _train_here(job: StageJob, data: Data) -> StageOutcome:
    # Ray shows a task only the GPU that it was given.
    device = "cuda" if torch.cuda.is_available() and job.config.device != "cpu" else "cpu"
    return train_stage(job.placed(device, threads=1), data)
