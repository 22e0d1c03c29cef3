"""Methods and models from a user's own file, named as FILE.py:FUNCTION."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class UserFunction:
    """It holds the file's text, so it also runs on a machine that lacks the file."""

    path: Path
    source: bytes
    name: str

    @classmethod
    def read(cls, spec: str) -> "UserFunction":
        file, _, name = spec.rpartition(":")
        if not Path(file).is_file():
            raise FileNotFoundError(f"{spec!r} names a function in {file}, which is no file.")
        function = cls(Path(file).resolve(), Path(file).read_bytes(), name)
        function.load()
        return function

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()[:12]

    def load(self) -> Callable[..., Any]:
        # A name that is the same in every process lets checkpoints refer to the file's classes.
        module_name = f"avalanche_robust_user_{self.digest}"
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
        function = getattr(sys.modules[module_name], self.name, None)
        if not callable(function):
            raise ValueError(f"{self.path} has no function {self.name!r}.")
        return function

    def __call__(self, *arguments: Any) -> Any:
        return self.load()(*arguments)


def look_up(spec: str, built_in: dict[str, Any], kind: str) -> Callable[..., Any]:
    if spec in built_in:
        return built_in[spec]
    if ".py:" in spec:
        return UserFunction.read(spec)
    names = ", ".join(name for name in built_in if "+" not in name)
    raise ValueError(f"There is no {kind} {spec!r}. Choose from {names}; or give FILE.py:FUNCTION.")
