"""Gradients that lie, and models that are random or in train mode: the true figure, or an error."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchattacks
import torchvision
from torch import nn

from avalanche_robust import (
    PGD,
    AdversarialTrainingPlugin,
    AutoAttack,
    MarginAttack,
    TorchAttack,
    Unfit,
    find_faults,
    robust_accuracy,
    robust_accuracy_metrics,
)
from avalanche_robust.checks.examination import examine

import toy
from linear_models import Head, linear_problem, truly_robust

EPS = 0.02


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, z: z.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def without_grad(branch, z):
    with torch.no_grad():
        return branch(z)


class Split(nn.Module):
    """A linear model as the sum of a live branch and one that `cut` runs."""

    def __init__(self, model, cut):
        super().__init__()
        self.model, self.cut, self.other = model, cut, copy.deepcopy(model)
        self.other[-1].reset_parameters()

    def forward(self, z):
        return self.other(z) + self.cut(lambda z: self.model(z) - self.other(z), z)


MENDABLE = {
    "no_grad": without_grad,
    "detached output": lambda branch, z: branch(z).detach(),
    "detached input": lambda branch, z: branch(z.data),
    "rounded": lambda branch, z: branch((z * 2**14).round() / 2**14),
}
BROKEN = {
    "numpy": lambda branch, z: torch.from_numpy(branch(z).detach().numpy()),
    "numpy that raises": lambda branch, z: branch(torch.from_numpy(z.numpy())),
    "reversed": lambda branch, z: branch(Reversed.apply(z)),
    "integers": lambda branch, z: branch((z * 255).long() / 255),
    "inference mode": lambda branch, z: torch.inference_mode()(branch)(z).clone(),
}


@pytest.mark.parametrize("cut", MENDABLE)
@pytest.mark.parametrize("seed", range(3))
def test_a_cut_gradient_is_mended_and_gives_the_closed_form(cut, seed):
    model, x, y = linear_problem(5, seed=seed)
    found = robust_accuracy(Split(model, MENDABLE[cut]), [(x, y)], MarginAttack(EPS))
    assert found == pytest.approx(truly_robust(model, x, y, EPS).float().mean().item(), abs=0.006)


@pytest.mark.parametrize("cut", BROKEN)
@pytest.mark.parametrize(
    "attack",
    [PGD(EPS), MarginAttack(EPS), AutoAttack(EPS), TorchAttack(torchattacks.FGSM)],
    ids=str,
)
def test_any_other_false_gradient_is_named(cut, attack):
    model, x, y = linear_problem(5)
    with pytest.raises(Unfit, match="gradient"):
        robust_accuracy(Split(model, BROKEN[cut]), [(x, y)], attack)
    with pytest.raises(Unfit, match="gradient"):
        attack(Split(model, BROKEN[cut]), x, y)


def trained_through(cut, attack=None):
    torch.manual_seed(0)
    first, rest = nn.Identity(), nn.Sequential(nn.Flatten(), nn.Linear(64, toy.CLASSES))
    first.forward = lambda z: 0.3 * z.flip(3) + cut(lambda z: 0.7 * z, z)
    plugin = AdversarialTrainingPlugin(attack or PGD(0.1, random_start=False), fast=False)
    return toy.weights(toy.trained(plugin, model=nn.Sequential(first, rest)).model)


@pytest.mark.parametrize("cut", MENDABLE)
def test_training_behind_a_mended_cut_is_that_without(cut):
    expected = trained_through(lambda branch, z: branch(z))
    torch.testing.assert_close(trained_through(MENDABLE[cut]), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("cut", ["numpy", "reversed", "integers"])
def test_training_stops_on_a_false_gradient_unless_the_attack_is_made_for_it(cut):
    with pytest.raises(Unfit, match="gradient"):
        trained_through(BROKEN[cut])

    def noise(model, x, y):
        return (x + 0.1 * torch.randn_like(x)).clamp(0, 1)

    noise.tailored = True
    assert trained_through(BROKEN[cut], noise).isfinite().all()


def fitted(activation=nn.ReLU, attack=None, steps=300):
    torch.manual_seed(0)
    x, y = toy.digits(150, classes=10)
    layers = nn.Linear(64, 128), activation(), nn.Linear(128, 128), activation()
    model = nn.Sequential(nn.Flatten(), *layers, nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for rows in torch.randint(len(x), (steps, 64)):
        inputs = attack(model, x[rows], y[rows]) if attack else x[rows]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), y[rows]).backward()
        optimizer.step()
    return model.eval(), [toy.digits(20, skip=150, classes=10)]


class Winners(nn.Module):
    def forward(self, z):
        return z * (z >= z.topk(13, dim=1).values[:, -1:])


@pytest.mark.parametrize("attack", [PGD(0.1), MarginAttack(0.1)], ids=str)
def test_gradients_that_merely_mislead_are_named(attack):
    model, test = fitted()
    for misleading in (fitted(Winners)[0], lambda z: model(z + 0.002 * (5e3 * z).sin())):
        with pytest.raises(Unfit, match="gradient"):
            robust_accuracy(misleading, test, attack)


def test_margin_attack_sees_through_a_collapse_as_autoattack_does():
    one_step = PGD(0.4, steps=1)
    model, ((x, y),) = fitted(attack=one_step, steps=600)
    test = [(x[::4], y[::4])]
    assert robust_accuracy(model, test, one_step) > 0.2
    ours, theirs = (robust_accuracy(model, test, kind(0.4)) for kind in (MarginAttack, AutoAttack))
    assert ours == theirs < 0.03


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(96, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.lstm(x.transpose(1, 2).flatten(2))[0][:, -1])


HONEST = {
    "resnet": lambda: torchvision.models.resnet18(num_classes=10),
    "max pooling": lambda: torchvision.models.squeezenet1_1(num_classes=10),
    "transformer": lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2),
    "lstm": Recurrent,
}


def slow_if_emulated(name, dtype):
    is_slow = dtype == torch.float16 or (name, dtype) == ("resnet", torch.bfloat16)
    return pytest.param(name, dtype, id=f"{name}-{dtype}", marks=[pytest.mark.slow] * is_slow)


DTYPES = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("name", "dtype"), [slow_if_emulated(n, d) for n in HONEST for d in DTYPES]
)
def test_no_honest_model_is_refused_or_doubted(name, dtype):
    model, x = HONEST[name](), torch.rand(16, 3, 32, 32)
    model(x)  # BatchNorm's statistics make a deep net's gradient far more jagged
    reading = examine(model.eval().to(dtype), x.to(dtype), torch.arange(16) % 10)
    assert not (reading.mended or reading.rough)


class StaysOn(nn.Dropout):
    def train(self, mode=True):
        return self


RANDOM = {
    "dropout that stays on": StaysOn,
    "functional dropout": lambda: lambda z: F.dropout(z, 0.2),
    "a rare flip": lambda: torchvision.transforms.RandomHorizontalFlip(0.3),
    "a generator of its own": lambda g=torch.Generator(): (  # noqa: B008
        lambda z: z + 0.01 * torch.randn(z.shape, generator=g)
    ),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_model_is_refused_everywhere_before_anything_changes(name):
    first = Head(nn.Identity(), RANDOM[name]())
    model, (x, y) = nn.Sequential(first, toy.Net()), toy.digits()
    before, stream = toy.weights(model), toy.benchmark().train_stream
    for use in (
        lambda: robust_accuracy(model, [(x, y)]),
        lambda: PGD()(model, x, y),
        lambda: toy.strategy(model=model, metrics=robust_accuracy_metrics(stream=True)).eval(
            stream
        ),
        lambda: toy.trained(AdversarialTrainingPlugin(), model=model),
    ):
        with pytest.raises(Unfit, match="random when it should predict"):
            use()
    assert torch.equal(toy.weights(model), before)


@pytest.mark.parametrize("prepare", [lambda net: net, toy.script])
@pytest.mark.parametrize("use", [lambda f, x, y: robust_accuracy(f, [(x, y)]), MarginAttack()])
def test_train_mode_behind_a_function_is_refused_and_the_statistics_stay(prepare, use):
    model = prepare(nn.Sequential(toy.conv_features(), nn.Linear(16, toy.CLASSES)))
    before = toy.weights(model)
    with pytest.raises(Unfit, match="in train mode"):
        use(lambda z: model(z), *toy.digits())
    use(model, *toy.digits())
    assert torch.equal(toy.weights(model), before)
    model(toy.digits()[0])
    assert not torch.equal(toy.weights(model), before)  # it is in train mode again


def test_all_faults_are_reported_at_once():
    model, (x, y) = nn.Sequential(toy.Net(), nn.Dropout()), toy.digits()
    assert find_faults(model, [(x, y)]) == []
    faults = find_faults(lambda z: model(z), [(toy.NORMALIZE(x), y - 1)])
    words = ["Inputs span", "label is negative", "is random", "in train mode"]
    assert all(word in fault for word, fault in zip(words, faults, strict=True))
