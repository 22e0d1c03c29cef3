"""The parts of BestPlugin that set in on long schedules."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import AGEM, LwF
from avalanche.training.determinism.rng_manager import RNGManager
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils.checkpoint import checkpoint

from avalanche_robust import PatchDistillationPlugin, StepPlugin, WeightPerturbationPlugin
from avalanche_robust.method.mixing import paste

import toy
from audit import EPS, adversarial, best


def final_weights(*plugins, **options):
    RNGManager.set_random_seeds(0)
    return toy.weights(
        toy.trained(*plugins, stream=toy.benchmark(4).train_stream[:2], **options).model
    )


@pytest.mark.parametrize("part", ["perturbation", "patches"])
def test_eight_epochs_train_as_without_them_and_nine_do_not(part):
    for epochs in (8, 9):
        whole, bare = (final_weights(p, train_epochs=epochs) for p in (best(), best(**{part: 0})))
        assert torch.equal(whole, bare) == (epochs == 8)


def test_each_update_is_the_gradient_at_the_worst_weights_nearby():
    shares = [0, 0.25, 0.5, 0.75, *[1] * 24, *(1 + n / 28 for n in range(1, 29)), 2, 2]

    class Transcription(SupervisedPlugin):
        checked = 0

        def before_training_iteration(self, strategy, **kwargs):
            self.net = copy.deepcopy(strategy.model)

        def after_update(self, strategy, **kwargs):
            net, weights = self.net, list(self.net.parameters())
            start = [weight.detach().clone() for weight in weights]

            def slopes():
                loss = cross_entropy(net(strategy.mb_x), strategy.mb_y)
                return torch.autograd.grad(loss, weights)

            gamma = 0.2 * shares[strategy.clock.train_exp_epochs]
            for weight, slope in zip(weights, slopes(), strict=True):
                if weight.ndim > 1:
                    weight.data += gamma * weight.norm() * slope / slope.norm()
            expected = [w - 0.05 * slope for w, slope in zip(start, slopes(), strict=True)]
            torch.testing.assert_close([p.data for p in strategy.model.parameters()], expected)
            self.checked += 1

    plugins = adversarial(fast=False), WeightPerturbationPlugin(0.2, delay=1), Transcription()
    toy.trained(*plugins, stream=toy.benchmark(4).train_stream[:1], train_epochs=len(shares))
    assert plugins[-1].checked >= len(shares)


def test_weights_that_do_not_move_come_back_exactly():
    model = toy.Net()
    before = [p.detach().clone() for p in model.parameters()]
    toy.trained(adversarial(), WeightPerturbationPlugin(delay=0), model=model, lr=0)
    assert all(map(torch.equal, before, model.parameters(), strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_net_that_saves_memory_by_checkpointing_is_perturbed_like_the_plain_one(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            if not self.training:
                return super().forward(x)
            return self[3](checkpoint(self[2], self[1](self[0](x)), use_reentrant=reentrant))

    def trained(kind):
        torch.manual_seed(0)
        net = kind(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 9), nn.Linear(9, toy.CLASSES))
        return final_weights(adversarial(fast=False), WeightPerturbationPlugin(delay=0), model=net)

    torch.testing.assert_close(trained(Checkpointed), trained(nn.Sequential))


def test_a_patch_is_one_box_of_the_area_asked_for_anywhere_in_the_image():
    boxes = paste(torch.zeros(2000, 1, 20, 40), torch.ones(2000, 1, 20, 40), (0.1, 0.5))[:, 0]
    assert torch.equal(boxes, boxes.amax(2)[:, :, None] * boxes.amax(1)[:, None])
    areas = boxes.mean((1, 2))
    assert areas.min() > 0.09 and areas.max() < 0.52 and abs(areas.mean() - 0.3) < 0.01
    assert boxes.amax(0).all()
    torch.testing.assert_close(boxes.mean(0), boxes.mean(0).flip(0, 1), atol=0.05, rtol=0)


def test_patched_old_images_are_attacked_and_distilled():
    class Check(StepPlugin):
        teacher, checked = None, 0

        def loss(self, step):
            if self.teacher is None or patches not in step.extra:
                assert self.teacher is None or step.clean.rows.y.min() >= 2
                return None
            batch, made, group = step.clean.rows, step.notes[patches], step.extra[patches]
            assert len(made) == round(len(batch) / 4) and made.y.max() < 2
            assert 0 < (group.rows.x - made.x).abs().max() <= EPS + 1e-6
            for x, y in zip(made.x, made.y, strict=True):
                assert (x == batch.x[batch.y == y]).float().mean((1, 2, 3)).max() >= 0.4
            clean = toy.NORMALIZE(made.x)
            targets = (self.teacher(clean)[:, :2] / 2).softmax(1)
            expected = 3 * cross_entropy(group.logits[:, :2] / 2, targets)
            expected += 3 * (1 - cosine_similarity(group.features, self.teacher.body(clean))).mean()
            torch.testing.assert_close(patches.loss(step), expected / 4)
            self.checked += 1
            return None

    patches, check = PatchDistillationPlugin(1, delay=0), Check()
    strategy = toy.strategy(best(fast=False), patches, check, train_epochs=1)
    first, second = toy.benchmark().train_stream[:2]
    strategy.train(first)
    check.teacher = copy.deepcopy(strategy.model).eval()
    strategy.train(second)
    assert check.checked > 1


def test_inputs_that_are_no_images_get_no_patches():
    def trained(*plugins):
        torch.manual_seed(0)
        stream = toy.benchmark(4, transform=None, change=lambda x: x.flatten(1)).train_stream[:2]
        net = nn.Sequential(nn.Linear(64, 9), nn.Linear(9, toy.CLASSES))
        return toy.weights(toy.trained(best(), *plugins, model=net, stream=stream).model)

    assert torch.equal(trained(PatchDistillationPlugin(delay=0)), trained())


@pytest.mark.parametrize(
    ("options", "absent"),
    [
        ({"kind": AGEM, "patterns_per_exp": 8, "sample_size": 8}, WeightPerturbationPlugin),
        ({"kind": LwF, "alpha": 1, "temperature": 2}, PatchDistillationPlugin),
    ],
)
def test_a_strategy_gets_only_the_one_that_suits_it(options, absent):
    toy.trained(plugin := best(), **options)
    both = {WeightPerturbationPlugin, PatchDistillationPlugin}
    assert both - {type(part) for part in plugin.parts} == {absent}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: best(perturbation=-1), "gamma is -1"),
        (lambda: best(patches=2), "share is 2"),
        (lambda: WeightPerturbationPlugin(delay=-1), "delay is -1"),
        (lambda: toy.trained(adversarial(), PatchDistillationPlugin()), "CleanDistillationPlugin"),
    ],
)
def test_misuse_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
