"""Functions that another Python pickled whole, as it does a lambda or a script's own class.

Their bytecode would crash this one, so each is compiled anew from its module's source.
"""

import inspect
import sys
import tokenize
import types
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import _make_function


class StoredCode(NamedTuple):
    qualname: str
    line: int
    free_variables: tuple[str, ...]


def _stored_code(*fields: Any) -> StoredCode:
    *_, qualname, line, _, _, free_variables, _ = fields  # the arguments of CodeType
    return StoredCode(qualname, line, free_variables)


def _builtin_type(name: str) -> Any:
    return _stored_code if name == "CodeType" else getattr(types, name)


def _recompiled(stored: StoredCode, namespace: dict[str, Any], *rest: Any) -> FunctionType:
    found = [
        code
        for code in _module_code(namespace.get("__name__", ""))
        if (code.co_qualname, code.co_freevars) == (stored.qualname, stored.free_variables)
    ]
    if len(found) > 1:
        found = [code for code in found if code.co_firstlineno == stored.line]
    if len(found) != 1:
        raise ValueError(
            f"Another version of Python wrote this checkpoint, so {stored.qualname} must be "
            f"compiled anew, but today's source has no single match for its line {stored.line}. "
            "Restore that file as it was, or go on under the Python that wrote the checkpoint."
        )
    return _make_function(found[0], namespace, *rest)


def _module_code(name: str) -> Iterator[CodeType]:
    path = getattr(sys.modules.get(name), "__file__", None)
    if path is not None:
        with tokenize.open(path) as file:
            waiting = [compile(file.read(), path, "exec")]
        for code in waiting:
            waiting += filter(inspect.iscode, code.co_consts)
            yield code


STAND_INS = {
    ("cloudpickle.cloudpickle", "_builtin_type"): _builtin_type,
    ("cloudpickle.cloudpickle", "_make_function"): _recompiled,
}
