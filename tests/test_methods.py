"""Methods as data: their arguments, what is recorded of them, and the code that they rest on."""

import json
from functools import partial

import pytest
import torch
from avalanche.training import Naive

from avalanche_robust import PGD, StepPlugin
from avalanche_robust.experiments import Setup, compare, load_model, preset, run, write_report
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.methods.spec import find_method
from avalanche_robust.experiments.protocol.names import labelled

import toy

pytestmark = pytest.mark.usefixtures("tiny_net")

MINE = """
from avalanche.training import Naive
from avalanche_robust import StepPlugin
import {helpers}
from {helpers} import unused

class Pull(StepPlugin):
    def __init__(self, gamma):
        self.gamma = gamma

    def loss(self, step):
        return self.gamma * {helpers}.size(step.adversarial.logits.clamp(min=-9))

def ours(setup, gamma=1.0, other="a"):
    return setup.strategy(Naive, setup.best(), Pull(gamma))

def plus(setup, baseline):
    return setup.method(baseline, Pull(0))
"""
HELPERS = """
POWER = 2

def size(logits):
    return logits.abs().pow(POWER).mean()

def unused():
    return 1
"""


@pytest.fixture
def protocol(tmp_path):
    return toy.protocol(tmp_path)


@pytest.fixture
def mine(tmp_path):
    helpers = f"helpers_of_{tmp_path.name}"
    (tmp_path / "mine.py").write_text(MINE.format(helpers=helpers))
    (tmp_path / f"{helpers}.py").write_text(HELPERS)
    return tmp_path / "mine.py", tmp_path / f"{helpers}.py"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def weights(protocol, method, folder):
    run(protocol.config(method), folder, progress=False)
    return toy.weights(load_model(folder))


def test_an_argument_is_the_runs_option_for_that_method_alone(protocol, tmp_path):
    found = weights(protocol, "taba(mixed_rows=2, lr=1/10, augment='none')", tmp_path / "a")
    changed = toy.protocol(tmp_path, mixed_rows=2, lr=0.1, augment="none")
    assert torch.equal(found, weights(changed, "taba", tmp_path / "b"))
    assert not torch.equal(found, weights(protocol, "taba", tmp_path / "c"))


def test_results_hold_what_the_method_trained_with(protocol, mine, tmp_path):
    method = run(protocol.config("best(feature_weight=1)"), tmp_path / "a")["method"]
    assert (method["name"], method["arguments"]) == ("best", {"feature_weight": 1})
    assert method["options"]["lr"] == pytest.approx(0.05) and method["revision"] >= 1
    options = run(protocol.config(f"{mine[0]}:ours(gamma=0.1)"), tmp_path / "b")["method"][
        "options"
    ]
    assert (options["gamma"], options["other"], options["mem_size"]) == (0.1, "a", 18)


@pytest.mark.parametrize("baseline", ["taba", "best", "flair", "icarl+at", "der+taba"])
def test_a_baseline_plus_a_part_differs_in_nothing_else(baseline, protocol, mine, tmp_path):
    found = weights(protocol, f"{mine[0]}:plus(baseline={baseline!r})", tmp_path / "a")
    assert torch.equal(found, weights(protocol, baseline, tmp_path / "b"))


def test_a_strategy_around_the_best_plugin_is_the_method_best(protocol, mine, tmp_path):
    found = weights(protocol, f"{mine[0]}:ours(gamma=0)", tmp_path / "a")
    assert torch.equal(found, weights(protocol, "best", tmp_path / "b"))


def test_every_helper_takes_overrides():
    config = preset().config("taba").resolved(1000)
    setup = Setup(config, toy.conv_features(), (1, 8, 8), 10, torch.device("cpu"))
    attack = PGD(0.3)
    for helper in (setup.taba, setup.best):
        plugin = helper(attack=attack, mem_size=7)
        assert plugin.adversarial.attack is attack and plugin.memory.max_size == 7
    assert setup.adversarial_training(attack=attack, fast=False).fast is False
    strategy = setup.strategy(Naive, lr=0.7, weight_decay=0, train_epochs=9, criterion=print)
    assert (strategy.optimizer.defaults["lr"], strategy.train_epochs) == (0.7, 9)
    assert strategy._criterion is print


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("taba(8)", "Give each a name"),
        ("taba(mixed_rows=len('a'))", "literal value"),
        ("taba(mixed_rows=8", "Cannot read"),
        ("taba(**{})", "Cannot read"),
        ("taba(mixed_row=8)", "mixed_row"),
        ("taba(lam_range=(2, 3))", "lam_range"),
        ("taba(mixed_rows=100000000)", "mixed_rows is"),
        ("replay+at(nothing=1)", "nothing"),
    ],
)
def test_bad_arguments_fail_before_any_training(method, message, protocol, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(protocol, ["rcl", method], [0], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compare_takes_functions_and_labels_rows_as_typed(tmp_path):
    (tmp_path / "nets.py").write_text("from torch import nn\nflat = lambda shape: nn.Flatten()")
    protocol = toy.protocol(tmp_path, model=f"{tmp_path}/nets.py:flat", head="linear")

    class Nothing(StepPlugin):
        pass

    def ours(setup, rows=2):
        return setup.method("taba", Nothing(), mixed_rows=rows)

    methods, out = ["taba(mixed_rows=3)", ours, partial(ours, rows=3)], tmp_path / "out"
    assert compare(protocol, methods, [0], out, workers=1) == {}
    rows = [line.split("  ")[0] for line in write_report(out).splitlines()[3:6]]
    assert rows == ["taba(mixed_rows=3)", "ours", "ours(rows=3)"]
    typed, plain, given = (
        toy.weights(load_model(out / name / "seed-0", model=protocol.model))
        for name in ("taba,mixed_rows=3", "ours", "ours_rows=3")
    )
    assert torch.equal(typed, given) and not torch.equal(typed, plain)


def test_a_functions_revision_follows_its_closure():
    def revision(rows):
        return find_method(labelled(lambda setup: setup.method("taba", mixed_rows=rows))).record()

    assert revision(2) == revision(2) != revision(3)


def test_only_edits_that_a_method_can_reach_make_it_another(protocol, mine, tmp_path, capsys):
    (file, helpers), out = mine, tmp_path / "out"
    config = protocol.config(f"{file}:ours")
    first = weights(protocol, config.method, out)
    edit(file, "def plus(", "import os  # a remark\ndef unrelated():\n    return os\n\ndef plus(")
    edit(helpers, "return 1", "return 2")
    run(config, out)
    assert "nothing was trained" in capsys.readouterr().out

    edit(helpers, "POWER = 2", "POWER = 1")
    with pytest.raises(ValueError, match="the code of the method and its imports"):
        run(config, out)
    assert not torch.equal(weights(protocol, config.method, tmp_path / "new"), first)


def test_a_run_stored_before_an_option_existed_is_whole(protocol, tmp_path, capsys):
    results = run(protocol.config("rcl"), tmp_path / "out")
    first_options = json.loads(next(toy.RELEASED.glob("*/finished/flair/results.json")).read_text())
    older = {k: v for k, v in results["config"].items() if k in first_options["config"]}
    (tmp_path / "out" / "results.json").write_text(json.dumps(results | {"config": older}))
    assert run(protocol.config("rcl"), tmp_path / "out") == results
    main(["evaluate", str(tmp_path / "out"), "--attacks", "margin"])
    assert "Margin" in capsys.readouterr().out


ANNOTATED = """
from typing import TYPE_CHECKING
from avalanche_robust import StepPlugin

if TYPE_CHECKING:
    from avalanche_robust import Step
    from avalanche_robust.experiments import Setup

class Pull(StepPlugin):
    def loss(self, step: Step):
        return step.adversarial.logits.clamp(min=-9).square().mean()

def ours(setup: Setup, times: int = 1):
    return setup.method("rcl", Pull())
"""


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    (tmp_path / "typed.py").write_text(ANNOTATED)
    config = toy.protocol(tmp_path, stages=2, epochs=1).config(f"{tmp_path}/typed.py:ours(times=2)")
    assert run(config, tmp_path / "run", progress=False)["method"]["arguments"] == {"times": 2}

    def live(setup: OnlyForTypeCheckers):  # noqa: F821
        return setup.method("rcl")

    assert run(config.config(live), tmp_path / "live", progress=False)["finished"]
