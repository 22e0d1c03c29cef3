"""How far an accuracy on a sample can be trusted."""

from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def interval(accuracy: float, count: float) -> tuple[float, float]:
    """The 95% Wilson interval."""
    half = Z * (accuracy * (1 - accuracy) / count + Z**2 / (4 * count**2)) ** 0.5
    low, high = ((accuracy + Z**2 / (2 * count) + s * half) / (1 + Z**2 / count) for s in (-1, 1))
    return max(low, 0.0), min(high, 1.0)
