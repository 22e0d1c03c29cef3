"""Adversarially robust continual learning for Avalanche."""
