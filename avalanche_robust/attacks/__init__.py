"""Attacks: `attack(model, x, y) -> x_adv` on pixels in [0, 1]. Nothing here knows Avalanche."""
