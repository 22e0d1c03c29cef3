"""TABA on every kind of benchmark, data and model."""

import copy

import pytest
import timm
import torch
import torchvision
from avalanche import benchmarks, models
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Replay
from torch import nn
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.transforms import v2

from avalanche_robust import PGD, AdversarialTrainingPlugin, TABAPlugin, robust_accuracy_metrics
from avalanche_robust.bridge.stages import Stages
from avalanche_robust.bridge.transforms import pixel_scale
from avalanche_robust.method.rows import Rows

import toy
from audit import Audit, Probe, adversarial, best, probed, taba


def avalanche_splits():
    groups = {"train": toy.NORMALIZE, "eval": toy.NORMALIZE}
    return [as_classification_dataset(split, dict(groups)) for split in toy.splits()]


def class_incremental():
    train, test = avalanche_splits()
    streams = {"train": train, "test": test}
    return benchmarks.class_incremental_benchmark(streams, num_experiences=3, class_order=range(6))


def new_instances():
    transform = {"train_transform": toy.NORMALIZE, "eval_transform": toy.NORMALIZE}
    return benchmarks.ni_benchmark(*toy.splits(), 3, **transform)


def online(marked):
    stream = class_incremental().train_stream
    return split_online_stream(stream, 8, access_task_boundaries=marked)


def returning():
    stream = toy.benchmark().train_stream
    return [stream[0], stream[1], stream[0]]


STREAMS = {
    "two fields": lambda: class_incremental().train_stream,
    "new instances": lambda: new_instances().train_stream,
    "task labels": lambda: toy.benchmark(task_labels=True).train_stream,
    "unequal": lambda: toy.benchmark(per_exp_classes={0: 3, 1: 2, 2: 1}).train_stream,
    "shuffled": lambda: toy.benchmark(fixed_class_order=[5, 2, 0, 4, 3, 1]).train_stream,
    "returning": returning,
    "online": lambda: online(marked=False),
    "online with boundaries": lambda: online(marked=True),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("method", [taba, pytest.param(best, marks=pytest.mark.slow)])
def test_every_kind_of_stream(name, epochs, method):
    audit, plugin = Audit(), method()
    strategy = toy.strategy(plugin, model=toy.Net(probed(audit)), train_epochs=epochs)
    last = audit.train(strategy, STREAMS[name]())
    audit.assert_all_attacked_once()
    assert (last["mixed"] > 0) == (method is taba) and len(plugin.memory.buffer) == 24
    assert (last["replayed"] > 0) == (name != "new instances")


def old_classes_by_stage(stream):
    stages, strategy, found = Stages(), toy.strategy(), {}
    labels = torch.arange(toy.CLASSES)
    for strategy.experience in stream:
        stages.advance(strategy)
        found[stages.index] = labels[stages.is_old(Rows(labels, labels, 0 * labels))].tolist()
    return list(found.values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shuffled", [[], [2, 5], [0, 2, 4, 5]]),
        ("returning", [[], [0, 1], [2, 3]]),
        ("new instances", [[], [], []]),
        ("online", [[], [0, 1], [0, 1, 2, 3]]),
        ("online with boundaries", [[], [0, 1], [0, 1, 2, 3]]),
    ],
)
def test_which_classes_are_old(name, expected):
    assert old_classes_by_stage(STREAMS[name]()) == expected


def test_online_replay_and_a_nearest_mean_head():
    audit = Audit()
    replay = toy.strategy(taba(), kind=Replay, mem_size=24, model=toy.Net(probed(audit)))
    stream = split_online_stream(toy.benchmark().train_stream, 8)
    assert audit.train(replay, stream)["mixed"] > 0
    audit.assert_all_attacked_once()

    model = models.TrainEvalModel(toy.conv_features(), nn.Linear(16, 6), models.NCMClassifier())
    strategy = toy.trained(taba(), model=model, stream=online(marked=False), train_epochs=1)
    strategy.eval(class_incremental().test_stream)
    torch.testing.assert_close(model.eval_classifier.class_means.norm(dim=1), torch.ones(6))


@pytest.mark.slow
def test_worker_processes():
    audit = Audit()
    jittered = transforms.Compose([transforms.RandomVerticalFlip(), toy.NORMALIZE])
    strategy = toy.strategy(taba(), model=toy.Net(probed(audit)))
    stream = toy.benchmark(train_transform=jittered).train_stream[:2]
    assert audit.train(strategy, stream, num_workers=1)["mixed"] > 0
    audit.assert_all_attacked_once()


class Perturbation(SupervisedPlugin):
    """The largest change that training made to each input value."""

    largest = torch.tensor(0.0)

    def before_training_iteration(self, strategy, **kwargs):
        self.clean = strategy.mb_x

    def after_forward(self, strategy, **kwargs):
        self.largest = self.largest.maximum((strategy.mb_x - self.clean).abs().amax(dim=0))


def perturbation(benchmark, model=None, **options):
    seen = Perturbation()
    plugin = TABAPlugin(PGD(0.1, steps=2), 12, **options)
    toy.trained(plugin, seen, stream=benchmark.train_stream[:2], model=model)
    return seen.largest


HALF = transforms.Normalize([0.5], [0.5])
TRANSFORMS = {
    "none": (None, 1),
    "v2": (v2.Compose([v2.ToDtype(torch.float32), v2.Normalize([0.5], [0.25])]), 4),
    "nested": (transforms.Compose([transforms.Compose([nn.Sequential(v2.Compose([HALF]))])]), 2),
    "twice": (transforms.Compose([HALF, toy.NORMALIZE]), 5),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_eps_is_in_pixel_units_whatever_the_transform(name):
    transform, gain = TRANSFORMS[name]
    assert perturbation(toy.benchmark(transform=transform)).max() == pytest.approx(0.1 * gain, 1e-4)


def test_colour_images_that_are_not_square():
    stds = torch.tensor([0.5, 0.25, 0.1])
    benchmark = toy.benchmark(
        transform=transforms.Normalize([0.4, 0.5, 0.6], stds), change=lambda x: x.repeat(1, 3, 2, 1)
    )
    moved = perturbation(benchmark, toy.Net(toy.conv_features(3)))
    torch.testing.assert_close(moved.amax(dim=(1, 2)), 0.1 / stds)


def test_flat_vectors_with_bounds_of_their_own():
    widths = torch.linspace(1, 50, 64)
    benchmark = toy.benchmark(transform=None, change=lambda x: x.flatten(1) * widths - 7)
    moved = perturbation(benchmark, nn.Linear(64, 6), bounds=(-7, widths - 7))
    assert (moved / widths).max() == pytest.approx(0.1, 1e-4) and (moved / widths).min() > 0.05


def test_normalisation_inside_the_model():
    model = toy.Net(nn.Sequential(toy.NORMALIZE, toy.conv_features()))
    assert perturbation(toy.benchmark(transform=None), model).max() == pytest.approx(0.1, 1e-4)


def test_a_hidden_normalisation_is_an_error_until_it_is_named():
    benchmark = toy.benchmark(transform=transforms.Lambda(HALF))
    with pytest.raises(ValueError, match=r"span \[-1.00, 1.00\].*normalization=Normalize"):
        perturbation(benchmark)
    assert perturbation(benchmark, normalization=HALF).max() == pytest.approx(0.2, 1e-4)


def test_normalize_is_found_in_frozen_groups_leaves_and_the_right_group():
    benchmark = toy.benchmark(train_transform=HALF)
    data = benchmark.train_stream[0].dataset
    assert pixel_scale(data.freeze_transforms().subset([0, 1])).std == 0.5
    assert pixel_scale(data.eval()).std == pytest.approx(toy.STD)
    leaf = torchvision.datasets.FakeData(4, transform=transforms.Compose([v2.ToImage(), HALF]))
    assert pixel_scale(Subset(leaf, [0])).std == 0.5
    with pytest.raises(ValueError, match="normalised differently"):
        pixel_scale(data.concat(toy.benchmark().train_stream[1].dataset))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x * 255, ValueError, r"span \[0.00, 255.00\]"),
        (lambda x: x * torch.nan, ValueError, "hold NaN"),
        (lambda x: x.byte(), TypeError, "need floats"),
    ],
)
def test_inputs_that_are_no_pixels(change, error, message):
    with pytest.raises(error, match=message):
        perturbation(toy.benchmark(transform=None, change=change))


def test_a_diverged_loss_is_an_error():
    with pytest.raises(FloatingPointError, match=r"diverged.*learning rate"):
        toy.trained(adversarial(), model=nn.Sequential(nn.Flatten(), nn.Linear(64, 6)), lr=1e38)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = toy.conv_features(), toy.conv_features()

    def forward(self, x):
        return self.bright(x) if x.mean() > 0 else self.dark(x)


def transformer():
    size = {"img_size": 8, "patch_size": 4, "in_chans": 1, "embed_dim": 16, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=6, depth=1, drop_path_rate=0.1, **size)


def torchvision_net():
    net = torchvision.models.shufflenet_v2_x0_5(num_classes=6)
    return nn.Sequential(nn.Conv2d(1, 3, 1), net)


MODELS = {
    "growing head": lambda: toy.Net(classifier=models.IncrementalClassifier(16)),
    "dropout": lambda: toy.Net(nn.Sequential(toy.conv_features(), nn.Dropout())),
    "control flow": lambda: toy.Net(Branching()),
    "transformer": transformer,
    "torchvision": torchvision_net,
    "timm": lambda: timm.create_model("test_resnet", in_chans=1, num_classes=6),
    "scripted": lambda: toy.script(nn.Sequential(toy.conv_features(), nn.Linear(16, 6))),
    "weight norm": lambda: toy.Net(
        classifier=nn.utils.parametrizations.weight_norm(nn.Linear(16, 6))
    ),
}
STREAM_KEY = "RobustAcc_PGD_Stream/eval_phase/test_stream/Task000"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "torchvision")) for n in MODELS]
)
@pytest.mark.parametrize("method", [taba, pytest.param(best, marks=pytest.mark.slow)])
def test_every_kind_of_model(name, method):
    audit, benchmark = Audit(), toy.benchmark(8)
    metrics = [robust_accuracy_metrics(PGD(0.01, 2), stream=True)]
    model = nn.Sequential(Probe(audit), MODELS[name]())
    strategy = toy.strategy(method(), model=model, metrics=metrics, lr=0.01)
    for experience in benchmark.train_stream[:2]:
        last = audit.train(strategy, [experience])
        assert 0 <= strategy.eval(benchmark.test_stream)[STREAM_KEY] <= 1
    audit.assert_all_attacked_once()
    assert (last["mixed"] > 0) == (method is taba) and last["replayed"] > 0


@pytest.mark.parametrize("from_zero", [True, False])
def test_multi_head_models_learn_every_task(from_zero):
    benchmark = toy.benchmark(task_labels=True, class_ids_from_zero_in_each_exp=from_zero)
    audit, plugin = Audit(), taba()
    metrics = [robust_accuracy_metrics(PGD(0.01), experience=True)]
    strategy = toy.strategy(plugin, model=toy.MultiHeadNet(probed(audit)), metrics=metrics, lr=0.2)
    assert audit.train(strategy, benchmark.train_stream)["mixed"] > 0
    audit.assert_all_attacked_once()
    assert [len(positions) for positions in plugin.memory.positions.values()] == [4] * 6
    accuracies = strategy.eval(benchmark.train_stream).values()
    assert len(accuracies) == 3 and min(accuracies) > 0.8


def test_frozen_batchnorm_stays_frozen():
    class Freeze(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            strategy.model.body[1].eval()

    model = toy.Net()
    toy.trained(Freeze(), taba(), model=model)
    assert model.body[1].num_batches_tracked == 0 and model.training


def test_batchnorm_sees_one_batch_in_each_step():
    strategy = toy.trained(taba())
    assert strategy.model.body[1].num_batches_tracked == strategy.clock.train_iterations


def test_a_compiled_model_trains_the_weights_of_the_plain_one():
    plain = toy.Net()
    compiled = torch.compile(copy.deepcopy(plain), backend="eager")
    for model in (plain, compiled):
        torch.manual_seed(0)
        toy.trained(taba(), model=model, stream=toy.benchmark(8).train_stream[:2])
    torch.testing.assert_close(toy.weights(compiled), toy.weights(plain))


def test_a_model_in_double_precision():
    model = toy.Net().double()
    moved = perturbation(toy.benchmark(change=lambda x: x.double()), model)
    assert moved.max() == pytest.approx(0.1 / toy.STD)


def test_training_makes_the_model_robust():
    benchmark = toy.benchmark(60, stages=1)
    scores = []
    for listed in ([], [AdversarialTrainingPlugin(PGD(0.1, steps=3))]):
        metrics = [robust_accuracy_metrics(PGD(0.1), stream=True)]
        options = {"stream": benchmark.train_stream, "train_mb_size": 32, "train_epochs": 10}
        strategy = toy.trained(*listed, metrics=metrics, lr=0.3, **options)
        scores.append(strategy.eval(benchmark.test_stream)[STREAM_KEY])
    assert scores[1] > scores[0] + 0.15
