"""The graders of other people's tasks, by name. Each gives a whole reply a grade from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from typing import NamedTuple

from evalkit.task.grading import names_whole_words

_QUOTES = "\"'*`\u201c\u201d\u2018\u2019"
_NUMBER = re.compile(r"(?:(?<![\w-])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


class Asked(NamedTuple):
    """What a grader may need besides the reply."""

    references: Sequence[str]
    question: str = ""
    labels: Sequence[str] = ()  # Every answer that the task can have.


def _all(reply: str, asked: Asked) -> float:
    return sum(reference.lower() in reply.lower() for reference in asked.references) / len(asked.references)


def _any(reply: str, asked: Asked) -> float:
    return float(_all(reply, asked) > 0)


def _whole_words(reply: str, asked: Asked) -> float:
    return float(any(names_whole_words(reply, asked.references, finished=True)))


def _plain_words(text: str) -> list[str]:
    """As SQuAD compares answers: in small letters, without ASCII punctuation and without articles."""
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))).split()


def _f1(said: Counter[str], wanted: Counter[str]) -> float:
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())


def _token_f1(reply: str, asked: Asked) -> float:
    return max(_f1(Counter(_plain_words(reply)), Counter(_plain_words(each))) for each in asked.references)


def _set_f1(reply: str, asked: Asked) -> float:
    def plain(item: str) -> str:
        return " ".join(_plain_words(item)) or item.strip(string.punctuation + string.whitespace).lower()

    wanted, items = set(map(plain, asked.references)), set[str]()
    for item in re.split(r"[,;\n]", reply):
        items.update(map(plain, [item] if plain(item) in wanted else re.split(r"\band\b", item)))
    return _f1(Counter(items - {""}), Counter(wanted))


def _exact(reply: str, asked: Asked) -> float:
    def folded(text: str) -> str:
        words = " ".join(text.casefold().split())
        return words.removesuffix(".").strip(_QUOTES).removesuffix(".") or words  # The answer may be such a mark.

    return float(folded(reply.strip().partition("\n")[0]) in map(folded, asked.references))


def _ratio(reply: str, asked: Asked) -> float:
    return max(SequenceMatcher(None, reply, reference).ratio() for reference in asked.references)


def _number(reply: str, asked: Asked) -> float:
    def numbers(text: str) -> list[Decimal]:
        return [Decimal(found.replace(",", "")) for found in _NUMBER.findall(text)]

    said, wanted = numbers(reply), [number for reference in asked.references for number in numbers(reference)[:1]]
    return max(map(said.count, wanted), default=0) / max(1, len(said))


def _choice(reply: str, asked: Asked) -> float:
    # "A" and "I" are words too, so they count only where no word follows that would make them one.
    letter = re.search(r"\b[B-HJ]\b|\b[AI]\b(?! +(?!(?:is|because|since)\b)[a-z]|')", reply)
    return float(letter is not None and letter[0] in map(str.upper, asked.references))


def _babilong(reply: str, asked: Asked) -> float:
    sentence, question = re.split(r"\.|<context>|<example>", reply.lower())[0], asked.question.lower()
    named = {label for label in map(str.lower, asked.labels) if label in sentence and label not in question}
    return float(named == set(asked.references[0].lower().split(",")))


class Rule(NamedTuple):
    grade: Callable[[str, Asked], float]
    takes_aliases: bool = True  # Each reference is a whole answer. Otherwise they are the parts of one.


RULES = {
    "all": Rule(_all, takes_aliases=False),
    "any": Rule(_any),
    "words": Rule(_whole_words),
    "exact": Rule(_exact),
    "f1": Rule(_token_f1),
    "set-f1": Rule(_set_f1, takes_aliases=False),
    "ratio": Rule(_ratio),
    "number": Rule(_number),
    "choice": Rule(_choice),
    "babilong": Rule(_babilong),
}
