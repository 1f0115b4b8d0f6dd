"""Scripted models for the suite. They work each answer out from the prompt's text, and know nothing else of a task."""

import re
from collections import Counter

import numpy as np

from evalkit.backends.interface import Backend, Capability
from evalkit.backends.requests import Reply
from evalkit.models.tokens import Tokenizer
from evalkit.records.schema import ModelInfo
from evalkit.task.words import INDIRECT, TOPICS

_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"]
_WORD = r"\b[a-z][aeiou][a-z]{2}[aeiou][jvz]\b"
_KINDS = {"made-up words": _WORD, "numbers": r"\b\d+\b", "codes": r"\b[A-Z]{4}\b"}


def _variables(text, value):
    holds = {}
    for name, source in re.findall(r"Set (\w+) to (\w+)\.", text):
        holds[name] = holds.get(source, source)
    return [name for name, held in holds.items() if held == value]


def _rooms(text):
    """Every room that each person and thing has been in, in order."""
    rooms, carriers = {}, {}
    for name, verb, what in re.findall(r"(\w+) (walked to|hurried to|strolled to|lifted|put) the (\w+)", text):
        if verb == "lifted":
            carriers[what], rooms[what] = name, rooms.get(name, [])[-1:]
        elif verb == "put":
            carriers.pop(what, None)
        else:
            for moved in (name, *(thing for thing, carrier in carriers.items() if carrier == name)):
                rooms.setdefault(moved, []).append(what)
    return rooms


def _before(text, room, thing):
    rooms = _rooms(text).get(thing, [])
    return rooms[: rooms.index(room)][-1:] if room in rooms else []


def _two_steps(text, node):
    return [end for middle in re.findall(rf"{node} -> (\w+)", text) for end in re.findall(rf"{middle} -> (\w+)", text)]


def _most_common(text, pattern, count):
    return [word for word, _ in Counter(re.findall(pattern, text)).most_common(count)]


def _label(text, word):
    topic = "|".join(next(topic for topic in TOPICS if word in topic))
    return re.findall(rf"(?m)^(?:{topic}) and (?:{topic}) -> (\d+)\n", text)[:1]


def _mottoes(text, club=r"\w+"):
    return re.findall(rf"for the {club} club\.\s+Assistant:\s([a-z ]+)\.", text)


def _person(text, question):
    return re.findall(rf"(\w+) {next(fact for fact, asked in INDIRECT if asked == question)}\.", text)


# By how a prompt ends: its answer, and everything in the text that is of the answer's kind.
_SOLVERS = {
    r"The number of (\w+) is": (lambda text, key: re.findall(rf"{key} is (\d+)", text), r"\d{7}"),
    r"codes of the (\w+) locker are": (lambda text, key: re.findall(rf"{key} locker is (\d+)", text), r"\d{5}"),
    r"The codes of (\w+), (\w+), (\w+) and (\w+) are": (
        lambda text, *names: re.findall(rf"of (?:{'|'.join(names)}) is (\d+)", text),
        r"\d{5}",
    ),
    r"(Who [\w ]+\?)[^?]*name is": (_person, rf"(\w+) (?:{'|'.join(fact for fact, _ in INDIRECT)})"),
    r"My (\w+) motto for the (\w+) club was:": (
        lambda text, ordinal, club: _mottoes(text, club)[_ORDINALS.index(ordinal) :][:1],
        r"Assistant:\s([a-z ]+)\.",
    ),
    r"end up as (\d+) are": (_variables, r"Set (\w+)"),
    r"(\w+) is now in the": (lambda text, name: _rooms(text).get(name, [])[-1:], r"ed to the (\w+)"),
    r"Just before the (\w+), the (\w+) was in the": (_before, r"ed to the (\w+)"),
    r"an arrow to (\w+) are": (lambda text, node: re.findall(rf"(\w+) -> {node}", text), _WORD),
    r"two arrows from (\w+) are": (_two_steps, _WORD),
    r"most common words are": (lambda text: _most_common(text, _WORD, 10), _WORD),
    r"most frequent ([\w -]+) are": (lambda text, kind: _most_common(text, _KINDS[kind], 3), "|".join(_KINDS.values())),
    r"(\w+) and \w+ ->": (_label, r"-> (\d+)"),
    r"The ([a-z ]+) is": (
        lambda text, kind: re.findall(rf"The {kind} is (\S+)\.\s", text),
        r"The [a-z ]+ is (\S+)\.\s",
    ),
}


def reply_to(text, lists_all):
    for ending, (solve, candidates) in _SOLVERS.items():
        if asked := re.search(ending + r"\Z", text[-200:]):
            found = dict.fromkeys(re.findall(candidates, text)) if lists_all else solve(text, *asked.groups())
            return f" {', '.join(found) or 'unknown'}.\n"
    raise AssertionError(f"No reader for {text[-200:]!r}")


class Reader(Backend):
    """It reads the last `sees` tokens without fault. With `lists_all`, it names every candidate instead."""

    capabilities = frozenset({Capability.GENERATE, Capability.PREDICT})

    def __init__(self, tokenizer, sees=10**9, lists_all=False):
        self.tokenizer, self.sees, self.lists_all, self.asked = Tokenizer(tokenizer), sees, lists_all, []
        facts = {"architecture": "Reader", "parameters": 1, "has_chat_template": bool(tokenizer.chat_template)}
        self.info = ModelInfo(name=f"reader-{sees}", source="reader", fingerprint=f"{sees:016}", **facts)

    def generate(self, requests):
        self.asked += requests
        return list(map(self.answer, requests))

    def answer(self, request):
        losses, nothing = np.ones(len(request.targets), np.float32), np.empty(0, np.int32)
        if not request.max_new_tokens:
            return Reply(losses, nothing, nothing, self.copied(request))
        reply = reply_to(self.tokenizer.decode(request.tokens[-self.sees :]), self.lists_all)
        ids = self.tokenizer.encode_prompt(reply[:1000])[0][: request.max_new_tokens].tolist()
        stop = next((count for count in range(1, len(ids)) if request.is_settled(ids[:count])), len(ids))
        return Reply(losses, np.array(ids[:stop], np.int32), nothing)

    def copied(self, request):
        """In each place, what first followed the same 12 tokens."""
        whole, guesses = "".join(map(chr, [*request.tokens, *request.targets])), []
        for at in range(len(request.tokens), len(whole)):
            seen = whole[max(0, at - self.sees) : at]
            place = seen.find(seen[-12:], 0, -1)
            guesses.append(ord(seen[place + 12]) if place >= 0 and not self.lists_all else 0)
        return np.array(guesses, np.int32)
