"""How many samples go through a model at once when it is measured."""

import math

import torch
from torch import Tensor

from avalanche_robust.attacks.threat import Classifier, exact

PROBED_ROWS, FEWEST_ROWS, MOST_ROWS = 8, 8, 2048
SHARE_OF_MEMORY = 1 / 16  # of all that the GPU has: what is free would vary from run to run
GPU_GRAIN = 64  # below this, a pass takes as long as Python needs to launch it


def rows_at_once(model: Classifier, x: Tensor, usual: int) -> int:
    """On a GPU, the largest power of two whose activations fit; elsewhere `usual`."""
    if not x.is_cuda:
        return usual
    probe, before = x[:PROBED_ROWS].detach().requires_grad_(), torch.cuda.memory_allocated(x.device)
    try:
        with torch.enable_grad():
            logits = exact(model)(probe)
    except RuntimeError:  # it takes no gradient, which a tailored attack may not need
        return usual
    held = torch.cuda.memory_allocated(x.device) - before
    if held <= 0 or not logits.requires_grad:
        return usual
    fitting = int(SHARE_OF_MEMORY * torch.cuda.mem_get_info(x.device)[1] * len(probe))
    fitting //= held + 8 * probe.nbytes  # an attack keeps several copies of its input
    return min(max(2 ** fitting.bit_length() // 2, FEWEST_ROWS), MOST_ROWS)


def padded(rows: Tensor, batch_size: int) -> Tensor:
    """Repeat rows up to 4, 8, 12, 16, 24, 32, 48...: kernels are prepared for each batch size."""
    grain = max(GPU_GRAIN if rows.is_cuda else 4, 2 ** (len(rows) - 1).bit_length() // 4)
    size = min(batch_size, grain * math.ceil(len(rows) / grain))
    return rows[torch.arange(size, device=rows.device) % len(rows)]
