"""How data, threats and methods are named: `taba(mixed_rows=8)`, `mine.py:ours(gamma=0.1)`."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

LONGEST_FOLDER_NAME = 100
OTHER_THREAT = "@"  # in margin@l2=0.5: a figure under another threat than its run's


@dataclass(frozen=True)
class Call:
    target: str  # a built-in name, or FILE.py:FUNCTION
    arguments: dict[str, Any]
    function: Callable[..., Any] | None = None

    @classmethod
    def of(cls, spec: str) -> Call:
        if isinstance(spec, Labelled):
            return spec.call
        match = re.fullmatch(r"\s*((?:.*?\.py:)?[^(]*?)\s*(\(.*)?", spec, re.DOTALL)
        assert match is not None
        try:
            call: Any = ast.parse(f"f{match[2] or '()'}", mode="eval").body
            if call.args or not isinstance(call.func, ast.Name):
                raise ValueError
            arguments = {word.arg + "": _literal(word.value) for word in call.keywords}
        except SyntaxError, ValueError, TypeError, AttributeError, ZeroDivisionError:
            raise ValueError(
                f"Cannot read the arguments of {spec!r}. Give each a name and a literal value, "
                "with text in quotes, as in taba(mixed_rows=8, lam_range=(0.3, 0.7))."
            ) from None
        return cls(match[1], arguments)

    @property
    def name(self) -> str:
        return self.target.rpartition(":")[2]


class Labelled(str):
    """A method's label in tables, which carries the method itself."""

    call: Call


def labelled(method: str | Callable[..., Any], label: str | None = None) -> str:
    """A method as a `Config` holds it."""
    if isinstance(method, str):
        call, shown = Call.of(method), method
    else:
        arguments: dict[str, Any] = {}
        while isinstance(method, partial) and not method.args:
            arguments = method.keywords | arguments
            method = method.func
        call = Call(getattr(method, "__name__", type(method).__name__), arguments, method)
        listed = ", ".join(f"{name}={_text(value)}" for name, value in arguments.items())
        shown = f"{call.name}({listed})" if listed else call.name
    if label is None and call.function is None:
        return shown
    text = Labelled(label or shown)
    text.call = call
    return text


class Benchmark(str):
    """The name of an Avalanche benchmark, which carries it. Copies and pickles are plain text."""

    streams: Any

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return str, (str(self),)


def source(data: Any) -> str:
    """Data as a `Protocol` holds them."""
    if isinstance(data, str):
        return data
    if not hasattr(data, "streams"):
        return os.fspath(data)
    name = Benchmark("benchmark")
    name.streams = data.streams
    return name


def threat_name(norm: str, eps: float) -> str:
    levels = eps * 255
    radius = f"{levels:.0f}/255" if eps and abs(levels - round(levels)) < 1e-3 else f"{eps:.4g}"
    return f"{ {'linf': 'Linf', 'l2': 'L2'}.get(norm, norm) } {radius}"


def run_folder(comparison: Path, method: str, seed: int) -> Path:
    return comparison / _folder_name(method) / f"seed-{seed}"


def _folder_name(spec: str) -> str:
    call = Call.of(spec)
    if isinstance(spec, Labelled):
        text = str(spec)
    else:
        text = ",".join([call.name, *(f"{k}={v}" for k, v in sorted(call.arguments.items()))])
    name = re.sub(r"[^\w+=,.-]+", "_", text.rstrip(")")).strip(".") or "method"
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return name if len(name) <= LONGEST_FOLDER_NAME else f"{name[:LONGEST_FOLDER_NAME]}-{digest}"


def as_data(value: Any) -> Any:
    """`value` as JSON holds it, with any object as text."""
    return json.loads(json.dumps(value, default=_text))


def _text(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", getattr(value, "__qualname__", None) or repr(value))


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # as in eps=4/255
        return ast.literal_eval(node.left) / ast.literal_eval(node.right)
    return ast.literal_eval(node)
