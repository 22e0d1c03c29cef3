"""Attention as two matrix products, on a CPU with bf16, where the fused kernel is far slower."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from avalanche_robust.fast.twin import runs_as_written

MOST_TOKENS = 512  # unlike the fused kernel, this keeps a matrix of tokens by tokens


class PlainAttention(TorchFunctionMode):
    """Within this context, attention over few tokens, with no mask or dropout, is written out."""

    was_used = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and runs_as_written():
            extras = (value for name, value in options.items() if name != "scale")
            is_plain = not any(isinstance(value, Tensor) or value for value in extras)
            if is_plain and args[1].shape[-2] <= MOST_TOKENS:
                self.was_used = True
                return _attention(args[0], args[1], args[2], options.get("scale"))
        if func is multi_head_attention_forward and runs_as_written():
            # It takes the same way by itself when it is asked for its weights.
            has_mask = any(options.get(k) is not None for k in ("attn_mask", "key_padding_mask"))
            if not (options.get("need_weights", True) or has_mask) and len(args[1]) <= MOST_TOKENS:
                self.was_used = True
                weighed = options | {"need_weights": True, "average_attn_weights": False}
                return func(*args, **weighed)[0], None
        return func(*args, **options)


def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return torch.softmax((query * scale) @ key.mT, dim=-1) @ value
