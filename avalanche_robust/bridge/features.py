"""The features that a model's head classifies."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.models import MultiHeadClassifier
from torch import Tensor, nn

from avalanche_robust.bridge.batches import unaugmented
from avalanche_robust.bridge.scorer import Scorer, has_many_heads, scorer_of, training_net
from avalanche_robust.checks.faults import Unfit
from avalanche_robust.checks.modes import eval_mode, random_state_kept
from avalanche_robust.fast.twin import probe_of, twin, unwrapped
from avalanche_robust.method.pixels import PixelScale
from avalanche_robust.method.rows import Rows

log = logging.getLogger(__name__)

BATCH_VALUES = 2**19  # 170 CIFAR images, or 3 at 224x224
OUTPUT = ":output"
HOW_TO_NAME = (
    "Pass features='NAME', the layer whose input they are as model.named_modules() names it, or "
    f"features='NAME{OUTPUT}' for a layer's output."
)


class Call(NamedTuple):
    name: str
    module: nn.Module
    input: Any
    output: Any


@dataclass(frozen=True)
class FeatureLayer:
    """Where a model's features pass. Without `names`, its logits stand in for them."""

    names: tuple[str, ...] = ()
    output: bool = False

    def __str__(self) -> str:
        side = "output" if self.output else "input"
        return f"the {side} of {', '.join(map(repr, self.names))}" if self.names else "the logits"

    @contextmanager
    def watched(self, model: nn.Module) -> Iterator[list[Tensor]]:
        """Collects what passes there, for `features`."""
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in map(model.get_submodule, self.names):
                if self.output:
                    hook = layer.register_forward_hook(lambda m, x, output: seen.append(output))
                else:
                    hook = layer.register_forward_pre_hook(lambda m, x: seen.append(x[0]))
                hooks.enter_context(hook)
            yield seen

    def features(self, seen: list[Tensor], logits: Tensor, heads: Tensor) -> Tensor:
        if not self.names:
            return logits
        rows = len(logits)
        if seen and (len(seen[-1]) == rows or rows == 1):
            return seen[-1][:rows].reshape(rows, -1)
        if sum(map(len, seen)) != rows:
            raise Unfit(
                f"{self.names[0]!r} does not see each sample's features once. {HOW_TO_NAME}"
            )
        # Multi-head models take one task after another, and DataParallel a share on each GPU.
        shares = sorted(seen, key=lambda share: share.device.index or 0)
        joined = torch.cat([share.flatten(1).to(logits.device) for share in shares])
        return joined[heads.argsort(stable=True).argsort()]


def layer_name(model: nn.Module, layer: str | nn.Module | None) -> str | None:
    """The option `features` as a name, which still holds for copies of the model."""
    names = {module: name for name, module in unwrapped(model).named_modules()}
    if layer is None or (isinstance(layer, str) and layer.removesuffix(OUTPUT) in names.values()):
        return layer
    if layer not in names:
        last = ", ".join(map(repr, list(names.values())[-5:]))
        raise Unfit(f"features is {layer!r}, which is no layer of the model. Its last are {last}.")
    return names[layer]  # type: ignore[index]


def feature_layer(scorer: Scorer, rows: Rows, named: str | None) -> FeatureLayer:
    """The layer `named`; else the output of `model.feature_extractor`; else the head's input."""
    model = scorer.model
    calls, width = layer_calls(scorer, rows)
    if named is not None:
        name = named.removesuffix(OUTPUT)
        if not (call := next((call for call in calls if call.name == name), None)):
            raise Unfit(f"features is {named!r}, but Python never calls that layer in training.")
        # Nobody means the image itself, unless it goes straight into the head.
        is_backbone = call.input is calls[-1].input and not _scores(call, [call], width)
        return FeatureLayer((name,), name != named or is_backbone)
    for call in calls:
        if call.name == "feature_extractor" and isinstance(call.output, Tensor):
            return FeatureLayer((call.name,), output=True)
    for owner, module in model.named_modules():
        if isinstance(module, MultiHeadClassifier):
            return FeatureLayer(_layers_like(model, owner, nn.Linear))
    weighted = [call for call in calls if _is_weighted_leaf(call)]
    # The head runs last, unless the model has further outputs.
    candidates = reversed(weighted) if scorer.reading.path else weighted[-1:]
    head = next((call for call in candidates if _scores(call, weighted, width)), None)
    if head is None and weighted and not scorer.reading.path:
        head = weighted[-1] if _passes_through(weighted[-1], calls[-1].output) else None
    if head is None and any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        log.warning("TorchScript hides a model's features, so its logits stand in for them.")
        return FeatureLayer()
    if head is None:
        raise Unfit(f"No layer of the model turns features into its {width} scores. {HOW_TO_NAME}")
    owner = head.name.rpartition(".")[0]
    if scorer.is_multi_head and isinstance(
        model.get_submodule(owner), nn.ModuleDict | nn.ModuleList
    ):
        return FeatureLayer(_layers_like(model, owner, type(head.module)))
    return FeatureLayer((head.name,))


def layer_calls(scorer: Scorer, rows: Rows) -> tuple[list[Call], int]:
    """Each call of a layer in one pass, in the order of their ends, and the output's width."""
    calls: list[Call] = []

    def note(name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        calls.append(Call(name, module, inputs[0] if inputs else None, output))

    with eval_mode(scorer), torch.no_grad(), random_state_kept(rows.x.device):
        bound, index = next(scorer.by_head(rows))
        probe = probe_of(bound)
        # A twin shares its original's hooks, and so can be told by them.
        originals = reversed(list(scorer.model.named_modules()))
        names = {id(module._forward_hooks): name for name, module in originals}
        for module in probe.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                name = names[id(module._forward_hooks)]
                module._forward_hooks = module._forward_hooks.copy()
                module.register_forward_hook(partial(note, name))
        width = probe.outputs(rows.x[index]).shape[1] - scorer.reading.binary
    return calls, width


@torch.no_grad()
def extract_features(agent: Any, dataset: Any, named: str | None) -> tuple[Tensor, Tensor]:
    """The features and label of each unaugmented sample. The model is left exactly as it was."""
    many_heads = has_many_heads(agent.model)
    first = next(unaugmented(agent, dataset, 1, many_heads))[1]
    size = max(16, BATCH_VALUES // first.x.numel())
    features, labels, layer = [], [], None
    with eval_mode(agent.model):
        net = twin(training_net(agent.model), lambda _, module: module)
        for layout, rows in unaugmented(agent, dataset, size, many_heads):
            if layer is None:
                scorer = scorer_of(agent, net, PixelScale(), layout)  # inputs go in as they come
                scorer.examine(rows, steady=False, gradient=False)
                layer = feature_layer(scorer, rows[:2], named)
            features.append(scored(scorer, layer, rows)[1])
            labels.append(rows.labels)
    return torch.cat(features), torch.cat(labels)


def scored(scorer: Scorer, layer: FeatureLayer, rows: Rows) -> tuple[Tensor, Tensor]:
    """The logits and features of `rows`, from one pass for each head."""
    features: list[Tensor] = []

    def logits(bound: Scorer, index: Any) -> Tensor:
        with layer.watched(bound.model) as seen:
            found = bound(rows.x[index])
        features.append(layer.features(seen, found, rows.heads[index]))
        return found

    return scorer.gather(rows, logits), scorer.gather(rows, lambda *_: features.pop(0))


def _is_weighted_leaf(call: Call) -> bool:
    def has_matrix(module: nn.Module) -> bool:
        return any(t.ndim > 1 for t in (*module.parameters(), *module.buffers()))

    is_leaf = isinstance(call.module, nn.Linear) or not any(map(has_matrix, call.module.children()))
    has_tensors = isinstance(call.input, Tensor) and isinstance(call.output, Tensor)
    return is_leaf and has_tensors and call.output.ndim > 1 and has_matrix(call.module)


def _scores(call: Call, calls: list[Call], width: int) -> bool:
    """Whether a layer, alone or with those that share its input, has an output for each class."""
    if not isinstance(call.output, Tensor):
        return False
    axis = -1 if isinstance(call.module, nn.Linear) else 1
    together = sum(other.output.shape[axis] for other in calls if other.input is call.input)
    return width in (together, call.output.shape[axis])


def _passes_through(call: Call, output: Any) -> bool:
    """Whether the model's output is this layer's, with columns cut off or padded."""
    if not isinstance(output, Tensor):
        return False
    return bool(torch.isin(*sorted([call.output, output], key=Tensor.numel)).all())


def _layers_like(model: nn.Module, owner: str, kind: type) -> tuple[str, ...]:
    inside = model.get_submodule(owner).named_modules(prefix=owner)
    return tuple(name for name, module in inside if type(module) is kind)
