"""BestPlugin's parts, each beside a closed form or a slow transcription, and together."""

import copy
import itertools
import math

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import AGEM
from avalanche.training.determinism.rng_manager import RNGManager
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from avalanche_robust import (
    AdaptivePGD,
    BestPlugin,
    ClassBalancePlugin,
    CleanDistillationPlugin,
    HerdingBuffer,
    OrthogonalStepsPlugin,
    TABAPlugin,
    WeightAveragingPlugin,
)
from avalanche_robust.method.orthogonal import even_step, orthogonalised

import toy
from audit import EPS, adversarial, best


class Record(SupervisedPlugin):
    """The model's state at the start and the end of each step."""

    def __init__(self):
        super().__init__()
        self.starts, self.steps = [], []

    def before_training_iteration(self, strategy, **kwargs):
        self.starts.append(copy.deepcopy(strategy.model.state_dict()))

    def after_training_iteration(self, strategy, **kwargs):
        self.steps.append(copy.deepcopy(strategy.model.state_dict()))


def final_weights(*plugins, model=None):
    RNGManager.set_random_seeds(0)
    stream = toy.benchmark(8).train_stream[:2]
    return toy.weights(toy.trained(*plugins, model=model, stream=stream).model)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u @ torch.logspace(-3, -4.7, 8).diag() @ vh
    values = u.T @ orthogonalised(matrix) @ vh.T
    assert (values - values.diag().diag()).abs().max() < 1e-2
    assert values.diag().min() > 0.6 and values.diag().max() < 1.3


@pytest.mark.parametrize("rank", [1, 5, 40])
def test_orthogonalising_is_the_quintic_of_each_singular_value(rank):
    matrix = torch.randn(40, rank) @ torch.randn(rank, 360)
    u, values, vh = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = u @ values.diag() @ vh
    assert (orthogonalised(matrix) - expected).norm() < 0.01 * expected.norm()


def test_an_even_step_keeps_its_length_and_its_zeros():
    step = torch.randn(6, 4, 3, 3) * (torch.rand(6, 4, 3, 3) < 0.5)
    even = even_step(step)
    assert even.norm() == pytest.approx(step.norm().item()) and torch.equal(even == 0, step == 0)
    assert torch.equal(even_step(torch.zeros_like(step)), torch.zeros_like(step))


def test_only_the_convolutions_steps_are_turned():
    def first_step(*plugins):
        torch.manual_seed(0)
        toy.trained(*plugins, record := Record(), stream=toy.benchmark().train_stream[:1])
        return {name: new - record.starts[0][name] for name, new in record.steps[0].items()}

    plain, turned = first_step(), first_step(OrthogonalStepsPlugin())
    ours, theirs = turned.pop("body.0.weight"), plain.pop("body.0.weight")
    assert all(torch.equal(turned[name], plain[name]) for name in plain)
    assert ours.norm() == pytest.approx(theirs.norm().item(), rel=1e-3)
    u, _, vh = torch.linalg.svd(theirs.flatten(1), full_matrices=False)
    assert cosine_similarity(ours.flatten(), (u @ vh).flatten(), dim=0) > 0.93
    assert cosine_similarity(theirs.flatten(), (u @ vh).flatten(), dim=0) < 0.85


@pytest.mark.parametrize("power", [0, 2])
def test_each_experience_ends_on_the_weighted_mean_of_its_own_steps(power):
    record = Record()
    strategy = toy.strategy(record, WeightAveragingPlugin(power), adversarial())
    for experience in toy.benchmark().train_stream[:2]:
        record.steps = []
        strategy.train(experience)
        shares = [math.comb(t + power, power) for t in range(len(record.steps))]
        for name, value in strategy.model.state_dict().items():
            if value.is_floating_point():
                total = sum(s * state[name] for s, state in zip(shares, record.steps, strict=True))
                torch.testing.assert_close(value, total / sum(shares))


def test_the_memory_is_herded_with_the_averaged_weights():
    class Watched(HerdingBuffer):
        def priorities(self, agent, samples, count):
            self.weights = toy.weights(agent.model)
            return super().priorities(agent, samples, count)

    strategy = toy.trained(best(storage_policy=(buffer := Watched(12))))
    assert torch.equal(buffer.weights, toy.weights(strategy.model))


def test_a_stop_before_the_last_epoch_keeps_its_weights():
    class Stop(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            strategy.stop_training()

    record = Record()
    strategy = toy.trained(record, Stop(), best(), train_epochs=3)
    torch.testing.assert_close(strategy.model.state_dict(), record.steps[-1])


@pytest.mark.parametrize("many_heads", [False, True])
def test_clean_distillation_adds_its_two_terms(many_heads):
    class Check(SupervisedPlugin):
        teacher, checked = None, 0

        def before_training_iteration(self, strategy, **kwargs):
            self.clean = strategy.mb_x

        def after_backward(self, strategy, **kwargs):
            if self.teacher is None:
                return
            old = (strategy.mb_task_id == 0) if many_heads else slice(None)
            if len(logits := strategy.mb_output[old]) == 0:
                return
            features, taught = strategy.model.body(strategy.mb_x), self.teacher.body(self.clean)
            head = self.teacher.classifier
            targets = head(taught, 0) if many_heads else head(taught)
            terms = 2 * cross_entropy(
                logits[:, :2] / 2, (targets[old][:, :2] / 2).softmax(1), reduction="none"
            )
            terms += 5 * (1 - cosine_similarity(features[old], taught[old]))
            own = cross_entropy(strategy.mb_output, strategy.mb_y)
            torch.testing.assert_close(strategy.loss[0], own + terms.sum() / len(features))
            self.checked += 1

    check = Check()
    options = {"distillation_weight": 2, "feature_weight": 5, "balance": False, "fast": False}
    model = toy.MultiHeadNet() if many_heads else toy.Net()
    strategy = toy.strategy(best(**options), check, model=model)
    first, second = toy.benchmark(task_labels=many_heads).train_stream[:2]
    strategy.train(first)
    check.teacher = copy.deepcopy(model).eval()
    strategy.train(second)
    assert check.checked > 4


def test_parts_listed_singly_in_any_order_train_the_weights_of_the_whole():
    def parts():
        return [OrthogonalStepsPlugin(), WeightAveragingPlugin(), CleanDistillationPlugin()]

    expected = final_weights(best())
    for order in itertools.permutations(range(4), 4):
        if order[0] < order[-1] and order[1] < order[2]:
            bare = best(orthogonal=False, average=False, distillation_weight=0, feature_weight=0)
            listed = [bare, *parts()]
            assert torch.equal(final_weights(*(listed[i] for i in order)), expected)
    assert torch.equal(final_weights(*parts(), ClassBalancePlugin(), best()), expected)


@pytest.mark.parametrize(
    "change",
    [{"orthogonal": False}, {"average": False}, {"feature_weight": 0}, {"distillation_weight": 0}],
    ids=str,
)
def test_each_part_changes_the_weights(change):
    assert not torch.allclose(final_weights(best(**change)), final_weights(best()), atol=1e-4)


def test_a_compiled_model_is_distilled_like_the_plain_one_and_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    plain = toy.Net()
    compiled = torch.compile(copy.deepcopy(plain), backend=backend)
    torch.testing.assert_close(
        final_weights(best(), model=compiled), final_weights(best(), model=plain)
    )
    assert 1 <= len(graphs) <= 4


def test_a_model_without_a_linear_layer_is_distilled_by_its_logits():
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, toy.CLASSES, 8), nn.Flatten())

    runs = [best(), best(feature_weight=0), best(feature_weight=0, distillation_weight=0)]
    whole, logits_only, neither = (final_weights(plugin, model=net()) for plugin in runs)
    assert torch.equal(whole, logits_only) and not torch.equal(whole, neither)


def test_a_strategy_that_projects_its_steps_keeps_them():
    options = {"kind": AGEM, "patterns_per_exp": 8, "sample_size": 8}
    toy.trained(plugin := best(), **options)
    kinds = {type(part) for part in plugin.parts}
    assert CleanDistillationPlugin in kinds
    assert not kinds & {OrthogonalStepsPlugin, WeightAveragingPlugin}


def test_the_default_attack_is_short_and_yields_to_a_listed_one():
    assert BestPlugin().adversarial.attack == AdaptivePGD(8 / 255, steps=2, longest=7)
    assert torch.equal(final_weights(adversarial(), BestPlugin(None, 24)), final_weights(best()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BestPlugin(feature_weight=-1), "feature_weight is -1"),
        (lambda: WeightAveragingPlugin(-1), "power is -1"),
        (lambda: toy.trained(WeightAveragingPlugin()), "nothing attacks"),
        (lambda: toy.trained(BestPlugin(AdaptivePGD(EPS)), TABAPlugin()), "list only one"),
    ],
)
def test_misuse_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
