"""The keys and values of one sequence, kept by evalkit's attention in the form that its kernels take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from evalkit.errors import EvalkitError

# torch rounds pinned memory up to a power of two, so it is asked for in pages that are just under one.
_PAGE_BYTES = 2**25
# Each is a `KeyValueCache` or a `branches.Branches`. In turn, they own the rows of the forward pass that is running.
caches_in_use: ContextVar[Sequence[Any]] = ContextVar("caches_in_use", default=())


class _Track:
    """One layer's values, or one form of its keys, on the layer's device.

    If no query looks back further than `reach`, it has room only for that many and for one chunk of new tokens.
    """

    def __init__(self, like: Tensor, capacity: int, chunk: int, sinks: int | None) -> None:
        """With `sinks`, it only ever holds so many first tokens."""
        self.empty = like.new_empty(*like.shape[:2], 0, like.shape[3])  # Has its device, dtype and other sizes.
        self.width = like.shape[1] * like.shape[3]
        self.reach: int | None = None
        self.start = 0  # The earliest position that it still holds.
        self.sinks, self._capacity = sinks, min(capacity, sinks or capacity)
        self._chunk, self._room = chunk, self.empty

    def first_needed(self, position: int) -> int:
        """The earliest position that a query at this one sees."""
        return max(0, position - self.reach + 1) if self.reach else 0

    def extend(self, new: Tensor, position: int, first: int) -> Tensor:
        """Stores the tokens from `position` on. Gives them, after the earlier ones from `first` on."""
        stop = position + new.shape[2]
        if stop - self.start > self._room.shape[2]:
            self.replace(self.between(first, position).clone(), first, stop)
        self._room[:, :, position - self.start : stop - self.start] = new
        return self.between(first, stop)

    def between(self, first: int, stop: int) -> Tensor:
        return self._room[:, :, first - self.start : stop - self.start]

    def replace(self, tokens: Tensor, first: int, stop: int = 0) -> None:
        """Hold only these, which start at position `first`, with room up to `stop` at least."""
        size = max(stop - first, room_for(self._capacity, self._chunk, self.reach))
        if size > self._room.shape[2]:
            self._room = self._new(size)
        self._room[:, :, : tokens.shape[2]], self.start = tokens, first

    def fork(self, length: int) -> Self:
        forked, length = copy(self), min(length, self.sinks or length)
        forked._room = self.empty
        forked.replace(self.between(self.start, length), self.start, length)
        return forked

    def _new(self, tokens: int) -> Tensor:
        return self.empty.new_empty(*self.empty.shape[:2], tokens, self.empty.shape[3])


def room_for(capacity: int, chunk: int, reach: int | None) -> int:
    """The tokens that a track on a device has room for."""
    return min(capacity, reach + chunk) if reach else capacity


class _OffloadedTrack(_Track):
    """The same in pinned host memory, whole. What a call needs is uploaded for it.

    All copies are queued on the stream that computes, and only that stream ever reads the pages, so none needs a wait.
    """

    # Each is [tokens, batch, heads, width], so that a run of tokens is one block of bytes.
    _pages: tuple[Tensor, ...] = ()

    def extend(self, new: Tensor, position: int, first: int) -> Tensor:
        new = new.permute(2, 0, 1, 3)
        whole = new.new_empty(position - first + len(new), *new.shape[1:])
        whole[position - first :] = new
        for stored, part in self._pairs(whole[: position - first], first):
            part.copy_(stored, non_blocking=True)
        for stored, part in self._pairs(whole[position - first :], position):
            stored.copy_(part, non_blocking=True)
        return whole.permute(1, 2, 0, 3)

    def _pairs(self, tokens: Tensor, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each page's share of these tokens, which start at position `first`: where it is stored, and their part."""
        size = min(self._capacity, max(1, _PAGE_BYTES // (tokens.shape[1:].numel() * tokens.element_size())))
        while len(tokens):
            page, start = divmod(first, size)
            if page == len(self._pages):
                self._pages += (torch.empty(size, *tokens.shape[1:], dtype=tokens.dtype, pin_memory=True),)
            stored = self._pages[page][start : start + len(tokens)]
            yield stored, tokens[: len(stored)]
            tokens, first = tokens[len(stored) :], first + len(stored)


class KeyValueCache:
    """Holds up to `capacity` tokens, which come `chunk` at a time. The `offloaded` layers' are in host memory."""

    rows = 1  # Of a forward pass.

    def __init__(self, capacity: int, chunk: int, offloaded: Sequence[int] = ()) -> None:
        self.capacity, self.chunk, self.offloaded = capacity, chunk, offloaded
        self.length = 0
        # By the attention call's place in the forward pass, its layer, and what the track holds. A module will not
        # do as a key, since some models run one several times.
        self.tracks: dict[tuple[int, int | None, str], _Track] = {}
        self.centres: dict[tuple[int, str], Tensor] = {}
        self.context = 0  # The tokens after so many see only the keys that an eviction has kept of these.
        self.kept: dict[int, Tensor] = {}  # Those keys, by the attention call: see `eviction.py`.
        self._calls = 0
        self._bookmark: tuple[int, dict[tuple[int, int | None, str], Tensor]] = 0, {}

    def next_layer(self, layer: int | None) -> LayerCache:
        self._calls += 1
        return LayerCache(self, self._calls, layer, self.length)

    def advance(self, tokens: int) -> None:
        """After a forward pass."""
        self.length, self._calls = self.length + tokens, 0

    def rewind(self, length: int) -> int:
        """Keep only the first `length` tokens, or fewer if keys that they need have slid out. Gives how many."""
        if self._bookmark[0] > length:  # The tokens that it was made from are to be replaced.
            self._bookmark = 0, {}
        place, saved = self._bookmark
        if any(track.start > track.first_needed(length) for track in self.tracks.values()):
            length = place
            for key, track in self.tracks.items():
                if key in saved:
                    track.replace(saved[key], place - saved[key].shape[2])
                elif track.start:
                    track.replace(track.empty, 0)
        self.length = length
        return length

    @property
    def may_slide(self) -> bool:
        """Whether some layer drops its oldest keys. True before the first pass, when that is not yet known."""
        return not self.tracks or bool(self._sliding())

    def bookmark(self) -> None:
        """Keep in host memory what a later rewind to the present length will need from tracks that slide."""
        self._bookmark = 0, {}  # The old one goes first.
        parts = {key: track.between(track.first_needed(self.length), self.length) for key, track in self._sliding()}
        self._bookmark = self.length, {key: part.to("cpu", copy=True) for key, part in parts.items()}

    def _sliding(self) -> list[tuple[tuple[int, int | None, str], _Track]]:
        on_device = ((key, track) for key, track in self.tracks.items() if type(track) is _Track)
        return [pair for pair in on_device if room_for(self.capacity, self.chunk, pair[1].reach) < self.capacity]

    def fork(self, length: int) -> Self:
        """A copy that goes on by itself, and that is to be rewound to `length` tokens or fewer."""
        assert not self.offloaded
        forked = copy(self)
        forked.tracks = {key: track.fork(max(length, track.start)) for key, track in self.tracks.items()}
        forked.centres, forked.kept = dict(self.centres), dict(self.kept)
        return forked


@dataclass(frozen=True)
class LayerCache:
    """One attention call's part of a cache."""

    whole: KeyValueCache
    call: int
    _layer: int | None
    length: int  # Before the new tokens.

    def extend(
        self, name: str, new: Tensor, reach: int | None = None, start: int | None = None, sinks: int | None = None
    ) -> Tensor:
        """Stores the new tokens. Gives them, after the earlier ones that lie within `reach` of any of them.

        With `start` they replace what it has from there on. With `sinks`, it never gets tokens past so many.
        """
        whole, key = self.whole, (self.call, self._layer, name)
        if key not in whole.tracks and not self.length:
            kind = _OffloadedTrack if self._layer in whole.offloaded and not sinks else _Track
            whole.tracks[key] = kind(new, whole.capacity, whole.chunk, sinks)
        if track := whole.tracks.get(key):
            track.reach = reach
        if not track or track.start > track.first_needed(self.length):
            raise EvalkitError(
                "The model's attention asks for keys that it did not need before, and that are not kept."
            )
        return track.extend(new, self.length if start is None else start, track.first_needed(self.length))

    def centre(self, name: str, new: Tensor) -> Tensor:
        """The mean of the sequence's first keys. It then stays the same, for the keys that are stored without it."""
        if not self.length:
            self.whole.centres[self.call, name] = new.mean(2, keepdim=True)
        return self.whole.centres[self.call, name]


@contextmanager
def using(caches: Sequence[Any], tokens: int) -> Iterator[None]:
    """For one forward pass, whose rows each add so many tokens to one of these caches."""
    before = caches_in_use.set(caches)
    try:
        yield
    finally:
        caches_in_use.reset(before)
    for cache in caches:
        cache.advance(tokens)
