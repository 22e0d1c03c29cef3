"""Whatever a model returns, it gets the figure, the attack and the training of its logits."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from torch import nn

from avalanche_robust import (
    PGD,
    AutoAttack,
    BestPlugin,
    MarginAttack,
    TABAPlugin,
    TorchAttack,
    Unfit,
    robust_accuracy,
    robust_accuracy_metrics,
)

import toy
from linear_models import Head, linear_problem, truly_robust

EPS = 0.02
Pair = namedtuple("Pair", "embedding logits")


@dataclass
class Boxed:
    loss: None
    logits: torch.Tensor


# How a model dresses its logits, and the criterion that is cross-entropy on them.
FORMS = {
    "tuple": (lambda z: (z, z.new_ones(len(z), 40)), lambda o, y: F.cross_entropy(o[0], y)),
    "named": (lambda z: Pair(z.flip(1), z), lambda o, y: F.cross_entropy(o.logits, y)),
    "dict": (lambda z: {"a": -z, "logits": z}, lambda o, y: F.cross_entropy(o["logits"], y)),
    "dataclass": (lambda z: Boxed(None, z), lambda o, y: F.cross_entropy(o.logits, y)),
    "softmax": (lambda z: z.softmax(1), lambda o, y: F.nll_loss(o.log(), y)),
    "log_softmax": (lambda z: F.log_softmax(z, 1), F.nll_loss),
    "log of softmax": (lambda z: (z.softmax(1) + 1e-20).log(), F.nll_loss),
    "sigmoids": (torch.sigmoid, lambda o, y: F.cross_entropy(o.logit(), y)),
    "maps": (lambda z: z[..., None, None], lambda o, y: F.cross_entropy(o.flatten(1), y)),
    "squeezed": (torch.squeeze, F.cross_entropy),
    "softmax in a dict": (
        lambda z: {"probs": z.softmax(1)},
        lambda o, y: F.nll_loss(o["probs"].log(), y),
    ),
}
BINARY = {
    "column": (lambda z: z, lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], y.float())),
    "squeezed": (torch.squeeze, lambda o, y: F.binary_cross_entropy_with_logits(o, y.float())),
    "sigmoid": (torch.sigmoid, lambda o, y: F.binary_cross_entropy(o[:, 0], y.float())),
    "by hand": (
        lambda z: 1 / (1 + (-z).exp()),
        lambda o, y: F.binary_cross_entropy(o[:, 0], y.float()),
    ),
}


def share(verdicts):
    assert 0 < verdicts.sum() < len(verdicts)
    return pytest.approx(verdicts.float().mean().item())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scale", [1, 300])
def test_the_figure_is_that_of_the_logits(form, scale):
    model, x, y = linear_problem(5, scale=scale, samples=65)
    found = robust_accuracy(Head(model, FORMS[form][0]), [(x, y)], MarginAttack(EPS))
    assert found == share(truly_robust(model, x, y, EPS))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "attack", [PGD(EPS), MarginAttack(EPS), TorchAttack(torchattacks.FGSM, eps=EPS)], ids=str
)
def test_an_attack_called_directly_finds_what_it_finds_on_the_logits(form, attack):
    model, x, y = linear_problem(5, samples=30)
    results = []
    for net in (model, Head(model, FORMS[form][0])):
        torch.manual_seed(0)
        results.append(model(attack(net, x, y)).argmax(1) == y)
    assert torch.equal(*results) and not results[0].all()


def test_probabilities_written_by_hand_or_averaged():
    model, x, y = linear_problem(5)
    for change in (lambda z: z.exp() / z.exp().sum(1, True), lambda z: z.softmax(1) / 2 + 0.1):
        found = robust_accuracy(Head(model, change), [(x, y)], MarginAttack(EPS))
        assert found == share(truly_robust(model, x, y, EPS))


@pytest.mark.parametrize("form", BINARY)
@pytest.mark.parametrize("attack", [PGD(EPS, 20), MarginAttack(EPS), AutoAttack(EPS)], ids=str)
def test_one_logit_stands_for_two_classes(form, attack):
    model, x, y = linear_problem(2)
    single = Head(model, lambda z: BINARY[form][0](z[:, 1:] - z[:, :1]))
    breakable = ~truly_robust(model, x, y, EPS)
    assert (model(attack(single, x[breakable], y[breakable])).argmax(1) != y[breakable]).all()
    labels = y[:, None].float()
    assert robust_accuracy(single, [(x, labels)], MarginAttack(EPS)) == share(~breakable)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("width", [3, 8, 30])
def test_logits_are_told_from_features_in_either_order(order, width):
    model, x, y = linear_problem(8)
    other = nn.Linear(48, width)
    both = lambda z: (model(z), other(z.flatten(1)).tanh())[::order]  # noqa: E731
    found = robust_accuracy(both, [(x, y)], MarginAttack(EPS))
    assert found == share(truly_robust(model, x, y, EPS))


def test_outputs_that_cannot_be_told_apart_are_an_error():
    wide, narrow, x = nn.Linear(4, 9), nn.Linear(4, 3), torch.rand(8, 4)
    with pytest.raises(Unfit, match="several tensors that could be its logits"):
        robust_accuracy(lambda z: (wide(z), narrow(z)), [(x, torch.zeros(8))])
    with pytest.raises(Unfit, match="must return floating-point logits"):
        robust_accuracy(lambda z: wide(z).argmax(1), [(x, torch.zeros(8))])


def trained(make_plugin, change, criterion, benchmark, width=toy.CLASSES):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, width))
    plugin = make_plugin(PGD(EPS, 1, EPS, random_start=False), 12, fast=False)
    metrics = robust_accuracy_metrics(MarginAttack(EPS), stream=True)
    options = {"model": Head(net, change), "criterion": criterion, "metrics": metrics}
    strategy = toy.trained(plugin, stream=benchmark.train_stream, train_epochs=1, **options)
    return toy.weights(net), strategy.eval(benchmark.test_stream)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("plugin", [TABAPlugin, BestPlugin])
def test_training_is_that_on_the_logits(form, plugin):
    expected, figures = trained(plugin, lambda z: z, F.cross_entropy, toy.benchmark())
    weights, found = trained(plugin, *FORMS[form], toy.benchmark())
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)
    assert found == pytest.approx(figures, abs=0.02)


@pytest.mark.parametrize("form", BINARY)
def test_training_on_one_logit_is_that_on_two(form):
    splits = [toy.dataset(*toy.digits(24, skip, classes=2)) for skip in (0, 100)]
    benchmark = toy.nc_benchmark(*splits, 2, task_labels=False, shuffle=False)
    expected, figures = trained(
        TABAPlugin, lambda z: F.pad(z, (1, 0)), F.cross_entropy, benchmark, 1
    )
    weights, found = trained(TABAPlugin, *BINARY[form], benchmark, 1)
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)
    assert found == pytest.approx(figures, abs=0.03)


@pytest.mark.parametrize("fast", [True, False])
def test_a_hugging_face_classifier(fast):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 4}
    config = ViTConfig(image_size=8, num_channels=1, num_hidden_layers=1, num_labels=6, **sizes)

    def result(dress, criterion):
        torch.manual_seed(0)
        model = Head(ViTForImageClassification(config), dress)
        plugin, benchmark = BestPlugin(PGD(EPS, 2), 12, fast=fast), toy.benchmark()
        metrics = robust_accuracy_metrics(MarginAttack(EPS), stream=True)
        strategy = toy.trained(plugin, model=model, criterion=criterion, metrics=metrics)
        return toy.weights(model), strategy.eval(benchmark.test_stream)

    expected, figures = result(lambda output: output.logits, F.cross_entropy)
    weights, found = result(lambda output: output, lambda o, y: F.cross_entropy(o.logits, y))
    assert torch.equal(weights, expected) and found == figures
