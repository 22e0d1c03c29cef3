"""A researcher's own parts, beside slow transcriptions."""

import copy
import pickle
import runpy
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from avalanche.training import DER, MER, Naive, Replay
from torch import nn

from avalanche_robust import (
    MART,
    PGD,
    TRADES,
    AdversarialTrainingPlugin,
    Linf,
    MarginAttack,
    Recipe,
    StepPlugin,
    in_use,
    robust_accuracy,
)
from avalanche_robust.plugins.flair import FLAIRPlugin

import toy
from audit import EPS, Audit, adversarial, best, probed, taba
from linear_models import linear_problem, truly_robust
from matrix import ROWS, Case

AWP_FILE = Path(__file__).parents[1] / "examples" / "awp.py"
AWP = runpy.run_path(str(AWP_FILE))["AWP"]


def final_weights(*plugins, **options):
    torch.manual_seed(0)
    model = toy.Net(nn.Sequential(toy.conv_features(), nn.Dropout(0.2)))
    return toy.weights(toy.trained(*plugins, model=model, **options).model)


@pytest.mark.parametrize("kind", [Naive, Replay, DER, MER])
def test_weight_perturbation_passes_the_audit_beside_taba(kind):
    audit = Audit()
    strategy = toy.strategy(taba(), AWP(), kind=kind, model=toy.Net(probed(audit)))
    last = audit.train(strategy, toy.benchmark().train_stream)
    audit.assert_all_attacked_once()
    assert last["mixed"] > 0 and last["replayed"] > 0
    assert len(AWP_FILE.read_text().splitlines()) < 70


@pytest.mark.slow
@pytest.mark.parametrize("row", [row for row in ROWS if not row.refused], ids=lambda row: row.name)
def test_weight_perturbation_runs_on_every_strategy(row, monkeypatch):
    audit = Audit()
    strategy = row.build(Case(Recipe(taba(), AWP()), audit, monkeypatch))
    stream = toy.benchmark(**row.benchmark).train_stream
    strategy.train(stream[:2])
    audit.assert_all_attacked_once()


def test_a_step_of_weight_perturbation_is_its_definition():
    class Keep(StepPlugin):
        def observe(self, step):
            self.rows = step.adversarial.rows

    strategy = toy.strategy(adversarial(fast=False), AWP(0.1), keep := Keep(), train_epochs=1)
    strategy.train_mb_size, start = 32, copy.deepcopy(strategy.model)
    strategy.train(toy.benchmark().train_stream[0])

    def gradients(model):
        loss = F.cross_entropy(model(toy.NORMALIZE(keep.rows.x)), keep.rows.y)
        return torch.autograd.grad(loss, list(model.parameters()))

    shifted = copy.deepcopy(start)
    for weight, gradient in zip(shifted.parameters(), gradients(start), strict=True):
        weight.data += 0.1 * weight.norm() * gradient / gradient.norm() if weight.ndim > 1 else 0
    steps = zip(start.parameters(), gradients(shifted), strict=True)
    for found, (weight, gradient) in zip(strategy.model.parameters(), steps, strict=True):
        torch.testing.assert_close(found, weight - 0.05 * gradient)
    assert strategy.model.body[1].num_batches_tracked == 1


@pytest.mark.parametrize("method", [taba, best, lambda **o: taba(objective=TRADES(), **o)])
def test_the_loss_is_pure_and_is_the_one_that_trains(method):
    class Twice(StepPlugin):
        @contextmanager
        def around_update(self, step):
            first, second = step.loss(), step.loss()
            yield
            torch.testing.assert_close(torch.stack([first, second]), step.strategy.loss.expand(2))

    expected = final_weights(method(fast=False))
    assert torch.equal(final_weights(method(fast=False), Twice()), expected)


def test_an_error_in_the_step_still_closes_around_update():
    class Fails(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            raise KeyError

    strategy = toy.strategy(adversarial(), AWP(0.5), Fails())
    before = strategy.model.classifier.weight.clone()
    with pytest.raises(KeyError):
        strategy.train(toy.benchmark().train_stream[0])
    torch.testing.assert_close(strategy.model.classifier.weight, before)


class MoreRows(StepPlugin):
    def extra_rows(self, step):
        x, y = toy.digits()
        return x[:3], y[:3]


def test_any_number_of_parts_add_rows():
    counts = []
    for others in ([], [MoreRows(), MoreRows()]):
        audit = Audit()
        strategy = toy.strategy(*others, taba(), model=toy.Net(probed(audit)))
        counts.append(audit.train(strategy, toy.benchmark().train_stream))
        audit.assert_all_attacked_once()
    assert counts[1]["once"] - counts[0]["once"] == 14 * 6 and counts[1]["mixed"] > 40


def test_offsets_add_up_and_terms_join_the_loss():
    class Align(StepPlugin):
        needs_clean_logits = needs_features = True

        def logit_offsets(self, step):
            return torch.arange(6.0)

        def loss(self, step):
            return (1 - F.cosine_similarity(step.adversarial.features, step.clean.features)).mean()

    class Check(StepPlugin):
        def observe(self, step):
            logits, y = step.adversarial.logits, step.clean.rows.y
            own = F.cross_entropy(logits + 2 * torch.arange(6.0), y)
            torch.testing.assert_close(step.strategy.loss[0], own + 2 * Align().loss(step))
            assert step.clean.features.shape == (8, 16)
            self.steps = step.strategy.clock.train_iterations + 1

    toy.trained(adversarial(objective=Align()), Align(), check := Check())
    assert check.steps == 24


def test_a_part_that_forgets_to_ask_for_features_is_told():
    class Forgetful(StepPlugin):
        def loss(self, step):
            return step.adversarial.features.mean()

    with pytest.raises(AttributeError, match="needs_features = True"):
        toy.trained(adversarial(), Forgetful())


@pytest.mark.parametrize("objective", [TRADES(), MART()], ids=str)
def test_an_objective_is_an_ordinary_part(objective):
    expected = final_weights(taba(objective=objective))
    assert torch.equal(final_weights(taba(), objective), expected)


@pytest.mark.parametrize("kind", [Naive, MER])
def test_a_part_inside_a_recipe_gets_every_callback(kind):
    class Counting:
        def __init__(self):
            self.calls = Counter()

        def __getattr__(self, name):
            if not name.startswith(("before_", "after_")):
                raise AttributeError(name)
            return lambda strategy, **kwargs: self.calls.update([name])

    inside, outside, plugin = Counting(), Counting(), taba()
    plugin.parts.append(inside)
    toy.trained(plugin, outside, kind=kind).eval(toy.benchmark().test_stream)
    assert inside.calls == outside.calls and len(inside.calls) >= 24


def test_a_strategy_says_what_it_trains_with():
    used = in_use(toy.trained(taba(), AWP(), kind=Replay))
    assert "parts: DistillationPlugin, BoundaryTrackingPlugin, MixingPlugin, AWP" in str(used)
    assert used.attack == PGD(EPS, 2) and "folded BatchNorm" in used.shortcuts
    assert in_use(toy.trained(adversarial(fast=False))).shortcuts == []


@dataclass(frozen=True)
class HalfLinf:
    """Twice the largest change of a pixel."""

    def random_offset(self, x, eps):
        return Linf().random_offset(x, eps / 2)

    def steepest_ascent(self, gradient):
        return gradient.sign() / 2

    def projection(self, x, eps):
        return Linf().projection(x, eps / 2)


def test_a_norm_of_ones_own():
    model, x, y = linear_problem(5)
    found = robust_accuracy(model, [(x, y)], MarginAttack(0.04, HalfLinf()))
    assert found == pytest.approx(truly_robust(model, x, y, 0.02).float().mean().item())
    ours, plain = (AdversarialTrainingPlugin(a) for a in (PGD(0.2, norm=HalfLinf()), PGD(0.1)))
    assert torch.equal(final_weights(ours), final_weights(plain))


def test_flairs_loss_is_its_definition():
    class Check(StepPlugin):
        teacher, steps = None, 0

        def observe(self, step):
            if self.teacher is None:
                return
            clean, attacked = step.clean.logits, step.adversarial.logits
            with torch.no_grad():
                rows = step.clean.rows.x, step.adversarial.rows.x
                then_clean, then = (self.teacher(toy.NORMALIZE(x))[:, :4] for x in rows)
            targets = torch.cat([then.sigmoid(), F.one_hot(step.clean.rows.y, 6)[:, 4:]], dim=1)
            p = attacked.sigmoid()
            binary = -(targets * p.log() + (1 - targets) * (1 - p).log())
            theirs, ours = (then - then_clean).softmax(1), (attacked - clean)[:, :4].softmax(1)
            flatness = (theirs * (theirs / ours).log()).sum(1).mean()
            expected = binary[:, 4:].mean() / 3 + 0.7 * binary[:, :4].mean() * 2 / 3 + 50 * flatness
            torch.testing.assert_close(step.strategy.loss[0], expected)
            self.steps += 1

    parts = AdversarialTrainingPlugin(PGD(0.2), fast=False), FLAIRPlugin(0.7, 50), Check()
    strategy = toy.strategy(*parts, criterion=lambda logits, y: logits.new_zeros(()))
    stream = toy.benchmark().train_stream
    strategy.train(stream[:2])
    parts[-1].teacher = copy.deepcopy(strategy.model).eval()
    strategy.train(stream[2])
    assert parts[-1].steps == 8


def test_state_from_a_later_release_is_refused():
    plugin = taba()
    later = pickle.dumps(plugin).replace(b"state_version\x94K\x02", b"state_version\x94K\x63")
    with pytest.raises(ValueError, match="version 99"):
        pickle.loads(later)
