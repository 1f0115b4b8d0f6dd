"""Following a chain of facts. It is like RULER's variable tracking (Hsieh et al., 2024), in other words."""

from evalkit.task.draws import Draws
from evalkit.task.needles import NeedleTask, Puzzle

_VARIABLE = r"(?a:\b[A-Z]{3,}\b)"


class Chain(NeedleTask):
    name = "chain"
    instruction = "The text below sets variables, some to the values of others. Follow them."
    max_new_tokens = 48

    def puzzle(self, draws: Draws) -> Puzzle:
        names, value = tuple(draws.letters() for _ in range(4)), draws.number()
        needles = tuple(f"Set {name} to {source}." for name, source in zip(names, [value, *names], strict=False))
        others = tuple(f"Set {draws.letters()} to {draws.number()}." for _ in range(2))
        question = f"Which four variables end up with the value {value}?"
        return Puzzle(needles, question, f"The four variables with the value {value} are", names, _VARIABLE, others)
