from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.logging import InteractiveLogger
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.optim import SGD

from avalanche_robust import AdaptivePGD, BestPlugin, MarginAttack, robust_accuracy_metrics
from avalanche_robust.experiments import split_benchmark

benchmark = split_benchmark("digits")  # or any Avalanche benchmark, such as SplitCIFAR100(5)
model = SimpleMLP(input_size=64)
strategy = Naive(
    model=model,
    optimizer=SGD(model.parameters(), lr=0.05, momentum=0.9),
    train_mb_size=32,
    train_epochs=10,
    eval_mb_size=128,
    plugins=[BestPlugin(AdaptivePGD(eps=0.1), mem_size=200)],
    evaluator=EvaluationPlugin(
        accuracy_metrics(stream=True),
        robust_accuracy_metrics(MarginAttack(eps=0.1), stream=True),
        loggers=[InteractiveLogger()],
    ),
)
for stage, experience in enumerate(benchmark.train_stream):
    strategy.train(experience)
    strategy.eval(benchmark.test_stream[: stage + 1])
