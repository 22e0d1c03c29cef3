import pytest
import torch
import torchattacks
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from avalanche_robust import PGD, TorchAttack

import toy


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model, (x, y) = toy.Net(), toy.digits(40)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    model.zero_grad()
    return model.eval(), x, y


@pytest.mark.parametrize(
    ("ours", "peer", "options"),
    [
        (PGD(0.1), torchattacks.PGD, {"eps": 0.1, "alpha": 0.025, "steps": 7}),
        (PGD(0.5, norm="l2"), torchattacks.PGDL2, {"eps": 0.5, "alpha": 0.125, "steps": 7}),
    ],
)
def test_reaches_the_loss_of_torchattacks(classifier, ours, peer, options):
    model, x, y = classifier
    reached = cross_entropy(model(ours(model, x, y)), y)
    assert reached >= 0.97 * cross_entropy(model(peer(model, **options)(x, y)), y)
    assert reached > 5 * cross_entropy(model(x), y)


def test_without_a_random_start_it_takes_the_steps_of_torchattacks(classifier):
    model, x, y = classifier
    peer = torchattacks.PGD(model, eps=8 / 255, alpha=2 / 255, steps=7, random_start=False)
    assert ((PGD(random_start=False)(model, x, y) - peer(x, y)).abs() < 1e-6).float().mean() > 0.995


def test_soft_labels_climb_their_own_cross_entropy(classifier):
    model, x, y = classifier
    weights = 0.5 * one_hot(y, toy.CLASSES) + 0.5 * one_hot((y + 1) % toy.CLASSES, toy.CLASSES)
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model(leaf), weights), leaf)
    x_adv = PGD(0.1, steps=1, step_size=0.1, random_start=False)(model, x, weights)
    assert ((x_adv - (x + 0.1 * gradient.sign()).clamp(0, 1)).abs() < 1e-6).float().mean() > 0.999


@pytest.mark.parametrize("seed", range(20))
def test_stays_within_eps_and_the_pixel_range(seed):
    torch.manual_seed(seed)
    shape = [(5, 7), (3, 1, 4, 6), (2, 3, 5, 5), (4, 2, 9)][seed % 4]
    norm, order = [("linf", torch.inf), ("l2", 2)][seed // 4 % 2]
    x = (torch.rand(shape) * 1.4 - 0.2).clamp(0, 1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 4))
    y = torch.randint(4, shape[:1]) if seed % 3 else torch.rand(shape[0], 4).softmax(1)
    eps = float(torch.rand(())) * 0.6
    x_adv = PGD(eps, steps=1 + seed % 5, norm=norm)(model, x, y)
    distance = torch.linalg.vector_norm((x_adv - x).flatten(1), order, dim=1)
    assert distance.min() > 0 and distance.max() <= eps + 1e-6
    assert x_adv.min() >= 0 and x_adv.max() <= 1


def test_step_size_follows_eps():
    assert PGD().stride == pytest.approx(2 / 255)
    assert PGD(eps=0.2).stride == pytest.approx(0.05)
    assert PGD(eps=0.2, steps=2).stride * 2 > 0.2


@pytest.mark.parametrize("attack", [PGD(0.1), TorchAttack(torchattacks.PGD, eps=0.1, steps=2)])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_leaves_the_model_and_the_input_alone(attack, context):
    model, (x, y) = toy.Net(), toy.digits()
    model.body[2].eval()
    before, modes = toy.weights(model), [m.training for m in model.modules()]
    with context():
        handed = x.clone()
        assert not torch.equal(attack(model, handed, y), x)
    assert torch.equal(handed, x) and torch.equal(toy.weights(model), before)
    assert [m.training for m in model.modules()] == modes
    assert all(p.grad is None for p in model.parameters())


def test_masked_logits_with_soft_labels_have_a_finite_gradient():
    linear = nn.Linear(4, 3)
    mask, weights = torch.tensor([0, 0, -torch.inf]), torch.tensor([[0.9, 0.1, 0]])
    x = torch.full((1, 4), 0.5)
    x_adv = PGD(0.1, steps=20)(lambda x: linear(x) + mask, x, weights)
    assert torch.allclose((x_adv - x).abs(), torch.tensor(0.1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PGD(eps=8), "pass eps=8/255"),
        (lambda: PGD(eps=-0.1), "eps is -0.1"),
        (lambda: PGD(step_size=2), "pass 2/255"),
        (lambda: PGD(steps=0), "steps is 0"),
        (lambda: PGD(norm="l1"), "'linf' or 'l2'"),
        (lambda: TorchAttack(torchattacks.PGD, eps=8), "pass eps=8/255"),
        (lambda: PGD()(nn.Identity(), torch.tensor([[-2.0, 2]]), torch.tensor([0])), "-2.00, 2.00"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_nan_gradient_is_an_error():
    def model(x):
        return torch.where(x >= 0, x, (-1 - x).sqrt())

    with pytest.raises(FloatingPointError, match="NaN"):
        PGD()(model, torch.rand(3, 2), torch.tensor([0, 1, 0]))


def test_torchattack_equals_the_attack_called_directly(classifier):
    model, x, y = classifier
    expected = torchattacks.FGSM(model, eps=0.1)(x, y)
    assert torch.equal(TorchAttack(torchattacks.FGSM, eps=0.1)(model, x, y), expected)


def test_torchattack_aims_other_attacks_at_the_heaviest_class(classifier):
    model, x, y = classifier
    weights = 0.1 + 0.4 * one_hot(y, toy.CLASSES)
    attack = TorchAttack(torchattacks.CW, steps=10)
    assert torch.equal(attack(model, x, weights), attack(model, x, y))
