"""The loss terms of the method. Each returns one value for each row."""

from torch import Tensor
from torch.nn.functional import cosine_similarity


def soft_cross_entropy(logits: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy against class weights; a class of weight 0 may be masked with -inf."""
    return -(weights * logits.log_softmax(dim=1).masked_fill(weights == 0, 0)).sum(dim=1)


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Cross-entropy against the teacher's probabilities. Both come as the old classes' logits."""
    return soft_cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(dim=1))


def feature_distance(features: Tensor, teacher_features: Tensor) -> Tensor:
    return 1 - cosine_similarity(features.float(), teacher_features.float())


def divergence(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(reference || model), with a gradient for both."""
    reference = reference_logits.softmax(dim=1)
    return soft_cross_entropy(logits, reference) - soft_cross_entropy(reference_logits, reference)
