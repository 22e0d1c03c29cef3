"""The loss terms of the method. Each returns one value for each row."""

from torch import Tensor


def soft_cross_entropy(logits: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy against class weights; a class of weight 0 may be masked with -inf."""
    return -(weights * logits.log_softmax(dim=1).masked_fill(weights == 0, 0)).sum(dim=1)


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Cross-entropy against the teacher's probabilities. Both come as the old classes' logits."""
    return soft_cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(dim=1))


def divergence(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(reference || model), with a gradient for both."""
    reference = reference_logits.softmax(dim=1)
    return soft_cross_entropy(logits, reference) - soft_cross_entropy(reference_logits, reference)
