"""Prompts whose length and depth are exact in the token ids that the tokenizer gives for their text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from evalkit.corpus.documents import Ids, Message
from evalkit.errors import EvalkitError
from evalkit.models.chat import ChatTemplate, Frame, ThoughtMarks
from evalkit.models.tokens import Offsets, Tokenizer
from evalkit.task.grading import UNSPACED, canonical, whole_words

Placed = list[tuple[float, str]]  # Each needle, after its depth in percent.
_ATTEMPTS = 40
_LONGEST_WORD_TOKENS = 8
_LONGEST_QUESTION, _OVERLAP = 400, 96  # In characters.
# One of over 600 characters is cut at a space, or anywhere if it has none.
_SENTENCE = re.compile(r"""\S.{0,599}?(?:[.!?]["'\u201d\u2019]?\s+|\u3002\s*|\Z)|\S.{0,599}\s+|\S.{0,99}""", re.DOTALL)
_ENDING = 64  # Characters of a prompt that are enough to tokenise what follows it.
# No space follows these: a space, an opening bracket or quotation mark, a sign before a number, an unspaced script.
_TAKES_NO_SPACE = re.compile(rf"""([\s(\[{{\u201c\u2018\u00ab$\u00a3\u20ac#{UNSPACED}]|\s["'*`]+)\Z""")


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: Ids


class Framer:
    """Puts a message in a chat template or leaves it plain, and tokenises the result with at most one BOS."""

    def __init__(self, tokenizer: Tokenizer, chat: bool, bos: bool, thinks: bool = False) -> None:
        self.tokenizer, self._bos_id = tokenizer, tokenizer.bos_id() if bos else None
        self.template = template = ChatTemplate(tokenizer.inner, "Use --chat no.") if chat else None
        self.thought_marks: ThoughtMarks | None = None
        frame = Frame("", "")
        if template:
            frame, self.thought_marks = template.for_thought() if thinks else (template.for_answer(), None)
        self._unwanted_bos = tokenizer.inner.bos_token if not bos and tokenizer.uses_bos() else ""
        self.before, self._after = frame.before.removeprefix(self._unwanted_bos), frame.after
        self._last: tuple[str, Ids, Offsets] | None = None

    def ending(self, opening: str) -> str:
        """What follows the message. A model that thinks first gets the answer's opening words afterwards."""
        return self._after + ("" if self.thought_marks else opening.lstrip() if self.template else opening)

    def frame(self, prompt: str | Sequence[Message], opening: str) -> Prompt:
        before = self.before
        if not isinstance(prompt, str):
            *earlier, last = prompt
            if self.template is None or last.get("role") != "user":
                raise EvalkitError("A sample that is a chat needs a chat template, and must end with the user's turn.")
            frame = self.template.for_generation(self.thought_marks is not None, earlier)
            before, prompt = frame.before.removeprefix(self._unwanted_bos), str(last["content"])
        text = before + prompt + self.ending(opening)
        return Prompt(text, self.encode(text)[0])

    def tokens_before(self, prompt: Prompt, opening: str, characters: int | None) -> int | None:
        """How many of its tokens come before the last so many characters of its message."""
        if characters is None:
            return None
        place = len(prompt.text) - len(self.ending(opening)) - characters
        return min(len(prompt.ids) - 1, int(np.searchsorted(self.encode(prompt.text)[1], place, "right")))

    def encode(self, text: str) -> tuple[Ids, Offsets]:
        """Token ids, and where in the text each one ends."""
        if not self._last or self._last[0] != text:
            self._last = text, *(self._with_new_ending(text) or self._encode(text))
        return self._last[1:]

    def _with_new_ending(self, text: str) -> tuple[Ids, Offsets] | None:
        """The questions on one haystack differ only in their ends, so only that is tokenised again.

        The new tokens start a little earlier. They are joined to the old only where a stretch of both is the same.
        """
        if not self._last or (shared := len(self._last[0]) - _LONGEST_QUESTION) < 4 * _OVERLAP:
            return None
        last, ids, ends = self._last
        if not text.startswith(last[:shared]):
            return None
        start, join, stop = np.searchsorted(ends, [shared - count * _OVERLAP for count in (3, 2, 1)], "right")
        new_ids, new_ends = self.tokenizer.encode_prompt(text[ends[start - 1] :])
        at = np.searchsorted(new_ends := new_ends + ends[start - 1], ends[join - 1], "right")
        pairs = (ids, new_ids), (ends, new_ends)
        if stop - join < 8 or not all(np.array_equal(old[join:stop], new[at : at + stop - join]) for old, new in pairs):
            return None
        return np.concatenate([ids[:join], new_ids[at:]]), np.concatenate([ends[:join], new_ends[at:]])

    def _encode(self, text: str) -> tuple[Ids, Offsets]:
        ids, ends = self.tokenizer.encode_prompt(text)
        if self._bos_id is not None and ids[0] != self._bos_id:
            return np.insert(ids, 0, self._bos_id), np.insert(ends, 0, 0)
        return ids, ends

    def answer_ids(self, text: str, answers: Sequence[str], needle: str = "") -> Ids:
        """The right answer's tokens as they would follow the text."""
        listed = ", ".join(answers[:-1]) + " and " + answers[-1] if len(answers) > 1 else answers[0]
        # Where the needle has the same words before the answer, it shows whether a space stands between.
        last = re.escape(text[-2:])
        shown = re.search(rf"{last}( ?){re.escape(answers[0])}", needle) if text[-1:].strip() else None
        space = shown[1] if shown else "" if not text or _TAKES_NO_SPACE.search(text[-_ENDING:]) else " "
        return self.ids_after(text, space + listed)

    def ids_after(self, text: str, more: str) -> Ids:
        """The tokens of `more` when those of `text` are fixed."""
        # The text's last token may merge with what follows, as in Chinese. A newline then stands in for the text.
        for ending in (text[-_ENDING:], "\n", ""):
            before, whole = (self.tokenizer.encode_prompt(part)[0] for part in (ending, ending + more))
            if np.array_equal(before, whole[: len(before)]):
                break
        return whole[len(before) :]


class PromptBuilder:
    def __init__(self, framer: Framer, haystack: str) -> None:
        for special in framer.tokenizer.special_tokens().values():  # They would act as marks, not as text.
            haystack = haystack.replace(special, " ")
        self.framer, self.haystack = framer, haystack

    @cached_property
    def sentences(self) -> list[str]:
        """The haystack's, each with the space after it. The last may be cut off, and is left out."""
        return _SENTENCE.findall(self.haystack)[:-1] or [self.haystack + " "]

    @cached_property
    def _ends(self) -> Offsets:
        return self.framer.tokenizer.encode_prompt(self.haystack)[1]

    @cached_property
    def _filler(self) -> str:
        return next(filler for filler in (" so", " a", ".", "x") if self._adds_one_token(filler))

    def _adds_one_token(self, filler: str) -> bool:
        lengths = [len(self.framer.tokenizer.encode_prompt("word" + filler * count)[0]) for count in range(1, 5)]
        return filler == "x" or bool((np.diff(lengths) == 1).all())

    def build(
        self, ctx: int, instruction: str, placed: Placed, question: str, opening: str, hidden: Sequence[str]
    ) -> str:
        """A message that has `ctx` tokens once it is framed.

        Stretches of haystack end at a word's end, and filler words make up the last few tokens. Tokens can merge
        where two parts meet, so the prompt is tokenised and corrected until each stretch has exactly its share.
        The answers in `hidden` must occur nowhere but in the needles.
        """
        before, ending = self.framer.before, self.framer.ending(opening)
        question += "" if self.framer.template else "\n"
        fixed = [f"{before}{instruction}\n\n", *(f"\n{needle}\n" for _, needle in placed), f"\n\n{question}{ending}"]
        depths = [at for at, _ in placed]
        overhead = len(self.framer.encode("".join(fixed))[0])
        if overhead > ctx:
            raise EvalkitError(f"This task needs {overhead} tokens without any haystack. Use a --ctx above that.")
        if ctx - overhead > len(self._ends):
            raise EvalkitError(
                f"The haystack has only {len(self._ends):,} tokens, too few for --ctx {ctx}. Give a longer --data, "
                "or a larger --limit if you gave one."
            )
        stops = [self._word_end(stop) for stop in accumulate(_shares(ctx - overhead, depths))]
        starts, fillers = [0, *stops[:-1]], [0] * len(stops)
        for _ in range(_ATTEMPTS):
            stretches = [self._stretch(*parts) for parts in zip(starts, stops, fillers, strict=True)]
            parts = [part for pair in zip(fixed, [*stretches, ""], strict=True) for part in pair]
            text = "".join(parts)
            ids, ends = self.framer.encode(text)
            counts = np.diff(np.searchsorted(ends, np.cumsum([len(part) for part in parts]), side="right"))[:-1:2]
            wanted = _shares(ctx - len(ids) + int(counts.sum()), depths)
            if len(ids) == ctx and counts.tolist() == wanted:
                self._require_hidden(hidden, [fixed[0], *stretches, fixed[-1], opening])
                return text[len(before) : len(text) - len(ending)]
            # One stretch at a time while any is empty: filling it changes how its neighbours' tokens join.
            for index, (has, needs) in enumerate(zip(counts.tolist(), wanted, strict=True)):
                fillers[index] += needs - has
                if fillers[index] < 0:
                    shorter = max(starts[index], self._word_end(stops[index] + fillers[index]))
                    fillers[index], stops[index] = max(0, fillers[index] + stops[index] - shorter), shorter
                if needs != has and not stretches[index]:
                    break
        raise EvalkitError(f"This tokenizer gives no prompt of exactly {ctx} tokens here. Use a longer --ctx.")

    def _word_end(self, tokens: int) -> int:
        """The most tokens, up to this many, that end with a word; in text without spaces, with a character."""
        ends, text = self._ends, self.haystack
        candidates = range(min(tokens, len(ends) - 1), max(0, tokens - _LONGEST_WORD_TOKENS), -1)
        whole = [n for n in candidates if ends[n] > ends[n - 1] and not text[ends[n - 1] - 1].isspace()]
        words = [n for n in whole if text[ends[n - 1]].isspace()]
        return (words or whole)[0] if whole else max(0, min(tokens, len(ends)))

    def _stretch(self, start: int, stop: int, fillers: int) -> str:
        first, last = (self._ends[at - 1] if at else 0 for at in (start, stop))
        return self.haystack[first:last] + self._filler * fillers

    def _require_hidden(self, answers: Sequence[str], other_parts: list[str]) -> None:
        around = unicodedata.normalize("NFKC", "\n".join(other_parts))
        for answer in answers:
            if canonical(answer).casefold() in around.casefold() and re.search(whole_words([answer]), around):
                raise EvalkitError(
                    f"The answer {answer!r} also occurs outside the needle, in the haystack or the question. "
                    "Choose another, or write {answer} in the needle to have one drawn."
                )


def _shares(tokens: int, depths: list[float]) -> list[int]:
    return np.diff([0, *(round(max(0, tokens) * depth / 100) for depth in depths), max(0, tokens)]).tolist()
