"""The field's protocols, through the command line and from Python."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from avalanche.benchmarks import ni_benchmark
from PIL import Image
from torchvision import transforms

from avalanche_robust import MarginAttack, robust_accuracy
from avalanche_robust.experiments import compare, evaluate, load_model, preset, run, write_report
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.methods import METHODS
from avalanche_robust.experiments.models import MODELS
from avalanche_robust.experiments.protocol.benchmark import stage_classes
from avalanche_robust.experiments.protocol.preparation import prepared
from avalanche_robust.experiments.store.folder import RunFolder

import toy

pytestmark = pytest.mark.usefixtures("tiny_net")

PLAIN = [name for name in METHODS if "+" not in name]
NEED_A_MEMORY = (
    "boundary-exemplar",
    "raer",
    "daml",
    "replay",
    "gdumb",
    "agem",
    "der",
    "er_ace",
    "icarl",
)
TEST_SET = toy.digits(6, skip=100)


@pytest.fixture
def finish(tmp_path):
    def finish(method, **changes):
        options = {"epochs": 4, "augment": "none"} | changes
        config = toy.protocol(tmp_path, **options).config(method)
        return run(config, tmp_path / "run", progress=False)

    return finish


@pytest.fixture
def command(tmp_path):
    def command(options, data="toy.npz"):
        toy.protocol(tmp_path)
        main(f"run --data {tmp_path / data} --out {tmp_path / 'run'} --epochs 1 {options}".split())
        return json.loads((tmp_path / "run" / "results.json").read_text())

    return command


def test_b50_in_icarls_order():
    stages = stage_classes(
        preset("cpu", stages=6, first_stage=50, class_order=1993).config("best"), 100
    )
    assert list(map(len, stages)) == [50, 10, 10, 10, 10, 10]
    assert stages[0][:10] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]


@pytest.mark.parametrize("order", ["5 0 3 1 2 4", "5,0,3,1,2,4"])
def test_an_order_as_a_list_and_logits_in_the_datas_order(order, command, tmp_path):
    results = command(f"--class-order {order} --first-stage 4 --stages 3 --method best --epochs 6")
    assert [stage["classes"] for stage in results["stages"]] == [[5, 0, 3, 1], [2], [4]]
    x, y = TEST_SET
    assert (load_model(tmp_path / "run")(x).argmax(1) == y).double().mean() == results["stages"][2][
        "clean"
    ]
    assert load_model(tmp_path / "run", stage=1)(x)[0].isinf().tolist() == [0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--class-order 0 1 2", "each of the 6 classes once"),
        ("--first-stage 5 --stages 3", "must leave one for each"),
        ("--mem-size 9 --mem-per-class 2", "pass one"),
        ("--method der --mem-codec webp", "cannot compress"),
        ("--method raer --mem-size 0", "no meaning without a memory"),
        ("--method taba --mem-size 3", "cannot hold one of each"),
        ("--domains stored", "stores no domains"),
        ("--domains rotated --class-order 1", "stages of their own"),
        ("--model timm:nothing", "timm has no model"),
    ],
)
def test_options_that_do_not_fit_fail_before_training(options, message, command, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command(options)
    assert not (tmp_path / "run" / "results.json").exists()


@pytest.mark.parametrize(
    "method",
    [
        "taba",
        "best",
        "flair",
        "daml",
        "boundary-exemplar",
        "replay",
        "der",
        "er_ace",
        "icarl",
        "gdumb+at",
    ],
)
def test_a_memory_for_each_class(method, tmp_path):
    sizes = []

    def watching(job, data):
        from avalanche_robust.bridge import pickling, traits
        from avalanche_robust.experiments.protocol.benchmark import sources
        from avalanche_robust.experiments.training.stage import train_stage

        if job.checkpoint:
            strategy = pickling.loads(job.checkpoint, list(sources(data)), torch.device("cpu"))
            sizes.append(sum(map(len, traits.stored_samples(strategy))))
        return train_stage(job, data)

    config = toy.protocol(tmp_path, mem_size=None, mem_per_class=4, epochs=1).config(method)
    run(config, tmp_path / "run", progress=False, train=watching)
    held = Counter(RunFolder(tmp_path / "run").memory()["y"].tolist())
    assert sizes == [8, 16] and held == dict.fromkeys(range(6), 4)


@pytest.mark.parametrize("method", PLAIN)
def test_no_memory_at_all(method, finish, tmp_path):
    if method in NEED_A_MEMORY:
        with pytest.raises(ValueError, match="no meaning without a memory"):
            finish(method, mem_size=0)
        return
    assert finish(method, mem_size=0)["stages"][-1]["by_experience"]["clean"][-1] > 0.15
    assert len(RunFolder(tmp_path / "run").memory()["y"]) == 0


@pytest.mark.parametrize("method", ["taba", "best", "replay+at", "der", "icarl", "raer", "joint"])
@pytest.mark.parametrize("head", ["linear", "cosine", "nearest-mean"])
def test_any_head(method, head, finish, tmp_path):
    results = finish(method, head=head, mem_size=36)
    saved = RunFolder(tmp_path / "run").weights(1)["head"]
    assert set(saved) == {"linear": {"weight", "bias"}, "cosine": {"weight", "sigma"}}.get(
        head, {"means"}
    )
    assert results["stages"][-1]["clean"] > 0.35


def test_class_means_of_the_bare_pixels(finish, monkeypatch):
    monkeypatch.setitem(MODELS, "small-cnn", lambda shape: torch.nn.Flatten())
    assert finish("taba")["stages"][-1]["clean"] > 0.6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--objective trades", {"objective": "TRADES(beta=6.0)"}),
        ("--objective mart --method best", {"objective": "MART(beta=6.0)"}),
        ("--optimizer adamw", {"optimizer": "AdamW", "lr": 1e-3, "weight_decay": 0.05}),
        ("--optimizer adamw --lr 0.01 --method flair", {"optimizer": "AdamW", "lr": 0.01}),
    ],
)
def test_objectives_and_optimizers(options, expected, command):
    assert command(f"{options} --stages 2")["method"]["options"].items() >= expected.items()


def test_l2_trains_and_measures_and_evaluate_takes_another_threat(command, tmp_path):
    results = command("--norm l2 --method best --stages 2 --epochs 8 --augment none --batch-size 8")
    assert results["config"]["eps"] == 0.5 and "norm='l2'" in results["method"]["options"]["attack"]
    main(
        [
            "evaluate",
            str(tmp_path / "run"),
            "--attacks",
            "margin",
            "--norm",
            "linf",
            "--eps",
            "51/255",
        ]
    )
    last = evaluate(tmp_path / "run", ["margin"], eps=1.0)["stages"][-1]
    attacks = {
        "": MarginAttack(0.5, "l2"),
        "@l2=1": MarginAttack(1, "l2"),
        "@linf=0.2": MarginAttack(0.2),
    }
    for suffix, attack in attacks.items():
        assert last["robust"]["margin" + suffix] == robust_accuracy(
            load_model(tmp_path / "run"), [TEST_SET], attack
        )
    assert last["worst_case"] == results["stages"][-1]["worst_case"] > last["robust"]["margin@l2=1"]
    assert "Margin, Linf 51/255" in write_report(tmp_path / "run")


def test_a_row_says_if_it_trained_under_another_threat_or_with_a_compressed_memory(
    finish, tmp_path
):
    finish("rcl(norm='l2')", mem_codec="webp")
    assert "rcl(norm='l2') (mem_codec=webp, trained under L2 0.5)" in write_report(tmp_path / "run")
    for name in ("tables.csv", "tables.md", "tables.tex", "index.html"):
        assert "webp" in (tmp_path / "run" / "report" / name).read_text()


@pytest.mark.parametrize("domains", ["rotated", "permuted"])
def test_domains(domains, finish, tmp_path):
    results = finish("best", domains=domains, stages=2, epochs=8)
    assert [stage["classes"] for stage in results["stages"]] == [list(range(6)), []]
    assert [stage["samples"]["clean"] for stage in results["stages"]] == [18, 36]
    assert min(results["stages"][1]["by_experience"]["clean"]) > 0.4
    data = prepared(toy.protocol(tmp_path, domains=domains, stages=2))
    later, before = data.x_test[data.stage_test == 1], TEST_SET[0][data.stage_test == 1]
    if domains == "rotated":
        torch.testing.assert_close(later, before.rot90(1, (2, 3)))
    else:
        assert torch.equal(*(x.flatten(1).sort().values for x in (later, before)))
    assert "Forgetting" in write_report(tmp_path / "run")


def test_stored_domains(command, tmp_path):
    (x, y), (x_test, y_test) = toy.digits(12), TEST_SET
    d, d_test = (np.array(["day", "night"])[np.arange(len(labels)) % 2] for labels in (y, y_test))
    arrays = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}
    np.savez(tmp_path / "two.npz", d_train=d, d_test=d_test, **arrays)
    stages = command("--domains stored --method replay+at", "two.npz")["stages"]
    assert [stage["samples"]["clean"] for stage in stages] == [18, 36]


BENCHMARKS = {
    "classes": lambda: toy.benchmark(shuffle=True, seed=3),
    "instances": lambda: ni_benchmark(*toy.splits(), 3, seed=0),
    "tasks": lambda: toy.benchmark(task_labels=True, class_ids_from_zero_in_each_exp=True),
}


@pytest.mark.parametrize("kind", BENCHMARKS)
def test_any_avalanche_benchmark(kind, tmp_path):
    benchmark = BENCHMARKS[kind]()
    protocol = preset(data=benchmark, epochs=5, batch_size=8, attack_steps=1, mem_size=24)
    results = run(protocol.config("best"), tmp_path, progress=False)
    last, data = results["stages"][-1], prepared(protocol)
    assert (len(results["stages"]), results["config"]["augment"]) == (3, "none")
    assert last["clean"] > 0.7 and last["samples"]["clean"] == 60
    assert data.x_test.min() == 0 and data.x_test.max() == 1
    logits = load_model(tmp_path)(data.x_test)
    if kind == "classes":
        expected = [sorted(each.classes_in_this_experience) for each in benchmark.train_stream]
        assert [stage["classes"] for stage in results["stages"]] == expected
    if kind == "tasks":
        logits[torch.arange(6) // 2 != data.y_test[:, None] // 2] = -torch.inf
    assert (logits.argmax(1) == data.y_test).double().mean() == last["clean"]
    assert evaluate(tmp_path, ["pgd"], data=benchmark)["stages"] == results["stages"]


def test_compare_takes_a_benchmark_and_never_drops_its_augmentation_in_silence(tmp_path):
    def augmented(*steps):
        return toy.benchmark(train_transform=transforms.Compose([*steps, toy.NORMALIZE]))

    crops = augmented(transforms.RandomCrop(8, padding=1), transforms.RandomHorizontalFlip())
    assert compare(preset(data=crops, epochs=1), ["naive"], [0], tmp_path) == {}
    assert RunFolder(tmp_path / "naive" / "seed-0").results()["config"]["augment"] == "crop-flip"
    with pytest.raises(ValueError, match="Choose augment="):
        compare(preset(data=augmented(transforms.ColorJitter(0.3))), ["naive"], [0], tmp_path)


def test_classes_in_one_folder_need_a_holdout(command, tmp_path):
    for index, (image, label) in enumerate(zip(*toy.digits(10), strict=True)):
        (folder := tmp_path / "images" / f"digit {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).byte().numpy()).save(folder / f"{index}.png")
    with pytest.raises(SystemExit, match="--holdout"):
        command("--stages 2", "images")
    results = command("--stages 2 --holdout 0.2", "images")
    assert (results["data"]["train"], results["data"]["test"]) == (48, 12)
