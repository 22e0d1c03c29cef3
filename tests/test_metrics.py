"""Robust accuracy, against a linear model's closed form and what strategies really predict."""

import copy
import random

import numpy as np
import pytest
import torch
import torchattacks
from avalanche import models
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import JointTraining
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from avalanche_robust import (
    PGD,
    AutoAttack,
    MarginAttack,
    TABAPlugin,
    TorchAttack,
    robust_accuracy,
    robust_accuracy_metrics,
    robust_curve,
    robust_curve_metrics,
    robust_report,
)
from avalanche_robust.bridge.batches import Layout
from avalanche_robust.bridge.scorer import has_many_heads, predicting_scorer
from avalanche_robust.bridge.transforms import pixel_scale
from avalanche_robust.fast import frozen
from avalanche_robust.method.rows import Rows
from avalanche_robust.metrics import sampling

import toy
from audit import Audit, adversarial
from matrix import ROWS, Case

EPS = 0.06
TEST = "eval_phase/test_stream/Task000"


def linear_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, toy.CLASSES))


def exactly_robust(model, x, y, eps=EPS):
    """For `linear_net` on normalised inputs: each rival's worst case is a corner of the box."""
    weight, bias = model[1].weight.detach() / toy.STD, model[1].bias.detach()
    bias, x = bias - toy.MEAN * weight.sum(1), x.flatten(1)[:, None]
    slope = weight[y][:, None] - weight
    corner = torch.where(slope > 0, (x - eps).clamp(min=0), (x + eps).clamp(max=1))
    margins = (slope * corner).sum(2) + bias[y][:, None] - bias
    return margins.scatter(1, y[:, None], 1).amin(1) > 0


def share(verdicts):
    return pytest.approx(verdicts.float().mean().item())


def held_back():
    return toy.digits(10, skip=100)


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    stream = toy.benchmark(40, stages=1).train_stream
    return toy.trained(model=linear_net(), stream=stream, train_epochs=4).model


def loader(batch_size=16):
    return DataLoader(toy.benchmark(stages=1).test_stream[0].dataset, batch_size)


def test_every_figure_of_a_run_is_the_exact_one():
    switches = "experience stream trained_experience forgetting backward_transfer"
    switches = dict.fromkeys(f"{switches} average_incremental by_class matrix".split(), True)
    metrics = [robust_accuracy_metrics(MarginAttack(EPS), **switches)]
    strategy = toy.strategy(TABAPlugin(PGD(EPS), 12), model=linear_net(), metrics=metrics)
    benchmark, (x, y) = toy.benchmark(), held_back()
    robust = []
    for stage, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        found = strategy.eval(benchmark.test_stream)
        robust.append(exactly_robust(strategy.model, x, y).float())
        assert any("Forgetting" in key for key in found) == (stage > 0)
        assert found[f"RobustAcc_Margin_TrainedExp/{TEST}"] == share(robust[-1][y < 2 * stage + 2])

    matrix = torch.stack(robust).view(3, 3, 20).mean(2)
    drops = matrix.diagonal()[:2] - matrix[2, :2]
    incremental = torch.stack([matrix[stage, : stage + 1].mean() for stage in range(3)])
    assert drops.min() > 0 and 0.2 < robust[2].mean() < 0.9
    expected = {
        f"RobustAcc_Margin_Stream/{TEST}": robust[2],
        f"RobustAcc_Margin_TrainedExp/{TEST}": robust[2],
        f"RobustAcc_Margin_AvgIncremental/{TEST}": incremental,
        f"RobustForgetting_Margin_Stream/{TEST}": drops,
        f"RobustBWT_Margin_Stream/{TEST}": -drops,
        **{f"RobustAcc_Margin_Exp/{TEST}/Exp00{i}": matrix[2, i] for i in range(3)},
        **{f"RobustForgetting_Margin_Exp/{TEST}/Exp00{i}": drops[i] for i in range(2)},
        **{f"RobustBWT_Margin_Exp/{TEST}/Exp00{i}": -drops[i] for i in range(2)},
        **{f"RobustAcc_Margin_Class/{TEST}/Class00{c}": robust[2][y == c] for c in range(6)},
        **{
            f"RobustAcc_Margin_Matrix/{TEST}/Stage00{stage}/Exp00{i}": matrix[stage, i]
            for stage in range(3)
            for i in range(3)
        },
    }
    assert found == {key: share(value) for key, value in expected.items()}
    assert {type(value) for value in found.values()} == {float}


def test_forgetting_keeps_streams_apart_and_the_average_needs_every_trained_experience():
    metrics = [robust_accuracy_metrics(PGD(EPS), forgetting=True, average_incremental=True)]
    strategy, benchmark = toy.strategy(metrics=metrics), toy.benchmark()
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.train_stream[0])
    strategy.train(benchmark.train_stream[1])
    found = strategy.eval(benchmark.test_stream[0])
    assert list(found) == ["RobustAcc_PGD_AvgIncremental/eval_phase/train_stream/Task000"]


def test_joint_training_has_trained_every_experience():
    metrics = [robust_accuracy_metrics(PGD(EPS), stream=True, trained_experience=True)]
    strategy, benchmark = toy.strategy(kind=JointTraining, metrics=metrics), toy.benchmark()
    strategy.train(benchmark.train_stream)
    found = strategy.eval(benchmark.test_stream)
    assert found[f"RobustAcc_PGD_TrainedExp/{TEST}"] == found[f"RobustAcc_PGD_Stream/{TEST}"] > 0


@pytest.mark.parametrize("attack", [MarginAttack(EPS), [PGD(EPS), MarginAttack(EPS)]])
def test_outside_a_strategy_it_finds_the_normalisation(fitted, attack):
    assert robust_accuracy(fitted, loader(), attack) == share(exactly_robust(fitted, *held_back()))


def test_a_plain_function_and_batches_with_the_normalisation_named(fitted):
    x, y = held_back()
    batches, attack = [(toy.NORMALIZE(x), y)], MarginAttack(EPS)
    with pytest.raises(ValueError, match="no Normalize transform to undo"):
        robust_accuracy(fitted, batches, attack)
    with torch.inference_mode():
        found = robust_accuracy(lambda x: fitted(x), batches, attack, normalization=toy.NORMALIZE)
    assert found == share(exactly_robust(fitted, x, y))


def test_accuracy_against_eps(fitted):
    strengths = [0.1, 0.0, 0.05, 0.2]
    expected = {eps: share(exactly_robust(fitted, *held_back(), eps)) for eps in strengths}
    assert robust_curve(fitted, loader(), strengths) == expected
    strategy = toy.strategy(model=fitted, metrics=[robust_curve_metrics(strengths)])
    found = strategy.eval(toy.benchmark().test_stream)
    assert found == {f"RobustAcc_Margin_eps{e:g}_Stream/{TEST}": v for e, v in expected.items()}


def test_a_sample_must_be_right_when_clean_and_under_every_attack():
    x, y = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9], [0.8, 0.1]]), torch.zeros(4).long()

    def swap(condition):
        return lambda model, x, y: torch.where(condition(x)[:, None], x.flip(1), x)

    attacks = {"helps": swap(lambda x: x[:, 0] < 0.85), "hurts": swap(lambda x: x[:, 0] > 0.85)}
    report = robust_report(nn.Identity(), [(x, y)], attacks)
    assert (report.clean, report.by_attack, report.robust) == (
        0.75,
        {"helps": 0.5, "hurts": 0.25},
        0,
    )


def test_pgd_keeps_its_own_figure_and_matches_torchattacks(fitted):
    x, y = toy.digits(70, skip=60)
    model = nn.Sequential(toy.NORMALIZE, fitted)
    x_adv = torchattacks.PGD(model, eps=0.1, alpha=0.025, steps=7, random_start=False)(x, y)
    expected = (model(x_adv).argmax(1) == y) & (model(x).argmax(1) == y)
    ours = robust_accuracy(model, [(x, y)], PGD(0.1, random_start=False), fast=False)
    assert ours == share(expected) and ours > exactly_robust(fitted, x, y, 0.1).float().mean()


@pytest.mark.parametrize("attack", [PGD(0.1), TorchAttack(torchattacks.PGD, eps=0.1, alpha=0.025)])
def test_a_saturated_softmax_is_no_robustness(fitted, attack):
    x, y = held_back()
    found = robust_accuracy(lambda x: 1e4 * fitted(toy.NORMALIZE(x)), [(x, y)], attack)
    assert found == share(exactly_robust(fitted, x, y, 0.1))


def test_zero_gradients_are_no_robustness():
    x, y = torch.tensor([[0.52, 0.45]]), torch.tensor([0])

    def rounding(x):
        return (x * 50).round()

    assert robust_accuracy(rounding, [(x, y)], PGD(0.1, random_start=False)) == 0
    with pytest.raises(ValueError, match="no gradient"):
        robust_accuracy(rounding, [(x, y)], lambda model, x, y: x)


def test_a_sample_on_which_pgd_never_moves_gets_a_second_opinion():
    def dead_below_half(x):
        return torch.stack([0.01 + 0 * x[:, 0], (x[:, 0] - 0.5).relu()], dim=1)

    x, y = torch.tensor([[0.45, 0.5], [0.2, 0.5]]), torch.tensor([0, 0])
    assert robust_accuracy(dead_below_half, [(x, y)], PGD(0.1, random_start=False)) == 0.5


def test_a_sample_whose_last_step_lands_on_a_plateau_gets_a_second_opinion():
    def lured_away(x):
        rival = 0.1 * x[:, 0].clamp(max=0.55) + 20 * (0.45 - x[:, 0]).relu()
        return torch.stack([0.2 + 0 * rival, rival], dim=1)

    x, y = torch.tensor([[0.5, 0.5]]), torch.tensor([0])
    attack = PGD(0.1, steps=1, step_size=0.1, random_start=False)
    assert lured_away(x - 0.1).argmax() == 1
    assert robust_accuracy(lured_away, [(x, y)], attack) == 0


@pytest.mark.parametrize("attack", [PGD(), MarginAttack(), AutoAttack()])
@pytest.mark.parametrize(
    "model", [lambda x: x * torch.nan, lambda x: torch.where(x >= 0, x, (-1 - x).sqrt())]
)
def test_nan_logits_and_gradients_are_errors(model, attack):
    with pytest.raises(FloatingPointError, match="NaN"):
        robust_accuracy(model, [(torch.tensor([[0.9, 0.1]]), torch.tensor([0]))], attack)


def test_a_constant_model_is_not_robust_on_class_zero():
    report = robust_report(lambda x: 0 * x, [(torch.rand(4, 2), torch.zeros(4).long())])
    assert (report.clean, report.robust) == (1, 0)


def test_the_verdict_comes_from_the_users_precision(monkeypatch):
    monkeypatch.setattr(frozen, "TINY_PRODUCTS", 0)
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, 0], [0, 1.001]])  # in bf16, both weights are 1
    x, y = torch.tensor([[0.6003, 0.4], [0.6007, 0.4]]), torch.tensor([0, 0])
    assert robust_accuracy(model, [(x, y)], PGD(0.1, steps=20)) == 0.5
    assert robust_accuracy(model, [(x, y)], MarginAttack(0.1)) == 0.5


PREDICTORS = [
    "ICaRL",
    "SCR",
    "BiC",
    "CoPEPlugin",
    "MemoryFeCAMUpdate",
    "PNNStrategy",
    "LearningToPrompt",
]


@pytest.mark.parametrize("name", PREDICTORS)
def test_the_attacked_scores_are_what_the_strategy_predicts_with(name, monkeypatch):
    (row,) = (row for row in ROWS if row.name == name)
    audit = Audit()
    audit.muted = True
    strategy = row.build(Case(adversarial(), audit, monkeypatch))
    benchmark, compared = toy.benchmark(**row.benchmark), []
    strategy.train(benchmark.train_stream[:2])

    class Compare(SupervisedPlugin):
        def after_eval_iteration(self, strategy, **kwargs):
            layout = Layout.of(strategy, has_many_heads(strategy.model))
            scorer = predicting_scorer(strategy, pixel_scale(strategy.adapted_dataset), layout)
            ((scorer, _),) = scorer.differentiable().by_head(layout.rows(strategy.mbatch, "cpu"))
            with torch.enable_grad():
                x = scorer.scale.undo(strategy.mb_x).requires_grad_()
                scores = scorer(x)
                (gradient,) = torch.autograd.grad(scores.amax(1).sum(), x)
            assert torch.equal(scores.argmax(1), strategy.mb_output.argmax(1))
            compared.append(bool(gradient.isfinite().all() and gradient.any()))

    strategy.plugins.append(Compare())
    strategy.evaluator.metrics += accuracy_metrics(stream=True)
    strategy.evaluator.metrics += robust_accuracy_metrics(PGD(0.3), stream=True)
    found = strategy.eval(benchmark.test_stream[:2])
    clean, robust = (next(v for k, v in found.items() if k.startswith(s)) for s in ("Top1", "Rob"))
    assert compared == [True, True] and robust < clean


def test_an_unseen_class_that_wins_with_its_constant_score_counts():
    head = models.NCMClassifier()
    head.replace_class_means_dict({0: torch.tensor([1.0, 0]), 1: torch.zeros(2)})
    # The unseen class scores -1, and wins once the features turn 60 degrees from the mean.
    x, y = torch.tensor([[0.5, 0.8], [0.8, 0.5]]), torch.tensor([0, 0])
    report = robust_report(head, [(x, y)], MarginAttack(0.05))
    assert (report.clean, report.robust) == (1, 0.5)


def test_a_head_that_grows_during_evaluation():
    model = nn.Sequential(nn.Flatten(), models.IncrementalClassifier(64))
    metrics = [robust_accuracy_metrics(MarginAttack(EPS), experience=True, trained_experience=True)]
    benchmark = toy.benchmark()
    strategy = toy.trained(model=model, metrics=metrics, stream=benchmark.train_stream[:1])
    found = strategy.eval(benchmark.test_stream)
    seen = nn.Sequential(nn.Flatten(), copy.deepcopy(model[1].classifier))
    seen[1].bias.data[2:] = -1e4
    x, y = held_back()
    assert found[f"RobustAcc_Margin_TrainedExp/{TEST}"] == share(exactly_robust(seen, x, y)[y < 2])
    assert found[f"RobustAcc_Margin_Exp/{TEST}/Exp002"] == 0


def test_tasks_not_trained_yet_score_no_robustness_from_their_zero_gradient():
    metrics = [robust_accuracy_metrics(MarginAttack(EPS), experience=True, by_class=True)]
    benchmark = toy.benchmark(task_labels=True, class_ids_from_zero_in_each_exp=True)
    strategy = toy.trained(
        model=toy.MultiHeadNet(),
        metrics=metrics,
        lr=0.2,
        train_epochs=5,
        stream=benchmark.train_stream[:1],
    )
    found = strategy.eval(benchmark.test_stream)
    assert found[f"RobustAcc_Margin_Exp/{TEST}/Exp000"] > 0.5
    assert found["RobustAcc_Margin_Exp/eval_phase/test_stream/Task002/Exp002"] == 0
    assert sum("_Class/" in key for key in found) == 6


def test_a_correction_that_cannot_be_attacked_is_an_error(fitted):
    class Secret(SupervisedPlugin):
        def after_eval_forward(self, strategy, **kwargs):
            strategy.mb_output = strategy.mb_output.roll(1, dims=1)

    strategy = toy.strategy(Secret(), model=fitted, metrics=[robust_accuracy_metrics(stream=True)])
    with pytest.raises(RuntimeError, match="predicts other classes"):
        strategy.eval(toy.benchmark().test_stream)


def test_metrics_share_one_attack(fitted):
    attacked = []

    def counting(model, x, y):
        attacked.append(len(x))
        return x

    metrics = [robust_accuracy_metrics(counting, **{s: True}) for s in ("stream", "experience")]
    found = toy.strategy(model=fitted, metrics=metrics, eval_mb_size=1).eval(
        toy.benchmark().test_stream
    )
    assert len(found) == 4 and len(attacked) == 3
    assert sum(attacked) == round(60 * found[f"RobustAcc_counting_Stream/{TEST}"])


def test_two_attacks_of_one_name_are_an_error_until_named_apart(fitted):
    def evaluate(*attacks):
        metrics = [robust_accuracy_metrics(attack, stream=True) for attack in attacks]
        return toy.strategy(model=fitted, metrics=metrics).eval(toy.benchmark().test_stream)

    with pytest.raises(ValueError, match="overwrite"):
        evaluate(PGD(0.2), PGD(0.01))
    found = evaluate(PGD(0.2), {"Weak": PGD(0.01)})
    assert found[f"RobustAcc_Weak_Stream/{TEST}"] > found[f"RobustAcc_PGD_Stream/{TEST}"]


def test_a_sample_is_balanced_seeded_and_independent_of_batching(monkeypatch):
    monkeypatch.setattr(sampling, "POOL_ROWS", 16)
    y = torch.tensor([0] * 150 + [1] * 40 + [2] * 10)
    rows = Rows(torch.arange(200.0)[:, None], y, 0 * y)

    def drawn(limit, seed, batch_size):
        pool = sampling.Pool(limit, seed)
        full = [
            part for i in range(0, 200, batch_size) for part in pool.add(rows[i : i + batch_size])
        ]
        return [int(value) for part in (*full, *pool.drain()) for value in part.x]

    sample = drawn(40, 0, 7)
    assert y[sample].bincount().tolist() == [15, 15, 10]
    assert sample == drawn(40, 0, 200) != drawn(40, 1, 7)
    assert set(drawn(12, 0, 3)) < set(sample)
    assert drawn(None, 0, 7) == list(range(200))


def test_a_limited_measurement_gives_its_size_and_interval(fitted):
    report = robust_report(fitted, loader(), MarginAttack(EPS), max_samples=30)
    p, n, z = report.robust, 30, 1.959964
    half = z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    wilson = [(p + z**2 / (2 * n) + sign * half) / (1 + z**2 / n) for sign in (-1, 1)]
    assert report.samples == 30 and report.interval == pytest.approx(wilson)

    metrics = [robust_accuracy_metrics(MarginAttack(EPS), stream=True, samples_per_class=4)]
    found = toy.strategy(model=fitted, metrics=metrics).eval(toy.benchmark().test_stream)
    kinds = ("Low95", "Acc", "High95", "Samples")
    low, value, high, count = (found[f"Robust{kind}_Margin_Stream/{TEST}"] for kind in kinds)
    assert low < value < high and count == 24


def noisy_attack(model, x, y):
    return (x + 0.1 * (random.random() + np.random.rand()) * torch.randn_like(x)).clamp(0, 1)


def test_measuring_during_training_changes_nothing():
    def state_after(*metrics):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        model = toy.Net(nn.Sequential(toy.conv_features(), nn.Dropout()))
        strategy = toy.strategy(
            TABAPlugin(PGD(EPS, 2), 12), model=model, metrics=metrics, eval_every=1
        )
        strategy.optimizer.param_groups[0]["momentum"] = 0.9
        strategy.train(toy.benchmark(8).train_stream[:2])
        moments = [state["momentum_buffer"] for state in strategy.optimizer.state.values()]
        tensors = [toy.weights(model), *moments, *(p.grad for p in model.parameters())]
        modes = [module.training for module in model.modules()]
        return (
            [t.tolist() for t in tensors],
            modes,
            random.random(),
            np.random.rand(),
            torch.rand(()),
        )

    attacks = [PGD(EPS), MarginAttack(EPS), noisy_attack]
    assert state_after(robust_accuracy_metrics(attacks, stream=True)) == state_after()


def test_outside_a_strategy_nothing_changes_and_a_seed_gives_one_figure():
    model = toy.trained(stream=toy.benchmark(stages=1).train_stream, lr=0.3).model
    model.body[1].eval(), model.zero_grad()
    data = DataLoader(TensorDataset(*toy.digits(60)), 50)
    before, state = toy.weights(model), torch.get_rng_state()
    figures = [robust_accuracy(model, data, noisy_attack, seed=seed) for seed in (0, 0, 1, 2)]
    assert figures[0] == figures[1] and len(set(figures)) > 1
    assert torch.equal(toy.weights(model), before) and torch.equal(torch.get_rng_state(), state)
    assert model.training and not model.body[1].training
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: robust_accuracy(nn.Identity(), []), ValueError, "no samples"),
        (lambda: robust_accuracy_metrics(), ValueError, "No figure is asked for"),
        (lambda: robust_accuracy_metrics(PGD, stream=True), TypeError, "attack object"),
        (lambda: robust_accuracy_metrics(stream=True, samples_per_class=0), ValueError, "is 0"),
        (lambda: TABAPlugin(torchattacks.PGD(nn.Linear(1, 2))), TypeError, "TorchAttack"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_short_autoattack_of_torchattacks_never_passes_for_the_standard_one():
    attacks = [TorchAttack(torchattacks.AutoAttack), AutoAttack()]
    (metric,) = robust_accuracy_metrics(attacks, stream=True)
    assert list(metric.settings.attacks) == ["TorchAutoAttack", "AutoAttack"]


def test_icarl_is_measured_from_before_its_head_has_any_mean(monkeypatch):
    (row,) = (row for row in ROWS if row.name == "ICaRL")
    strategy = row.build(Case(adversarial(), Audit(), monkeypatch))
    strategy.evaluator.metrics += robust_accuracy_metrics(MarginAttack(0.01), stream=True)
    benchmark, key = toy.benchmark(), f"RobustAcc_Margin_Stream/{TEST}"
    assert strategy.eval(benchmark.test_stream[:1])[key] == 0
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream[:1])[key] > 0.5


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_stopping_early_gives_the_figure_of_the_whole_attack(steps):
    model = toy.trained(stream=toy.benchmark(40, stages=1).train_stream, lr=0.3).model.eval()
    x, y = toy.digits(20, skip=100)
    net, attack = nn.Sequential(toy.NORMALIZE, model), PGD(0.1, steps, random_start=False)
    right = (net(x).argmax(1) == y) & (net(attack(net, x, y)).argmax(1) == y)
    assert 0.1 < right.float().mean() < 0.8
    assert robust_accuracy(net, [(x, y)], attack, fast=False) == pytest.approx(right.float().mean())
