"""Methods that change how a model reads a long context. To add one, subclass `Method` or `Cache` and list it here.

Importing this needs no torch, so that a stored record comes at once: each method imports it when it is installed.
"""

from evalkit.methods.caches import Q4, Q8, Cache, FullCache, Kivi
from evalkit.methods.evictions import KeyDiff, KeyNorm, Random, Recent, SnapKv, Tova, eviction_from_function
from evalkit.methods.function import method_from_function
from evalkit.methods.interface import Method, NoMethod
from evalkit.methods.rope_scaling import DynamicNtk, Linear, Llama3, Ntk, Yarn
from evalkit.methods.rules import DualChunk, LeakyRerope, LmInfinite, Rerope, Streaming, String, Window
from evalkit.methods.self_extend import SelfExtend
from evalkit.plugins import choose
from evalkit.records.schema import Extension

RULES: list[type[Method]] = [SelfExtend, Window, Streaming, LmInfinite, Rerope, LeakyRerope, DualChunk, String]
_METHODS: list[type[Method]] = [NoMethod, *RULES, Linear, Ntk, DynamicNtk, Yarn, Llama3]
METHODS = {kind.name: kind for kind in _METHODS}
_CACHES: list[type[Cache]] = [FullCache, Q8, Q4, Kivi, Random, Recent, KeyNorm, KeyDiff, SnapKv, Tova]
CACHES = {kind.name: kind for kind in _CACHES}


def parse_method(given: object) -> Method:
    return choose(given, "--extend", Method, METHODS, method_from_function)  # type: ignore[type-abstract]


def parse_cache(given: object) -> Cache:
    return choose(given, "--cache", Cache, CACHES, eviction_from_function)


def recorded_method(extension: Extension) -> Method | None:
    """The built-in method that a record names. None for a user's, or one of a later evalkit."""
    kind = None if extension.is_custom else METHODS.get(extension.method)
    return kind.model_construct(**extension.model_dump(exclude_none=True)) if kind else None
