"""Nothing is guessed, ignored or trained on unattacked without a word."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from avalanche.models import CosineLinear, NCMClassifier, TrainEvalModel
from avalanche.models.packnet import packnet_simple_mlp
from avalanche.training import DER, Naive, PackNet, Replay
from avalanche.training.plugins import ReplayPlugin
from torch import nn

from avalanche_robust import (
    PGD,
    HerdingBuffer,
    Traits,
    Unfit,
    in_use,
    robust_accuracy,
    robust_accuracy_metrics,
)
from avalanche_robust.method.herding import herding_order

import toy
from audit import adversarial, best, taba


class OwnL2:
    eps = 0.5

    def __call__(self, model, x, y):
        return PGD(0.5, 5, norm="l2")(model, x, y)


def test_an_own_attacks_norm_is_asked_for_and_its_eps_is_held_to():
    """Each row lies 2 from the boundary in L2, and a quarter in L-infinity."""
    weight = 50 * torch.stack([torch.ones(64), -torch.ones(64)]) / 8
    attack, batch = OwnL2(), (torch.full((8, 64), 0.75), torch.zeros(8))

    def measure():
        return robust_accuracy(lambda z: (z - 0.5) @ weight.T, [batch], attack)

    with pytest.raises(Unfit, match="both `eps` and `norm`"):
        measure()
    attack.norm = "L2"
    assert measure() == 1
    attack.eps = 0.01
    with pytest.raises(ValueError, match="beyond that"):
        measure()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU())
        self.gate = nn.Sequential(nn.Linear(12, 2), nn.Tanh(), nn.Linear(2, 12), nn.Sigmoid())

    def forward(self, z):
        return (z := self.wide(z)) * self.gate(z)


class FunctionalHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.prototypes = Gated(), nn.Parameter(torch.randn(toy.CLASSES, 12))

    def forward(self, z):
        return self.body(z) @ self.prototypes.T


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.old, self.new = Gated(), nn.Linear(12, 2), nn.Linear(12, 4)

    def forward(self, z):
        return torch.cat([self.old(z := self.body(z)), self.new(z)], dim=1)


def cosine():
    return toy.Net(Gated(), CosineLinear(12, toy.CLASSES))


@pytest.mark.parametrize(
    ("make", "features", "part"),
    [
        (cosine, None, "body"),
        (TwoHeads, None, "body"),
        (cosine, "body.gate", "body.wide"),
        (cosine, "body.wide:output", "body.wide"),
        (FunctionalHead, "body", "body"),
        (cosine, lambda model: model.classifier, "body"),
    ],
)
def test_herding_and_distillation_take_the_right_features(make, features, part):
    model = make()
    plugin = best(features=features(model) if callable(features) else features, fast=False)
    toy.trained(plugin, model=model)
    x = toy.NORMALIZE(toy.digits()[0][-16:])
    expected = x[herding_order(model.get_submodule(part)(x).detach(), 4)]
    assert torch.equal(torch.stack([row[0] for row in plugin.memory.buffer][-4:]), expected)


def test_features_that_cannot_be_found_are_asked_for():
    with pytest.raises(Unfit, match="Pass features='NAME'"):
        toy.trained(best(), model=FunctionalHead())
    with pytest.raises(Unfit, match="'haed', which is no layer"):
        toy.trained(taba(features="haed"))
    assert in_use(toy.trained(best(), model=cosine())).features == "the input of 'classifier'"


def test_a_storage_policy_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match=r"storage_policy .* would never be used"):
        toy.trained(taba(storage_policy=HerdingBuffer(8)), kind=Replay)
    shared = HerdingBuffer(8)
    toy.trained(taba(storage_policy=shared), ReplayPlugin(8, storage_policy=shared))
    assert len(shared.buffer) == 8


def test_a_nearest_mean_head_needs_an_exemplar_of_each_class():
    model = TrainEvalModel(toy.conv_features(), nn.Linear(16, toy.CLASSES), NCMClassifier())
    with pytest.raises(ValueError, match="no exemplar of 1 classes"):
        toy.trained(taba(mem_size=5), model=model)


def test_a_plugin_that_packnet_never_calls_is_named():
    options = {"kind": PackNet, "post_prune_epochs": 1, "prune_proportion": 0.5}
    options |= {"metrics": robust_accuracy_metrics(stream=True)}
    with pytest.raises(Unfit, match="trains without TABAPlugin"):
        toy.trained(taba(), model=packnet_simple_mlp(num_classes=6, input_size=64), **options)


class InlineLoss(Naive):
    def training_epoch(self, **kwargs):
        for batch in self.dataloader:
            self.mbatch = batch
            self.optimizer.zero_grad()
            self._before_forward()
            self.mb_output = self.forward()
            self._after_forward()
            self.loss = F.cross_entropy(self.mb_output, self.mb_y)
            self._before_backward()
            self.backward()
            self.optimizer_step()
            self._after_training_iteration()


def test_the_balance_reaches_a_loss_that_bypasses_the_criterion_or_is_refused():
    def weights(**options):
        torch.manual_seed(0)
        return toy.weights(toy.trained(taba(), **options).model)

    assert torch.equal(weights(kind=InlineLoss), weights())
    with pytest.raises(ValueError, match="cannot take offsets"):
        toy.trained(taba(balance=True), kind=DER)


def test_a_loop_that_would_drop_the_parts_losses_is_refused():
    class Skipping(InlineLoss):
        def training_epoch(self, **kwargs):
            self.mbatch = next(iter(self.dataloader))
            self._before_forward()
            self.forward()
            self._after_training_iteration()

    with pytest.raises(RuntimeError, match="_before_backward"):
        toy.trained(taba(), kind=Skipping)


@pytest.mark.parametrize("from_step", [0, 9])
def test_a_correction_outside_the_model_is_found_however_slight_or_late(from_step):
    class Corrects(SupervisedPlugin):
        steps = 0

        def after_eval_forward(self, strategy, **kwargs):
            self.steps += 1
            if from_step == 0:  # this changes no prediction
                strategy.mb_output.scatter_(1, strategy.mb_output.topk(2).indices[:, 1:], -99)
            elif self.steps > from_step:
                strategy.mb_output = -strategy.mb_output

    metrics = robust_accuracy_metrics(PGD(), stream=True)
    strategy = toy.trained(Corrects(), metrics=metrics, eval_mb_size=4)
    with pytest.raises(Unfit, match="predicts other classes"):
        strategy.eval(toy.benchmark(stages=1).test_stream)


def clean_loss(model):
    x, y = toy.digits()
    return F.cross_entropy(model(toy.NORMALIZE(x[:4])), y[:4])


class ThroughSubmodules(SupervisedPlugin):
    def before_backward(self, strategy, **kwargs):
        strategy.loss += clean_loss(lambda z: strategy.model.classifier(strategy.model.body(z)))


class WithItsOwnBackward(SupervisedPlugin):
    def after_backward(self, strategy, **kwargs):
        clean_loss(strategy.model).backward()


class AfterTheStage(SupervisedPlugin):
    def after_training_exp(self, strategy, **kwargs):
        clean_loss(strategy.model).backward()
        torch.optim.SGD(strategy.model.parameters(), 0.1).step()


def frozen_below():
    model = toy.Net()
    model.body[:2].requires_grad_(False)
    return model


def scripted():
    return toy.script(nn.Sequential(toy.conv_features(), nn.Linear(16, toy.CLASSES)))


@pytest.mark.parametrize(
    ("plugin", "make"),
    [
        (ThroughSubmodules, toy.Net),
        (ThroughSubmodules, frozen_below),
        (WithItsOwnBackward, toy.Net),
        (WithItsOwnBackward, scripted),
        (AfterTheStage, toy.Net),
    ],
)
def test_clean_rows_are_found_by_any_way_into_the_model(plugin, make):
    with pytest.raises(RuntimeError, match="4 rows that are not in its minibatch"):
        toy.trained(adversarial(), plugin(), model=make())
    meant = plugin()
    meant.robust_traits = Traits(trains_on_clean_rows=True)
    assert toy.trained(adversarial(), meant, model=make()).clock.train_exp_counter == 3


def test_estimates_and_second_passes_over_attacked_rows_are_no_clean_training():
    class Centred(toy.Net):
        def forward(self, x):
            return self.classifier(self.get_features(x))

        def get_features(self, x):
            return self.body(2 * x - 1)

    class Harmless(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            clean_loss(strategy.model).backward()

        def before_backward(self, strategy, **kwargs):
            torch.autograd.grad(clean_loss(strategy.model), strategy.model.classifier.weight)
            strategy.loss += strategy.model.get_features(strategy.mb_x).square().mean()
            pickle.dumps(strategy.model.body)

    assert toy.trained(taba(), Harmless(), model=Centred()).clock.train_exp_counter == 3
