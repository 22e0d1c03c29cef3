"""Evening out a weight update, so that weak directions are learnt as fast as strong ones."""

import torch
from torch import Tensor

# Muon's quintic (Jordan et al., 2024). For speed, singular values end near 1 and not on it.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 4


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """About U V' for the matrix U S V', by Newton-Schulz iterations in `dtype`."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    x = _with_norm(matrix, 1).to(dtype)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x.to(matrix.dtype)


def even_step(step: Tensor, dtype: torch.dtype) -> Tensor:
    """A convolution's update, orthogonalised but as long as before.

    Weights that it left alone stay as they are: a strategy may have frozen them.
    """
    direction = orthogonalised(step.flatten(1), dtype).reshape(step.shape)
    return _with_norm(direction * step.sign().abs(), step.norm())


def _with_norm(values: Tensor, norm: Tensor | float) -> Tensor:
    return values * (norm / (values.norm() + 1e-12))
