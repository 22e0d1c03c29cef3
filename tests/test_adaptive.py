import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from avalanche_robust import PGD, AdaptivePGD, AdversarialTrainingPlugin, TABAPlugin
from avalanche_robust.attacks import adaptive

import toy
from audit import EPS, Audit, probed
from linear_models import linear_problem


def accuracy(model, attack, x, y):
    return (model(attack(model, x, y)).argmax(1) == y).float().mean().item()


def trained_on_digits(attack):
    torch.manual_seed(0)
    x, y = toy.digits(170, classes=10)
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for rows in torch.randint(len(x), (600, 64)):
        optimizer.zero_grad()
        cross_entropy(model(attack(model, x[rows], y[rows])), y[rows]).backward()
        optimizer.step()
    return model, x, y


def test_it_lengthens_where_a_fixed_short_attack_collapses(caplog):
    short, long = PGD(0.4, steps=1), PGD(0.4)
    model, x, y = trained_on_digits(short)
    assert accuracy(model, short, x, y) > 0.4 and accuracy(model, long, x, y) < 0.03

    attack = AdaptivePGD(0.4, steps=1)
    model, x, y = trained_on_digits(attack)
    assert attack.current.steps > 1 and "goes on with PGD-2" in caplog.text
    assert accuracy(model, long, x, y) > 0.06
    assert accuracy(model, attack.current, x, y) - accuracy(model, long, x, y) < 0.1


@pytest.mark.parametrize("batch", [10, 200])
def test_on_a_linear_model_it_stays_short_and_its_checks_cost_little(batch):
    model, x, y = linear_problem(2, samples=batch)
    gradients = []
    model.register_forward_pre_hook(lambda _, inputs: gradients.append(inputs[0].requires_grad))
    attack, calls = AdaptivePGD(0.02), 13_000 // batch
    for _ in range(calls):
        attack(model, x, one_hot(y, 2).float())
    assert attack.current == PGD(0.02, steps=2)
    assert 2 * calls < sum(gradients) < 2.4 * calls


@pytest.mark.parametrize("make_plugin", [AdversarialTrainingPlugin, TABAPlugin])
def test_checked_batches_are_attacked_once_like_the_rest(make_plugin, monkeypatch):
    monkeypatch.setattr(adaptive, "ROWS_BETWEEN_CHECKS", 16)
    monkeypatch.setattr(adaptive, "CHECKED_ROWS", 8)
    monkeypatch.setattr(adaptive, "FEWEST_MISSES", 0)  # so that every check finds a collapse
    monkeypatch.setattr(adaptive, "COLLAPSED_SHARE", 0)
    audit, attack = Audit(), AdaptivePGD(EPS, steps=1, longest=3)
    options = {"lam_range": (0.5, 0.5)} if make_plugin is TABAPlugin else {}
    strategy = toy.strategy(make_plugin(attack, **options), model=toy.Net(probed(audit)))
    audit.train(strategy, toy.benchmark().train_stream)
    audit.assert_all_attacked_once()
    assert pickle.loads(pickle.dumps(attack)).current == PGD(EPS, steps=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps": 8}, "8/255"), ({"steps": 0}, "steps is 0"), ({"steps": 9}, "longest is 7")],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        AdaptivePGD(**options)
