"""What is particular to each of Avalanche's strategies and plugins: one row apiece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.distributed import DistributedHelper
from avalanche.models.packnet import PackNetPlugin
from avalanche.training import plugins, supervised
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.supervised.icarl import _ICaRLPlugin
from avalanche.training.supervised.lamaml_v2 import LaMAML
from avalanche.training.supervised.naive_object_detection import ObjectDetectionTemplate
from avalanche.training.templates import SupervisedMetaLearningTemplate
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from avalanche_robust.bridge import adapters
from avalanche_robust.bridge.heads import BatchPrototypes, Prototypes
from avalanche_robust.checks.faults import Unfit


@dataclass(frozen=True)
class Traits:
    """What the plugins must know of a strategy or plugin. Set `robust_traits` on your own class.

    Attributes:
        hidden_batches: Attributes, dotted if need be, that yield `(x, y, ...)` batches which are
            trained on outside `mbatch`. Each is an iterator, a loader, a method or None.
        has_memory: It replays old data, or has no use for any, so no memory is added.
        distills: It distils, or has no use for it, so no teacher is added.
        constrains_steps: It projects steps or prunes weights, so `BestPlugin` leaves both alone.
        trains_on_clean_rows: It trains on unattacked samples on purpose, so that is no error.
        generates_inputs: Its inputs may leave the pixel range, and are clipped to it.
        needs_raw_logits: Its loss is no function of one batch's softmax, so it takes no offsets.
        refusal: Why adversarial training has no meaning for it.
        adapter: A context that mends, for one epoch, what the fields above cannot describe.
        training_head: Makes the module that turns the model's output into scores in training.
        prediction_head: The same, in evaluation.
        soft_loss: Its loss for each sample against class weights, where that is no cross-entropy.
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
    needs_raw_logits: bool = False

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
    supervised.AR1: Traits(
        has_memory=True, needs_raw_logits=True, adapter=adapters.ar1_lower_layers
    ),
    supervised.Cumulative: REPLAYS,
    supervised.DER: Traits(has_memory=True, distills=True, needs_raw_logits=True),
    supervised.ER_ACE: Traits(("replay_loader",), has_memory=True, needs_raw_logits=True),
    supervised.ER_AML: Traits(
        ("replay_loader",), has_memory=True, adapter=adapters.aml_pairs, needs_raw_logits=True
    ),
    supervised.ExpertGateStrategy: ISOLATES_TASKS,
    supervised.FeatureReplay: REPLAYS,
    supervised.JointTraining: REPLAYS,
    supervised.LearningToPrompt: ISOLATES_TASKS,
    supervised.MER: Traits(has_memory=True, adapter=adapters.mer_buffer),
    supervised.PNNStrategy: ISOLATES_TASKS,
    supervised.SCR: Traits(training_head=_scr_prototypes, needs_raw_logits=True),
    supervised.StreamingLDA: Traits(refusal="it fits class statistics and takes no gradient step"),
    supervised.VAETraining: NO_CLASSIFIER,
    LaMAML: Traits(("buffer.get_buffer_batch",), has_memory=True),
    SupervisedMetaLearningTemplate: Traits(needs_raw_logits=True),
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
    for owner in (strategy, *_with_parts(strategy.plugins)):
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


def check_strategy(strategy: Any) -> None:
    """Refuse a strategy on which the plugins would crash, or quietly do nothing."""
    name, faults = type(strategy).__name__, []
    if refusal := any_trait(strategy, "refusal"):
        faults.append(f"{name} cannot train adversarially: {refusal}.")
    if DistributedHelper.is_distributed and not isinstance(strategy.model, DistributedDataParallel):
        faults.append(
            "Avalanche 0.6.0 does not synchronise gradients, so each process would train its own "
            "model on a share of the data. Give each GPU a run of its own."
        )
    benchmark = getattr(strategy.experience, "benchmark", None)
    is_icarl = any(isinstance(plugin, _ICaRLPlugin) for plugin in strategy.plugins)
    if is_icarl and strategy.experience is not None and not hasattr(benchmark, "n_classes_per_exp"):
        faults.append(f"Avalanche's {name} works only on benchmarks made by nc_benchmark.")
    if faults:
        raise Unfit(*faults)


def check_plugins_are_called(strategy: Any) -> None:
    """PackNet puts the list that it is given inside its own, where no callback reaches it."""
    for listed in filter(lambda entry: isinstance(entry, list | tuple), strategy.plugins):
        if lost := [type(plugin).__name__ for plugin in listed if plugin not in strategy.plugins]:
            raise Unfit(
                f"{type(strategy).__name__} never calls the plugins that its constructor is given, "
                f"so it trains without {', '.join(lost)}. Add each with "
                "strategy.plugins.insert(0, plugin)."
            )


def stored_samples(strategy: Any) -> list[Any]:
    """The datasets of exemplars that a strategy or its plugins hold."""
    stores = []
    for owner in (strategy, *_with_parts(strategy.plugins)):
        if isinstance(owner, _ICaRLPlugin) and owner.x_memory:
            labels = torch.tensor([int(y) for labels in owner.y_memory for y in labels])
            rows = TensorDataset(torch.cat(owner.x_memory).cpu(), labels)
            stores.append(
                AvalancheDataset(
                    [rows], data_attributes=[DataAttribute(labels.tolist(), "targets")]
                )
            )
        elif isinstance(owner, plugins.AGEMPlugin):
            stores += owner.buffers
        elif isinstance(
            buffer := getattr(owner, "__dict__", {}).get("storage_policy"), ExemplarsBuffer
        ):
            stores.append(buffer.buffer)
    return [store for store in stores if len(store)]


def replays_from(owners: list[Any], buffer: ExemplarsBuffer) -> bool:
    return any(getattr(owner, "storage_policy", None) is buffer for owner in owners)


def _with_parts(listed: list[Any]) -> list[Any]:
    return [p for plugin in listed for p in (plugin, *_with_parts(_parts(plugin)))]


def _parts(plugin: Any) -> list[Any]:
    parts = getattr(plugin, "__dict__", {}).get("parts")
    return parts if isinstance(parts, list) else []
