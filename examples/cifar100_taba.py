"""The paper's experiment: TABA on CIFAR-100 in five stages. Copy it and edit."""

import argparse

import torch
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_robust import (
    PGD,
    AdaptivePGD,
    MarginAttack,
    OrthogonalStepsPlugin,
    TABAPlugin,
    WeightAveragingPlugin,
    robust_accuracy_metrics,
)
from avalanche_robust.experiments import (
    MODELS,
    OneCyclePlugin,
    ProgressBar,
    preset,
    split_benchmark,
    with_head,
)

device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="cifar100", help="a name, an .npz file or a folder")
parser.add_argument(
    "--preset",
    choices=["demo", "cpu", "laptop", "paper"],
    default="paper" if device == "cuda" else "laptop",
    help="paper on a GPU, and else laptop",
)
parser.add_argument("--epochs", type=int, help="in each stage, instead of the preset's")
arguments = parser.parse_args()
settings = preset(arguments.preset)
like_the_paper = arguments.preset != "laptop"

torch.manual_seed(0)
# Avalanche's SplitCIFAR100(5) works as well.
benchmark = split_benchmark(arguments.data, 5, preset=arguments.preset)
training_images = sum(len(experience.dataset) for experience in benchmark.train_stream)
shape = benchmark.train_stream[0].dataset[0][0].shape

# Like iCaRL, the paper trains a linear head and predicts by the nearest class mean.
features = MODELS[settings.model](shape)
model = with_head(features, shape, benchmark.n_classes, nearest_mean=like_the_paper)

if like_the_paper:
    attack, optimization = PGD(settings.eps), [OneCyclePlugin(settings.lr)]
else:
    print("The laptop preset saves time: resnet8 with a linear head, a two-step training attack,")
    print("orthogonal steps and averaged weights. The paper has ResNet-18, PGD-7 and plain SGD.")
    attack = AdaptivePGD(settings.eps)
    optimization = [OrthogonalStepsPlugin(), WeightAveragingPlugin()]

strategy = Naive(
    model=model,
    optimizer=torch.optim.SGD(
        model.parameters(), settings.lr, 0.9, weight_decay=5e-4, nesterov=True
    ),
    train_mb_size=settings.batch_size,
    train_epochs=arguments.epochs or settings.epochs,
    eval_mb_size=256,
    device=device,
    plugins=[TABAPlugin(attack, settings.mem_size or round(0.04 * training_images)), *optimization],
    evaluator=EvaluationPlugin(
        accuracy_metrics(stream=True),
        robust_accuracy_metrics([PGD(settings.eps), MarginAttack(settings.eps)], stream=True),
        loggers=[ProgressBar()],
    ),
)

for stage, experience in enumerate(benchmark.train_stream, start=1):
    strategy.train(experience)
    metrics = strategy.eval(benchmark.test_stream[:stage])
    clean, pgd, margin = (
        100 * metrics[f"{name}_Stream/eval_phase/test_stream/Task000"]
        for name in ("Top1_Acc", "RobustAcc_PGD", "RobustAcc_Margin")
    )
    print(
        f"Stage {stage}, {len(experience.classes_seen_so_far)} classes: "
        f"clean {clean:.1f}%, PGD-7 {pgd:.1f}%, MarginAttack {margin:.1f}%"
    )
