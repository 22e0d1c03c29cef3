"""Our own checkpoints, and all that earlier releases stored."""

import importlib
import io
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.logging import InteractiveLogger
from avalanche.training import AGEM, DER, ER_ACE, EWC, MIR, Naive, Replay
from avalanche.training.plugins import LRSchedulerPlugin
from torch.optim.lr_scheduler import StepLR

from avalanche_robust import PGD, in_use, load_checkpoint, robust_accuracy_metrics, save_checkpoint
from avalanche_robust.bridge import pickling
from avalanche_robust.experiments import evaluate, load_model, run, write_report

import toy
from audit import EPS, best, taba
from toy import RELEASED

RELEASE_COMMIT = "bb1f1ab"  # 0.3.0
make = SimpleNamespace(**runpy.run_path(str(RELEASED / "make.py")))

KINDS = {
    Naive: {},
    Replay: {},
    DER: {},
    EWC: {"ewc_lambda": 1.0},
    ER_ACE: {"mem_size": 24, "batch_size_mem": 4},
    MIR: {"mem_size": 24, "subsample": 8, "batch_size_mem": 4},
    AGEM: {"patterns_per_exp": 8, "sample_size": 8},
}


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("method", [taba, pytest.param(best, marks=pytest.mark.slow)])
def test_a_resumed_strategy_ends_as_the_unbroken_one(kind, method, tmp_path):
    metrics, stream = (
        robust_accuracy_metrics(PGD(EPS), forgetting=True),
        toy.benchmark().train_stream,
    )
    options = {"metrics": metrics, "loggers": [InteractiveLogger()], **KINDS[kind]}
    unbroken = toy.strategy(method(), kind=kind, **options)
    unbroken.plugins.insert(0, LRSchedulerPlugin(StepLR(unbroken.optimizer, 1, 0.5)))
    for experience in stream[:2]:
        unbroken.train(experience)
        unbroken.eval(stream[:2])
    save_checkpoint(unbroken, tmp_path / "new" / "checkpoint")
    unbroken.train(stream[2])

    resumed = load_checkpoint(tmp_path / "new" / "checkpoint")
    resumed.train(stream[resumed.clock.train_exp_counter])
    assert torch.equal(toy.weights(resumed.model), toy.weights(unbroken.model))
    assert resumed.eval(stream) == unbroken.eval(stream)


def test_a_save_that_fails_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    strategy, file = toy.trained(taba()), tmp_path / "checkpoint"
    save_checkpoint(strategy, file)
    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.fstat(-1))
    with pytest.raises(OSError):
        save_checkpoint(strategy, file)
    strategy.unsavable = (i for i in range(3))
    with pytest.raises((TypeError, pickle.PicklingError)):
        save_checkpoint(strategy, file)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == before
    file.write_bytes(before[:-99])
    with pytest.raises(ValueError, match="cut short"):
        load_checkpoint(file)


def test_annotations_that_cannot_be_evaluated_do_not_stop_a_save(tmp_path):
    def twice(x: OnlyForTypeCheckers):  # noqa: F821
        return 2 * x

    strategy = toy.strategy()
    strategy.twice = twice
    save_checkpoint(strategy, tmp_path / "checkpoint")
    assert load_checkpoint(tmp_path / "checkpoint").twice(3) == 6


SCRIPT = """
def losses(first, second):
    return [
        lambda z: first * z,
        lambda z: second + z,
        lambda z: second - z,
    ]
"""


def test_functions_that_another_python_saved_are_compiled_anew(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    strategy = toy.strategy()
    strategy.losses = importlib.import_module("script").losses(2, 3)
    for loss in strategy.losses:
        loss.__code__ = loss.__code__.replace(co_code=(lambda z: z).__code__.co_code)
    with monkeypatch.context() as earlier:
        earlier.setattr(pickling, "THIS_PYTHON", b"cpython-311\n")
        save_checkpoint(strategy, tmp_path / "checkpoint")
    assert [loss(5) for loss in load_checkpoint(tmp_path / "checkpoint").losses] == [10, 8, -2]
    script.write_text("\n" * 9 + SCRIPT)
    with pytest.raises(ValueError, match=r"Another version of Python.*losses.<locals>.<lambda>"):
        load_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "0.3.0", tmp_path, dirs_exist_ok=True)
    for file in ("mine.py", "lambdas.py"):
        shutil.copy(RELEASED / file, tmp_path)
    monkeypatch.chdir(tmp_path)
    make.save_data()
    return tmp_path


def read(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("method", make.METHODS)
def test_an_unfinished_run_of_0_3_0_goes_on_once_it_is_trusted(method, stored):
    folder = stored / "unfinished" / method.rpartition(":")[2]
    before = read(folder)
    with pytest.raises(ValueError, match="--trust-checkpoint"):
        run(make.config(method), folder)
    results = run(make.config(method), folder, trust_checkpoint=True, progress=False)
    assert results["finished"] and results["stages"][:2] == before["stages"]
    assert results["stages"][2]["clean"] > 0.6
    then, now = results["trained_by"]
    assert (then["stages"], then["versions"]["avalanche-robust"], now["stages"]) == (
        [1, 2],
        "0.3.0",
        [3],
    )


def test_a_finished_run_of_0_3_0_opens_whole(stored, capsys):
    folder = stored / "finished" / "shuffled"
    before = read(folder)
    results = run(make.config("best", class_order=1), folder)
    assert results["stages"] == before["stages"] and read(folder) == before
    assert results["method"]["options"]["lr"] == pytest.approx(0.15)
    assert "nothing was trained" in capsys.readouterr().out
    model = load_model(folder, model="mine.py:tiny")
    x, y = map(torch.tensor, make.images(6, 2))
    assert (model(x / 255).argmax(1) == y).float().mean() == pytest.approx(
        before["stages"][-1]["clean"]
    )
    again = evaluate(folder, ["margin"], all_stages=True, model="mine.py:tiny")
    assert again["stages"] == before["stages"] and read(folder)["format"] == 2


def test_revisions_of_a_method_are_never_averaged(stored):
    older = shutil.copytree(stored / "finished" / "flair", stored / "finished" / "older")
    results = read(older)
    results["config"]["seed"], results["environment"]["versions"]["avalanche-robust"] = 1, "0.1.0"
    (older / "results.json").write_text(json.dumps(results))
    table = write_report(stored / "finished")
    assert "flair (revision=1)" in table and "flair (revision=2)" in table and "±" not in table


@pytest.mark.parametrize("name", ["TABAPlugin", "BestPlugin"])
def test_avalanches_checkpoint_of_0_3_0_goes_on(name, stored):
    strategy, start = maybe_load_checkpoint(make.strategy(name), stored / f"{name}.pkl")
    stream = make.stream()
    strategy.train(stream[start])
    found = {key.split("/")[0]: value for key, value in strategy.eval(stream).items()}
    assert start == 2 and found["RobustAcc_Margin_Stream"] > 0.5
    assert "RobustForgetting_Margin_Stream" in found
    assert {"MART", "MemoryPlugin"} < {type(part).__name__ for part in in_use(strategy).parts}


SEEDED_TABA = """
import pickle, random, torch, toy
from avalanche.training import DER, Naive
from avalanche_robust import PGD, TRADES, TABAPlugin
weights = []
for kind, objective in [(Naive, None), (Naive, TRADES()), (DER, None)]:
    torch.manual_seed(0), random.seed(0)
    plugin = TABAPlugin(PGD(0.05, 2), 24, objective=objective, fast=False)
    weights.append(toy.weights(toy.trained(plugin, kind=kind).model).tolist())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    done = subprocess.run(
        ["git", "archive", RELEASE_COMMIT], cwd=RELEASED.parents[1], capture_output=True
    )
    if done.returncode:
        pytest.skip("this checkout lacks the history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.slow
def test_taba_trains_the_weights_of_0_3_0_bit_for_bit(release):
    script = SEEDED_TABA + "pickle.dump(weights, open('weights', 'wb'))"
    environment = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{release / 'tests'}"}
    subprocess.run([sys.executable, "-c", script], cwd=release, env=environment, check=True)
    exec(SEEDED_TABA, today := {})
    assert today["weights"] == pickle.loads((release / "weights").read_bytes())


def test_the_examples_of_0_3_0_still_run(release, tiny_net, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--data", "digits", "--epochs", "1", "--preset", "demo"])
    runpy.run_path(str(release / "examples" / "cifar100_taba.py"))
    assert "Stage 5, 10 classes" in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    make.save_data()
    for method in ("ablations.py:constant_rate", "compare_baselines.py:replay_trades"):
        config = make.config(f"{release}/examples/{method}", model="small-cnn", epochs=1)
        assert run(config, method[:3], progress=False)["finished"]
