"""How well a language model predicts text, and how much context it can really use."""

from evalkit.errors import EvalkitError

# Lazily, because torch and transformers take seconds, and a stored record needs neither.
lazy from evalkit.api import compare, curve, needle, needle_prompt, plan, score, task_prompt, tasks, token_losses
lazy from evalkit.diagnosis.show import show
lazy from evalkit.integrations.lm_eval_run import lm_eval
lazy from evalkit.methods.evictions import Eviction
lazy from evalkit.methods.interface import Method, Target
lazy from evalkit.methods.live import extend, self_extend
lazy from evalkit.methods.position_rule import PositionRule, Region
lazy from evalkit.results import load, plot, table
lazy from evalkit.suite.leaderboard import leaderboard
lazy from evalkit.task.draws import Draws
lazy from evalkit.task.interface import Cell, ReadyTask, Sample, Task
lazy from evalkit.task.needles import NeedleTask, Puzzle
lazy from evalkit.training import concepts, train

__version__ = "0.4.0"
__all__ = ["EvalkitError", "compare", "concepts", "curve", "leaderboard", "needle", "needle_prompt", "plan", "score"]
__all__ += ["extend", "lm_eval", "load", "self_extend", "table", "task_prompt", "tasks", "token_losses", "train"]
__all__ += ["Cell", "Draws", "Method", "NeedleTask", "Puzzle", "ReadyTask", "Sample", "Target", "Task"]
__all__ += ["Eviction", "PositionRule", "Region", "plot", "show"]
