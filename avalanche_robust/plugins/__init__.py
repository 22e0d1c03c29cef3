"""Avalanche plugins that join the method, the attacks and the bridge."""
