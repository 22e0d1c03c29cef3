"""Finding the BatchNorm layers that can be merged into the convolution before them."""

from collections import Counter, OrderedDict

import torch
from torch import Tensor, fx, nn

from avalanche_robust.fast.twin import twin

FOLDS_INTO: dict[type, type] = {nn.BatchNorm1d: nn.Conv1d, nn.BatchNorm2d: nn.Conv2d}


def is_plain(module: nn.Module) -> bool:
    """Whether nothing hooks into the module, so that its class says all that it computes."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def foldable_pairs(model: nn.Module) -> dict[str, str]:
    """Map each such convolution's name to its BatchNorm's, as `twin` names them."""
    uses = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    shared = {
        id(vars(module)["_forward_hooks"]) for module in model.modules() if uses[id(module)] > 1
    }
    names: dict[nn.Module, str] = {}

    def unhooked(name: str, module: nn.Module) -> nn.Module:
        if is_plain(module) and id(module._forward_hooks) not in shared:
            names[module] = name
        # The user's hooks must never be handed the tracer's stand-in values.
        module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
        return module

    pairs = _pairs_within(twin(model, unhooked))
    return {names[conv]: names[norm] for conv, norm in pairs if conv in names and norm in names}


def folded(conv: nn.Module, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that computes `norm(conv(x))` in eval mode."""
    assert isinstance(conv, nn.Conv1d | nn.Conv2d)
    assert isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    weight, bias = torch.nn.utils.fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    return weight.detach(), bias.detach()


def _holds_norm(module: nn.Module) -> bool:
    return any(type(part) in FOLDS_INTO for child in module.children() for part in child.modules())


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not _holds_norm(module)


def _pairs_within(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    if not _holds_norm(module):
        return []
    try:
        graph = _Tracer().trace(module)
    except Exception:  # data-dependent control flow fails in many ways; its parts may still trace
        return [pair for child in module.children() for pair in _pairs_within(child)]
    called = {
        node: module.get_submodule(str(node.target))
        for node in graph.nodes
        if node.op == "call_module"
    }
    calls = Counter(called.values())
    return [
        (called[source], norm)
        for node, norm in called.items()
        for source in node.all_input_nodes
        if type(called.get(source)) is FOLDS_INTO.get(type(norm), object)
        and len(source.users) == calls[called[source]] == calls[norm] == 1
        and norm.running_var is not None
    ]
