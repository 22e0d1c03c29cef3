"""Examining a model before it is attacked: how to read it, and whether to believe it."""
