"""Tokenises a long text in overlapping pieces, and joins them into the tokens of the whole.

A tokenizer takes hundreds of bytes of memory for each token of a call, so a book cannot go in at once.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.errors import EvalkitError

# In characters.
PIECE = 2**14
_OVERLAP = 2**10
_LONGEST_UNCUT = 2**18


class Piece(NamedTuple):
    rows: NDArray[np.int32]  # [tokens, 3]: each token's id, and the characters at which it starts and ends.
    lossless: bool  # The tokens decode to the text.

    def placed_at(self, start: int) -> Piece:
        return Piece(self.rows + np.array([0, start, start], np.int32), self.lossless)


def cut(text: str) -> Iterator[str]:
    return (text[start : start + PIECE + _OVERLAP] for start in _starts(text))


def _starts(text: str) -> range:
    return range(0, max(len(text) - _OVERLAP, 1), PIECE)


def stitch(text: str, pieces: Iterator[Piece], tokenise: Callable[[Iterable[str]], Iterator[Piece]]) -> Iterator[Piece]:
    """The whole text's tokens, a part at a time. Consumes from `pieces` only the tokenised pieces of `cut(text)`."""

    def retokenise(start: int, stop: int) -> Piece:
        return next(tokenise([text[start:stop]])).placed_at(start)

    current, current_start, yielded = next(pieces), 0, 0  # `yielded` counts the tokens of `current` already given out.
    for start in _starts(text)[1:]:
        stop, following = start + PIECE + _OVERLAP, next(pieces).placed_at(start)
        seam, token_start = _seam(current, following, start), start
        if seam is None and len(current.rows):
            # In a long run, such as a rule of dashes, the tokens depend on where the piece starts.
            # So start it where a token does.
            token_start = int(current.rows[max(0, int(np.searchsorted(current.rows[:, 1], start, "right")) - 1), 1])
            seam = _seam(current, following := retokenise(token_start, stop), start)
        if seam is None:
            if stop - current_start > _LONGEST_UNCUT:
                raise EvalkitError(
                    f"From character {current_start:,}, a document has over {_LONGEST_UNCUT:,} characters that the "
                    "tokenizer takes only as a whole, such as one sign repeated. Remove them, or break them up."
                )
            current = retokenise(current_start, stop)
            continue
        yield Piece(current.rows[yielded : seam[0]], current.lossless)
        current, current_start, yielded = following, token_start, seam[1]
    yield Piece(current.rows[yielded:], current.lossless)


def _seam(left: Piece, right: Piece, overlap_start: int) -> tuple[int, int] | None:
    """Where to join two pieces, as one token's index in each. None if they differ in the middle of their overlap."""
    middle = overlap_start + np.array([_OVERLAP // 4, 3 * _OVERLAP // 4])
    in_left, in_right = (slice(*np.searchsorted(side.rows[:, 2], middle)) for side in (left, right))
    agree = in_left.start < in_left.stop and np.array_equal(left.rows[in_left], right.rows[in_right])
    return (in_left.start, in_right.start) if agree else None
