"""A method as data: a function, its arguments and its revision."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from avalanche_robust.experiments.methods.catalogue import METHODS, revision
from avalanche_robust.experiments.methods.setup import Setup
from avalanche_robust.experiments.protocol.config import METHOD_OPTIONS, Config, with_defaults
from avalanche_robust.experiments.protocol.names import Call, as_data
from avalanche_robust.experiments.user_code.loading import UserFunction, look_up


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]

    def record(self) -> dict[str, Any]:
        """All that tells it from another method. A user's own has its code for a revision."""
        is_own = isinstance(self.function, UserFunction)
        return {
            "name": self.name,
            "arguments": as_data(self.arguments),
            "revision": self.function.digest if is_own else revision(self.name),  # type: ignore[attr-defined]
        }

    def options_of_the_run(self) -> dict[str, Any]:
        """The arguments, such as `lr`, that stand for an option of the run."""
        own = self._signature().parameters
        return {k: v for k, v in self.arguments.items() if k in METHOD_OPTIONS and k not in own}

    def configured(self, config: Config, classes: int) -> Config:
        """The run's options as this method has them."""
        return replace(config, **with_defaults(self.options_of_the_run(), config)).resolved(
            0, classes
        )

    def build(self, setup: Setup) -> Any:
        options = self.options_of_the_run()
        own = {name: value for name, value in self.arguments.items() if name not in options}
        bound = self._signature().bind(None, **own)
        bound.apply_defaults()
        strategy = self.function(setup.with_options(**options), **own)
        named = dict(list(bound.arguments.items())[1 : len(bound.args)])
        setup.used.update(
            {k: v for k, v in (bound.kwargs | named).items() if k != "attack_steps" or v}
        )
        return strategy

    def check(self, config: Config, classes: int) -> None:
        """Refuse bad arguments now. A user's function is not run here, since it may do anything."""
        try:
            options = self.options_of_the_run()
            self._signature().bind(None, **{k: 0 for k in self.arguments if k not in options})
            setup = Setup(config, nn.Flatten(), (1, 16, 16), classes, torch.device("cpu"))
            setup.with_options(**options)
            if not isinstance(self.function, UserFunction):
                with torch.random.fork_rng([]):
                    self.build(setup)
        except TypeError as error:
            raise ValueError(f"The arguments of {config.method} do not fit: {error}") from None

    def _signature(self) -> inspect.Signature:
        is_own = isinstance(self.function, UserFunction)
        function = self.function.load() if is_own else self.function  # type: ignore[attr-defined]
        return inspect.signature(function, annotation_format=Format.STRING)


def find_method(spec: str) -> Method:
    """`NAME`, `FILE.py:FUNCTION`, either with `(literal arguments)`, or a function's own label."""
    call = Call.of(spec)
    if call.function is not None:
        return Method(call.name, UserFunction.of(call.function), call.arguments)
    return Method(call.name, look_up(call.target, METHODS, "method"), call.arguments)


def built_in(spec: str, arguments: dict[str, Any]) -> Method:
    call = Call.of(spec)
    return Method(call.name, look_up(call.target, METHODS, "method"), call.arguments | arguments)
