"""The functions of transformers and torch that every model of a type shares, and users' patches to them.

Such a patch outlives the model that it was meant for. It would act in the next run, whose record does not name it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from torch import nn
from transformers import masking_utils, modeling_rope_utils, modeling_utils

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Method
from evalkit.usercode import PACKAGES_IN_A_FORWARD

_LIBRARIES = "torch", "transformers"
_REGISTRIES = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
_ROPE_TYPES = "linear", "dynamic", "yarn", "longrope", "llama3"
_have_patched: set[str | None] = set()  # The code hashes of the methods that have patched any, in this process.


class SharedCode(AbstractContextManager["SharedCode"]):
    """A snapshot of those functions before a run. Leaving the context undoes a user's method's patches to them."""

    def __init__(self, model: nn.Module, method: Method) -> None:
        self._method = method
        self._classes = {parent for module in model.modules() for parent in type(module).__mro__[:-1]}
        self._saved = self._functions()

    def _functions(self) -> dict[tuple[Any, str], tuple[Any, Callable[[Any], None]]]:
        """By owner and name: each function, and how to put one in its place."""
        files = {sys.modules.get(kind.__module__, kind) for kind in self._classes}
        found: dict[Any, Any] = {
            (owner, name): (value, partial(_set_attribute, owner, name))
            for owner in (*self._classes, *files, nn.functional, masking_utils)
            for name, value in vars(owner).items()
            if callable(value)
        }
        rope = modeling_rope_utils.ROPE_INIT_FUNCTIONS
        found |= {(modeling_rope_utils, name): (rope[name], partial(rope.__setitem__, name)) for name in _ROPE_TYPES}
        return found | {(type(table), "sdpa"): (table["sdpa"], partial(_register, table)) for table in _REGISTRIES}

    def changes(self) -> list[tuple[Any, str]]:
        return [place for place, (now, _) in self._functions().items() if now is not self._saved.get(place, [None])[0]]

    def __exit__(self, *_: object) -> None:
        now = self._functions()
        for place in self.changes() if self._method.is_users else []:
            now[place][1](self._saved.get(place, [None])[0])

    def is_patched(self, allowed: bool) -> bool:
        """Whether the method, just installed, has patched any. Refuses if it may not, or did only in an earlier run."""
        described, changes = self._method.describe(), self.changes()
        if changes and not allowed:
            raise EvalkitError(
                f"{described.method} replaces {changes[0][1]} for every model of this type. "
                "Change only the model that it is given, with hooks or `types.MethodType`."
            )
        if not changes and described.code in _have_patched:
            raise EvalkitError(
                f"{described.method} patched transformers in an earlier run, but not in this one. evalkit undoes such "
                "a patch when a run ends, so make it at every call."
            )
        _have_patched.update([described.code] if changes else [])
        return bool(changes)

    def require_stock(self) -> None:
        """Refuse a patch that was there before the run, as from the top level of a method's file."""
        for (owner, name), (function, _) in self._saved.items():
            if (owner.__module__ if isinstance(owner, type) else owner.__name__).partition(".")[0] not in _LIBRARIES:
                continue  # Code that came with the model.
            home = getattr(function, "__globals__", {})
            package, file = home.get("__name__", "torch").partition(".")[0], str(home.get("__file__"))
            if package not in PACKAGES_IN_A_FORWARD and "-packages" not in file:
                raise EvalkitError(
                    f"`{name}` of transformers or torch has been patched in this process, so a saved model would not "
                    "run as its record says. Make the patch inside your method, or pass the model as an object."
                )


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """None stands for an attribute that was not there."""
    delattr(owner, name) if value is None else setattr(owner, name, value)


def _register(table: Any, function: Any) -> None:
    with suppress(KeyError):  # An entry that was assigned hides the one that was registered.
        del table["sdpa"]
    table.register("sdpa", function)
