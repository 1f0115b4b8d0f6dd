"""Finding facts. The three with several needles follow RULER (Hsieh et al., 2024) in kind, not in wording."""

from collections.abc import Iterator

from evalkit.task import haystack
from evalkit.task.draws import Draws
from evalkit.task.needles import NeedleTask, Puzzle

# In ASCII's sense of a word, because in Chinese no space stands round one.
_CODE = r"(?a:\b(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z\d]{3,}\b|\b[A-Z]{3,}\b)"
_LOCKERS = "amber cedar coral falcon garnet hazel indigo juniper lotus marble otter pepper quartz raven"


class Passkey(NeedleTask):
    name = "passkey"
    instruction = "A pass key is hidden in the text below. Find it, because you will be asked for it."

    def puzzle(self, draws: Draws) -> Puzzle:
        key = draws.number()
        needle = f"The pass key is {key}. Keep it in mind: the pass key is {key}."
        return Puzzle((needle,), "What is the pass key?", "The pass key is", (key,))


class Catalogue(NeedleTask):
    name = "catalogue"
    instruction = "This is a shop's catalogue. It mentions one discount code."

    def filler(self, seed: int) -> Iterator[str]:
        return haystack.catalogue(seed)

    def puzzle(self, draws: Draws) -> Puzzle:
        code = draws.code()
        needle = f"Special offer: the discount code is {code}. Enter it when you pay."
        return Puzzle((needle,), "What is the discount code?", "The discount code is", (code,), _CODE)


def _locker_puzzle(draws: Draws, asked: int, subject: str, verb: str) -> Puzzle:
    """Four lockers, of which the first `asked` are asked for. `subject` has a place for each of their names."""
    names, numbers = draws.random.sample(_LOCKERS.split(), 4), tuple(draws.number() for _ in range(4))
    needles = tuple(f"The code of the {name} locker is {number}." for name, number in zip(names, numbers, strict=True))
    subject = subject.format(*names)
    question, opening = f"What {verb} the {subject}?", f"The {subject} {verb}"
    return Puzzle(needles[:asked], question, opening, numbers[:asked], distractors=needles[asked:])


class MultiKey(NeedleTask):
    name = "multi-key"
    instruction = "The text below gives the codes of several lockers. You will be asked for one."

    def puzzle(self, draws: Draws) -> Puzzle:
        return _locker_puzzle(draws, 1, "code of the {} locker", "is")


class MultiQuery(NeedleTask):
    name = "multi-query"
    instruction = "The text below gives the codes of several lockers. You will be asked for two."
    max_new_tokens = 48

    def puzzle(self, draws: Draws) -> Puzzle:
        return _locker_puzzle(draws, 2, "codes of the {} locker and the {} locker", "are")


class MultiValue(NeedleTask):
    name = "multi-value"
    instruction = "The text below names four winning tickets. You will be asked for all."
    max_new_tokens = 64

    def puzzle(self, draws: Draws) -> Puzzle:
        numbers = tuple(draws.number() for _ in range(4))
        needles = tuple(f"One of the winning tickets is {number}." for number in numbers)
        return Puzzle(needles, "What are the four winning tickets?", "The four winning tickets are", numbers)
