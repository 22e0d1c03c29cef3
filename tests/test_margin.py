"""MarginAttack against closed forms, and the contract that it shares with AutoAttack."""

import copy
import dataclasses
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from pyautoattack.autopgd_base import APGDAttack_targeted
from torch import nn

from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.checks.modes import eval_mode

from linear_models import Head, linear_problem, survivors, truly_robust, worst_margin

EPS = 0.02
both_attacks = pytest.mark.parametrize("kind", [MarginAttack, AutoAttack])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_meets(attack, model, x, y, robust):
    """The attack breaks exactly the samples that are not `robust`.

    AutoAttack spends seconds on any survivor, so it gets the breakable ones only; staying inside
    the ball, it could not break the others. test_autoattack.py has the runs with survivors.
    """
    assert 0 < robust.sum() < len(x)
    if isinstance(attack, AutoAttack):
        x, y, robust = x[~robust], y[~robust], robust[~robust]
    assert torch.equal(survivors(attack, model, x, y), robust)


def test_the_closed_form_is_the_worst_corner_of_the_ball():
    model, x, y = linear_problem(4, shape=(6,), samples=20)
    corners = torch.cartesian_prod(*[torch.tensor([-0.2, 0.2])] * 6)
    logits = torch.stack([model((x + corner).clamp(0, 1)) for corner in corners])
    margins = (logits - logits[:, range(20), y][..., None]).amax(0)
    worst = margins.scatter(1, y[:, None], -torch.inf).amax(1)
    torch.testing.assert_close(worst_margin(model, x, y, 0.2).float(), worst)


@both_attacks
@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("classes", [2, 3, 4, 7, 10])
@pytest.mark.parametrize(("norm", "eps", "inset"), [("linf", EPS, 0), ("l2", 0.08, 0.1)])
def test_meets_the_exact_worst_case(kind, classes, scale, norm, eps, inset):
    model, x, y = linear_problem(classes, scale=scale, inset=inset, samples=100)
    assert_meets(kind(eps, norm), model, x, y, truly_robust(model, x, y, eps, norm))


@both_attacks
@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("mask", [-torch.inf, -1000.0])
def test_masked_classes(kind, classes, mask):
    model, x, y = linear_problem(classes)
    masked = Head(model, lambda logits: F.pad(logits, (2, 8), value=mask))
    assert_meets(kind(EPS), masked, x, y + 2, truly_robust(model, x, y, EPS))


@both_attacks
def test_a_mask_that_differs_by_row(kind):
    model, x, y = linear_problem(4)

    def mask_the_lowest(logits):
        return logits.scatter(1, logits.argmin(1, keepdim=True), -torch.inf)

    assert_meets(kind(EPS), Head(model, mask_the_lowest), x, y, truly_robust(model, x, y, EPS))


@both_attacks
def test_constant_columns_can_win_and_do_not_use_up_the_targets(kind):
    model, x, _ = linear_problem(24, samples=400)
    with torch.no_grad():
        model[-1].weight[4:], model[-1].bias[4:] = 0, 0
        model[-1].weight[:4] += 3 * model[-1].weight[0].clone().roll(1)
        model[-1].bias[:4] = -0.5 * model[-1].weight[:4].sum(1)
    y = model(x).argmax(1)
    x, y = x[y < 4], y[y < 4]
    assert_meets(kind(EPS), model, x, y, truly_robust(model, x, y, EPS))
    assert (model(MarginAttack(EPS)(model, x, y)).argmax(1) == 4).any()


@both_attacks
def test_nearest_mean_head(kind):
    """With means of unit length, the nearest one is the winner of a linear model."""
    linear, x, _ = linear_problem(5)
    means = F.normalize(linear[-1].weight.detach())
    with torch.no_grad():
        linear[-1].weight.copy_(means)
        linear[-1].bias.copy_(-0.5 * means.sum(1))
    y = linear(x).argmax(1)

    def nearest_mean(x):
        return -torch.cdist(F.normalize(x.flatten(1) - 0.5), means)

    assert_meets(kind(EPS), nearest_mean, x, y, truly_robust(linear, x, y, EPS))


@both_attacks
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", ["flat", "grey", "channels_last", "double"])
def test_input_layouts_and_gradient_modes(kind, mode, layout):
    shape = {"flat": (50,), "grey": (1, 8, 8)}.get(layout, (3, 4, 4))
    model, x, y = linear_problem(3, shape=shape, samples=40)
    robust = truly_robust(model, x, y, EPS)
    if layout == "channels_last":
        x = x.to(memory_format=torch.channels_last)
    if layout == "double":
        model, x = model.double(), x.double()
    with mode():
        assert_meets(kind(EPS), model, x.clone(), y.clone(), robust)


@both_attacks
def test_returns_inputs_unchanged_where_there_is_nothing_to_do(kind):
    model, x, y = linear_problem(3, samples=10)
    one_class = Head(model, lambda logits: F.pad(logits[:, :1], (0, 2), value=-torch.inf))
    assert kind()(model, x[:0], y[:0]).shape == (0, 3, 4, 4)
    assert torch.equal(dataclasses.replace(kind(), eps=0)(model, x, y), x)
    assert torch.equal(kind()(model, x, (y + 1) % 3), x)
    assert torch.equal(kind()(model, x, y + 3), x)  # classes that the head has not grown yet
    assert torch.equal(kind()(one_class, x, torch.zeros_like(y)), x)


@both_attacks
def test_leaves_a_training_model_as_it_was(kind):
    linear, x, y = linear_problem(3, samples=30)
    model = nn.Sequential(linear, nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Dropout(0.5).eval())
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    breakable = ~truly_robust(linear, x, y, EPS)
    x_adv = kind(EPS)(model, x[breakable], y[breakable])
    assert (linear(x_adv).argmax(1) != y[breakable]).all()
    assert [module.training for module in model.modules()] == modes
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.initial_seed() == 0


def test_eval_mode_restores_modes_after_an_error():
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    with pytest.raises(KeyError), eval_mode(model), eval_mode(torch.relu):
        assert not any(module.training for module in model.modules())
        raise KeyError
    assert [module.training for module in model.modules()] == [True, True, False]


@both_attacks
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda z: z * torch.nan, FloatingPointError, "NaN or .inf logits"),
        (lambda z: z + torch.inf, FloatingPointError, "NaN or .inf logits"),
        (lambda z: z + (0 * z).sqrt(), FloatingPointError, "gradient is NaN"),
        (lambda z: z.detach(), RuntimeError, "no gradient"),
        (lambda z: z.detach() + torch.zeros(1, requires_grad=True), RuntimeError, "no gradient"),
        (lambda z: z[:, 0], ValueError, "a column for each class"),
    ],
)
def test_a_broken_model_raises(kind, change, error, message):
    model, x, y = linear_problem(3, samples=10)
    with pytest.raises(error, match=message):
        kind(EPS)(Head(model, change), x, y)


@both_attacks
def test_nan_logits_that_appear_only_under_attack_raise(kind):
    model, _, _ = linear_problem(3)
    x = torch.full((4, 3, 4, 4), 0.25)

    def fragile(x):
        return model(x) + torch.where((x == 0.25).all(), 0, torch.nan)

    with pytest.raises(FloatingPointError, match="logits"):
        kind(EPS)(fragile, x, model(x).argmax(1))


@both_attacks
def test_zero_gradients_get_a_gradient_free_answer(kind):
    model, x, y = linear_problem(3, shape=(25,), samples=100)
    breakable = ~truly_robust(model, x, y, 0.9 * EPS)
    rounded = Head(model, lambda logits: (logits * 1000).round())
    assert breakable.sum() >= 5
    assert not survivors(kind(EPS), rounded, x[breakable], y[breakable]).any()


@both_attacks
def test_bad_arguments(kind):
    model, x, y = linear_problem(3, samples=10)
    for options in ({"eps": 8}, {"norm": "l1"}, {"batch_size": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            kind(**options)
    with pytest.raises(ValueError, match="pixels in"):
        kind()(model, 4 * x - 2, y)
    with pytest.raises(ValueError, match="Labels have shape"):
        kind()(model, x, y[:5])


class RoughCopy:
    """Stands for a low-precision copy, with an error that is large and always the same."""

    def __init__(self, model, error):
        self.exact, self.error = model, error

    def __call__(self, x):
        return self.exact(x) + self.error


@both_attacks
@pytest.mark.parametrize("error", [-0.5, 0.5])
def test_the_exact_model_has_the_verdict(kind, error):
    model, x, y = linear_problem(4)
    rough = RoughCopy(model, torch.tensor([error, 0, 0, 0]))
    robust = truly_robust(model, x, y, EPS)
    assert_meets(kind(EPS), rough, x, y, robust)


def test_searching_in_bfloat16_meets_the_worst_case():
    model, x, y = linear_problem(10, samples=1000)
    half = copy.deepcopy(model).bfloat16()

    def rough(x):
        return half(x.bfloat16()).float()

    rough.exact = model
    assert_meets(MarginAttack(EPS), rough, x, y, truly_robust(model, x, y, EPS))


def test_a_hundred_classes():
    model, x, y = linear_problem(100, samples=1000)
    assert_meets(MarginAttack(EPS), model, x, y, truly_robust(model, x, y, EPS))


def test_breaks_what_targeted_apgd_breaks_on_a_deep_net():
    _, x, y = linear_problem(4, samples=200)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(48, 48), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(48, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x - 0.5), y).backward()
        optimizer.step()

    def centred(x):
        return model(x - 0.5)

    apgd = APGDAttack_targeted(centred, eps=0.05, n_target_classes=3)
    reference = centred(apgd.perturb(x, y)).argmax(1) == y
    assert 20 < reference.sum() < 180
    assert survivors(MarginAttack(0.05), centred, x, y).sum() <= reference.sum()


def test_batches_are_refilled_with_survivors_and_come_in_few_sizes():
    model, x, y = linear_problem(10, samples=1000)
    robust, sizes = truly_robust(model, x, y, 0.04), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    MarginAttack(0.04, batch_size=64)(model, x, y)
    assert set(sizes) <= {4, 8, 12, 16, 24, 32, 48, 64}
    assert sum(sizes) < 6 * len(x) + 100 * robust.sum()


def test_the_global_seed_fixes_the_result():
    model, x, _ = linear_problem(4)
    bent = Head(model, torch.sin)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(MarginAttack(EPS)(bent, x, bent(x).argmax(1)))
    assert torch.equal(*results)
