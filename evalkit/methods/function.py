"""The shortest way to write a method: `--extend file.py:function`."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import ConfigDict

from evalkit.methods.interface import Method, Target
from evalkit.usercode import python_value


def method_from_function(function: Callable[..., Any]) -> type[Method]:
    """It calls `function(model, ctx, trained_ctx, **settings)`."""

    class FunctionMethod(Method):
        model_config = ConfigDict(extra="allow")
        _ctx: int = 0

        def settings(self) -> dict[str, Any]:
            return {name: python_value(text) for name, text in super().settings().items()}

        def resolve(self, target: Target) -> Self:
            resolved = self.model_copy()
            resolved._ctx = target.ctx
            return resolved

        def install(self, model: Any, trained_ctx: int | None) -> Any:
            return function(model, self._ctx, trained_ctx, **self.settings())

    return FunctionMethod
