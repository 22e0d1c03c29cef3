"""Stores runs and checkpoints as the importable release makes them: make.py FOLDER.

The images are made up: each class is one random pattern, with noise.
"""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np

METHODS = ("taba", "best", "flair", "boundary-exemplar", "icarl+at", "mine.py:ours")
METHODS += ("lambdas.py:smoothed",)
OPTIONS = {"model": "mine.py:tiny", "stages": 3, "epochs": 4, "batch_size": 8, "mixed_rows": 4}
OPTIONS |= {"mem_size": 12, "attack_steps": 2, "augment": "none", "fast": False}


def images(each, seed):
    patterns = np.random.RandomState(0).randint(40, 216, (6, 1, 5, 5))
    y = np.arange(6 * each) % 6
    noise = np.random.RandomState(seed).randint(-40, 40, (len(y), 1, 5, 5))
    return (patterns[y] + noise).astype("uint8"), y


def save_data():
    (x, y), (x_test, y_test) = images(10, 1), images(6, 2)
    np.savez("patterns.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)


def config(method, **changes):
    from avalanche_robust.experiments import preset

    return preset("cpu", "patterns.npz", **OPTIONS | changes).config(method, 0)


def stream():
    import torch
    from avalanche.benchmarks import nc_benchmark

    x, y = images(10, 1)
    data = torch.utils.data.TensorDataset(torch.tensor(x) / 255, torch.tensor(y))
    data.targets = y.tolist()
    return nc_benchmark(data, data, 3, task_labels=False, shuffle=False).train_stream


def strategy(name):
    import torch
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin
    from torch import nn

    import avalanche_robust as robust

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(25, 12), nn.Tanh(), nn.Linear(12, 6))
    plugin = getattr(robust, name)(mem_size=12, objective=robust.MART(1.0), fast=False)
    metrics = robust.robust_accuracy_metrics(stream=True, forgetting=True)
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.2, 0.5),
        train_mb_size=8,
        train_epochs=10,
        eval_mb_size=32,
        plugins=[plugin],
        evaluator=EvaluationPlugin(metrics, loggers=[]),
    )


def main():
    import dill
    from avalanche.checkpointing import save_checkpoint
    from avalanche_robust.experiments.stage import train_stage

    from avalanche_robust.experiments import run

    def two_stages(job, data):
        if job.index == 2:
            raise KeyboardInterrupt
        return train_stage(job, data)

    out = Path(sys.argv[1]).resolve()
    os.chdir(Path(__file__).parent)
    os.environ["XDG_STATE_HOME"] = str(out / "state")
    save_data()
    for method in METHODS:
        with contextlib.suppress(KeyboardInterrupt):
            folder = out / "unfinished" / method.rpartition(":")[2]
            run(config(method), folder, progress=False, train=two_stages)
    run(config("flair"), out / "finished" / "flair", progress=False)
    run(config("best", class_order=1), out / "finished" / "shuffled", progress=False)
    Path("patterns.npz").unlink()
    dill.settings["byref"] = True
    for name in ("TABAPlugin", "BestPlugin"):
        learner, stages = strategy(name), stream()
        for stage in range(2):
            learner.train(stages[stage])
            learner.eval(stages[: stage + 1])
        save_checkpoint(learner, out / f"{name}.pkl")


if __name__ == "__main__":
    main()
