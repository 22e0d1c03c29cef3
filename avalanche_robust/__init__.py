"""Adversarially robust continual learning for Avalanche."""

from avalanche_robust.attacks.adaptive import AdaptivePGD
from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.torchattack import TorchAttack
from avalanche_robust.bridge.traits import Traits
from avalanche_robust.method.objectives import MART, TRADES
from avalanche_robust.metrics.accuracy import robust_accuracy_metrics, robust_curve_metrics
from avalanche_robust.metrics.loggers import CSVMetricsLogger, WandBMetricsLogger
from avalanche_robust.metrics.standalone import robust_accuracy, robust_curve, robust_report
from avalanche_robust.metrics.training import adversarial_image_metrics, boundary_metrics
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.averaging import WeightAveragingPlugin
from avalanche_robust.plugins.balance import ClassBalancePlugin
from avalanche_robust.plugins.best import BestPlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.buffer import HerdingBuffer
from avalanche_robust.plugins.distillation import CleanDistillationPlugin
from avalanche_robust.plugins.orthogonal import OrthogonalStepsPlugin
from avalanche_robust.plugins.taba import TABAPlugin

__all__ = [
    "MART",
    "PGD",
    "TRADES",
    "AdaptivePGD",
    "AdversarialTrainingPlugin",
    "AutoAttack",
    "BestPlugin",
    "BoundaryTrackingPlugin",
    "CSVMetricsLogger",
    "ClassBalancePlugin",
    "CleanDistillationPlugin",
    "HerdingBuffer",
    "MarginAttack",
    "OrthogonalStepsPlugin",
    "TABAPlugin",
    "TorchAttack",
    "Traits",
    "WandBMetricsLogger",
    "WeightAveragingPlugin",
    "adversarial_image_metrics",
    "boundary_metrics",
    "robust_accuracy",
    "robust_accuracy_metrics",
    "robust_curve",
    "robust_curve_metrics",
    "robust_report",
]
