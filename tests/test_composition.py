"""The plugins beside one another, beside Avalanche's, and on strategies of a user's own."""

import itertools
import logging
import pickle

import dill
import pytest
import torch
import torchattacks
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive, plugins, storage_policy
from avalanche.training.determinism.rng_manager import RNGManager
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import StepLR

from avalanche_robust import (
    MART,
    PGD,
    TRADES,
    AdversarialTrainingPlugin,
    BoundaryTrackingPlugin,
    HerdingBuffer,
    MarginAttack,
    TABAPlugin,
    TorchAttack,
    Traits,
    robust_accuracy_metrics,
)

import toy
from audit import EPS, Audit, adversarial, best, probed, taba


def audited(*listed, **options):
    audit = Audit()
    strategy = toy.strategy(*listed, model=toy.Net(probed(audit)), **options)
    last = audit.train(strategy, toy.benchmark(8).train_stream[:2])
    return audit, last


def final_weights(makers, **options):
    RNGManager.set_random_seeds(0)
    stream = toy.benchmark(8).train_stream[:2]
    return toy.weights(toy.trained(*(make() for make in makers), stream=stream, **options).model)


def test_any_order_of_our_plugins_trains_the_weights_of_taba_alone():
    expected = final_weights([taba])
    listed = [
        lambda: TABAPlugin(None, 24, lam_range=(0.5, 0.5)),
        adversarial,
        BoundaryTrackingPlugin,
    ]
    for order in itertools.permutations(listed):
        assert torch.equal(final_weights(order), expected)


@pytest.mark.parametrize(
    "other",
    [
        lambda: plugins.ReplayPlugin(12, storage_policy=HerdingBuffer(12)),
        plugins.LwFPlugin,
        plugins.FromScratchTrainingPlugin,
        lambda: plugins.EWCPlugin(1.0),
    ],
)
def test_before_or_after_another_plugin_makes_no_difference(other):
    assert torch.equal(final_weights([taba, other]), final_weights([other, taba]))


def test_schedulers_early_stopping_and_periodic_evaluation_together():
    audit = Audit()
    stopper = plugins.EarlyStoppingPlugin(2, "train_stream", margin=2.0, peval_mode="iteration")
    strategy = toy.strategy(
        stopper,
        taba(),
        model=toy.Net(probed(audit)),
        metrics=[accuracy_metrics(stream=True), robust_accuracy_metrics(PGD(EPS), stream=True)],
        eval_every=2,
        peval_mode="iteration",
        train_epochs=50,
    )
    strategy.plugins.insert(0, plugins.LRSchedulerPlugin(StepLR(strategy.optimizer, 1)))
    assert audit.train(strategy, toy.benchmark().train_stream)["mixed"] > 0
    audit.assert_all_attacked_once()
    assert strategy.clock.train_iterations < 100
    assert not {"training_epoch", "forward", "criterion"} & vars(strategy).keys()


def test_a_plugin_listed_twice_attacks_once():
    audit, last = audited(adversarial(), adversarial())
    audit.assert_all_attacked_once()
    assert last["once"] == 2 * 16


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([AdversarialTrainingPlugin(PGD(0.1)), TABAPlugin(PGD(0.2))], "differ in their attack"),
        (
            [AdversarialTrainingPlugin(), AdversarialTrainingPlugin(PGD(0.2))],
            "differ in their attack",
        ),
        ([TABAPlugin(fast=False), AdversarialTrainingPlugin()], "differ in their fast"),
        ([TABAPlugin(), TABAPlugin()], "list only one"),
        ([BoundaryTrackingPlugin()], "nothing attacks"),
    ],
)
def test_contradictions_are_errors(listed, message):
    with pytest.raises(ValueError, match=message):
        toy.trained(*listed)


BUFFERS = [
    storage_policy.ReservoirSamplingBuffer,
    storage_policy.ClassBalancedBuffer,
    storage_policy.ExperienceBalancedBuffer,
    lambda size: storage_policy.ParametricBuffer(size, "class"),
    HerdingBuffer,
]


@pytest.mark.parametrize("make_buffer", BUFFERS)
@pytest.mark.parametrize("through_replay", [True, False])
def test_taba_draws_on_any_buffer(make_buffer, through_replay):
    buffer = make_buffer(8)
    plugin = taba() if through_replay else taba(storage_policy=buffer)
    replay = [plugins.ReplayPlugin(8, storage_policy=buffer)] * through_replay
    audit, last = audited(plugin, *replay)
    audit.assert_all_attacked_once()
    assert last["mixed"] > 0 and last["replayed"] >= 16
    assert plugin.memory is (None if through_replay else buffer) and len(buffer.buffer) == 8


def test_it_says_once_that_it_brings_a_memory(caplog):
    with caplog.at_level(logging.WARNING):
        toy.trained(taba())
        toy.trained(taba(), plugins.ReplayPlugin(8))
    assert caplog.messages == [
        "Naive has no memory, so TABAPlugin adds one: a HerdingBuffer of 24 samples."
    ]


def test_one_plugin_on_a_second_strategy_starts_afresh():
    plugin = taba()
    assert torch.equal(final_weights([lambda: plugin]), final_weights([lambda: plugin]))


def fgsm(model, x, y):
    x.requires_grad_()
    cross_entropy(model(x), y).backward()
    return (x + EPS * x.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize(
    "attack",
    [
        fgsm,
        TorchAttack(torchattacks.PGD, eps=EPS, alpha=EPS / 2, steps=2),
        TorchAttack(torchattacks.Jitter, eps=EPS, alpha=EPS / 2, steps=2),
        PGD(EPS, steps=2, norm="l2"),
    ],
    ids=["function", "torchattacks PGD", "torchattacks Jitter", "l2"],
)
def test_other_training_attacks(attack):
    audit, last = audited(TABAPlugin(attack, 8, lam_range=(0.5, 0.5)))
    audit.assert_all_attacked_once()
    assert last["mixed"] > 0


def test_an_attack_that_calls_backward_adds_nothing_to_the_step():
    def tidy_fgsm(model, x, y):
        return PGD(EPS, 1, EPS, random_start=False)(model, x, y)

    def weights(attack):
        return final_weights([lambda: AdversarialTrainingPlugin(attack, fast=False)])

    torch.testing.assert_close(weights(fgsm), weights(tidy_fgsm))


def test_margin_attack_trains_with_soft_labels():
    _, last = audited(TABAPlugin(MarginAttack(EPS), 8, lam_range=(0.5, 0.5)), train_epochs=1)
    assert last["once"] > 0 and last["twice"] == 0


@pytest.mark.parametrize("objective", [TRADES(), MART()])
def test_objectives_pair_each_row_with_its_clean_self(objective):
    _, last = audited(taba(objective=objective))
    assert last["mixed"] > 0 and last["twice"] == 0
    assert last["clean"] == 2 * (16 + 16)


class Rehearsing(Naive):
    """A user's strategy with a second batch that is not in `mbatch`."""

    def old_batch(self):
        x, y = toy.digits()
        return toy.NORMALIZE(x[:4]), y[:4]

    def criterion(self):
        x, y = self.old_batch()
        return super().criterion() + cross_entropy(self.model(x), y)


def test_an_undeclared_hidden_batch_is_an_error_before_any_update():
    strategy = toy.strategy(adversarial(), kind=Rehearsing)
    before = strategy.model.classifier.weight.clone()
    with pytest.raises(RuntimeError, match=r"4 rows that are not in its minibatch"):
        strategy.train(toy.benchmark().train_stream[0])
    assert torch.equal(strategy.model.classifier.weight, before)
    assert "forward" not in vars(strategy) and not strategy.model._forward_hooks


def test_an_undeclared_batch_that_starts_late_in_the_epoch_is_an_error_too():
    class OnceItsBufferFills(Rehearsing):
        def criterion(self):
            return super().criterion() if self.clock.train_iterations > 1 else Naive.criterion(self)

    class SavesTheModel(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            pickle.dumps(strategy.model)

    strategy = toy.strategy(adversarial(), SavesTheModel(), kind=OnceItsBufferFills, train_epochs=1)
    with pytest.raises(RuntimeError, match=r"4 rows that are not in its minibatch"):
        strategy.train(toy.benchmark().train_stream[0])
    assert strategy.clock.train_iterations == 2


def test_a_declared_hidden_batch_is_attacked():
    class Declared(Rehearsing):
        robust_traits = Traits(hidden_batches=("old_batch",), has_memory=True)

    plugin = taba()
    audit, last = audited(plugin, kind=Declared)
    audit.assert_all_attacked_once()
    assert last["replayed"] > 0 and last["mixed"] > 0 and plugin.memory is None


def test_a_declared_loader_is_attacked():
    class WithLoader(Rehearsing):
        robust_traits = Traits(hidden_batches=("loader",))
        loader = (Rehearsing.old_batch(None),)

        def old_batch(self):
            return next(iter(self.loader))

    audit, last = audited(adversarial(), kind=WithLoader)
    audit.assert_all_attacked_once()
    assert last["replayed"] == 4 * 4


def test_clean_rows_can_be_declared_on_purpose():
    class OnPurpose(Rehearsing):
        robust_traits = Traits(trains_on_clean_rows=True)

    assert audited(adversarial(), kind=OnPurpose)[1]["clean"] == 4 * 4


def test_a_later_plugin_may_extend_the_batch_and_store_it():
    class TinyReplay(SupervisedPlugin):
        stored = None

        def before_forward(self, strategy, **kwargs):
            if self.stored:
                pairs = zip(strategy.mbatch, self.stored, strict=True)
                strategy.mbatch = [torch.cat(pair) for pair in pairs]

        def after_training_iteration(self, strategy, **kwargs):
            self.stored = [field[-4:] for field in strategy.mbatch]

    audit, last = audited(adversarial(), TinyReplay())
    audit.assert_all_attacked_once()
    assert last["replayed"] == 4 * 4


def test_a_strategy_with_its_own_forward_is_attacked_through_it():
    class Inverting(Naive):
        def forward(self):
            return -self.model(self.mb_x)

    class Inverted(toy.Net):
        def forward(self, x):
            return -super().forward(x)

    RNGManager.set_random_seeds(0)
    expected = toy.weights(toy.trained(taba(fast=False), model=Inverted()).model)
    RNGManager.set_random_seeds(0)
    assert torch.equal(toy.weights(toy.trained(taba(fast=False), kind=Inverting).model), expected)


@pytest.mark.parametrize("in_forward", [True, False])
def test_rows_that_join_after_the_attack_are_an_error(in_forward):
    class Late(Naive):
        def forward(self):
            return self.model(self.mb_x.repeat(2, 1, 1, 1)) if in_forward else super().forward()

        def training_epoch(self, **kwargs):
            self.mbatch = next(iter(self.dataloader))
            clean = self.mb_x
            self._before_forward()
            if not in_forward:
                self.mbatch[0] = torch.cat([self.mb_x, clean])
            self.forward()

    with pytest.raises(RuntimeError, match="rows that were not attacked"):
        toy.trained(adversarial(), kind=Late)


def test_a_strategy_that_skips_the_callbacks_is_an_error():
    class Silent(Naive):
        def training_epoch(self, **kwargs):
            for batch in self.dataloader:
                self.mbatch = batch
                self._after_training_iteration()

    class Mute(Naive):
        def training_epoch(self, **kwargs):
            pass

    class NoEpochs(Naive):
        def _train_exp(self, *arguments, **kwargs):
            self.training_epoch()

    for kind in (Silent, Mute, NoEpochs):
        with pytest.raises(RuntimeError, match="was not attacked"):
            toy.trained(adversarial(), kind=kind)


@pytest.mark.parametrize("extra", [list, lambda: [plugins.ReplayPlugin(12)]])
@pytest.mark.parametrize("method", [taba, best])
def test_a_run_resumed_from_avalanches_checkpoint_equals_an_unbroken_one(
    method, extra, tmp_path, monkeypatch
):
    monkeypatch.setitem(dill.settings, "byref", True)
    stream = toy.benchmark().train_stream

    def fresh():
        metrics = [robust_accuracy_metrics(PGD(EPS), forgetting=True)]
        return toy.strategy(method(), *extra(), metrics=metrics)

    def finish(strategy, start, stop=3):
        for stage in range(start, stop):
            strategy.train(stream[stage])
            metrics = strategy.eval(stream[: stage + 1])
        return metrics

    RNGManager.set_random_seeds(0)
    unbroken = fresh()
    finish(unbroken, 0, 2)
    save_checkpoint(unbroken, tmp_path / "checkpoint.pkl")
    expected = finish(unbroken, 2)

    RNGManager.set_random_seeds(1)
    resumed, start = maybe_load_checkpoint(fresh(), tmp_path / "checkpoint.pkl")
    assert finish(resumed, start) == expected and len(expected) == 3
    assert torch.equal(toy.weights(resumed.model), toy.weights(unbroken.model))


def test_the_plugins_survive_plain_pickling():
    plugin = taba()
    toy.trained(plugin)
    restored = pickle.loads(pickle.dumps(plugin))
    assert list(restored.memory.buffer.targets) == list(plugin.memory.buffer.targets)
    teachers = (p.distillation.teacher.scorer for p in (restored, plugin))
    assert torch.equal(*map(toy.weights, teachers))
