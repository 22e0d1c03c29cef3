"""Functions from a user's own file, named as FILE.py:FUNCTION, or handed over in Python."""

import ast
import hashlib
import inspect
import io
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from avalanche_robust.experiments.protocol.names import as_data
from avalanche_robust.experiments.user_code.digest import Reach
from avalanche_robust.pickler import Pickler

PREFIX = "avalanche_robust_user_"
_imported_sources: dict[Path, bytes] = {}


@dataclass(frozen=True)
class UserFunction:
    """It holds the file's text or the pickled function, so it also runs on another machine."""

    name: str
    digest: str  # of the code that it reaches
    source: bytes = field(repr=False)
    path: Path | None = None

    @classmethod
    def read(cls, spec: str) -> UserFunction:
        file, _, name = spec.rpartition(":")
        if not (path := Path(file).expanduser().resolve()).is_file():
            raise FileNotFoundError(f"{spec!r} names a function in {file}, which is no file.")
        invalidate_caches()
        reach = Reach(path, source := path.read_bytes())
        function = cls(name, reach.digest(ast.Name(name, ast.Load())), source, path)
        _forget_edited(reach.files.keys() - {path})
        function.load()
        return function

    @classmethod
    def of(cls, function: Callable[..., Any]) -> UserFunction:
        digest = hashlib.sha256(" ".join(_digests(function, [])).encode()).hexdigest()[:12]
        Pickler(pickled := io.BytesIO()).dump(function)
        return cls(getattr(function, "__name__", ""), digest, pickled.getvalue())

    @property
    def file_digest(self) -> str:
        """What format 1 has in place of `digest`."""
        return hashlib.sha256(self.source).hexdigest()[:12]

    def load(self) -> Callable[..., Any]:
        if self.path is None:
            return pickle.loads(self.source)
        # A name that is the same in every process lets checkpoints refer to the file's classes.
        module_name = PREFIX + self.digest
        if module_name not in sys.modules:
            module = sys.modules[module_name] = ModuleType(module_name)
            module.__file__ = str(self.path)
            if str(self.path.parent) not in sys.path:
                sys.path.append(str(self.path.parent))
            try:
                exec(compile(self.source, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[module_name]
                raise
        sys.modules[PREFIX + self.file_digest] = sys.modules[module_name]
        function = getattr(sys.modules[module_name], self.name, None)
        if not callable(function):
            raise ValueError(f"{self.path} has no function {self.name!r}.")
        return function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.load()(*arguments, **options)


def look_up(spec: str, built_in: dict[str, Any], kind: str) -> Callable[..., Any]:
    if spec in built_in:
        return built_in[spec]
    if ".py:" in spec:
        return UserFunction.read(spec)
    names = ", ".join(name for name in built_in if "+" not in name)
    raise ValueError(f"There is no {kind} {spec!r}. Choose from {names}; or give FILE.py:FUNCTION.")


def _forget_edited(files: set[Path]) -> None:
    """Python would go on running the version of an imported file that it read first."""
    sources = {file: file.read_bytes() for file in files}
    if any(_imported_sources.get(file, source) != source for file, source in sources.items()):
        for name, module in list(sys.modules.items()):
            if (file := Path(vars(module).get("__file__") or "")) in files:
                del sys.modules[name]
                Path(cache_from_source(str(file))).unlink(missing_ok=True)
    _imported_sources.update(sources)


def _digests(value: Any, seen: list[Any]) -> Iterator[str]:
    """Of a live function: its source, and whatever its closure, script or notebook gives it."""
    if any(value is other for other in seen):
        return
    seen.append(value)
    if inspect.isfunction(value):
        yield _source_digest(code := value.__code__)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        names = sorted(set(_names_in(code)) & value.__globals__.keys())
        script = [value.__globals__[name] for name in names if value.__module__ == "__main__"]
        members = [*cells, *script, value.__defaults__, value.__kwdefaults__]
    elif inspect.isclass(value):
        is_local = value.__module__ == "__main__" or "<locals>" in value.__qualname__
        members = [v for k, v in vars(value).items() if is_local and k[:2] + k[-2:] != "____"]
        members += [vars(value).get("__init__")] * is_local
        yield value.__qualname__
    elif callable(value) and inspect.isfunction(call := type(value).__call__):
        members = [call, getattr(value, "__dict__", None)]
    else:
        members = []
        yield (
            ""
            if inspect.ismodule(value)
            else str(as_data(repr(value) if _is_odd(value) else value))
        )
    for member in members:
        yield from _digests(member, seen)


def _is_odd(value: Any) -> bool:
    return isinstance(value, dict) and not all(isinstance(key, str) for key in value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _source_digest(code: CodeType) -> str:
    path = Path(code.co_filename).resolve()
    reach = Reach(path, "".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(reach.files[path]):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno:
                return reach.digest(node)
    constants = [c for c in code.co_consts if not inspect.iscode(c)]  # typed at a prompt
    return repr((code.co_code, code.co_names, constants))
