"""Pretrained backbones, and a run's life: its logs, its later classes, its export."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models import _builder
from torch import nn

from avalanche_robust import MarginAttack, robust_accuracy
from avalanche_robust.experiments import evaluate, export, extend, load_model, run, write_report
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.store.folder import RunFolder

import toy

pytestmark = pytest.mark.usefixtures("tiny_net")

RESNET = "timm:resnet18.a1_in1k"
TEST_SET = toy.digits(6, skip=100)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the download, and counts how often it is asked."""
    asked = []

    def load_pretrained(model, *arguments, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(7)
            asked.append(
                {
                    k: nn.init.normal_(v, std=0.05)
                    for k, v in model.state_dict().items()
                    if v.ndim > 1
                }
            )

    monkeypatch.setattr(_builder, "load_pretrained", load_pretrained)
    return asked


@pytest.mark.parametrize("method", ["simplecil", pytest.param("best", marks=pytest.mark.slow)])
def test_a_frozen_backbone_stays_as_it_came_and_is_saved_once(method, hub, tmp_path):
    protocol = toy.protocol(tmp_path, model=RESNET, input_size=32, freeze=True, epochs=1)
    results = run(protocol.config(method), out := tmp_path / "run", progress=False)
    model = load_model(out)
    net = model.feature_extractor[-1]
    assert len(hub) == 1 and results["config"]["lr"] == 0.05
    assert all(torch.equal(net.state_dict()[name], value) for name, value in hub[0].items())
    assert net.bn1.running_mean.eq(0).all() and net.bn1.num_batches_tracked == 0
    assert max((out / f"stage-{n}.pt").stat().st_size for n in (1, 2, 3)) < 50_000
    assert (model(TEST_SET[0]).argmax(1) == TEST_SET[1]).double().mean() == results["stages"][2][
        "clean"
    ]


def test_eps_stays_on_the_datas_pixels_as_a_backbone_is_fine_tuned(hub, tmp_path):
    options = {"input_size": 32, "stages": 2, "epochs": 4, "attacks": ("margin",), "eps": 0.01}
    protocol = toy.protocol(tmp_path, model="timm:test_resnet.r160_in1k", **options)
    results = run(protocol.config("best"), tmp_path / "run")
    model = load_model(tmp_path / "run")
    assert results["config"]["lr"] < 0.05 and model.feature_extractor[-1].bn1.running_mean.any()
    assert (
        robust_accuracy(model, [TEST_SET], MarginAttack(0.01))
        == results["stages"][1]["robust"]["margin"]
    )
    assert not (tmp_path / "run" / "frozen.pt").exists()


def test_a_transformer_is_built_for_the_input_size(hub, tmp_path):
    model = "timm:test_vit.r160_in1k"
    run(
        toy.protocol(tmp_path, model=model, input_size=32, epochs=1).config("rcl"), tmp_path / "run"
    )
    assert load_model(tmp_path / "run").feature_extractor[-1].patch_embed.img_size == (32, 32)


def test_the_real_resnet_if_it_is_at_hand(tmp_path, monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("timm's resnet18.a1_in1k has not been downloaded")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = toy.protocol(tmp_path, model=RESNET, input_size=64).config("simplecil")
    assert run(config, tmp_path / "run")["stages"][-1]["clean"] > 0.5
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    assert torch.equal(load_model(tmp_path / "run").feature_extractor[-1].conv1.weight, theirs)


def test_a_run_says_where_it_trains_and_for_how_long_and_logs_its_figures(
    tmp_path, capsys, monkeypatch
):
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, *entry: logged.append(entry) or log(run, *entry)
    )
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    config = toy.protocol(tmp_path, device="cpu").config("rcl")
    stages = run(config, tmp_path / "run", log=["tensorboard", "wandb"])["stages"]
    wandb.teardown()
    output = capsys.readouterr().out
    assert "rcl, seed 0: on cpu" in output and "training will take about" in output
    expected = [(number, pytest.approx(s["robust"]["pgd"])) for number, s in enumerate(stages, 1)]
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("robust/pgd")] == expected
    assert [(step, figures["robust/pgd"]) for figures, step in logged] == expected


def save_new_classes(file, tested):
    (x, y), (x_test, y_test) = toy.digits(12, classes=8), toy.digits(6, skip=100, classes=8)
    new, kept = y >= 6, torch.isin(y_test, torch.tensor(tested))
    np.savez(file, x_train=x[new], y_train=y[new], x_test=x_test[kept], y_test=y_test[kept])
    return x_test, y_test


@pytest.mark.parametrize(
    "method",
    [
        "best",
        "taba",
        "flair(head='cosine')",
        "icarl+at",
        "der",
        "daml",
        "simplecil",
        "best(mem_codec='webp')",
    ],
)
def test_a_finished_run_learns_new_classes_without_its_data(method, tmp_path):
    protocol = toy.protocol(tmp_path, epochs=6, mem_size=32, augment="none", class_order=2)
    before = run(protocol.config(method), tmp_path / "old", progress=False)["stages"][-1]["clean"]
    (tmp_path / "toy.npz").unlink()
    x, y = save_new_classes(tmp_path / "new.npz", range(8))
    results = extend(tmp_path / "old", tmp_path / "new.npz", tmp_path / "new")
    (stage,), right = results["stages"], load_model(tmp_path / "new")(x).argmax(1) == y
    assert stage["classes_seen"] == 8 and stage["clean"] == right.double().mean()
    assert stage["inherited"]["clean"] == right[y < 6].double().mean() > before - 0.3
    assert right[y >= 6].double().mean() > 0.3
    assert evaluate(tmp_path / "new", ["pgd"])["stages"] == results["stages"]


def test_an_extension_starts_from_the_saved_model_and_says_what_it_cannot_measure(tmp_path, capsys):
    run(toy.protocol(tmp_path).config("simplecil"), old := tmp_path / "old", progress=False)
    x, _ = save_new_classes(tmp_path / "new.npz", [6, 7])
    main(f"extend {old} --data {tmp_path}/new.npz --stages 2 --out {tmp_path}/new".split())
    assert "say nothing of forgetting" in capsys.readouterr().out
    assert "new classes only" in write_report(tmp_path / "new")
    torch.testing.assert_close(load_model(tmp_path / "new")(x)[:, :6], load_model(old)(x))
    with pytest.raises(ValueError, match="has learnt classes named '0'"):
        extend(old, tmp_path / "toy.npz", tmp_path / "again")


@pytest.mark.parametrize("method", ["taba", pytest.param("best", marks=pytest.mark.slow)])
def test_an_export_needs_only_torch(method, tmp_path):
    run(
        toy.protocol(tmp_path, class_order=1).config(method),
        folder := tmp_path / "run",
        progress=False,
    )
    main(["export", str(folder)])
    x, model = TEST_SET[0], load_model(folder)
    torch.save((x, model(x).detach()), tmp_path / "expected.pt")
    script = """
import sys, torch
model, (x, logits) = torch.export.load("run/model.pt2").module(), torch.load("expected.pt")
for rows in (1, 5, 36):
    torch.testing.assert_close(model(x[:rows]), logits[:rows], atol=1e-4, rtol=1e-4)
assert "avalanche_robust" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    exported, attack = torch.export.load(folder / "model.pt2").module(), MarginAttack(0.05)
    assert robust_accuracy(exported, [TEST_SET], attack) == robust_accuracy(
        model, [TEST_SET], attack
    )
    with pytest.raises(FileExistsError):
        export(folder)
    assert RunFolder(folder).results()["finished"]
