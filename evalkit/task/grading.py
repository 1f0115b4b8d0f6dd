"""Strict matching in any script, which also says when decoding can stop."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

NUMBER = r"\d{3,}(?:\.\d+|,\d{1,2}(?!\d))?"  # Before more digits than two, a comma separates numbers.
_THINKING = re.compile(
    r"<think(?:ing)?>.*?(?:</think(?:ing)?>|$)|\[THINK\].*?(?:\[/THINK\]|$)", re.DOTALL | re.IGNORECASE
)
# After the Latin marks come those of Chinese and Japanese, Devanagari, Arabic and Urdu, Armenian and Ethiopic.
_SENTENCE_END = re.compile(r"[.!?][\"'*)]*\s|\n|[\u3002\u0964\u061f\u06d4\u0589\u1362]|(?<![\x00-\x7f])[!?]")
# Thai and Lao, Myanmar, Khmer, and the East Asian scripts with their punctuation and full-width forms.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
# A letter, digit or accent that would make a longer word. Korean joins its particles to the word before.
_IN_WORD = rf"(?:[^\W_{UNSPACED}\uac00-\ud7af]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"
_TAKES_PREFIXES = "[\u0590-\u06ff]"  # Hebrew and Arabic join "in", "and" and "the" to the word after.
_ABBREVIATION = re.compile(r"[^\W\d]|[b-df-hj-np-tv-xz]{2,4}|prof|rev|gen|capt|sra|mme|mlle", re.IGNORECASE)


def canonical(text: str) -> str:
    """One form for what people take for the same: composed accents, plain widths, and the digits 0 to 9."""
    return re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", text))


def whole_words(texts: list[str]) -> str:
    """A pattern for any of these in canonical text, but not as part of a longer word or number."""
    return f"(?i:{'|'.join(map(_whole, sorted(map(canonical, texts), key=len, reverse=True)))})"


def _whole(text: str) -> str:
    before = f"(?<!{_IN_WORD})" if re.match(_IN_WORD, text) and not re.match(_TAKES_PREFIXES, text) else ""
    after = f"(?!{_IN_WORD})" if re.match(_IN_WORD, text[-1:]) else ""
    # A comma continues a number only before one to three digits. Before more, it separates two numbers.
    if digits := re.match("[0-9]+", text):
        before += r"(?<![0-9][.,])" if len(digits[0]) <= 3 else r"(?<![0-9]\.)"
    if text[-1:].isdigit():
        after += r"(?!\.[0-9]|,[0-9]{1,3}(?![0-9]))"
    return before + r"\s+".join(map(re.escape, text.split())) + after


def _folded(text: str) -> str:
    return " ".join(canonical(text).casefold().split())


def _readable(reply: str, answers: Sequence[str], finished: bool) -> str:
    """Without thoughts, without half a character at its end, and with numbers grouped as in the answers."""
    reply = canonical(_THINKING.sub("", reply if finished else reply.rstrip("\ufffd")))
    for answer in answers:
        if re.fullmatch("[1-9][0-9]{3,17}|[1-9][0-9]{0,2}(,[0-9]{3}){1,5}", answer):
            number = int(answer.replace(",", ""))
            reply = re.sub(rf"(?<![0-9])({number:,}|{number})(?![0-9])", answer, reply)
    return reply


@dataclass(frozen=True)
class Grader:
    """Right means: the candidates named, up to the end of the sentence that completes them, are just the answers.

    `candidates` is a pattern for anything that looks like an answer, so listing every one of them fails.
    `needle` shows which full stops belong to abbreviations. Candidates in `given` are neither right nor wrong: a reply
    may repeat its question.
    """

    answers: tuple[str, ...]
    candidates: str
    needle: str = ""
    given: str = ""

    def verdict(self, reply: str, finished: bool) -> bool | None:
        """None while more text could still change it."""
        reply = _readable(reply, self.answers, finished)
        missing = set(map(_folded, self.answers))
        repeats = re.finditer(self.candidates, canonical(self.given))
        allowed, read_to = missing | {_folded(found[0]) for found in repeats}, 0
        for found in re.finditer(self.candidates, reply):
            if self._is_over(reply, read_to, found.start(), missing):
                break
            if not finished and self._may_grow(reply, found, allowed):
                return None
            if _folded(found[0]) not in allowed:
                return False
            missing.discard(_folded(found[0]))
            read_to = found.end()
        if not finished and any(_ends_inside(reply, answer) for answer in missing):
            return None
        return not missing if finished or self._is_over(reply, read_to, len(reply), missing) else None

    def listed(self, reply: str, finished: bool) -> tuple[int, int, bool]:
        """For partial credit: how many answers it names, how many other candidates, and whether its list is over.

        A list goes on over sentences and lines that name a candidate, until it is full and a full stop or a blank line
        follows. One that is twice as long as the answer is read no further.
        """
        reply, answers = _readable(reply, self.answers, finished), set(map(_folded, self.answers))
        reply = reply + "\n" if finished else re.sub(r"[\w-]*\Z", "", reply)  # The last word may still grow.
        repeats = {_folded(found[0]) for found in re.finditer(self.candidates, canonical(self.given))} - answers
        named, start, idle, is_over = list[str](), 0, 0, False
        for stop in (*(end.end() for end in _SENTENCE_END.finditer(reply)), None):
            part, start = reply[start:stop], stop or 0
            names = [name for found in re.finditer(self.candidates, part) if (name := _folded(found[0])) not in repeats]
            named += names
            is_sentence = bool(stop and re.search(r"[^\W\d]{2}", part))  # A list's number is none.
            idle = 0 if names else idle + is_sentence
            closes = stop and (part.isspace() or (names and re.search(r"[.!?]\W*$", part)))
            is_full = len(set(named)) >= len(answers)
            if is_over := bool(idle >= (1 if named else 3) or (closes and is_full) or len(named) >= 2 * len(answers)):
                break
        kept = set(named[: 2 * len(answers)])
        return len(kept & answers), len(kept - answers), is_over

    @staticmethod
    def _may_grow(reply: str, found: re.Match[str], answers: set[str]) -> bool:
        """Whether a candidate at the reply's end may yet turn out to be an answer, or to be something else."""
        if not re.fullmatch(r"[.,]?", reply[found.end() :]):
            return False
        digits = re.search("[0-9,]*$", reply)
        starts = _folded(found[0]).partition(",")[0], digits[0].replace(",", "") if digits else ""
        return any(start and answer.startswith(start) for start in starts for answer in answers)

    def _is_over(self, reply: str, read_to: int, stop: int, missing: set[str]) -> bool:
        """A sentence's end closes the answer, unless several are wanted and some are still to come."""
        first_word = re.search(r"\w", reply)
        if not first_word or (missing and len(self.answers) > 1):
            return False
        ends = _SENTENCE_END.finditer(reply, max(read_to, first_word.start()), stop)
        return any(not missing or not self._leads_on(reply[: end.start()], end[0], reply[end.end() :]) for end in ends)

    def _leads_on(self, before: str, mark: str, after: str) -> bool:
        """Whether this is no sentence's end, but part of what leads up to the answer: "Dr.", "1." or "It is:"."""
        if mark == "\n":
            return before.rstrip(" \n*").endswith(":")
        if mark != ". ":
            return False
        word = re.search(r"[\w-]*$", before)[0]  # type: ignore[index]
        is_list_item = re.search(r"(^|[\n:])\W*[0-9]{1,2}$", before)
        is_in_needle = word and re.search(rf"\b{re.escape(word)}\. ", canonical(self.needle))
        # A sentence does not start with a small letter; with nothing after the stop, it is too early to say.
        return bool(is_list_item or is_in_needle or _ABBREVIATION.fullmatch(word) or not after or after[0].islower())


def _ends_inside(reply: str, answer: str) -> bool:
    """The full stop of "Dr. Okafor" ends no sentence."""
    tail = _folded(reply)
    return " " in answer and any(tail.endswith(answer[:length].rstrip()) for length in range(2, len(answer)))


def names_whole_words(reply: str, answers: Sequence[str], finished: bool) -> list[bool]:
    """For each answer, whether it stands in the reply as whole words, outside any think block."""
    reply = _readable(reply, answers, finished)
    settled = reply if finished else re.sub(rf"[^\s{UNSPACED}]*$", "", reply)  # The last word may still grow.
    return [bool(re.search(whole_words([answer]), settled)) for answer in answers]


def first_sentence(reply: str) -> tuple[list[str], bool]:
    """Its words in small letters, and whether it has ended."""
    first, *rest = _SENTENCE_END.split(re.sub(r"^\W+", "", _readable(reply, (), finished=True)), maxsplit=1)
    return re.findall(r"\w+", first.casefold()), bool(rest)
