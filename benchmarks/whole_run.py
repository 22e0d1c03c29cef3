"""A whole `run` as a process, beside the same experiment on Avalanche with torchattacks."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader

from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.models import MODELS, with_head
from avalanche_robust.experiments.protocol.benchmark import make_benchmark, sources
from avalanche_robust.experiments.protocol.config import preset
from avalanche_robust.experiments.schedule import OneCyclePlugin, ProgressBar
from benchmarks import peers
from benchmarks.timing import OURS, PLAIN, Row, race


def whole_run(data: str, name: str, epochs: int, device: torch.device) -> Iterator[Row]:
    with TemporaryDirectory() as out:
        options = {"data": data, "epochs": epochs, "device": device, "attacks": "pgd", "out": out}
        arguments = [f"--{option}={value}" for option, value in options.items()]
        commands = {
            OURS: ["avalanche_robust", "run", f"--preset={name}", *arguments],
            PLAIN: [__name__, data, name, str(epochs), str(device), out],
        }
        start = partial(subprocess.run, check=True, capture_output=True)
        times = race(
            {k: partial(start, [sys.executable, "-m", *c]) for k, c in commands.items()}, 1
        )
    yield Row(
        f"A whole `run` of TABA, `{name}`, {epochs} epochs a stage",
        times,
        "start-up to last figure",
    )


def on_plain_stack(source: str, name: str, epochs: int, device: str, out: Path) -> None:
    data = load_data(source)
    config = preset(name, source).config("taba", 0).resolved(len(data.y_train))
    benchmark, shape = make_benchmark(config, *sources(data)), tuple(data.x_train.shape[1:])
    model = with_head(MODELS[config.model](shape), shape, benchmark.n_classes, nearest_mean=False)
    memory = peers.herding_buffer(config.mem_size or 0, model, "feature_extractor")
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), config.lr, 0.9, nesterov=True),
        train_mb_size=config.batch_size,
        eval_mb_size=256,
        train_epochs=epochs,
        device=device,
        plugins=[peers.PeerTABA(benchmark.n_classes, memory), OneCyclePlugin(config.lr)],
        evaluator=EvaluationPlugin(loggers=[ProgressBar()]),
    )
    for stage, experience in enumerate(benchmark.train_stream, start=1):
        strategy.train(experience)
        torch.save(model.state_dict(), out / f"peer-{stage}.pt")
        attack, right = peers.pgd(model.eval()), torch.zeros(2, device=device)
        for tested in benchmark.test_stream[:stage]:
            for x, y, _ in DataLoader(tested.dataset, batch_size=128):
                x, y = x.to(device), y.to(device)
                inputs = x, attack(x, y)
                with torch.no_grad():
                    right += torch.stack([(model(batch).argmax(1) == y).sum() for batch in inputs])
        print(f"Stage {stage}: right when clean and under PGD {right.tolist()}")


if __name__ == "__main__":
    on_plain_stack(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4], Path(sys.argv[5]))
