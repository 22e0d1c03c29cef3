"""The order of imports, and the parts of Avalanche that the bridge relies on."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from avalanche.training import MER, Naive

from avalanche_robust.bridge.loop import WRAPPED

PACKAGE = Path(__file__).parents[1] / "avalanche_robust"
LAYERS = ["files", "pickler", "checks", "attacks", "fast", "method", "bridge", "plugins", "metrics"]
LAYERS += ["checkpoints", "experiments"]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    names = [name for file in files for name in imports(file)]
    ours = {name[1] for name in names if name[0] == "avalanche_robust" and name[1:]}
    assert files and ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    if LAYERS.index(layer) < LAYERS.index("bridge"):
        assert "avalanche" not in {name[0] for name in names}


def test_every_module_has_a_layer():
    found = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert found == {*LAYERS, "moved"}


def test_avalanche_has_every_method_that_is_wrapped():
    around = ["training_epoch", "_after_training_epoch", "_after_training_exp"]
    for name in [*WRAPPED, *around, "_unpack_minibatch"]:
        assert callable(getattr(MER if name == "_inner_updates" else Naive, name))


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from avalanche_robust import PGD, MarginAttack", "avalanche"),
        ("from avalanche_robust.experiments import write_report", "torch"),
        ("from avalanche_robust.experiments.cli import preset; preset().config('taba')", "torch"),
    ],
)
def test_a_door_loads_only_what_it_needs(code, unwanted):
    check = f"import sys; {code}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
