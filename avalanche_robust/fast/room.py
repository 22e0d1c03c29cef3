"""How much memory a device has free."""

from pathlib import Path

import psutil
import torch

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":  # what torch has reserved and does not use is free too
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # Inside a container, psutil sees only the host's.
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])
