"""What is particular to each of Avalanche's strategies and plugins: one row apiece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.models.packnet import PackNetPlugin
from avalanche.training import plugins, supervised
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.supervised.icarl import _ICaRLPlugin
from avalanche.training.supervised.lamaml_v2 import LaMAML
from avalanche.training.supervised.naive_object_detection import ObjectDetectionTemplate
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from avalanche_robust.bridge import adapters
from avalanche_robust.bridge.heads import BatchPrototypes, Prototypes


@dataclass(frozen=True)
class Traits:
    """What the plugins must know of a strategy or plugin. Set `robust_traits` on your own class.

    hidden_batches: attributes, dotted if need be, that yield `(x, y, ...)` batches which are
        trained on outside `mbatch`. Each is an iterator, a loader, a method or None.
    has_memory: it replays old data, or has no use for any, so TABA brings no memory.
    distills: it distils, or has no use for it, so TABA adds no distillation.
    constrains_steps: it projects steps or prunes weights, so `BestPlugin` leaves both alone.
    trains_on_clean_rows: it trains on unattacked rows on purpose, so that is no error.
    generates_inputs: its inputs may leave the pixel range, and are clipped to it.
    refusal: why adversarial training has no meaning for it.
    adapter: a context that mends, for one epoch, what the fields above cannot describe.
    training_head, prediction_head: make the module that turns the model's output into scores.
    soft_loss: its loss against class weights, one value a row, where that is no cross-entropy.
    """

    hidden_batches: tuple[str, ...] = ()
    has_memory: bool = False
    distills: bool = False
    trains_on_clean_rows: bool = False
    generates_inputs: bool = False
    refusal: str | None = None
    adapter: adapters.Adapter | None = None
    training_head: Callable[[Any], nn.Module] | None = None
    prediction_head: Callable[[Any], nn.Module] | None = None
    soft_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    constrains_steps: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.hidden_batches, str):
            raise TypeError(
                f"hidden_batches is a tuple of names: write ({self.hidden_batches!r},)."
            )


def _cope_prototypes(plugin: Any) -> nn.Module:
    return Prototypes(torch.cat([plugin.p_mem[c] for c in sorted(plugin.p_mem)]), plugin.T)


def _cope_prediction(plugin: Any) -> nn.Module:
    return _cope_prototypes(plugin) if plugin.p_mem else nn.Identity()


def _scr_prototypes(strategy: Any) -> nn.Module:
    labels = {
        *strategy.replay_plugin.storage_policy.seen_classes,
        *strategy.adapted_dataset.targets,
    }
    return BatchPrototypes(int(max(labels)) + 1, strategy.temperature)


def _bic_correction(plugin: Any) -> nn.Module:
    return plugin.bias_layer or nn.Identity()


def _icarl_loss(logits: Tensor, weights: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, weights, reduction="none").mean(dim=1)


REPLAYS = Traits(has_memory=True)
REPLAYS_APART = Traits(has_memory=True, hidden_batches=("replay_loader",))
DISTILLS = Traits(distills=True)
# Each task has parameters of its own, which old samples and an old teacher cannot train.
ISOLATES_TASKS = Traits(has_memory=True, distills=True)
NO_CLASSIFIER = Traits(refusal="it does not train a classifier, so no label can be attacked")

TABLE: dict[type, Traits] = {
    supervised.AETraining: NO_CLASSIFIER,
    supervised.AR1: Traits(has_memory=True, adapter=adapters.ar1_lower_layers),
    supervised.Cumulative: REPLAYS,
    supervised.DER: Traits(has_memory=True, distills=True),
    supervised.ER_ACE: REPLAYS_APART,
    supervised.ER_AML: Traits(("replay_loader",), has_memory=True, adapter=adapters.aml_pairs),
    supervised.ExpertGateStrategy: ISOLATES_TASKS,
    supervised.FeatureReplay: REPLAYS,
    supervised.JointTraining: REPLAYS,
    supervised.LearningToPrompt: ISOLATES_TASKS,
    supervised.MER: Traits(has_memory=True, adapter=adapters.mer_buffer),
    supervised.PNNStrategy: ISOLATES_TASKS,
    supervised.SCR: Traits(training_head=_scr_prototypes),
    supervised.StreamingLDA: Traits(refusal="it fits class statistics and takes no gradient step"),
    supervised.VAETraining: NO_CLASSIFIER,
    LaMAML: Traits(("buffer.get_buffer_batch",), has_memory=True),
    ObjectDetectionTemplate: NO_CLASSIFIER,
    plugins.AGEMPlugin: Traits(("sample_from_memory",), has_memory=True, constrains_steps=True),
    plugins.BiCPlugin: Traits(has_memory=True, distills=True, prediction_head=_bic_correction),
    plugins.CoPEPlugin: Traits(
        has_memory=True, training_head=_cope_prototypes, prediction_head=_cope_prediction
    ),
    plugins.FeatureDistillationPlugin: DISTILLS,
    plugins.GDumbPlugin: REPLAYS,
    plugins.GEMPlugin: Traits(has_memory=True, adapter=adapters.gem_memory, constrains_steps=True),
    plugins.GenerativeReplayPlugin: Traits(has_memory=True, generates_inputs=True),
    plugins.GSS_greedyPlugin: Traits(has_memory=True, adapter=adapters.gss_selection),
    plugins.LFLPlugin: DISTILLS,
    plugins.LwFPlugin: DISTILLS,
    plugins.MemoryFeCAMUpdate: Traits(),  # its buffer feeds the head and is never replayed
    plugins.MemoryNCMUpdate: Traits(),
    plugins.MIRPlugin: REPLAYS_APART,
    plugins.RARPlugin: Traits(
        ("get_buffer_batch",), has_memory=True, adapter=adapters.rar_perturbation
    ),
    plugins.ReplayPlugin: REPLAYS,
    _ICaRLPlugin: REPLAYS,
    ICaRLLossPlugin: Traits(distills=True, adapter=adapters.icarl_teacher, soft_loss=_icarl_loss),
    PackNetPlugin: Traits(has_memory=True, distills=True, constrains_steps=True),
}


def traits_of(strategy: Any) -> list[tuple[Any, Traits]]:
    """The strategy and its plugins, each with every row that applies to it."""
    found = []
    for owner in (strategy, *strategy.plugins):
        rows = [TABLE[kind] for kind in type(owner).__mro__ if kind in TABLE]
        if (declared := getattr(owner, "robust_traits", None)) is not None:
            rows.append(declared)
        attributes = getattr(owner, "__dict__", {}).values()  # PackNet lists a list as a plugin
        if not rows and any(isinstance(value, ExemplarsBuffer) for value in attributes):
            rows.append(REPLAYS)
        found += [(owner, traits) for traits in rows]
    return found


def any_trait(strategy: Any, name: str) -> Any:
    """The first value that any row of the strategy gives a field, or None."""
    return next(filter(None, (getattr(traits, name) for _, traits in traits_of(strategy))), None)
