"""How well a language model predicts text, and how much context it can really use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evalkit.errors import EvalkitError

if TYPE_CHECKING:
    from evalkit.api import compare, curve, needle, needle_prompt, score
    from evalkit.extend.self_extend import self_extend
    from evalkit.measures.plan import plan
    from evalkit.suite.leaderboard import leaderboard
    from evalkit.training import concepts, train

__version__ = "0.3.0"
__all__ = [
    "EvalkitError",
    "compare",
    "concepts",
    "curve",
    "leaderboard",
    "needle",
    "needle_prompt",
    "plan",
    "score",
    "self_extend",
    "train",
]

# Imported on first use: torch and transformers take seconds, and a stored record needs neither.
_HOMES = {
    **dict.fromkeys(("compare", "curve", "needle", "needle_prompt", "score"), "evalkit.api"),
    "leaderboard": "evalkit.suite.leaderboard",
    **dict.fromkeys(("concepts", "train"), "evalkit.training"),
    "plan": "evalkit.measures.plan",
    "self_extend": "evalkit.extend.self_extend",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
