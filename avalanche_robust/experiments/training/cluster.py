"""Training stages on a Ray cluster. Only the driver touches the disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
        if device not in ("auto", "cpu") and not on_gpu:
            raise ValueError(f"device is {device!r}, but the cluster at {address} has no GPU.")
        remote = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_retries=RETRIES)(train_stage)
        # Ray shows a task only its own GPU. If torch cannot use that, the stage says why.
        shared = ray.put(data)

        def train(job: StageJob, data: Data) -> StageOutcome:
            return ray.get(
                remote.remote(job.placed("cuda" if on_gpu else "cpu", threads=1), shared)
            )

        yield train
