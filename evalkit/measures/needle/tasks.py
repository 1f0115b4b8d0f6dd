"""The built-in tasks. The last four follow RULER (Hsieh et al., 2024) in kind, not in wording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

from evalkit.measures.needle import haystack

NUMBER = r"\d{3,}(?:\.\d+|,\d{1,2}(?!\d))?"  # Before more digits than two, a comma separates numbers.
# In ASCII's sense of a word, because in Chinese no space stands round one.
_CODE = r"(?a:\b(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z\d]{3,}\b|\b[A-Z]{3,}\b)"
_VARIABLE = r"(?a:\b[A-Z]{3,}\b)"
_LETTERS = "BCDFGHJKLMNPRSTVWXZ"
_LOCKERS = [
    "amber",
    "cedar",
    "coral",
    "falcon",
    "garnet",
    "hazel",
    "indigo",
    "juniper",
    "lotus",
    "marble",
    "otter",
    "pepper",
    "quartz",
    "raven",
]
_SEVERAL = 4


@dataclass(frozen=True)
class Puzzle:
    """One trial, the same at every length and depth."""

    needles: tuple[str, ...]  # The first stands at the cell's depth.
    question: str
    opening: str  # The answer's first words, which the model goes on from.
    answers: tuple[str, ...]
    candidates: str = NUMBER
    distractors: tuple[str, ...] = ()
    given: str = ""  # What a reply may repeat without naming a wrong candidate.

    def placed(self, depth: float) -> list[tuple[float, str]]:
        """Further needles lie evenly between the first and the end; distractors evenly all round."""
        needles = [(depth + (100 - depth) * i / len(self.needles), text) for i, text in enumerate(self.needles)]
        others = [
            ((depth + 100 * i / (len(self.distractors) + 1)) % 100, text) for i, text in enumerate(self.distractors, 1)
        ]
        return sorted(needles + others, key=lambda item: item[0])


class Draws:
    """Seeded values, none of which comes twice or occurs in the haystack."""

    def __init__(self, seed: int, haystack: str) -> None:
        self.random = Random(f"needles {seed}")
        self._haystack = haystack.casefold()
        self._used: set[str] = set()

    def number(self) -> str:
        return self._fresh(lambda: str(self.random.randrange(10_000, 100_000)))

    def letters(self, count: int = 4) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, count)))

    def code(self) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, 3)) + str(self.random.randrange(100, 1000)))

    def _fresh(self, draw: Callable[[], str]) -> str:
        while (value := draw()) in self._used or value.casefold() in self._haystack:
            pass
        self._used.add(value)
        return value


@dataclass(frozen=True)
class Task:
    instruction: str
    puzzle: Callable[[Draws], Puzzle]
    max_new_tokens: int = 24
    haystack: Callable[[int], Iterator[str]] = haystack.village


def _passkey(draws: Draws) -> Puzzle:
    key = draws.number()
    needle = f"The pass key is {key}. Keep it in mind: the pass key is {key}."
    return Puzzle((needle,), "What is the pass key?", "The pass key is", (key,))


def _catalogue(draws: Draws) -> Puzzle:
    code = draws.code()
    needle = f"Special offer: the discount code is {code}. Enter it when you pay."
    return Puzzle((needle,), "What is the discount code?", "The discount code is", (code,), _CODE)


def _lockers(draws: Draws) -> tuple[list[str], list[str], list[str]]:
    names, numbers = draws.random.sample(_LOCKERS, _SEVERAL), [draws.number() for _ in range(_SEVERAL)]
    return (
        names,
        numbers,
        [f"The code of the {name} locker is {n}." for name, n in zip(names, numbers, strict=True)],
    )


def _multi_key(draws: Draws) -> Puzzle:
    names, numbers, needles = _lockers(draws)
    subject = f"code of the {names[0]} locker"
    question, opening = f"What is the {subject}?", f"The {subject} is"
    return Puzzle((needles[0],), question, opening, (numbers[0],), distractors=tuple(needles[1:]))


def _multi_value(draws: Draws) -> Puzzle:
    numbers = tuple(draws.number() for _ in range(_SEVERAL))
    needles = tuple(f"One of the winning tickets is {number}." for number in numbers)
    return Puzzle(needles, "What are the four winning tickets?", "The four winning tickets are", numbers)


def _multi_query(draws: Draws) -> Puzzle:
    names, numbers, needles = _lockers(draws)
    subject = f"codes of the {names[0]} locker and the {names[1]} locker"
    question, opening = f"What are the {subject}?", f"The {subject} are"
    return Puzzle(tuple(needles[:2]), question, opening, tuple(numbers[:2]), distractors=tuple(needles[2:]))


def _chain(draws: Draws) -> Puzzle:
    names, value = [draws.letters() for _ in range(_SEVERAL)], draws.number()
    needles = tuple(f"Set {name} to {source}." for name, source in zip(names, [value, *names], strict=False))
    return Puzzle(
        needles,
        f"Which four variables end up with the value {value}?",
        f"The four variables with the value {value} are",
        tuple(names),
        _VARIABLE,
        distractors=tuple(f"Set {draws.letters()} to {draws.number()}." for _ in range(2)),
    )


TASKS = {
    "passkey": Task("A pass key is hidden in the text below. Find it, because you will be asked for it.", _passkey),
    "catalogue": Task(
        "This is a shop's catalogue. It mentions one discount code.", _catalogue, haystack=haystack.catalogue
    ),
    "multi-key": Task("The text below gives the codes of several lockers. You will be asked for one.", _multi_key),
    "multi-value": Task("The text below names four winning tickets. You will be asked for all.", _multi_value, 64),
    "multi-query": Task(
        "The text below gives the codes of several lockers. You will be asked for two.", _multi_query, 48
    ),
    "chain": Task("The text below sets variables, some to the values of others. Follow them.", _chain, 48),
}
