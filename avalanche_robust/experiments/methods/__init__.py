"""The methods by name. Each is a function from a `Setup` to an Avalanche strategy."""

from .catalogue import METHODS
from .recipes import best
from .rivals import _no_loss
from .setup import Setup

__all__ = ["METHODS", "Setup", "_no_loss", "best"]  # checkpoints of `flair` name its criterion
