"""The samples of any loader: tuples or dicts, of tensors or NumPy arrays."""

import inspect
from annotationlib import Format
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from avalanche_robust.attacks.examined import as_inputs, as_labels
from avalanche_robust.bridge.scorer import has_many_heads
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.fast.twin import unwrapped
from avalanche_robust.method.rows import Rows

INPUT_KEYS = ("x", "pixel_values", "image", "images", "img", "pixels", "input", "inputs", "data")
LABEL_KEYS = ("y", "labels", "label", "target", "targets")
TASK_KEYS = ("t", "task", "task_id", "task_label", "task_labels")
FORM = "Batches must be (x, y), with task labels last for a multi-head model"


def rows_of(batch: Any, net: nn.Module) -> Rows:
    """One batch, with its inputs as they come, on the model's device."""
    if isinstance(batch, Mapping):
        batch = _in_order(batch, net)
    if not isinstance(batch, Sequence) or len(batch) < 2 + has_many_heads(net):
        raise Unfit(f"{FORM}, but the loader gave a {type(batch).__name__} that is neither.")
    if not all(hasattr(field, "shape") for field in batch[:1]):
        raise Unfit(f"{FORM}, and x one tensor, but it is a {type(batch[0]).__name__}.")
    x = as_inputs(batch[0], net)
    device = next(iter([*net.parameters(), *net.buffers(), x])).device
    y = as_labels(batch[1], len(x))
    heads = torch.as_tensor(batch[-1]) if has_many_heads(net) else torch.zeros(len(x))
    return Rows(x.detach().to(device), y.to(device), heads.to(device).long())


def _in_order(batch: Mapping, net: nn.Module) -> list[Any]:
    signature = inspect.signature(unwrapped(net).forward, annotation_format=Format.STRING)
    arguments = list(signature.parameters)
    wanted = [(*arguments[:1], *INPUT_KEYS), LABEL_KEYS, *[TASK_KEYS] * has_many_heads(net)]
    keys = [next((key for key in names if key in batch), None) for names in wanted]
    if keys[0] is None and len(others := batch.keys() - set(keys)) == 1:
        (keys[0],) = others
    if None in keys:
        raise Unfit(f"{FORM}, or dicts with keys such as 'x' and 'y'; these have {list(batch)}.")
    if unused := [key for key in batch if key in arguments and key not in keys]:
        raise Unfit(
            f"{FORM}. These dicts also hold {unused}, which the model takes and an attack cannot "
            "pass on. Leave that out, or measure inside a strategy whose forward() passes it."
        )
    return [batch[key] for key in keys]
