"""Methods that change how a model reads a long context. To add one, subclass `Method` and list it here.

Importing this needs no torch, so that a stored record comes at once: each method imports it when it is installed.
"""

from collections.abc import Sequence

from evalkit.methods.function import method_from_function
from evalkit.methods.interface import Method, NoMethod
from evalkit.methods.rope_scaling import DynamicNtk, Linear, Ntk, Yarn
from evalkit.methods.self_extend import SelfExtend
from evalkit.plugins import choose
from evalkit.records.schema import Extension

METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (NoMethod, SelfExtend, Linear, Ntk, DynamicNtk, Yarn)}


def parse_methods(given: Sequence[object]) -> list[Method]:
    """The values of `--extend`."""
    distinct = [value for index, value in enumerate(given) if value not in given[:index]]
    return [choose(value, "--extend", Method, METHODS, method_from_function) for value in distinct]  # type: ignore[type-abstract]


def recorded_method(extension: Extension) -> Method | None:
    """The built-in method that a record names. None for a user's, or one of a later evalkit."""
    kind = None if extension.is_custom else METHODS.get(extension.method)
    return kind.model_construct(**dict(extension)) if kind else None
