"""Evening out a weight update, so that weak directions are learnt as fast as strong ones."""

import torch
from torch import Tensor

# Muon's quintic (Jordan et al., 2024). For speed, singular values end near 1 and not on it.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 4


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U V' for the matrix U S V', by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = _with_norm(matrix.float(), 1)
    # Each iteration multiplies x by a polynomial of x x'. Those are far smaller than a wide x,
    # so their product is formed first.
    gram = x @ x.T
    identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
    factors: list[Tensor] = []
    for _ in range(ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(LINEAR * identity + CUBIC * gram + QUINTIC * (gram @ gram))
    return torch.linalg.multi_dot([*reversed(factors), x]).to(matrix.dtype)


def even_step(step: Tensor) -> Tensor:
    """A convolution's update, orthogonalised but as long as before.

    Weights that it left alone stay as they are: a strategy may have frozen them.
    """
    direction = orthogonalised(step.flatten(1)).reshape(step.shape)
    return _with_norm(direction * step.sign().abs(), step.norm())


def _with_norm(values: Tensor, norm: Tensor | float) -> Tensor:
    return values * (norm / (values.norm() + 1e-12))
