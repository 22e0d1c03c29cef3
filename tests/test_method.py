"""The method against slow transcriptions of its definitions."""

import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier, TrainEvalModel
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, nll_loss, normalize, one_hot

from avalanche_robust import (
    MART,
    PGD,
    TRADES,
    AdversarialTrainingPlugin,
    BoundaryTrackingPlugin,
    HerdingBuffer,
    TABAPlugin,
)
from avalanche_robust.method.boundary import NEW, OLD, BoundarySet, SamplePool
from avalanche_robust.method.herding import herding_order, quotas
from avalanche_robust.method.mixing import mix, mix_across_heads
from avalanche_robust.method.rows import Rows
from avalanche_robust.plugins import mixing

import toy

EPS = 0.05
ATTACK = PGD(EPS, steps=3, step_size=0.02, random_start=False)


def pixels(x):
    return (x * toy.STD + toy.MEAN).clamp(0, 1)


def slow_pgd(model, x, y):
    model = copy.deepcopy(model).eval()
    x_adv = x.clone()
    for _ in range(3):
        x_adv.requires_grad_()
        loss = cross_entropy(model(toy.NORMALIZE(x_adv)), y, reduction="sum")
        x_adv = x_adv.detach() + 0.02 * torch.autograd.grad(loss, x_adv)[0].sign()
        x_adv = torch.min(torch.max(x_adv, x - EPS), x + EPS).clamp(0, 1)
    return x_adv


class LastStep(SupervisedPlugin):
    """The model and batch before the last step, and that step's loss and gradients."""

    def before_training_iteration(self, strategy, **kwargs):
        self.model = copy.deepcopy(strategy.model)
        self.x, self.y = pixels(strategy.mb_x), strategy.mb_y

    def after_backward(self, strategy, **kwargs):
        self.loss = strategy.loss.item()
        self.gradients = [p.grad.clone() for p in strategy.model.parameters()]

    def assert_equals(self, loss):
        assert self.loss == pytest.approx(loss.item(), rel=1e-4)
        expected = torch.autograd.grad(loss, list(self.model.parameters()))
        for ours, theirs in zip(self.gradients, expected, strict=True):
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


@pytest.fixture
def draws(monkeypatch):
    """Every (old, new, lam) that gets mixed."""
    seen = []
    monkeypatch.setattr(mixing, "mix", lambda *pair: seen.append(pair) or mix(*pair))
    return seen


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_one_step_of_taba_is_the_papers(draws, temperature):
    plugin = TABAPlugin(ATTACK, 16, balance=False, temperature=temperature, fast=False)
    step, stream = LastStep(), toy.benchmark().train_stream
    strategy = toy.trained(step, plugin, stream=stream[:1])
    teacher = copy.deepcopy(strategy.model).eval()
    strategy.train(stream[1])

    old, new, lam = draws[-1]
    x_mix = lam.view(-1, 1, 1, 1) * old.x + (1 - lam.view(-1, 1, 1, 1)) * new.x
    y_mix = lam[:, None] * old.y + (1 - lam[:, None]) * new.y
    model = step.model
    x_adv, x_mix_adv = slow_pgd(model, step.x, step.y), slow_pgd(model, x_mix, y_mix)
    inputs = toy.NORMALIZE(torch.cat([x_adv, x_mix_adv]))
    logits, taught = model(inputs), teacher(inputs).detach()

    def loss(rows, y):
        teacher_probability = (taught[rows, :2] / temperature).softmax(dim=1)
        model_probability = (logits[rows, :2] / temperature).softmax(dim=1)
        distillation = -(teacher_probability * model_probability.log()).sum(dim=1).mean()
        return cross_entropy(logits[rows], y) + distillation

    m = len(step.x)
    step.assert_equals(loss(slice(m), step.y) + loss(slice(m, None), y_mix))


def test_balance_adds_the_log_class_count_to_the_trained_logits_only():
    step = LastStep()
    plugin = TABAPlugin(ATTACK, 8, mixed_rows=0, distillation_weight=0, fast=False)
    toy.trained(step, plugin, stream=toy.benchmark().train_stream[:2], train_epochs=1)
    logits = step.model(toy.NORMALIZE(slow_pgd(step.model, step.x, step.y)))
    counts = torch.tensor([4, 4, 16, 16, 0, 0]) + 1.0
    step.assert_equals(cross_entropy(logits + counts.log(), step.y))


def test_trades_is_its_definition():
    step = LastStep()
    seen = []

    def attack(model, x, y):
        seen.append((x, y, PGD(EPS, 3)(model, x, y)))
        return seen[-1][2]

    toy.trained(step, AdversarialTrainingPlugin(attack, objective=TRADES(4), fast=False))
    x, labels, x_adv = seen[-1]
    torch.testing.assert_close(
        labels, copy.deepcopy(step.model).eval()(toy.NORMALIZE(x)).softmax(1)
    )
    clean, attacked = step.model(toy.NORMALIZE(torch.cat([x, x_adv]))).chunk(2)
    divergence = kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="batchmean")
    step.assert_equals(cross_entropy(clean, step.y) + 4 * divergence)


def test_mart_is_its_definition():
    step = LastStep()
    toy.trained(step, AdversarialTrainingPlugin(ATTACK, objective=MART(5), fast=False))
    x_adv, y = slow_pgd(step.model, step.x, step.y), step.y
    attacked, clean = step.model(toy.NORMALIZE(torch.cat([x_adv, step.x]))).chunk(2)
    first, second = attacked.topk(2).indices.T
    rival = torch.where(first == y, second, first)
    boosted = cross_entropy(attacked, y) + nll_loss((1 - attacked.softmax(1)).log(), rival)
    divergence = kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
    doubt = 1 - clean.softmax(1)[range(len(y)), y]
    step.assert_equals(boosted + 5 * (divergence * doubt).mean())


def test_the_boundary_is_what_the_last_epoch_got_wrong():
    tracker, wrong, checked = BoundaryTrackingPlugin(), [], []

    class Oracle(SupervisedPlugin):
        def before_training_iteration(self, strategy, **kwargs):
            self.clean = pixels(strategy.mb_x)

        def after_forward(self, strategy, **kwargs):
            wrong.append(self.clean[strategy.mb_output.argmax(1) != strategy.mb_y])

        def after_training_epoch(self, strategy, **kwargs):
            expected = torch.cat(wrong)
            assert tracker.size == len(expected)
            if len(expected):
                torch.testing.assert_close(tracker.samples.x, expected)
                checked.append(len(expected))
            wrong.clear()

    toy.trained(Oracle(), tracker, AdversarialTrainingPlugin(PGD(0.2)), train_epochs=3)
    assert len(checked) > 4 and min(checked) < 32


@pytest.mark.parametrize("task_aware", [True, False])
@pytest.mark.parametrize("lam_range", [(0.45, 0.55), (0, 1)])
def test_pairs_and_lam_follow_the_options(draws, task_aware, lam_range):
    plugin = TABAPlugin(ATTACK, 32, task_aware=task_aware, lam_range=lam_range)
    toy.trained(plugin, stream=toy.benchmark().train_stream[:2])
    later = draws[1:]  # the very first batch may hold one side only
    old, new = (torch.cat([draw[side].y.argmax(1) for draw in later]) for side in (0, 1))
    lam = torch.cat([draw[2] for draw in later])
    assert len(draws) == 16 and len(draws[0][2]) == 4
    assert bool((old < 2).all() and (new >= 2).all()) == task_aware
    assert lam_range[0] <= lam.min() < lam_range[0] + 0.1 and lam.max() <= lam_range[1]


@pytest.mark.parametrize("boundary_only", [True, False])
def test_only_boundary_samples_are_mixed_if_so_asked(boundary_only):
    plugin = TABAPlugin(PGD(0.01), 32, boundary_only=boundary_only)
    toy.trained(plugin, stream=toy.benchmark().train_stream[:2], train_epochs=6, lr=0.2)
    (tracker,) = (part for part in plugin.parts if isinstance(part, BoundaryTrackingPlugin))
    assert tracker.rows_seen == 64 and (tracker.size < 32 if boundary_only else tracker.size == 64)


def numbered(start, stop):
    y = torch.arange(start, stop)
    return Rows(y[:, None].float(), y, y)


def test_a_side_that_runs_out_keeps_its_last_samples():
    rows, is_old = numbered(0, 4), torch.tensor([True, True, False, False])
    boundary = BoundarySet(rows, 10)
    boundary.meet(rows, is_old)
    boundary.judge(rows, is_old, fooled=torch.tensor([False, False, False, True]))
    boundary.next_epoch()
    assert set(boundary.current.draw(50, OLD).y.tolist()) == {0, 1}
    assert set(boundary.current.draw(50, NEW).y.tolist()) == {3}


def test_a_side_that_never_had_samples_borrows_the_other():
    pool, none = SamplePool(numbered(0, 1), 10), torch.zeros(3, dtype=torch.bool)
    pool.add(numbered(5, 8), is_old=none, keep=~none)
    assert set(pool.draw(50, OLD).y.tolist()) == {5, 6, 7}


def test_a_full_pool_is_a_uniform_sample():
    kept, yes = torch.zeros(40), torch.ones(20, dtype=torch.bool)
    for _ in range(600):
        pool = SamplePool(numbered(0, 1), 10)
        for start in (0, 20):
            pool.add(numbered(start, start + 20), is_old=yes, keep=yes)
        held = pool.side(OLD)
        assert torch.equal(held.x.flatten().long(), held.y) and len(held.y.unique()) == 10
        kept[held.y] += 1
    assert (kept / 600 - 0.25).abs().max() < 0.07


def test_the_boundary_sets_memory_is_capped():
    tracker = BoundaryTrackingPlugin(max_megabytes=0.01)
    toy.trained(tracker, AdversarialTrainingPlugin(PGD(0.3)))
    pools = tracker.boundary.current, tracker.boundary.upcoming
    spare_slots = 2 * 64 * 4
    assert sum(pool.rows.x.nbytes for pool in pools) <= 0.01 * 2**20 + spare_slots
    assert tracker.size > len(tracker.samples) == 10


def test_mixing_across_heads_has_the_loss_of_mixing_within_one():
    old, new = (Rows(torch.rand(5, 3), torch.randint(4, (5,)), torch.zeros(5)) for _ in range(2))
    pair, model = (old.softened(4), new.softened(4), torch.rand(5)), nn.Linear(3, 4)
    once, twice = mix(*pair), mix_across_heads(*pair)
    torch.testing.assert_close(*(cross_entropy(model(r.x), r.y) for r in (once, twice)))


def brute_force_herding(features, count):
    unit, taken = normalize(features.double()), []
    for _ in range(count):
        left = [i for i in range(len(unit)) if i not in taken]
        taken.append(min(left, key=lambda i: (unit[[*taken, i]].mean(0) - unit.mean(0)).norm()))
    return taken


@pytest.mark.parametrize("seed", range(5))
def test_herding_is_its_definition(seed):
    torch.manual_seed(seed)
    features = torch.randn(30, 6).relu() * torch.rand(30, 1) * 10
    assert herding_order(features, 25) == brute_force_herding(features, 25)


def test_quotas_fill_the_memory():
    assert quotas(10, [50, 50, 50]) == [4, 3, 3]
    assert quotas(10, [1, 50, 50]) == [1, 5, 4]
    assert quotas(100, [3, 4]) == [3, 4]


def images(data):
    return torch.stack([row[0] for row in data.eval()])


def test_the_buffer_herds_unaugmented_images_and_keeps_the_head_as_it_shrinks():
    def noisy(x):
        return toy.NORMALIZE(torch.rand_like(x))

    stream, buffer = toy.benchmark(train_transform=noisy).train_stream, HerdingBuffer(12)
    strategy = toy.strategy()
    before, state = toy.weights(strategy.model), torch.get_rng_state()
    for experience in stream[:2]:
        buffer.post_adapt(strategy, experience)
    assert strategy.model.training and torch.equal(toy.weights(strategy.model), before)
    assert not strategy.model.classifier._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), state)

    x, y = toy.digits()
    of_class = [toy.NORMALIZE(x[y == label]) for label in range(4)]
    body = strategy.model.eval().body
    expected = [rows[brute_force_herding(body(rows).detach(), 3)] for rows in of_class]
    torch.testing.assert_close(images(buffer.buffer), torch.cat(expected))
    buffer.resize(strategy, 4)
    torch.testing.assert_close(images(buffer.buffer), torch.stack([rows[0] for rows in expected]))


def test_a_nearest_mean_head_gets_the_means_of_the_memory():
    model = TrainEvalModel(toy.conv_features(), nn.Linear(16, toy.CLASSES), NCMClassifier())
    plugin = TABAPlugin(ATTACK, 12)
    toy.trained(plugin, model=model)
    features = normalize(model.eval().feature_extractor(images(plugin.memory.buffer)))
    members = one_hot(torch.tensor(list(plugin.memory.buffer.targets))).T.float()
    torch.testing.assert_close(model.eval_classifier.class_means, normalize(members @ features))
