"""The networks of a run, their heads, and their saved form."""

from .heads import Classifier, with_head
from .nets import MODELS, Centre, Residual, Shape

__all__ = ["MODELS", "Centre", "Classifier", "Residual", "Shape", "with_head"]
