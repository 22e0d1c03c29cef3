"""A hash of the code that a function reaches, in its own file and in the user's others.

Comments, layout, docstrings and definitions that it never names do not count. Neither do
installed packages, whose versions a run records.
"""

import ast
import copy
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
ANY_NAME = {"globals", "eval", "exec", "import_module"}  # code with these may reach anything
INSTALLED = [
    Path(str(folder)).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[2],
    )
]


class Reach:
    """Follows names from statement to statement, through the user's files that are imported.

    A name counts in every file that has been met. That errs on the safe side, and needs no scopes.
    """

    def __init__(self, path: Path, source: str | bytes) -> None:
        self.path = path
        self.files = {path: _parsed(source, path)}

    def digest(self, start: ast.AST, *more: str) -> str:
        reached: dict[str, None] = {}
        names: set[str] = set()
        waiting = [(start, self.path)]
        while waiting:
            for node, path in waiting:
                reached[ast.unparse(node)] = None
                for inner in ast.walk(node):
                    names |= _named(inner)
                    for file in self._imported(inner, path) if isinstance(inner, IMPORTS) else ():
                        if file not in self.files:
                            self.files[file] = _parsed(file.read_bytes(), file)
            waiting = [
                (statement, path)
                for path, tree in self.files.items()
                for statement in _statements(tree)
                if _matters(statement, names) and ast.unparse(statement) not in reached
            ]
        return hashlib.sha256("\n".join([*sorted(reached), *more]).encode()).hexdigest()[:12]

    def _imported(self, node: Any, path: Path) -> Iterator[Path]:
        """Each file of the user's that an import reads."""
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            folders = (
                [str(path.parents[level - 1])] if level else [*sys.path, str(self.path.parent)]
            )
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                if (spec := PathFinder.find_spec(part, folders)) is None:
                    break
                if spec.origin is not None:
                    file = Path(spec.origin).resolve()
                    if file.suffix != ".py" or any(map(file.is_relative_to, INSTALLED)):
                        break
                    yield file
                folders = [str(Path(folder, part)) for folder in folders]


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """Those that run on import, with one import for each name."""
    for statement in tree.body:
        if isinstance(statement, IMPORTS):
            for alias in statement.names:
                (single := copy.copy(statement)).names = [alias]
                yield single
        elif not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)):
            yield statement


def _matters(statement: ast.stmt, names: set[str]) -> bool:
    """Whether it binds one of the names, or may change anything at all."""
    if names & ANY_NAME:
        return True
    if isinstance(statement, DEFINITIONS):
        return statement.name in names
    if isinstance(statement, IMPORTS):
        (alias,) = statement.names
        return alias.name == "*" or (alias.asname or alias.name.partition(".")[0]) in names
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if all(isinstance(target, ast.Name) for target in targets):
            return any(ast.unparse(target) in names for target in targets)
    return True


def _named(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, ast.Attribute):
        return {node.attr} - {"eval"}  # a model's is harmless
    if isinstance(node, ast.alias):
        return {node.name}
    return {str(node.value)} if isinstance(node, ast.Constant) and _is_a_name(node.value) else set()


def _is_a_name(value: object) -> bool:
    """As `getattr` takes one."""
    return isinstance(value, str) and value.isidentifier() and value not in ANY_NAME


def _parsed(source: str | bytes, path: Path) -> ast.Module:
    tree = ast.parse(source, str(path))
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree
