"""Read logits and gradients for a measurement, refusing those that would pass for robustness."""

import torch
from torch import Tensor

from avalanche_robust.attacks.batching import padded
from avalanche_robust.attacks.threat import Classifier
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.gradients import NO_GRADIENT

NAN_LOGITS = (
    "The model returned NaN or +inf logits, so it makes no prediction to measure. "
    "Look for diverged weights, or for a feature vector of length 0 that is normalised."
)
NAN_GRADIENT = (
    "The model's input gradient is NaN or infinite, which would stop the attack and pass for "
    "robustness. Look for sqrt, log or a division at 0, also in the unused side of torch.where."
)


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of 1 or more.")


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """How far each wrong class lies above the label; -inf for the label itself."""
    label = y[:, None]
    return (logits - logits.gather(1, label)).scatter_(1, label, -torch.inf)


def check_logits(logits: Tensor) -> Tensor:
    if not logits.max() < torch.inf:  # -inf is allowed: it masks a class
        raise FloatingPointError(NAN_LOGITS)
    return logits


def input_gradient(output: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """The gradient of `(output * weights).sum()` for `x` alone: no parameter's `.grad` fills."""
    if output.requires_grad:
        (gradient,) = torch.autograd.grad(output, x, weights, allow_unused=True)
        if gradient is not None:
            return gradient
    raise Unfit(NO_GRADIENT)


def predict(model: Classifier, x: Tensor, batch_size: int) -> Tensor:
    """Checked logits for any number of inputs, in at least single precision."""
    parts = [check_logits(model(padded(b, batch_size)))[: len(b)] for b in x.split(batch_size)]
    logits = torch.cat(parts)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def first_twins(logits: Tensor, y: Tensor) -> Tensor:
    """For each column, the first that equals it in every row. A label's column has no twin.

    Growing heads give all their unseen classes one score. Taken one by one, those classes would
    use up an attack's targets.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    label_mark = torch.where(torch.isin(columns, y), columns, -1)
    _, kind = torch.cat([logits, label_mark[None]]).unique(dim=1, return_inverse=True)
    return columns.scatter_reduce(0, kind, columns, "amin", include_self=False)[kind]
