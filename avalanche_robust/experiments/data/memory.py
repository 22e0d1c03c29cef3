"""Refusing data that would not fit, before it is read."""

import torch

from avalanche_robust.fast.room import free_bytes

COPIES = 3  # the data as stored, and about two more while training


def memory_limit() -> int:
    return free_bytes(torch.device("cpu"))


def check_fits(what: str, stored_bytes: int, file_bytes: int = 0) -> None:
    """`file_bytes` are held beside the stored data only while it is being converted."""
    needed, limit = max(COPIES * stored_bytes, stored_bytes + file_bytes), memory_limit()
    if needed > limit:
        raise ValueError(
            f"Loading and training on {what} needs about {needed / 1e9:,.2f} GB of memory, but "
            f"the limit is the {limit / 1e9:,.2f} GB available. Use fewer or smaller images, or "
            "a machine with more memory."
        )
