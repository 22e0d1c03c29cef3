"""Adversarially robust continual learning for Avalanche."""

import lazy_loader

from avalanche_robust import moved

# Avalanche takes seconds to import, so each name of __init__.pyi loads at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
moved.register()
