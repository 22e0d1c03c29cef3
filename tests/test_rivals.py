"""The rivals' losses and choices, beside transcriptions of their descriptions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.training.storage_policy import ReservoirSamplingBuffer

from avalanche_robust import (
    PGD,
    AdversarialTrainingPlugin,
    DAMLPlugin,
    HerdingBuffer,
    RAERPlugin,
    StepPlugin,
)
from avalanche_robust.experiments import load_model, run
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.plugins.raer import fooled_steps

import toy
from audit import EPS, Audit, adversarial, probed
from linear_models import linear_problem


class Check(StepPlugin):
    """Compares the loss of each step of the third stage with `expected(step, teacher)`."""

    def __init__(self, expected):
        self.expected, self.teacher, self.steps = expected, None, 0

    def observe(self, step):
        if self.teacher is not None:
            torch.testing.assert_close(step.strategy.loss[0], self.expected(step, self.teacher))
            self.steps += 1

    def passes(self, *plugins, **options):
        strategy, stream = toy.strategy(*plugins, self, **options), toy.benchmark().train_stream
        strategy.train(stream[:2])
        self.teacher = copy.deepcopy(strategy.model).eval()
        strategy.train(stream[2])
        return self.steps == 8


@pytest.mark.parametrize("alpha_on", ["old", "new"])
def test_raers_loss(alpha_on):
    buffer = HerdingBuffer(20)
    plugin = RAERPlugin(buffer, 6, PGD(EPS, 10), alpha_on=alpha_on, threshold=2)

    def expected(step, teacher):
        counts = torch.tensor([5.0, 5, 5, 5, 16, 16])
        alpha = 3.5 * torch.tensor([1, 1, 1, 1, 0, 0] if alpha_on == "old" else [0, 0, 0, 0, 1, 1])
        v = -(counts / counts.sum()).log() - alpha
        new, old = step.adversarial, step.extra[plugin]
        assert len(old.rows) == 6 and old.rows.y.max() < 4 <= new.rows.y.min()
        return sum(F.cross_entropy(group.logits - v, group.rows.y) for group in (new, old))

    assert Check(expected).passes(adversarial(fast=False), plugin)


def test_raer_counts_the_steps_that_fool_the_model():
    model, x, y = linear_problem(3)
    attack = PGD(0.1, 10, 0.005, random_start=False)
    after = (PGD(0.1, steps, 0.005, random_start=False)(model, x, y) for steps in range(1, 11))
    expected = sum((model(points).argmax(1) != y).long() for points in after)
    assert torch.equal(fooled_steps(attack, model, x, y), expected) and len(expected.unique()) > 8


def test_raer_stores_only_samples_that_are_hard_to_fool():
    attack, buffer = PGD(0.12, 10, random_start=False), ReservoirSamplingBuffer(100)
    plugins = AdversarialTrainingPlugin(PGD(0.05), fast=False), RAERPlugin(buffer, 4, attack)
    strategy = toy.trained(*plugins, stream=toy.benchmark(stages=1).train_stream, train_epochs=20)
    x, y = toy.digits()
    steps = fooled_steps(attack, lambda z: strategy.model.eval()(toy.NORMALIZE(z)), x, y)
    stored = {tuple(row[0].flatten().tolist()) for row in buffer.buffer}
    assert stored == {tuple(image.flatten().tolist()) for image in toy.NORMALIZE(x[steps < 5])}
    assert 0 < len(stored) < len(x)


def test_damls_loss():
    plugin = DAMLPlugin(HerdingBuffer(20), 3)

    def expected(step, teacher):
        new, old = step.adversarial, step.extra[plugin]
        assert len(old.rows) == 6
        x, y = (
            torch.cat([a, b[:3]])
            for a, b in zip(new.rows.fields[:2], old.rows.fields, strict=False)
        )
        p = torch.cat([new.logits, old.logits[:3]]).sigmoid()
        targets = torch.cat([teacher(toy.NORMALIZE(x))[:, :4].sigmoid(), F.one_hot(y, 6)[:, 4:]], 1)
        binary = -(targets * p.log() + (1 - targets) * (1 - p).log()).sum(1).mean()
        return binary + 0.2 * F.cross_entropy(old.logits[3:], old.rows.y[3:])

    no_loss = {"criterion": lambda logits, y: logits.new_zeros(())}
    assert Check(expected).passes(adversarial(fast=False), plugin, **no_loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RAERPlugin(HerdingBuffer(20), 6, PGD(EPS), threshold=2),
        lambda: DAMLPlugin(HerdingBuffer(20), 3),
    ],
)
def test_their_memory_batches_pass_the_audit(make):
    audit = Audit()
    strategy = toy.strategy(adversarial(), make(), model=toy.Net(probed(audit)))
    assert audit.train(strategy, toy.benchmark().train_stream)["replayed"] == 8 * 6
    audit.assert_all_attacked_once()


def test_they_train_as_their_authors_do_unless_told_otherwise(tmp_path):
    def options(method, **changes):
        config = toy.protocol(tmp_path, stages=1, epochs=1, **changes).config(method)
        return run(config, tmp_path / f"{method}{len(changes)}", progress=False)["method"][
            "options"
        ]

    flair = options("flair", attack_steps=7, augment="randaugment")
    assert flair["head"] == "linear" and "steps=10" in flair["attack"]
    assert "steps=3" in options("raer", attack_steps=3)["attack"]
    assert "steps=7" in options("daml(attack_steps=7)")["attack"]


def test_simplecil_is_the_cosine_to_each_class_mean(tmp_path):
    run(toy.protocol(tmp_path).config("simplecil"), tmp_path / "run", progress=False)
    model, (x, y), (test, _) = load_model(tmp_path / "run"), toy.digits(12), toy.digits(6, skip=100)
    means = torch.stack([model.feature_extractor(x[y == c]).mean(0) for c in range(6)])
    cosines = F.normalize(model.feature_extractor(test)) @ F.normalize(means).T
    torch.testing.assert_close(model(test), 10 * cosines)
    first = RunFolder(tmp_path / "run").weights(1)["features"]
    torch.testing.assert_close(first, model.feature_extractor.state_dict(), rtol=0, atol=0)
