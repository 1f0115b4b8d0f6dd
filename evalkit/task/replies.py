"""Turns generated ids into text: a thought, if the model may think, and then its reply."""

from itertools import takewhile

from evalkit.errors import EvalkitError
from evalkit.task.prompts import Framer

_MARK_TOKENS = 24  # A mark that is spelt out has fewer tokens than this.


class Replies:
    def __init__(self, framer: Framer) -> None:
        self._framer, self._decode, self._marks = framer, framer.tokenizer.decode, framer.thought_marks
        special = framer.tokenizer.special_tokens()
        self._stops = {id for id, text in special.items() if "think" not in text.lower()}

    def read(self, ids: list[int]) -> tuple[str, bool]:
        """The text up to the first special token that is no mark of thinking, and whether there is such a token."""
        said = list(takewhile(lambda id: id not in self._stops, ids))
        return self._decode(said), len(said) < len(ids)

    def thought_is_over(self, ids: list[int]) -> bool:
        return self._has_end(ids) or (bool(ids) and ids[-1] in self._stops)

    def thought_text(self, ids: list[int]) -> str:
        assert self._marks is not None
        return self.read(ids)[0].partition(self._marks.end)[0]

    def closed_thought(self, opening: str, room: int, ids: list[int]) -> list[int]:
        """A thought that ran out of tokens, or ended the whole turn, is closed for the model."""
        assert self._marks is not None
        ids = ids[:-1] if ids[-1] in self._stops and not self._has_end(ids) else ids
        tail, closing = self._decode(ids[-_MARK_TOKENS:]), self._marks.end + self._marks.then
        written = tail[tail.rindex(self._marks.end) :] if self._marks.end in tail else ""
        rest = closing.removeprefix(written) if closing.startswith(written) else ""
        closed = [*ids, *self._framer.ids_after(tail, rest + opening).tolist()]
        if len(closed) > room:
            raise EvalkitError("The answer's opening words are too many to follow a thought. Shorten them.")
        return closed

    def _has_end(self, ids: list[int]) -> bool:
        return self._marks is not None and self._marks.end in self._decode(ids[-_MARK_TOKENS:])
