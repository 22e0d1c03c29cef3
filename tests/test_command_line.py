"""The commands, on folders and files as users have them."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from avalanche_robust.experiments import load_data, preset, run, write_report
from avalanche_robust.experiments.cli import main

import toy


@pytest.fixture
def finished(tiny_net, tmp_path):
    run(toy.protocol(tmp_path).config("rcl"), tmp_path / "runs" / "b", progress=False)
    return tmp_path / "runs" / "b"


def test_a_sampled_figure_estimates_the_whole_test_sets(tmp_path):
    """Two large classes look alike, so half of them are wrong; three small ones are easy."""
    noise, greys = np.random.default_rng(0), np.array([40, 40, 110, 170, 230])
    y, y_test = np.arange(200) % 5, np.repeat(np.arange(5), [300, 300, 20, 20, 20])
    x, x_test = (
        (greys[labels, None, None] + noise.integers(0, 20, (len(labels), 8, 8))).astype("uint8")
        for labels in (y, y_test)
    )
    np.savez(tmp_path / "uneven.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    options = {"stages": 1, "epochs": 5, "eps": 0.0, "attacks": ("margin",), "eval_samples": 110}
    config = preset("cpu", str(tmp_path / "uneven.npz"), augment="none", **options).config("joint")
    (stage,) = run(config, tmp_path / "run")["stages"]
    assert stage["samples"]["margin"] == 110 and stage["clean"] < 0.6
    assert stage["robust"]["margin"] == pytest.approx(stage["clean"], abs=0.07)


def test_the_default_memory_keeps_every_class():
    config = preset("cpu", "mine.npz").config("taba")
    assert [config.resolved(images, 40).mem_size for images in (400, 4000)] == [40, 160]


def test_tildes_and_commas(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    toy.protocol(tmp_path)
    options = "--data=~/toy.npz --out=~/out --stages 2 --epochs 1 --mem-size 12 --workers 1"
    main(["compare", *options.split(), "--seeds", "0,2", "--methods=joint", "--attacks=pgd,margin"])
    assert sorted(p.name for p in (tmp_path / "out" / "joint").iterdir()) == ["seed-0", "seed-2"]
    main(["report", "~/out"])
    main(["evaluate", "~/out", "--attacks", "pgd"])
    assert not (tmp_path / "~").exists() and "±" in capsys.readouterr().out


def test_report_follows_links_once_and_replaces_its_files_whole(finished, tmp_path, monkeypatch):
    (paper := tmp_path / "paper").mkdir()
    for name, target in {"rcl": finished, "again": finished, "loop": paper, "up": tmp_path}.items():
        (paper / name).symlink_to(target)
    assert "rcl" in (table := write_report(paper)) and "Not counted" not in table
    before = {file: file.read_bytes() for file in (paper / "report").iterdir()}
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.fstat(-1))
    with pytest.raises(OSError):
        write_report(paper)
    assert {file: file.read_bytes() for file in (paper / "report").iterdir()} == before


def test_nobody_elses_files_are_overwritten(finished, tmp_path):
    (tmp_path / "stage-2.pt").write_text("mine")
    with pytest.raises(ValueError, match=r"would overwrite its stage-2\.pt"):
        run(toy.protocol(tmp_path).config("rcl"), tmp_path)
    (finished / "report").mkdir()
    (finished / "report" / "tables.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"tables\.tex would be lost"):
        write_report(finished)
    assert (tmp_path / "stage-2.pt").read_text() == "mine"


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b"text"])
def test_evaluate_names_a_damaged_run_and_goes_on(content, finished):
    broken = shutil.copytree(finished, finished.with_name("a"))
    (broken / "stage-3.marks.npz").write_bytes(content)
    with pytest.raises(SystemExit, match=r"a/stage-3\.marks\.npz is missing or damaged"):
        main(["evaluate", str(finished.parent), "--attacks", "margin"])
    assert "margin" in json.loads((finished / "results.json").read_text())["stages"][-1]["robust"]


def test_an_unusable_key_folder_fails_before_training(tmp_path, monkeypatch):
    protocol = toy.protocol(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", protocol.data)
    with pytest.raises(ValueError, match="XDG_STATE_HOME"):
        run(
            protocol.config("rcl"), tmp_path / "out", train=lambda job, data: pytest.fail("trained")
        )


def image_folder(root, pixels):
    for part in ("train/a", "train/b", "test/a", "test/b"):
        (root / part).mkdir(parents=True)
        Image.fromarray(pixels).save(root / part / "0.png")


def test_a_loop_of_links_loads_each_image_once(tmp_path):
    image_folder(tmp_path, np.full((8, 8), 200, "uint8"))
    links = {
        "train/a/self": "train/a",
        "train/a/up": ".",
        "train/b/a": "train/a",
        "train/c": "train",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert load_data(str(tmp_path)).y_train.tolist() == [0, 1]


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_scans_that_leave_their_files_bits_unused_are_refused(bits, tmp_path):
    image_folder(tmp_path, np.linspace(0, 2**bits - 1, 64).astype("uint16").reshape(8, 8))
    with pytest.raises(ValueError, match="fewer bits"):
        load_data(str(tmp_path))
