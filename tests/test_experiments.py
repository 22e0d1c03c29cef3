"""The harness, through the command line and from Python."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from avalanche_robust import MarginAttack, robust_accuracy
from avalanche_robust.experiments import compare, evaluate, load_model, preset, run
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.data import load_data
from avalanche_robust.experiments.methods import METHODS
from avalanche_robust.experiments.methods.boundary_exemplars import BoundaryExemplarBuffer
from avalanche_robust.experiments.models import MODELS
from avalanche_robust.experiments.protocol.benchmark import augmentation, stage_classes
from avalanche_robust.experiments.protocol.preparation import held_out
from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.plugins.buffer import HerdingBuffer

import toy
from audit import adversarial

USER_FILE = """
import os
from avalanche.training import Naive
from torch import nn

class Tiny(nn.Sequential):
    pass

def tiny(shape):
    return Tiny(nn.Conv2d(shape[0], 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())

def mine(setup):
    return setup.strategy(Naive, setup.taba(mixed_rows=2))

def raises(setup):
    raise RuntimeError("on purpose")

def dies(setup):
    os._exit(1)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "mine.py").write_text(USER_FILE)
    return folder


@pytest.fixture(scope="module")
def protocol(files):
    return toy.protocol(files, model=f"{files}/mine.py:tiny")


def figures(results):
    return [{k: v for k, v in stage.items() if k != "train_seconds"} for stage in results["stages"]]


def read(folder):
    return json.loads((folder / "results.json").read_text())


def last_weights(folder, protocol):
    return toy.weights(load_model(folder, model=protocol.model))


@pytest.fixture(scope="module")
def unbroken(protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
        run(protocol.config("taba", 0), folder, progress=False)
    return folder


def slow_if_combined(method):
    is_quick = "+" not in method or method.startswith(("replay", "icarl"))
    return pytest.param(method, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("method", list(map(slow_if_combined, METHODS)))
def test_every_method_learns(method, protocol, tmp_path):
    results = run(
        replace(protocol, epochs=6, mem_size=36, augment="none").config(method, 0), tmp_path
    )
    assert results == read(tmp_path) and results["finished"]
    seen = [stage["classes_seen"] for stage in results["stages"]]
    assert seen == ([6] if method == "joint" else [2, 4, 6])
    assert all(stage["by_experience"]["clean"][-1] > 0.3 for stage in results["stages"])
    if method.removesuffix("+at") not in ("naive", "ewc", "lwf") and not method.startswith("agem"):
        assert results["stages"][-1]["clean"] > 0.5  # the last stage's classes alone give a third
    assert all(stage["robust"]["pgd"] <= stage["clean"] for stage in results["stages"])
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.parametrize("name", ["small-cnn", "resnet8"])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 8, 8), (1, 28, 20), (3, 4, 4)])
def test_the_nets_train_on_one_row_of_any_shape(name, shape):
    features = MODELS[name](shape)(torch.rand(1, *shape))
    assert features.shape == (1, {"small-cnn": 512, "resnet8": 1280}[name])


def test_laptop_nudges_photographs_and_never_flips_digits():
    def steps(data):
        config = preset("laptop", data).config("best", 0).resolved(50_000)
        return [getattr(step, "padding", "flip") for step in augmentation(config, (3, 32, 32))]

    assert (steps("cifar100"), steps("svhn"), steps("digits")) == ([2, "flip"], [4], [])


@pytest.mark.slow
def test_best_beats_taba_on_digits(tmp_path):
    def last(method):
        config = preset(epochs=4, attacks=("margin",)).config(method, 0)
        return run(config, tmp_path / method, progress=False)["stages"][-1]["robust"]["margin"]

    assert last("best") > last("taba")


def test_the_command_writes_results_and_a_table(files, tmp_path, capsys):
    options = f"--data {files}/toy.npz --method rcl --stages 2 --epochs 1 --eps 4/255 --seed 3"
    main(["run", *options.split(), "--mem-size", "12", "--out", str(tmp_path)])
    results = read(tmp_path)
    config, last = results["config"], results["stages"][-1]
    assert (config["preset"], config["eps"], config["seed"], config["lr"]) == (
        "cpu",
        4 / 255,
        3,
        0.05,
    )
    assert results["format"] == 2 and results["train_seconds"] > 0
    assert results["environment"]["versions"]["torch"] in torch.__version__
    assert last["worst_case"] <= min(last["robust"]["pgd"], last["robust"]["margin"])
    assert f"{100 * last['robust']['margin']:.1f}" in capsys.readouterr().out.splitlines()[-2]

    model, (x, y) = load_model(tmp_path), toy.digits(6, skip=100)
    assert robust_accuracy(model, [(x, y)], MarginAttack(4 / 255)) == last["robust"]["margin"]
    main(["report", str(tmp_path)])
    assert "rcl" in capsys.readouterr().out and (tmp_path / "report" / "index.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --data missing.npz", "no data set, file or folder 'missing.npz'"),
        ("run --method tabba", "no method 'tabba'"),
        ("run --method missing.py:f", "missing.py, which is no file"),
        ("run --preset huge", "no preset 'huge'"),
        ("run --stages 10", "10 classes cannot fill 10 stages"),
        ("run --device cuda:99", "cuda:99"),
        ("run --eps 8", "eps=8/255"),
        ("run --epochs 0", "epochs is 0"),
        ("run --method replay+at --lr 1e30 --epochs 1", "diverged"),
        ("run --method naive --lr 1e30 --epochs 1", "diverged"),
        ("compare --methods taba nope", "no method 'nope'"),
        ("evaluate nowhere", "no results.json"),
        ("report nowhere", "nowhere"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code and message in f"{stop.value} {capsys.readouterr().err}"
    assert not list(tmp_path.rglob("results.json"))


def test_setting_2_and_class_orders():
    def sizes(seed):
        return [len(s) for s in stage_classes(preset("cpu", setting=2).config("taba", seed), 100)]

    drawn = [sizes(seed) for seed in range(30)]
    assert all(sum(s) == 100 and len(s) == 5 and 5 <= min(s) <= max(s) <= 45 for s in drawn)
    assert len({tuple(s) for s in drawn}) == 30 and sizes(3) == drawn[3]
    shuffled = stage_classes(preset("cpu", class_order=1, stages=3).config("taba", 0), 10)
    flat = [label for stage in shuffled for label in stage]
    assert [len(s) for s in shuffled] == [4, 3, 3] and flat != sorted(flat) == list(range(10))


def test_a_shuffled_order_is_measured_in_the_datas_labels(protocol, tmp_path):
    results = run(replace(protocol, class_order=1).config("joint", 0), tmp_path, progress=False)
    model, (x, y) = load_model(tmp_path, model=protocol.model), toy.digits(6, skip=100)
    correct = model(x).argmax(1) == y
    assert results["stages"][0]["classes"] != list(range(6)) == model.classes
    assert results["stages"][0]["clean"] == pytest.approx(correct.float().mean().item())


def test_a_holdout_comes_from_the_training_images_alone(protocol):
    data = load_data(protocol.data)
    split = held_out(data, 0.25)
    train, test, whole = (
        {tuple(image.flatten().tolist()) for image in x}
        for x in (split.x_train, split.x_test, data.x_train)
    )
    assert train | test == whole and not train & test
    assert split.y_test.bincount().tolist() == [3] * 6


def test_boundary_exemplars_alternate_with_herded_ones():
    stream = toy.benchmark(stages=1).train_stream
    strategy = toy.trained(adversarial(), stream=stream, train_epochs=8, lr=0.2)
    samples = toy.benchmark().train_stream[0].dataset
    samples = samples.subset([i for i, y in enumerate(samples.targets) if y == 0])

    def blank_some(model, x, y):
        return torch.cat([toy.digits()[0][16:19], x[3:]])  # ones in the place of three zeros

    order = BoundaryExemplarBuffer(8, blank_some).priorities(strategy, samples, 6)
    herded = HerdingBuffer(8).priorities(strategy, samples, 6)
    assert len(set(order)) == 6 and {0, 1, 2} <= set(order) <= {0, 1, 2, *herded}
    assert order[0] == herded[0] and order[1] < 3


class Stop(BaseException):
    pass


def test_a_stop_at_any_write_loses_nothing(protocol, unbroken, tmp_path, monkeypatch):
    """Each start gets one write further than the last before it dies in mid-write."""
    synced, allowed = [], 0

    def dying_sync(descriptor):
        synced.append(descriptor)
        if len(synced) > allowed:
            os.ftruncate(descriptor, 3)
            raise Stop

    monkeypatch.setattr(os, "fsync", dying_sync)
    for allowed in [0, 1, 2, 3, 4, 5, 6, 7]:  # noqa: B007
        synced.clear()
        try:
            run(protocol.config("taba", 0), tmp_path, progress=False)
        except Stop:
            continue
    assert figures(read(tmp_path)) == figures(read(unbroken))
    assert torch.equal(last_weights(tmp_path, protocol), last_weights(unbroken, protocol))


@pytest.mark.slow
def test_a_killed_process_is_refused_while_it_lives_and_resumed_after(protocol, unbroken, tmp_path):
    config = protocol.config("taba", 0)
    script = f"""
import pickle, time
from avalanche_robust.experiments import run
from avalanche_robust.experiments.training import stage
def slow(job, data):
    time.sleep(600 * job.index)
    return stage.train_stage(job, data)
run(pickle.loads({pickle.dumps(config)!r}), {str(tmp_path)!r}, progress=False, train=slow)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            while not (tmp_path / "results.json").exists():
                assert process.poll() is None
                time.sleep(0.1)
            with pytest.raises(ValueError, match="in use by a live run"):
                run(config, tmp_path)
        finally:
            process.kill()
    assert not read(tmp_path)["finished"]

    stranger = shutil.copytree(tmp_path, tmp_path / "stranger")
    planted = b"0" * 32 + pickle.dumps(MakesFile(tmp_path / "ran"))
    (stranger / "stage-1.checkpoint").write_bytes(planted)
    with pytest.raises(ValueError, match="written by someone else"):
        run(config, stranger)
    assert not (tmp_path / "ran").exists()

    assert figures(run(config, tmp_path, progress=False)) == figures(read(unbroken))
    assert torch.equal(last_weights(tmp_path, protocol), last_weights(unbroken, protocol))


def test_another_configuration_is_refused_with_the_difference(protocol, unbroken):
    before = read(unbroken)
    with pytest.raises(
        ValueError, match="epochs is 2 there and 3 here; seed is 0 there and 1 here"
    ):
        run(replace(protocol, epochs=3).config("taba", 1), unbroken)
    assert run(protocol.config("taba", 0), unbroken) == before == read(unbroken)


class MakesFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_evaluate_adds_figures_and_keeps_the_rest(protocol, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = read(folder)["stages"]
    for samples, counted in [(12, 12), (6, 12), (36, 36)]:
        stages = evaluate(folder, ["margin"], samples=samples, model=protocol.model)["stages"]
        assert stages[-1]["samples"] == {
            "clean": 36,
            "pgd": 36,
            "margin": counted,
            "worst_case": counted,
        }
    assert stages == read(folder)["stages"] and stages[:2] == before[:2]
    assert (
        stages[-1]["robust"]["pgd"] == before[-1]["robust"]["pgd"] >= stages[-1]["robust"]["margin"]
    )
    stage = evaluate(folder, ["autoattack"], samples=6, model=protocol.model)["stages"][-1]
    assert (
        stage["samples"]["autoattack"] == 6 and stage["worst_case"] <= stage["robust"]["autoattack"]
    )
    with pytest.raises(ValueError, match="does not hold the data"):
        evaluate(folder, ["margin"], data="digits", model=protocol.model)


@pytest.mark.parametrize(("part", "key"), [("config", "eps"), ("data", "fingerprint")])
def test_evaluate_names_what_damaged_results_lack(part, key, protocol, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    results = read(folder)
    del results[part][key]
    (folder / "results.json").write_text(json.dumps(results))
    with pytest.raises(ValueError, match=f"lacks.*{key}"):
        evaluate(folder, ["margin"], model=protocol.model)


def test_a_strangers_folder_runs_no_code(protocol, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(ValueError, match="never chooses what code runs"):
        evaluate(folder, ["margin"])
    torch.save({"features": MakesFile(tmp_path / "ran")}, RunFolder(folder).weights_file(3))
    with pytest.raises(ValueError, match="more than weights"):
        evaluate(folder, ["margin"], model=protocol.model)
    assert not (tmp_path / "ran").exists()


def test_one_failed_run_loses_no_other(protocol, files, unbroken, tmp_path):
    methods = [f"{files}/mine.py:{name}" for name in ("raises", "dies", "mine")] + ["taba"]
    failures = compare(protocol, methods, [0], tmp_path, workers=2)
    assert {folder.parent.name: str(error)[:16] for folder, error in failures.items()} == {
        "raises": "on purpose",
        "dies": "Its process died",
    }
    assert read(tmp_path / "mine" / "seed-0")["finished"]
    assert figures(read(tmp_path / "taba" / "seed-0")) == figures(read(unbroken))


STALLING = """
import os, pathlib, time
import ray
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive

class Stall(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        note = pathlib.Path({note!r})
        if strategy.clock.train_exp_counter == 1 and not note.exists():
            note.with_suffix(".new").write_text(ray.get_runtime_context().get_node_id())
            note.with_suffix(".new").rename(note)
            time.sleep(600)

def stalling(setup):
    return setup.strategy(Naive, setup.taba(), Stall(), model=setup.model(nearest_mean=True))
"""


@pytest.mark.slow
def test_a_ray_cluster_that_loses_a_node_ends_with_the_same_figures(
    protocol, unbroken, tmp_path, monkeypatch
):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every node on loopback
    from ray.cluster_utils import Cluster

    note = tmp_path / "stalled-on"
    (tmp_path / "stall.py").write_text(STALLING.format(note=str(note)))
    node = {"num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
    with ThreadPoolExecutor(1) as thread:
        try:
            nodes = {n.node_id: n for n in (cluster.add_node(num_cpus=1, **node) for _ in range(2))}
            methods, out = [f"{tmp_path}/stall.py:stalling", "taba"], tmp_path / "out"
            done = thread.submit(compare, protocol, methods, [0], out, ray_address=cluster.address)
            while not (note.exists() or done.done()):
                time.sleep(0.1)
            assert not done.done(), done.result()
            cluster.remove_node(nodes[note.read_text()], allow_graceful=False)
            assert done.result(timeout=300) == {}
        finally:
            cluster.shutdown()
    for name in ("stalling", "taba"):
        assert figures(read(out / name / "seed-0")) == figures(read(unbroken))
