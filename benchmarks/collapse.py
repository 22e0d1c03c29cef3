"""python -m benchmarks.collapse --data cifar10"""

import torch
import tyro
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import DataLoader

from avalanche_robust import PGD, AdversarialTrainingPlugin, AutoAttack, MarginAttack, robust_report
from avalanche_robust.experiments import MODELS, split_benchmark
from benchmarks.timing import seconds

COLLAPSED_SHARE = 0.1  # of the training attack's survivors, those that PGD-7 leaves


def collapse(data: str = "cifar10", eps: float = 16 / 255, most_epochs: int = 60) -> None:
    """Train on one-step attacks until the net only fools that attack, then measure it."""
    torch.manual_seed(0)
    benchmark = split_benchmark(data, 1, augment="none")
    (train,), (test,) = benchmark.train_stream, benchmark.test_stream
    features = MODELS["small-cnn"](train.dataset[0][0].shape)
    model = nn.Sequential(features, nn.Linear(512, benchmark.n_classes))
    fgsm = PGD(eps, steps=1, step_size=eps, random_start=False)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4),
        train_mb_size=128,
        train_epochs=2,
        plugins=[AdversarialTrainingPlugin(fgsm)],
        evaluator=EvaluationPlugin(),
    )
    loader, attacks = DataLoader(test.dataset, 256), {"FGSM": fgsm, "PGD-7": PGD(eps)}
    for epoch in range(2, most_epochs + 1, 2):
        strategy.train(train)
        found = robust_report(model, loader, attacks, max_samples=1000)
        print(f"Epoch {epoch}: clean {found.clean:.1%},", _in_percent(found.by_attack), flush=True)
        if found.by_attack["PGD-7"] < COLLAPSED_SHARE * found.by_attack["FGSM"]:
            break

    def measure() -> None:
        print(_in_percent(robust_report(model, loader, attack, max_samples=1000).by_attack))

    for attack in (MarginAttack(eps), AutoAttack(eps)):  # noqa: B007
        print(f"in {seconds(measure):.1f} s")


def _in_percent(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())


if __name__ == "__main__":
    tyro.cli(collapse)
