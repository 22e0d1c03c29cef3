"""Robust accuracy, inside a strategy and outside one."""
