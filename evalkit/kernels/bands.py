"""Which keys a query sees, and in what form: a layer's attention as disjoint bands.

Plain attention has one band. A position rule such as Self-Extend adds a far one, whose queries and keys it moves to
other positions. `banded.py` attends to each band apart, and merges the results.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from evalkit.kernels.masks import Mask

# Takes [batch, heads, positions, width] vectors, and their positions as a range or a tuple.
Move = Callable[[Tensor, Sequence[int]], Tensor]
_ENDLESS = 2**62


class AttentionCall(NamedTuple):
    """What one layer attends with. Tensors are [batch, heads, positions, width], and RoPE is already applied."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Mask
    cap: float | None  # Scores are soft-capped to this, as in Gemma 2.

    @property
    def stop(self) -> int:
        """The position after the last query's."""
        return self.mask.first_key + self.mask.visible.offset + self.query.shape[2]

    @property
    def queries(self) -> range:
        return range(self.stop - self.query.shape[2], self.stop)

    def queries_at(self, positions: range) -> Tensor:
        first = self.queries.start
        return self.query[:, :, positions.start - first : positions.stop - first]


class Rounding(NamedTuple):
    """How a quantised cache changes [batch, heads, positions, width] keys and values."""

    keys: Callable[[Tensor], Tensor]
    values: Callable[[Tensor], Tensor]
    # Keys are rounded together, in groups of so many positions from 0. A group's later keys would then change its
    # earlier ones, so each query reads as many of the latest tokens unrounded.
    group: int = 0


class Chunks(NamedTuple):
    """The sequence is cut into chunks of `size`. These lie at least `start` chunks back, and less than `stop`."""

    size: int
    start: int
    stop: int | None


class Piece(NamedTuple):
    """Some queries of a band, and all the keys that any of them sees."""

    queries: range
    keys: range
    is_causal: bool = False  # The keys end one further on for each query, as in ordinary attention.
    is_whole: bool = False  # Or every query sees every key. With neither, it needs a mask.


@dataclass(frozen=True)
class Band:
    """The keys whose distance from a query is at least `start`, and less than `stop`."""

    start: int = 0
    stop: int | None = None
    move_queries: Move | None = None
    move_keys: Move | None = None
    sinks: int | None = None  # Of those, only the sequence's first so many.
    chunks: Chunks | None = None  # Or only those in these chunks.
    rounding: Rounding | None = None

    @property
    def reach(self) -> int | None:
        """No query looks further back."""
        by_chunks = self.chunks.size * self.chunks.stop if self.chunks and self.chunks.stop else None
        return min(filter(None, (self.stop, by_chunks)), default=None)

    def _limits(self, query: int) -> tuple[int, int]:
        """Where its keys start and stop, whatever their distance."""
        if not self.chunks:
            return 0, self.sinks or _ENDLESS
        size, nearest, beyond = self.chunks
        return max(0, query // size + 1 - (beyond or _ENDLESS)) * size, (query // size + 1 - nearest) * size

    def keys_of(self, query: int) -> range:
        """The positions that a query sees. Neither end ever moves back from one query to the next."""
        first, stop = self._limits(query)
        return range(max(first, query + 1 - (self.stop or _ENDLESS)), min(stop, query + 1 - self.start))

    def keys_of_any(self, queries: range) -> range:
        return range(self.keys_of(queries[0]).start, self.keys_of(queries[-1]).stop)

    def pieces(self, queries: range) -> Iterator[Piece]:
        """The queries that see any key, cut so that nearly every piece suits a fused kernel."""
        size = self.chunks.size if self.chunks else _ENDLESS
        for alike in _cut(queries, range((queries.start // size + 1) * size, queries.stop, size)):
            (first, stop), far = self._limits(alike.start), self.stop or _ENDLESS
            # The queries that first reach the keys, that pass them, and that begin and finish to lose them.
            cuts = first + self.start, stop + self.start, max(stop + self.start, first + far), stop + far - 1
            for part in _cut(alike, cuts):
                if earliest := self.keys_of(part.start):
                    keys = self.keys_of_any(part)
                    yield Piece(part, keys, part.stop <= stop + self.start, keys == earliest == self.keys_of(part[-1]))


def _cut(positions: range, cuts: Sequence[int]) -> list[range]:
    inside = sorted({cut for cut in cuts if positions.start < cut < positions.stop})
    return [range(*ends) for ends in pairwise([positions.start, *inside, positions.stop])] if positions else []


# Takes a layer's mask and the sequence's length so far. Gives the same bands at every length. The first of them has
# each query's own key.
Bands = Callable[[Mask, int], list[Band]]


def plain_band(mask: Mask, length: int) -> list[Band]:
    return [Band(stop=mask.visible.window)]


def with_rounding(bands: list[Band], rounding: Rounding | None) -> list[Band]:
    if rounding is None:
        return bands
    exact = rounding.group
    near = [replace(band, stop=min(band.stop or exact, exact)) for band in bands if band.start < exact]
    far = (band for band in bands if (band.stop or _ENDLESS) > exact)
    return near + [replace(band, start=max(band.start, exact), rounding=rounding) for band in far]


def tokens_kept(bands: list[Band]) -> int | None:
    """The most that a cache must keep for them. None if it must keep all."""
    reaches = [band.reach or _ENDLESS for band in bands if not band.sinks]
    return None if _ENDLESS in reaches else max(reaches) + max(band.sinks or 0 for band in bands)
