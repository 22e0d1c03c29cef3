"""The manual's lessons run as they are written, and its reference is complete."""

import re
import runpy
import shlex
from pathlib import Path

import avalanche_robust
from avalanche_robust import experiments
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.protocol.config import PRESETS
from avalanche_robust.experiments.store.results import find_results, read_results

DOCS = Path(__file__).parents[1] / "docs"


def script(page, path):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    path.write_text("\n".join(blocks))
    return str(path)


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(script("tutorial.md", tmp_path / "tutorial.py"))
    assert names["after"] > names["before"] + 0.05
    assert names["robust_accuracy_of"](names["resumed"]) > 0.5


def test_writing_your_own_method(tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "demo", PRESETS["demo"] | {"stages": 2, "attacks": ("pgd",)})
    monkeypatch.chdir(tmp_path)
    runpy.run_path(script("own-method.md", tmp_path / "mine.py"), run_name="__main__")
    (command,) = re.findall(r"    avalanche-robust (.*)", (DOCS / "own-method.md").read_text())
    main(shlex.split(command))
    figures = {
        folder: sorted(read_results(f)["stages"][-1]["clean"] for f in find_results(folder))
        for folder in (tmp_path / "runs").iterdir()
    }
    from_python, from_the_shell = figures.values()
    assert from_python == from_the_shell and len(from_python) == 2 and from_python[0] > 0.3


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"::: avalanche_robust\.(\S+)", (DOCS / "reference.md").read_text()))
    public = {*avalanche_robust.__all__, *(f"experiments.{name}" for name in experiments.__all__)}
    assert listed == public - {"experiments.MODELS"}
