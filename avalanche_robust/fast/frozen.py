"""The copy of a model that attacks search on: BatchNorm folded, bf16, channels-last."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.checks.containers import mapped
from avalanche_robust.checks.modes import random_state_kept
from avalanche_robust.fast import batch_inner, winograd
from avalanche_robust.fast.attention import PlainAttention
from avalanche_robust.fast.folding import foldable_pairs, folded, is_plain
from avalanche_robust.fast.twin import twin
from avalanche_robust.fast.winograd import Constants

log = logging.getLogger(__name__)

CHECKED_ROWS = 4
TINY_PRODUCTS = 2**22  # multiplications in a pass, below which casting costs more than bf16 saves
# The largest error allowed in a logit, as a share of the largest logit.
FP32_TOLERANCE, BF16_TOLERANCE = 2e-3, 0.1
MASKED = -100.0  # logits below this are masks, and would hide any error
SHORTCUT_NAMES = {
    "folds": "folded BatchNorm",
    "channels_last": "channels-last",
    "bf16": "bf16",
    "batch_inner": "batch-innermost order",
    "winograd": "Winograd",
    "attention": "plain attention",
}
NEEDS = {"batch_inner": "bf16", "winograd": "channels_last", "attention": "bf16"}


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself; emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    allowed = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return device.type == "cpu" and allowed and torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class Shortcuts:
    """The speed-ups in use for one model. With none, it runs in plain fp32."""

    folds: dict[str, str] = field(default_factory=dict)
    channels_last: bool = False
    bf16: bool = False
    batch_inner: bool = False  # in the frozen copy only; it then stands in for channels-last
    winograd: bool = False
    attention: bool = False

    def names(self) -> list[str]:
        return [SHORTCUT_NAMES[name] for name, value in vars(self).items() if value]

    def arrange(self, x: Tensor) -> Tensor:
        if self.channels_last and x.ndim == 4:
            return x.contiguous(memory_format=torch.channels_last)
        return x

    def run(
        self, forward: Callable[[Tensor], Any], x: Tensor, constants: Constants | None = None
    ) -> Any:
        """`forward(x)` with this arithmetic; the result is in fp32."""
        if self.winograd:
            with winograd.Winograd(constants or {}):
                return forward(x)
        if not self.bf16:
            return forward(x)
        with (
            torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False),
            PlainAttention() if self.attention else nullcontext(),
        ):
            return mapped(forward(x), lambda t: t.float() if t.dtype == torch.bfloat16 else t)


class FrozenModel:
    """A model in eval mode as it stands now, whose only gradient is for its input."""

    def __init__(self, model: nn.Module, shortcuts: Shortcuts) -> None:
        self.source = model
        self.reading: Any = getattr(model, "reading", None)  # without one, attacks examine it
        self.shortcuts = shortcuts
        self.net = _freeze(model, shortcuts)
        self._constants: Constants = dict.fromkeys(
            self.net.parameters() if shortcuts.winograd else ()
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.shortcuts.run(self.net, self.arrange(x), self._constants)

    def arrange(self, x: Tensor) -> Tensor:
        """`x` in the memory order that this copy works in; an attack does well to keep it."""
        if self.shortcuts.batch_inner and x.ndim == 4:
            return batch_inner.arrange(x)
        return self.shortcuts.arrange(x)

    @cached_property
    def precise(self) -> FrozenModel:
        """This copy in full precision, for searches that rounding would weaken."""
        return FrozenModel(self.source, replace(self.shortcuts, bf16=False, batch_inner=False))

    @cached_property
    def exact(self) -> FrozenModel:
        """The same model in its own precision, for verdicts."""
        return self if self.shortcuts == Shortcuts() else FrozenModel(self.source, Shortcuts())


class FastPath:
    """Makes frozen copies of one model, with each shortcut that leaves its output as it is."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.shortcuts = Shortcuts()  # those of the latest batch
        self._checked = Shortcuts()
        self._structure: object = None
        self._weights = 0
        self._copies_made = 0

    def freeze(self, model: nn.Module, x: Tensor) -> FrozenModel:
        """A copy of `model`, which is in eval mode, for inputs like `x`."""
        return FrozenModel(model, self.shortcuts_for(model, x))

    def shortcuts_for(self, model: nn.Module, x: Tensor) -> Shortcuts:
        if not self.enabled:
            return self.shortcuts
        self._keep_checked(model, x)
        self.shortcuts = self._checked
        if len(x) < batch_inner.SMALLEST_BATCH and self.shortcuts.batch_inner:
            self.shortcuts = replace(self.shortcuts, batch_inner=False)
        if len(x) * self._weights < TINY_PRODUCTS:
            self.shortcuts = Shortcuts(self.shortcuts.folds)
        return self.shortcuts

    def _keep_checked(self, model: nn.Module, x: Tensor) -> None:
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        structure = (layers, x.shape[1:], x.dtype, x.device)
        if structure != self._structure:
            self._structure, self._copies_made = structure, 0
            self._checked = _promising(model, x[:CHECKED_ROWS])
            # Convolutions and attention use each weight many times, so their work is never tiny.
            weights = sum(parameter.numel() for parameter in model.parameters())
            reuses = self._checked.channels_last or self._checked.attention
            self._weights = TINY_PRODUCTS if reuses else weights
        self._copies_made += 1
        # A fresh BatchNorm does nothing and hides a wrong fold, so check again as training goes.
        if self._copies_made in (1, 16) or self._copies_made % 256 == 0:
            self._checked = _faithful(model, x[:CHECKED_ROWS], self._checked)


def _promising(model: nn.Module, x: Tensor) -> Shortcuts:
    """The shortcuts that suit this model and this hardware."""
    folds = foldable_pairs(model)
    has_convolution = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not has_bf16(x.device):
        tiled = winograd.pays_on(x.device) and winograd.suits(model)
        return Shortcuts(folds, has_convolution, winograd=tiled)
    bf16 = {t.dtype for t in (x, *model.parameters())} == {torch.float32}
    if not (bf16 and x.is_cpu):
        return Shortcuts(folds, has_convolution, bf16)
    with PlainAttention() as attention:
        if _strides_past_a_map(model, x):
            return Shortcuts(folds, has_convolution)
    reorders = batch_inner.suits(model, len(folds))
    return Shortcuts(folds, has_convolution, True, reorders, attention=attention.was_used)


def _strides_past_a_map(model: nn.Module, x: Tensor) -> bool:
    """Whether a convolution's input is narrower than its stride.

    oneDNN's bf16 kernel then leaves uninitialised memory in the gradient of the weights.
    """
    found = []

    def note(convolution: Any, inputs: tuple) -> None:
        found.append(inputs[0].shape[-1] < convolution.stride[-1])

    def watched(name: str, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            module._forward_pre_hooks = module._forward_pre_hooks.copy()
            module.register_forward_pre_hook(note)
        return module

    with random_state_kept(x.device), torch.no_grad():
        twin(_freeze(model, Shortcuts()), watched)(x)
    return any(found)


def _faithful(model: nn.Module, x: Tensor, wanted: Shortcuts) -> Shortcuts:
    """Those of the wanted shortcuts with which the copy still computes what the model does."""
    with random_state_kept(x.device), torch.no_grad():
        expected = FrozenModel(model, Shortcuts())(x).clamp(min=MASKED)
    scale = expected.masked_fill(expected == MASKED, 0).abs().max()
    kept = Shortcuts()
    for name, value in vars(wanted).items():
        if not value or (name in NEEDS and not getattr(kept, NEEDS[name])):
            continue
        trial = replace(kept, **{name: value})
        tolerance = BF16_TOLERANCE if trial.bf16 or x.is_cuda else FP32_TOLERANCE
        try:
            with random_state_kept(x.device), torch.enable_grad():
                probe = x.detach().requires_grad_()
                logits = FrozenModel(model, trial)(probe)
                torch.autograd.grad(logits, probe, torch.ones_like(logits))
            if (logits.clamp(min=MASKED) - expected).abs().max() <= tolerance * scale:
                kept = trial
                continue
            reason = "its output changed"
        except Exception as error:  # such as view() on channels-last, or an operator without bf16
            reason = str(error)
        log.info("The fast path goes on without %s for this model: %s", name, reason)
    return kept


def _freeze(model: nn.Module, shortcuts: Shortcuts) -> nn.Module:
    copies: dict[str, nn.Module] = {}
    folded_norms = set(shortcuts.folds.values())

    def detached(name: str, module: nn.Module) -> nn.Module:
        copies[name] = module
        vars(module)["training"] = False
        tensors: dict = module._parameters
        tensors.update({key: value.detach() for key, value in tensors.items() if value is not None})
        return nn.Identity() if name in folded_norms else module

    net = twin(model, detached)
    for name, module in copies.items():
        tensors: dict = module._parameters
        if name in shortcuts.folds:
            tensors["weight"], tensors["bias"] = folded(module, copies[shortcuts.folds[name]])
        # Cast once here, or autocast would do it again in every step of the attack.
        if type(module) in (nn.Conv1d, nn.Conv2d, nn.Linear) and is_plain(module):
            for key, value in tensors.items():
                if value is not None:
                    tensors[key] = shortcuts.arrange(value.bfloat16() if shortcuts.bf16 else value)
        if shortcuts.batch_inner:
            batch_inner.convert(module)
    return net
