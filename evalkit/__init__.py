"""How well a language model predicts text, and how much context it can really use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evalkit.errors import EvalkitError

if TYPE_CHECKING:
    from evalkit.api import compare, curve, needle, needle_prompt, plan, score, task_prompt, tasks, token_losses
    from evalkit.diagnosis.show import show
    from evalkit.integrations.lm_eval_run import lm_eval
    from evalkit.methods.evictions import Eviction
    from evalkit.methods.interface import Method, Target
    from evalkit.methods.live import extend, self_extend
    from evalkit.methods.position_rule import PositionRule, Region
    from evalkit.results import load, plot, table
    from evalkit.suite.leaderboard import leaderboard
    from evalkit.task.draws import Draws
    from evalkit.task.interface import Cell, ReadyTask, Sample, Task
    from evalkit.task.needles import NeedleTask, Puzzle
    from evalkit.training import concepts, train

__version__ = "0.4.0"
__all__ = ["EvalkitError", "compare", "concepts", "curve", "leaderboard", "needle", "needle_prompt", "plan", "score"]
__all__ += ["extend", "lm_eval", "load", "self_extend", "table", "task_prompt", "tasks", "token_losses", "train"]
__all__ += ["Cell", "Draws", "Method", "NeedleTask", "Puzzle", "ReadyTask", "Sample", "Target", "Task"]
__all__ += ["Eviction", "PositionRule", "Region", "plot", "show"]

# Imported on first use: torch and transformers take seconds, and a stored record needs neither.
_HOMES = {
    "api": ("compare", "curve", "needle", "needle_prompt", "plan", "score", "task_prompt", "tasks", "token_losses"),
    "integrations.lm_eval_run": ("lm_eval",),
    "methods.interface": ("Method", "Target"),
    "methods.live": ("extend", "self_extend"),
    "methods.position_rule": ("PositionRule", "Region"),
    "methods.evictions": ("Eviction",),
    "diagnosis.show": ("show",),
    "results": ("load", "plot", "table"),
    "suite.leaderboard": ("leaderboard",),
    "task.draws": ("Draws",),
    "task.interface": ("Cell", "ReadyTask", "Sample", "Task"),
    "task.needles": ("NeedleTask", "Puzzle"),
    "training": ("concepts", "train"),
}


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"evalkit.{home}"), name)
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
