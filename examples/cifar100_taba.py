"""The paper's experiment: TABA on CIFAR-100 in five stages. Copy it and edit."""

import argparse
import time

import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_robust import PGD, MarginAttack, TABAPlugin, robust_accuracy_metrics
from avalanche_robust.experiments import preset, split_benchmark
from avalanche_robust.experiments.models import MODELS, with_head
from avalanche_robust.experiments.schedule import OneCyclePlugin, ProgressBar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="cifar100", help="a name, an .npz file or a folder")
parser.add_argument("--preset", choices=["demo", "cpu", "paper"], help="paper, if there is a GPU")
parser.add_argument("--epochs", type=int, help="in each stage, instead of the preset's")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if arguments.preset is None and device == "cpu":
    print("There is no GPU, so this runs the cpu preset: a small net, not the paper's ResNet-18.")
settings = preset(arguments.preset or ("paper" if device == "cuda" else "cpu"))

torch.manual_seed(0)
benchmark = split_benchmark(arguments.data, settings.stages)  # SplitCIFAR100(5) works as well
training_images = sum(len(experience.dataset) for experience in benchmark.train_stream)
shape = benchmark.train_stream[0].dataset[0][0].shape

# Like iCaRL, it trains a linear head and predicts by the nearest class mean.
model = with_head(MODELS[settings.model](shape), shape, benchmark.n_classes, nearest_mean=True)

attack = PGD(settings.eps)
taba = TABAPlugin(
    attack,
    mem_size=settings.mem_size or round(0.04 * training_images),
    mixed_rows=settings.mixed_rows,
)
strategy = Naive(
    model=model,
    optimizer=torch.optim.SGD(
        model.parameters(), settings.lr, 0.9, weight_decay=settings.weight_decay, nesterov=True
    ),
    train_mb_size=settings.batch_size,
    train_epochs=arguments.epochs or settings.epochs,
    eval_mb_size=256,
    device=device,
    plugins=[taba, OneCyclePlugin(settings.lr)],
    evaluator=EvaluationPlugin(
        accuracy_metrics(stream=True),
        robust_accuracy_metrics([attack, MarginAttack(settings.eps)], stream=True),
        loggers=[ProgressBar()],
    ),
)

for stage, experience in enumerate(benchmark.train_stream, start=1):
    started = time.perf_counter()
    strategy.train(experience)
    seconds = time.perf_counter() - started
    metrics = strategy.eval(benchmark.test_stream[:stage])
    clean, pgd, margin = (
        100 * metrics[f"{name}_Stream/eval_phase/test_stream/Task000"]
        for name in ("Top1_Acc", "RobustAcc_PGD", "RobustAcc_Margin")
    )
    print(
        f"Stage {stage}, {len(experience.classes_seen_so_far)} classes, {seconds:.0f} s: "
        f"clean {clean:.1f}%, PGD-7 {pgd:.1f}%, MarginAttack {margin:.1f}%"
    )
