"""Batches and inputs of every form get the closed-form figure, and train as in plain Avalanche."""

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import (
    benchmark_from_datasets,
    class_incremental_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier, TrainEvalModel
from avalanche.training import Naive
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision.transforms import Normalize
from torchvision.transforms.v2 import MixUp

from avalanche_robust import (
    MART,
    PGD,
    TRADES,
    BestPlugin,
    MarginAttack,
    TABAPlugin,
    Unfit,
    robust_accuracy,
    robust_accuracy_metrics,
    robust_report,
)

import toy
from audit import Audit, adversarial
from linear_models import linear_problem, truly_robust
from matrix import Case, icarl

EPS = 0.02
ATTACK = MarginAttack(EPS)
NORMALIZE = Normalize([0.4, 0.5, 0.3], [0.2, 0.3, 0.25])
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in (NORMALIZE.mean, NORMALIZE.std))
both_methods = pytest.mark.parametrize("method", [TABAPlugin, BestPlugin])


def exact(model, x, y, tolerance=1e-6):
    return pytest.approx(truly_robust(model, x, y, EPS).float().mean().item(), abs=tolerance)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"pixel_values": x, "labels": y, "path": ["a"] * len(x)},
        lambda x, y: {"scan": x, "y": y},
        lambda x, y: (x.double().numpy(), y.numpy()),
        lambda x, y: (x, y.tolist()),
        lambda x, y: (x, y[:, None]),
        lambda x, y: (x, 0.9 * F.one_hot(y, 5) + 0.02),
    ],
)
def test_any_form_of_batch(form):
    model, x, y = linear_problem(5)
    batches = [form(*batch) for batch in zip(x.split(64), y.split(64), strict=True)]
    assert robust_accuracy(model, batches, ATTACK) == exact(model, x, y)


def test_an_attack_takes_numpy():
    model, x, y = linear_problem(5)
    x_adv = ATTACK(model, x.double().numpy(), y.numpy())
    assert torch.equal(model(x_adv).argmax(1) == y, truly_robust(model, x, y, EPS))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: {"a": x, "b": y}, r"must be \(x, y\)"),
        (lambda x, y: x, r"must be \(x, y\)"),
        (lambda x, y: ([x, x], y), "x one tensor"),
        (lambda x, y: (x, F.one_hot(y, 5) + F.one_hot(4 - y, 5)), "Multi-label"),
    ],
)
def test_a_batch_without_one_meaning_is_named(form, message):
    model, x, y = linear_problem(5)
    with pytest.raises(Unfit, match=message):
        robust_accuracy(model, [form(x, y)], ATTACK)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("normalised", [True, False])
def test_half_precision(dtype, normalised):
    model, x, y = linear_problem(5, samples=400)
    options = {"normalization": NORMALIZE} if normalised else {}
    inputs = (NORMALIZE(x) if normalised else x).to(dtype)

    def half(z):
        assert z.dtype == dtype
        return model(z * STD + MEAN if normalised else z.float()).to(dtype)

    assert robust_accuracy(half, [(inputs, y)], ATTACK, **options) == exact(model, x, y, 0.025)


@pytest.mark.parametrize("order", [(1, 2, 3, 4), (2, 1, 3, 4), (1, 3, 4, 2)])
@pytest.mark.parametrize("frames", [2, 3])
def test_channels_on_any_axis(order, frames):
    model, x, y = linear_problem(5, shape=(frames, 3, 2, 4))
    back = [0, *(order.index(axis) + 1 for axis in range(1, 5))]
    batches = [(NORMALIZE(x).permute(0, *order), y)]
    net = lambda z: model(z.permute(back) * STD + MEAN)  # noqa: E731
    assert robust_accuracy(net, batches, ATTACK, normalization=NORMALIZE) == exact(model, x, y)


@pytest.mark.parametrize("shape", [(12,), (4, 3), (2, 2, 3)])
def test_bounds_with_a_constant_column(shape):
    model, x, _ = linear_problem(3, shape=shape)
    low, width = torch.randn(shape), torch.rand(shape) + 0.5
    width.view(-1)[0], x.view(len(x), -1)[:, 0] = 0, 0
    y = model(x).argmax(1)
    net = lambda z: model((z - low) / width.where(width > 0, 1))  # noqa: E731
    found = robust_accuracy(net, [(low + width * x, y)], ATTACK, bounds=(low, low + width))
    with pytest.raises(Unfit, match="Inputs span"):
        robust_accuracy(net, [((low + 0.1)[None], y[:1])], bounds=(low, low + width))
    model[-1].weight.data[:, 0] = 0
    assert found == exact(model, x, y)


def test_normalising_twice_is_named_in_measuring_and_in_training():
    model, x, y = linear_problem(5)
    with pytest.raises(Unfit, match="do not look normalised"):
        robust_accuracy(nn.Sequential(NORMALIZE, model), [(x, y)], normalization=NORMALIZE)
    plugin = adversarial(normalization=toy.NORMALIZE)
    with pytest.raises(Unfit, match="do not look normalised"):
        toy.trained(plugin, stream=toy.benchmark(transform=None).train_stream)
    with pytest.raises(Unfit, match="the dataset's own Normalize"):
        toy.trained(adversarial(normalization=Normalize([0.4], [0.1])))


def result(*plugins, net=None, wrap=lambda net: net, benchmark=None, **options):
    torch.manual_seed(0)
    net = net() if net else toy.Net()
    benchmark = benchmark or toy.benchmark(transform=None)
    options = {
        "metrics": robust_accuracy_metrics(ATTACK, stream=True),
        "model": wrap(net),
    } | options
    strategy = toy.trained(*plugins, stream=benchmark.train_stream, **options)
    return toy.weights(net).tolist(), *strategy.eval(benchmark.test_stream).values()


@both_methods
def test_a_first_layer_that_works_in_place(method):
    def with_first(change):
        first = nn.Identity()
        first.forward = change
        return result(method(PGD(EPS), 12), wrap=lambda net: nn.Sequential(first, net))

    assert with_first(lambda z: z.sub_(0.5).mul_(4)) == with_first(lambda z: (z - 0.5) * 4)
    model, x, y = linear_problem(5)
    before = x.clone()
    found = robust_accuracy(lambda z: model(z.mul_(2) / 2), [(x, y)], ATTACK)
    assert torch.equal(x, before) and found == exact(model, x, y)


@both_methods
def test_data_parallel_changes_nothing(method):
    def net():
        return TrainEvalModel(toy.conv_features(), nn.Linear(16, toy.CLASSES), NCMClassifier())

    plain = result(method(PGD(EPS), 12), net=net)
    assert result(method(PGD(EPS), 12), net=net, wrap=nn.DataParallel) == plain and plain[1] > 0.35


def benchmark_of(row, targets=lambda y: y, **options):
    def stages(x, y):
        for members in (y // 2 == stage for stage in range(3)):
            rows = [row(a, int(b)) for a, b in zip(x[members], y[members], strict=True)]
            labels = DataAttribute(targets(y[members]).tolist(), "targets")
            yield AvalancheDataset([rows], data_attributes=[labels], **options)

    train, test = (list(stages(*data)) for data in (toy.digits(), toy.digits(10, skip=100)))
    return benchmark_from_datasets(train=train, test=test)


class OnDicts(Naive):
    mb_x = property(lambda self: self.mbatch["pixels"])
    mb_y = property(lambda self: self.mbatch["label"])

    def _unpack_minibatch(self):
        pass


@both_methods
def test_dicts_train_as_tuples_do(method):
    tuples = benchmark_of(lambda x, y: (x, y))
    dicts = benchmark_of(lambda x, y: {"label": y, "name": "a digit", "pixels": x})
    expected = result(method(PGD(EPS), 12, fast=False), benchmark=tuples)
    found = result(method(PGD(EPS), 12, fast=False), benchmark=dicts, kind=OnDicts)
    assert found == expected


@both_methods
def test_targets_that_disagree_with_the_rows_are_named(method):
    with pytest.raises(Unfit, match=r"\.targets say 0 for a sample whose own label is 1"):
        result(method(), benchmark=benchmark_of(lambda x, y: (x, y), targets=torch.zeros_like))


def uneven(x, y):
    length = 64 + int(x.sum() * 16) % 5
    return F.pad(x.flatten(), (0, length - 64)), y, length


def padding(rows):
    return [pad_sequence([row[0] for row in rows], True), *torch.tensor([r[1:] for r in rows]).T]


class ByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, toy.CLASSES)

    def forward(self, x, lengths=None):
        assert lengths is None or 64 <= lengths.min() <= lengths.max() <= x.shape[1]
        return self.head(x[:, :64])


class WithLengths(Naive):
    def forward(self):
        return self.model(self.mb_x, self.mbatch[2])


@both_methods
@pytest.mark.parametrize("kind", [Naive, WithLengths])
def test_padded_sequences_of_uneven_length(method, kind):
    benchmark = task_incremental_benchmark(benchmark_of(uneven, collate_fn=padding))
    metrics = robust_accuracy_metrics(ATTACK, experience=True)
    options = {"model": ByLength(), "lr": 0.3, "train_epochs": 4, "eval_mb_size": 3, "kind": kind}
    strategy = toy.trained(
        method(PGD(EPS, 2), 24), stream=benchmark.train_stream, metrics=metrics, **options
    )
    found = sum(strategy.eval(benchmark.test_stream).values()) / 3
    linear = nn.Sequential(nn.Flatten(), strategy.model.head)
    assert found == exact(linear, *toy.digits(10, skip=100)) and found > 0.5


def test_a_sample_of_uneven_sequences_stands_for_the_whole_loader():
    x, y = torch.eye(2)[[0] * 100], torch.tensor([0] * 95 + [1] * 5)
    rows = [(F.pad(a, (0, i % 7)), b) for i, (a, b) in enumerate(zip(x, y, strict=True))]
    loader = DataLoader(rows, 4, collate_fn=padding)
    report = robust_report(lambda z: z[:, :2], loader, ATTACK, max_samples=10)
    assert (report.samples, report.clean, report.robust) == (10, 0.95, 0.95)


class Soften(SupervisedPlugin):
    def __init__(self, change):
        self.change = change

    def before_forward(self, strategy, **kwargs):
        strategy.mbatch[:2] = self.change(strategy.mb_x, strategy.mb_y)


@both_methods
@pytest.mark.parametrize(
    "objective",
    [
        None,
        pytest.param(TRADES(1), marks=pytest.mark.slow),
        pytest.param(MART(1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_soft_labels(method, objective):
    def weights(*plugins):
        return torch.tensor(
            result(method(PGD(EPS), 12, objective=objective, fast=False), *plugins)[0]
        )

    one_hot = Soften(lambda x, y: (x, F.one_hot(y, toy.CLASSES).float()))
    torch.testing.assert_close(weights(one_hot), weights(), atol=5e-3, rtol=0)
    now_and_then = Soften(lambda x, y: MixUp(num_classes=6)(x, y) if y[0] % 2 else (x, y))
    assert weights(now_and_then).isfinite().all()


def test_a_memory_that_leaves_one_row_for_the_last_batch():
    def net():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 6))

    assert result(BestPlugin(PGD(EPS), 17), net=net, train_epochs=4)[1] > 0.5


def test_a_model_in_half_precision_trains():
    benchmark = toy.benchmark(change=lambda x: x.bfloat16())
    options = {"net": lambda: toy.Net().bfloat16(), "benchmark": benchmark, "train_epochs": 6}
    assert result(TABAPlugin(PGD(EPS, 2), 48), lr=0.2, **options)[1] > 0.4


def test_icarl_names_the_benchmark_that_it_needs(monkeypatch):
    data = as_classification_dataset(toy.splits()[0])
    stream = class_incremental_benchmark({"train": data}, num_experiences=2).train_stream
    with pytest.raises(Unfit, match="nc_benchmark"):
        icarl(Case(adversarial(), Audit(), monkeypatch)).train(stream)
