import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from avalanche_robust.experiments import MODELS

import toy

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_quickstart_is_the_readmes_snippet():
    snippet = (ROOT / "examples" / "quickstart.py").read_text()
    assert f"```python\n{snippet}```" in (ROOT / "README.md").read_text()


def test_the_quickstart_keeps_old_classes_and_resists_attack():
    strategy = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))["strategy"]
    found = {key.split("/")[0]: v for key, v in strategy.evaluator.get_last_metrics().items()}
    assert found["Top1_Acc_Stream"] > 0.8 and found["RobustAcc_Margin_Stream"] > 0.5


@pytest.mark.parametrize(("options", "floor"), [((), 0), (("--preset", "cpu"), 10)])
def test_the_papers_experiment(run_example, tiny_net, monkeypatch, options, floor):
    monkeypatch.setitem(MODELS, "resnet8", MODELS["small-cnn"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    output = run_example("cifar100_taba.py", "--data", "digits", "--epochs", "1", *options)
    assert ("The laptop preset saves time" in output) == (not options)
    clean, pgd, margin = map(float, re.findall(r"([\d.]+)%", output.splitlines()[-1]))
    assert "Stage 5, 10 classes" in output and clean >= pgd >= margin > floor


@pytest.mark.slow
def test_comparing_baselines(tmp_path):
    (x, y), (x_test, y_test) = toy.digits(8, classes=10), toy.digits(2, skip=100, classes=10)
    np.savez(tmp_path / "few.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    script = ROOT / "examples" / "compare_baselines.py"
    arguments = ["--data", tmp_path / "few.npz", "--epochs", "1", "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(name in done.stdout for name in ("replay+at", "taba", "replay_trades"))
    assert len(list(tmp_path.glob("out/*/seed-0/results.json"))) == 4
