"""Refusing data that would not fit, before it is read."""

from pathlib import Path

import psutil

COPIES = 3  # the data as stored, and about two more while training
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def memory_limit() -> int:
    """The bytes available. Inside a container, psutil sees only the host's."""
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])


def check_fits(what: str, stored_bytes: int, file_bytes: int = 0) -> None:
    """`file_bytes` are held beside the stored data only while it is being converted."""
    needed, limit = max(COPIES * stored_bytes, stored_bytes + file_bytes), memory_limit()
    if needed > limit:
        raise ValueError(
            f"Loading and training on {what} needs about {needed / 1e9:,.2f} GB of memory, but "
            f"the limit is the {limit / 1e9:,.2f} GB available. Use fewer or smaller images, or "
            "a machine with more memory."
        )
