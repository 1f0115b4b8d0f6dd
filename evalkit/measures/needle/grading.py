"""Strict matching, which also says when decoding can stop."""

import re
from dataclasses import dataclass

_THINKING = re.compile(r"<think(?:ing)?>.*?(?:</think(?:ing)?>|$)", re.DOTALL | re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?][\"'*)]*\s|\n|[。！？]")  # noqa: RUF001


def whole_words(texts: list[str]) -> str:
    """A pattern for any of these, but not as part of a longer word or number."""
    choices = "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))
    return rf"(?i:(?<![0-9A-Za-z])(?<![0-9][.,])(?:{choices})(?![0-9A-Za-z]|[.,][0-9]))"


@dataclass(frozen=True)
class Grader:
    """Right means: the candidates named, up to the end of the sentence that completes them, are just the answers.

    `candidates` is a pattern for anything that looks like an answer, so listing every one of them fails.
    """

    answers: tuple[str, ...]
    candidates: str

    def verdict(self, reply: str, finished: bool) -> bool | None:
        """None while more text could still change it."""
        reply = _THINKING.sub("", reply)
        missing = {answer.casefold() for answer in self.answers}
        allowed, read_to = set(missing), 0
        for found in re.finditer(self.candidates, reply):
            if self._is_over(reply[: found.start()], read_to, missing):
                break
            if not finished and re.fullmatch(r"[.,]?", reply[found.end() :]) and self._may_grow(found[0]):
                return None
            if found[0].casefold() not in allowed:
                return False
            missing.discard(found[0].casefold())
            read_to = found.end()
        tail = reply.casefold()
        if not finished and any(" " in one and tail.endswith(one[:n]) for one in missing for n in range(2, len(one))):
            return None  # The full stop of "Dr. Okafor" ends no sentence.
        return not missing if finished or self._is_over(reply, read_to, missing) else None

    def _may_grow(self, start: str) -> bool:
        return any(answer.casefold().startswith(start.casefold()) for answer in self.answers)

    def _is_over(self, reply: str, read_to: int, missing: set[str]) -> bool:
        """A sentence's end closes the answer, unless several are wanted and some are still to come."""
        if missing and len(self.answers) > 1:
            return False
        first_word = re.search(r"\w", reply)
        return bool(first_word and _SENTENCE_END.search(reply, max(read_to, first_word.start())))


@dataclass(frozen=True)
class RulerGrader:
    """For RULER's samples. Its own rule looks for each answer anywhere in the reply, in any letter case."""

    answers: tuple[str, ...]
    needs_all: bool

    def score(self, reply: str) -> float:
        found = [answer.lower() in reply.lower() for answer in self.answers]
        return sum(found) / len(found) if self.needs_all else float(any(found))

    def verdict(self, reply: str, finished: bool) -> bool | None:
        """Stricter than `score`: whole words, outside think blocks."""
        reply = _THINKING.sub("", reply)
        settled = reply if finished else re.sub(r"\S*$", "", reply)
        found = [bool(re.search(whole_words([answer]), settled)) for answer in self.answers]
        right = all(found) if self.needs_all else any(found)
        return right if right or finished else None
