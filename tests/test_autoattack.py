"""What only AutoAttack must do. test_margin.py has the closed forms that both attacks meet."""

import sys

import pyautoattack
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_robust.attacks.autoattack import AutoAttack

from linear_models import Head, linear_problem, survivors, truly_robust

EPS = 0.02


def test_equals_pyautoattack_on_ten_classes():
    linear, x, _ = linear_problem(32, shape=(3, 5, 5), samples=40)
    torch.manual_seed(0)
    model = nn.Sequential(linear, nn.ReLU(), nn.Linear(32, 10)).eval()
    y = model(x).argmax(1)
    y[:3] = (y[:3] + 1) % 10
    ours = AutoAttack(EPS, seed=7)(model, x, y)
    tracer = sys.gettrace()
    theirs, verdicts = pyautoattack.AutoAttack(model, eps=EPS, seed=7).run_standard_evaluation(x, y)
    sys.settrace(tracer)
    assert 5 < (verdicts == y).sum() < 32
    assert torch.equal(ours, theirs)


def test_rounding_in_the_fast_copy_does_not_weaken_it():
    """The copy here is blind, so only a search in full precision can find the breaks."""
    model, x, y = linear_problem(4, shape=(3, 4, 4), samples=30)
    clean = model(x).detach()

    def copy(images):
        return clean[torch.cdist(images.flatten(1), x.flatten(1)).argmin(1)] + 0 * images.sum()

    copy.exact = model
    robust = truly_robust(model, x, y, EPS)
    assert not robust.all()
    assert torch.equal(model(AutoAttack(EPS)(copy, x, y)).argmax(1) == y, robust)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "shape"), [(2, (48,)), (3, (3, 4, 4)), (7, (1, 8, 8))])
def test_survivors_pass_the_whole_ensemble_and_leave_no_trace(classes, shape, capfd):
    model, x, y = linear_problem(classes, shape=shape, samples=30)
    masked = Head(model, lambda logits: F.pad(logits, (0, 3), value=-torch.inf))
    robust = truly_robust(model, x, y, EPS)
    state, tracer = torch.get_rng_state(), sys.gettrace()
    ours = tracer or (lambda *_: None)
    sys.settrace(ours)
    try:
        with torch.inference_mode():
            survived = survivors(AutoAttack(EPS), masked, x, y)
        assert sys.gettrace() is ours
    finally:
        sys.settrace(tracer)
    assert robust.any() and torch.equal(survived, robust)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "shape", [(7,), (50,), (4, 9), (3, 4, 4), (1, 8, 8), (1, 14, 14), (2, 16, 9)]
)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.25)])
def test_square_takes_any_shape(shape, norm, eps):
    model, x, y = linear_problem(3, shape=shape, inset=0.25, samples=100)
    easy = ~truly_robust(model, x, y, eps / 8, norm)
    x, y = x[easy], y[easy]
    x_adv = AutoAttack(eps, norm).square(model, x, y)
    order = torch.inf if norm == "linf" else 2
    assert (x_adv - x).flatten(1).norm(order, dim=1).max() <= eps + 1e-6
    assert (model(x_adv).argmax(1) != y).all()


def test_square_searches_on_past_a_tie():
    """All logits are 0, as in an unseen task's head, until the first pixels all rise."""
    x, y = torch.full((2, 1, 5, 5), 0.5), torch.zeros(2, dtype=torch.long)

    def plateau(x):
        return F.pad((x[:, 0, 0, :4] > 0.5).all(1, keepdim=True).float(), (2, 0))

    assert (plateau(AutoAttack(EPS).square(plateau, x, y)).argmax(1) == 2).all()
