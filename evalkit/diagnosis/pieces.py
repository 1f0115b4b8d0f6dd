"""A document cut into pieces that each have a value: tokens and their losses, or the differences between two."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.measures.token_losses import ScoredDocument


class Pieces(NamedTuple):
    sides: Sequence[ScoredDocument]
    starts: NDArray[np.int64]  # In bytes.
    stops: NDArray[np.int64]
    losses: NDArray[np.float64]  # [sides, pieces]
    tokens: NDArray[np.int64]  # [sides, pieces]: each piece's first token, among those that the side scored.

    @property
    def values(self) -> NDArray[np.float64]:
        """The loss, or the second side's less the first's."""
        return self.losses[0] if len(self.sides) == 1 else self.losses[1] - self.losses[0]

    def between(self, start: int, stop: int) -> str:
        return self.sides[0].document.data[max(0, start) : stop].decode(errors="ignore")

    def text(self, index: int) -> str:
        """A chat's mark covers no text, and is spelt out."""
        return self.between(self.starts[index], self.stops[index]) or self.sides[0].text(self.tokens[0, index])

    def with_gaps(self, count: int) -> Iterator[tuple[str, int | None]]:
        """The text up to the end of the first `count` pieces. What has no value comes with None for an index."""
        end = 0
        for index in range(count):
            if self.starts[index] > end:
                yield self.between(end, self.starts[index]), None
            yield self.text(index), index
            end = self.stops[index]
        if count == len(self.starts):
            yield self.between(end, len(self.sides[0].document.data)), None


def pieces_of(sides: Sequence[ScoredDocument]) -> Pieces:
    first = sides[0]
    if all(np.array_equal(side.starts, first.starts) and np.array_equal(side.stops, first.stops) for side in sides):
        losses, tokens = np.array([side.losses for side in sides], float), np.arange(len(first.starts))
        return Pieces(sides, first.starts, first.stops, losses, np.tile(tokens, (len(sides), 1)))
    # Two tokenizers' losses compare between the places where both cut, and only where both scored all that is between.
    cuts = np.intersect1d(np.union1d(first.starts, first.stops), np.union1d(sides[1].starts, sides[1].stops))
    firsts = np.array([side.starts.searchsorted(cuts) for side in sides])

    def sums(columns: list[NDArray[np.generic]]) -> NDArray[np.float64]:
        totals = (np.concatenate([[0], np.cumsum(column, dtype=float)]) for column in columns)
        return np.array([np.diff(total[at]) for total, at in zip(totals, firsts, strict=True)])

    is_whole = (sums([side.stops - side.starts for side in sides]) == np.diff(cuts)).all(axis=0)
    losses = sums([side.losses for side in sides])
    return Pieces(sides, cuts[:-1][is_whole], cuts[1:][is_whole], losses[:, is_whole], firsts[:, :-1][:, is_whole])
