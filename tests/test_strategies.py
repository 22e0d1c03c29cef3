import inspect
from pathlib import Path

import pytest
import torch
from avalanche.core import BasePlugin
from avalanche.training import plugins, supervised
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.templates import BaseTemplate

from avalanche_robust.plugins.late import LatePlugin
from avalanche_robust.plugins.recipe import find_plugins

import toy
from audit import Audit, adversarial, best, taba
from matrix import EACH_FORM, ROWS, Case, build_ar1

WORKING = [row for row in ROWS if not row.refused]
each_working_row = pytest.mark.parametrize("row", WORKING, ids=lambda row: row.name)


def audited(row, plugin, monkeypatch, clean_teacher=False):
    audit = Audit()
    strategy = row.build(Case(plugin, audit, monkeypatch))
    stream = toy.benchmark(**row.benchmark).train_stream
    if isinstance(strategy, supervised.JointTraining):
        strategy.train(stream)
        last = audit.trained
    else:
        last = audit.train(strategy, stream)
    audit.assert_all_attacked_once()
    assert last["once"] > 0
    if not any(getattr(module, "is_copy", False) for module in strategy.model.modules()):
        assert clean_teacher or audit.taught_clean == 0
    stored = list(stored_images(strategy))
    assert all(kinds == ["clean"] for x in stored for kinds in audit.kinds(x))
    return strategy, last


def stored_images(strategy):
    for owner in (strategy, getattr(strategy, "buffer", strategy), *strategy.plugins):
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, ExemplarsBuffer) and len(value.buffer):
                x = torch.stack([row[0] for row in value.buffer])
                yield from [x] if x.ndim == 4 else []
            elif name in ("x_memory", "memory_x"):
                yield from value.values() if isinstance(value, dict) else value
            elif name == "ext_mem_list_x":
                yield value


@pytest.mark.slow
@each_working_row
def test_adversarial_training(row, monkeypatch):
    _, last = audited(row, adversarial(), monkeypatch)
    assert last["mixed"] == 0
    if row.name != "JointTraining":
        assert (last["replayed"] > 0) == (row.memory == "own" and row.replays_images)


@each_working_row
def test_taba(row, monkeypatch):
    plugin = taba()
    _, last = audited(row, plugin, monkeypatch)
    assert (plugin.memory is not None) == (row.memory == "added")
    assert (plugin.distillation.teacher is not None) == (row.distillation == "added")
    if row.name != "JointTraining":
        assert last["mixed"] > 0
        assert (last["replayed"] > 0) == row.replays_images


@pytest.mark.parametrize("row", EACH_FORM)
def test_best(row, monkeypatch):
    plugin, brings_teacher = best(), row.distillation == "added"
    for part in find_plugins(plugin, LatePlugin):
        part.delay = 0
    strategy, last = audited(row, plugin, monkeypatch, clean_teacher=brings_teacher)
    assert (plugin.memory is not None) == (row.memory == "added")
    assert last["mixed"] == 0 and toy.weights(strategy.model).isfinite().all()
    if row.name != "JointTraining":
        assert (last["replayed"] > 0) == row.replays_images


@pytest.mark.filterwarnings("ignore:Plugin .* implements incompatible callbacks")
@pytest.mark.parametrize("make_plugin", [adversarial, taba, best])
@pytest.mark.parametrize("row", [row for row in ROWS if row.refused], ids=lambda row: row.name)
def test_refusal_comes_before_the_first_step(row, make_plugin, monkeypatch):
    strategy = row.build(Case(make_plugin(), Audit(), monkeypatch))
    with pytest.raises(ValueError, match=row.refused):
        strategy.train(toy.benchmark().train_stream[0])
    assert strategy.clock.train_iterations == 0


def test_every_strategy_and_plugin_of_avalanche_has_a_row():
    shipped = {
        name
        for module in (supervised, plugins)
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, BaseTemplate | BasePlugin)
    }
    assert shipped - {row.name for row in ROWS} <= {"SupervisedPlugin", "SupervisedTemplate"}


def test_the_docs_show_the_matrix():
    page = (Path(__file__).parents[1] / "docs" / "strategies.md").read_text()
    listed = [line for line in page.splitlines() if "| works |" in line or "| refused |" in line]
    assert listed == [row.line() for row in ROWS]


def test_the_audit_sees_clean_rows_when_nothing_attacks(monkeypatch):
    audit = Audit()
    strategy = ROWS[0].build(Case(plugins.SupervisedPlugin(), audit, monkeypatch))
    audit.train(strategy, toy.benchmark().train_stream)
    assert audit.trained == {"clean": 2 * 16 * toy.CLASSES}


def test_gss_leaves_no_gradient_of_its_clean_probes_in_the_step():
    options = {"kind": supervised.GSS_greedy, "mem_size": 64, "input_size": [1, 8, 8]}
    leftovers = []

    class Watch(plugins.SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            leftovers.extend(p.grad for p in strategy.model.parameters())

    toy.trained(adversarial(), Watch(), **options)
    assert leftovers and all(gradient is None for gradient in leftovers)


def test_mixed_rows_leave_ar1s_lower_layers_as_its_stored_activations_need_them(monkeypatch):
    strategy = build_ar1(Case(taba(), Audit(), monkeypatch))
    first, second = toy.benchmark().train_stream[:2]
    strategy.train(first)
    before = [p.clone() for p in strategy.model.lat_features.parameters()]
    strategy.train(second)
    assert all(map(torch.equal, before, strategy.model.lat_features.parameters(), strict=True))
