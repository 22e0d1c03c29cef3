"""One row for each strategy and training plugin of Avalanche. docs/strategies.md shows them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
import torchvision
from avalanche import models
from avalanche.models.packnet import PackNetModel
from avalanche.training import plugins, supervised
from avalanche.training.supervised import ar1, l2p, lamaml, lamaml_v2
from avalanche.training.supervised.naive_object_detection import ObjectDetectionTemplate
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR, StepLR

import toy
from audit import Probe, probed


@dataclass
class Row:
    name: str
    build: Callable  # (case) -> strategy
    memory: str = "added"  # or "own", or "none"
    distillation: str = "added"
    note: str = ""
    refused: str = ""
    benchmark: dict = field(default_factory=dict)
    replays_images: bool = True

    def line(self):
        verdict = "refused" if self.refused else "works"
        parts = ["", ""] if self.refused else [self.memory, self.distillation]
        return f"| `{self.name}` | {' | '.join([verdict, *parts, self.note])} |"


@dataclass
class Case:
    plugin: object
    audit: object
    monkeypatch: object

    def body(self):
        return probed(self.audit)

    def strategy(self, kind=supervised.Naive, *others, model=None, **options):
        model = model or toy.Net(self.body())
        return toy.strategy(self.plugin, *others, kind=kind, model=model, **options)

    def without_criterion(self, kind, model, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return kind(optimizer=optimizer, **toy.options(self.plugin), **options)

    def muting(self, strategy, kind, method):
        self.audit.mute(next(p for p in strategy.plugins if isinstance(p, kind)), method)
        return strategy


def both(name, plugin_name, strategy_options, plugin_options=None, mute=None, **row):
    """A strategy, and Naive with the plugin that the strategy wraps."""
    kind = getattr(plugins, plugin_name)

    def finished(case, strategy):
        return case.muting(strategy, kind, mute) if mute else strategy

    def as_strategy(case):
        return finished(case, case.strategy(getattr(supervised, name), **strategy_options))

    def as_plugin(case):
        plugin = kind(**(strategy_options if plugin_options is None else plugin_options))
        return finished(case, case.strategy(supervised.Naive, plugin))

    return [Row(name, as_strategy, **row), Row(plugin_name, as_plugin, **row)]


def plain(name, options=None, **row):
    return Row(name, lambda case: case.strategy(getattr(supervised, name), **options or {}), **row)


def head_updater(name, make_head, **options):
    def build(case):
        model = models.TrainEvalModel(case.body(), nn.Linear(16, toy.CLASSES), make_head())
        return case.strategy(supervised.Naive, getattr(plugins, name)(**options), model=model)

    return Row(name, build, note="Sets the head only, and replays nothing.")


def icarl(case):
    model = toy.Net(case.body())
    parts = {"feature_extractor": model.body, "classifier": model.classifier}
    memory = {"memory_size": 24, "buffer_transform": None, "fixed_memory": True}
    return case.without_criterion(supervised.ICaRL, model, **parts, **memory)


def er_aml(case):
    model = toy.Net(case.body())
    options = {"feature_extractor": model.body, "mem_size": 60, "batch_size_mem": 4}
    return case.strategy(supervised.ER_AML, model=model, **options)


def scr(case):
    model = models.SCRModel(case.body(), nn.Linear(16, 8))
    options = {"mem_size": 24, "batch_size_mem": 8, "augmentations": lambda x: x.flip(3)}
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return supervised.SCR(model=model, optimizer=optimizer, **toy.options(case.plugin), **options)


def bic(as_plugin):
    def build(case):
        case.monkeypatch.setattr(
            plugins.bic, "MultiStepLR", lambda *a, verbose, **k: MultiStepLR(*a, **k)
        )
        options = {"mem_size": 40, "stage_2_epochs": 2, "val_percentage": 0.3}
        if as_plugin:
            return case.strategy(supervised.Naive, plugins.BiCPlugin(**options))
        return case.strategy(supervised.BiC, **options)

    return build


def cwr_plugin(case):
    model = toy.Net(case.body())
    return case.strategy(supervised.Naive, plugins.CWRStarPlugin(model), model=model)


class OldDigits(nn.Module):
    """A generator whose black is darker than black, as real generators' output is."""

    def generate(self, count):
        x = toy.digits()[0][torch.randint(32, (count,))]
        return toy.NORMALIZE(x.masked_fill(x == 0, -0.25))


def generator():
    return SimpleNamespace(model=OldDigits(), train=lambda experience: None)


def generative(case, *others, kind=supervised.Naive, **options):
    strategy = case.strategy(kind, *others, **options)
    # Its old model labels the generated rows before they are attacked.
    return case.muting(strategy, plugins.GenerativeReplayPlugin, "before_training_iteration")


def generative_plugins(case):
    replay = plugins.GenerativeReplayPlugin(generator())
    return generative(case, replay, plugins.TrainGeneratorAfterExpPlugin())


def packnet(case):
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, toy.CLASSES))
    model = PackNetModel(nn.Sequential(Probe(case.audit), body))
    strategy = case.strategy(
        supervised.PackNet, model=model, post_prune_epochs=1, prune_proportion=0.5
    )
    strategy.plugins.insert(0, case.plugin)
    return strategy


class ProbedPNN(models.PNN):
    def forward(self, x, task_labels):
        return super().forward(self.probe(x), task_labels)


def pnn(case):
    model = ProbedPNN(num_layers=1, in_features=64, hidden_features_per_column=16)
    model.probe = Probe(case.audit)
    return case.strategy(supervised.PNNStrategy, model=model)


class LatentProbe(Probe):
    """AR1 runs its lower layers under no_grad, and trains the upper ones on their output."""

    def __init__(self, audit):
        super().__init__(audit)
        self.original = id(self)

    def forward(self, x):
        if id(self) == self.original and not torch.is_grad_enabled():
            self.audit.record(x, torch.ones_like(x))
        return super().forward(x)


def tiny_mobilenet(case):
    """AR1 builds a pretrained MobileNet; this is its interface on a net that needs no download."""
    net = models.MobilenetV1.__new__(models.MobilenetV1)
    nn.Module.__init__(net)
    net.lat_features = nn.Sequential(LatentProbe(case.audit), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))
    net.end_features = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh())
    net.output = nn.Linear(64, toy.CLASSES, bias=False)
    return net


def build_ar1(case):
    case.monkeypatch.setattr(ar1, "MobilenetV1", lambda **options: tiny_mobilenet(case))
    return supervised.AR1(rm_sz=16, freeze_below_layer="none", **toy.options(case.plugin))


def expert_gate(case):
    def tiny_alexnet(weights):
        net = torchvision.models.AlexNet.__new__(torchvision.models.AlexNet)
        nn.Module.__init__(net)
        net.features = nn.Sequential(Probe(case.audit), nn.Conv2d(1, 256, 3), nn.Tanh())
        net.avgpool, net.classifier = nn.Identity(), nn.Sequential(nn.Linear(256 * 36, 10))
        return net

    case.monkeypatch.setattr(torchvision.models, "alexnet", tiny_alexnet)
    model = models.ExpertGate(
        shape=(1, 8, 8), device=(device := toy.options().get("device", "cpu"))
    )
    options = {"ae_train_mb_size": 32, "ae_train_epochs": 1, "ae_latent_dim": 2, "device": device}
    strategy = case.strategy(supervised.ExpertGateStrategy, model=model, lr=1e-3, **options)
    return case.muting(strategy, supervised.expert_gate._ExpertGatePlugin, "before_training_exp")


def learning_to_prompt(case):
    from avalanche.models.timm_vit import ViTWithPrompt

    def tiny_vit(model_name, pretrained, **options):
        size = {"img_size": 8, "patch_size": 4, "in_chans": 1, "depth": 1, "mlp_ratio": 0.1}
        vit = ViTWithPrompt(embed_dim=768, num_heads=2, **size, **options)
        if options.get("prompt_pool"):
            vit.patch_embed.proj = nn.Sequential(Probe(case.audit), vit.patch_embed.proj)
        return vit

    case.monkeypatch.setattr(l2p, "create_model", tiny_vit)
    sizes = {"num_classes": toy.CLASSES, "pool_size": 4, "prompt_length": 1, "top_k": 2, "lr": 1e-4}
    return supervised.LearningToPrompt(model_name="tiny", **sizes, **toy.options(case.plugin))


def meta_learner(kind, **options):
    def build(case):
        # Gradients that are taken for the parameters alone must still pass the probe.
        model = toy.MultiHeadNet(case.body())
        model.body[0].one = nn.Parameter(torch.ones(()))
        return case.strategy(kind, model=model, n_inner_updates=2, **options)

    return build


def feature_distillation(case):
    model = models.FeatureExtractorModel(case.body(), nn.Linear(16, toy.CLASSES))
    return case.strategy(supervised.Naive, plugins.FeatureDistillationPlugin(), model=model)


def rar(case):
    plugin = plugins.RARPlugin(batch_size_mem=8, mem_size=24, name_ext_layer="classifier")
    model = toy.Net(case.body())
    case.monkeypatch.setattr(  # it traces the model, which a probe cannot stand
        plugins.rar, "create_feature_extractor", lambda net, **_: lambda x: {"classifier": net(x)}
    )
    return case.strategy(supervised.Naive, plugin, model=model)


def early_stopping(case):
    from avalanche.evaluation.metrics import accuracy_metrics

    stopper = plugins.EarlyStoppingPlugin(patience=1, val_stream_name="train_stream", margin=2.0)
    metrics = [accuracy_metrics(stream=True)]
    return case.strategy(supervised.Naive, stopper, metrics=metrics, eval_every=1, train_epochs=4)


def scheduled(case):
    strategy = case.strategy()
    strategy.plugins.insert(0, plugins.LRSchedulerPlugin(StepLR(strategy.optimizer, 1, 0.5)))
    return strategy


def online_naive(case):
    model, options = toy.Net(case.body()), toy.options(case.plugin)
    options["train_passes"] = options.pop("train_epochs")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return supervised.OnlineNaive(model=model, optimizer=optimizer, **options)


def streaming_lda(case):
    options = {"criterion": nn.CrossEntropyLoss(), "input_size": 16, "num_classes": toy.CLASSES}
    return supervised.StreamingLDA(slda_model=case.body(), **options, **toy.options(case.plugin))


def detection(case):
    model = toy.Net(case.body())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return ObjectDetectionTemplate(model=model, optimizer=optimizer, **toy.options(case.plugin))


OWN = {"memory": "own"}
ISOLATED = {"memory": "none", "distillation": "none", "replays_images": False}
TASKS = {"task_labels": True}
OWN_TASK = "Mixed pairs come from the current task."
ESTIMATE = "Importances are estimated on clean images, which train nothing."
BIC_FIX = "Needs the `MultiStepLR` line below."
META = "The plugin's loss is one more inner update."
PROTOTYPES = "Attacked through its similarity to class prototypes."
GENERATED = "Generated images are clipped to the pixel range, then attacked."
GEM_FIX = "Avalanche needs `pip install quadprog`."
NO_LABELS = {"refused": "does not train a classifier", "note": "It trains no classifier."}
GSS = {"mem_size": 48, "mem_strength": 2, "input_size": [1, 8, 8]}
COPE = {"mem_size": 24, "n_classes": toy.CLASSES, "p_size": toy.CLASSES}

ROWS = [
    plain("Naive"),
    Row("OnlineNaive", online_naive),
    plain("Cumulative", **OWN),
    plain("JointTraining", memory="none", distillation="none", note="One stage: nothing is old."),
    *both("Replay", "ReplayPlugin", {"mem_size": 24}, **OWN),
    *both("GDumb", "GDumbPlugin", {"mem_size": 24}, **OWN),
    *both("FromScratchTraining", "FromScratchTrainingPlugin", {}),
    *both("LwF", "LwFPlugin", {"alpha": 1, "temperature": 2}, distillation="own"),
    *both("LFL", "LFLPlugin", {"lambda_e": 1.0}, distillation="own"),
    *both("EWC", "EWCPlugin", {"ewc_lambda": 1.0}, mute="after_training_exp", note=ESTIMATE),
    *both("MAS", "MASPlugin", {}, mute="_get_importance", note=ESTIMATE),
    *both("SynapticIntelligence", "SynapticIntelligencePlugin", {"si_lambda": 0.01}),
    Row(
        "RWalkPlugin",
        lambda case: case.muting(
            case.strategy(supervised.Naive, plugins.RWalkPlugin(delta_t=2)),
            plugins.RWalkPlugin,
            "_update_grad",
        ),
        note=ESTIMATE,
    ),
    plain("CWRStar", {"cwr_layer_name": None}),
    Row("CWRStarPlugin", cwr_plugin),
    Row("ICaRL", icarl, **OWN, distillation="own", note="Mixed samples get its binary loss."),
    plain("DER", {"mem_size": 24}, **OWN, distillation="own"),
    plain("ER_ACE", {"mem_size": 24, "batch_size_mem": 4}, **OWN),
    Row("ER_AML", er_aml, **OWN),
    *both("MIR", "MIRPlugin", {"mem_size": 24, "subsample": 8, "batch_size_mem": 4}, **OWN),
    *both(
        "AGEM",
        "AGEMPlugin",
        {"patterns_per_exp": 8, "sample_size": 8},
        {"patterns_per_experience": 8, "sample_size": 8},
        **OWN,
    ),
    *both(
        "GEM",
        "GEMPlugin",
        {"patterns_per_exp": 8},
        {"patterns_per_experience": 8, "memory_strength": 0.5},
        **OWN,
        note=GEM_FIX,
    ),
    *both(
        "GSS_greedy",
        "GSS_greedyPlugin",
        GSS,
        mute="after_forward",
        **OWN,
        note="It scores and stores the clean batch.",
    ),
    Row("RARPlugin", rar, **OWN, note="The plugin's attack replaces its own one-step attack."),
    Row("BiC", bic(as_plugin=False), **OWN, distillation="own", note=BIC_FIX),
    Row("BiCPlugin", bic(as_plugin=True), **OWN, distillation="own", note=BIC_FIX),
    Row("SCR", scr, **OWN, note=PROTOTYPES),
    *both(
        "CoPE", "CoPEPlugin", COPE, COPE | {"alpha": 0.1, "max_it_cnt": 99}, **OWN, note=PROTOTYPES
    ),
    plain("MER", {"mem_size": 24, "batch_size_mem": 4, "n_inner_steps": 1}, **OWN, note=META),
    Row(
        "lamaml.LaMAML",
        meta_learner(lamaml.LaMAML),
        note=f"{META} Avalanche needs `pip install higher`.",
        benchmark=TASKS,
    ),
    Row(
        "lamaml_v2.LaMAML",
        meta_learner(lamaml_v2.LaMAML, max_buffer_size=24),
        **OWN,
        note=META,
        benchmark=TASKS,
    ),
    Row(
        "GenerativeReplay",
        lambda case: generative(
            case, kind=supervised.GenerativeReplay, generator_strategy=generator()
        ),
        **OWN,
        note=GENERATED,
    ),
    Row("GenerativeReplayPlugin", generative_plugins, **OWN, note=GENERATED),
    Row("TrainGeneratorAfterExpPlugin", generative_plugins, **OWN),
    plain(
        "FeatureReplay",
        {"mem_size": 24, "batch_size_mem": 4, "criterion": nn.CrossEntropyLoss()},
        **OWN,
        note=f"It replays stored features, which are no images. {OWN_TASK}",
        replays_images=False,
    ),
    Row(
        "AR1",
        build_ar1,
        **OWN,
        note=f"It replays stored activations, which are no images. {OWN_TASK}",
        replays_images=False,
    ),
    Row("FeatureDistillationPlugin", feature_distillation, distillation="own"),
    Row(
        "PackNet",
        packnet,
        **ISOLATED,
        note=f"Needs the `insert` line below. {OWN_TASK}",
        benchmark=TASKS,
    ),
    Row("PNNStrategy", pnn, **ISOLATED, note=OWN_TASK, benchmark=TASKS),
    Row("ExpertGateStrategy", expert_gate, **ISOLATED, note=OWN_TASK, benchmark=TASKS),
    Row(
        "LearningToPrompt",
        learning_to_prompt,
        **ISOLATED,
        note=f"Needs the `create_model` line below. {OWN_TASK}",
    ),
    head_updater("CurrentDataNCMUpdate", models.NCMClassifier),
    head_updater("MemoryNCMUpdate", models.NCMClassifier, mem_size=24),
    head_updater("NCMOracle", models.NCMClassifier),
    head_updater("CurrentDataFeCAMUpdate", lambda: models.FeCAMClassifier(tukey=False)),
    head_updater("MemoryFeCAMUpdate", lambda: models.FeCAMClassifier(tukey=False), mem_size=24),
    head_updater("FeCAMOracle", lambda: models.FeCAMClassifier(tukey=False)),
    Row("EarlyStoppingPlugin", early_stopping),
    Row("LRSchedulerPlugin", scheduled),
    Row(
        "StreamingLDA", streaming_lda, refused="no gradient step", note="It takes no gradient step."
    ),
    plain("AETraining", {"device": "cpu"}, **NO_LABELS),
    plain("VAETraining", **NO_LABELS),
    Row("ObjectDetectionTemplate", detection, **NO_LABELS),
]

COSTLY = ("LearningToPrompt", "lamaml.LaMAML", "GSS_greedy", "MER")


def is_left_to_test_all(row):
    """`make test` audits these with TABA on the CPU, and tries them in no other way."""
    return row.name in COSTLY or "as_plugin" in repr(row.build)  # the latter has another form


EACH_FORM = [
    pytest.param(row, id=row.name, marks=[pytest.mark.slow] * is_left_to_test_all(row))
    for row in ROWS
    if not row.refused
]
