"""Reads one sequence after another, and does not compute again what the model still remembers."""

from collections.abc import Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer

from evalkit.backends.local.body import Body, CacheSupport, FastPaths
from evalkit.backends.prompt_order import NEARBY, shared_length
from evalkit.corpus.documents import Ids
from evalkit.errors import EvalkitError
from evalkit.kernels.branches import Branches
from evalkit.kernels.cache import KeyValueCache, using
from evalkit.kernels.eviction import OBSERVED
from evalkit.kernels.operators import upload
from evalkit.models.rope import uses_long_factors

_MOST_SINGLE_TOKENS = 512  # Past so many, it is quicker to start again in one pass than to go on a token at a time.
_STRETCH = 256


def has_own_state(model: nn.Module) -> bool:
    return hasattr(model, "forward_with_state")


class _PreallocatedLayer(DynamicLayer):
    """Keeps keys and values in room set aside once, where the stock layer copies them all for each new token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        new = key_states, value_states
        if not self.is_initialized:
            self.lazy_initialization(*new)
            self._room = [part.new_empty(*part.shape[:2], self._capacity, part.shape[3]) for part in new]
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        for room, part in zip(self._room, new, strict=True):
            room[:, :, start:stop] = part
        self.keys, self.values = (room[:, :, :stop] for room in self._room)
        return self.keys, self.values


class _WithoutKeys(DynamicCache):
    """What the model is given while evalkit's attention keeps the keys: their number, and any other layers' state."""

    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        self._past: int | None = None
        self._added: dict[int, int] = {}

    def after(self, past: int | None) -> Self:
        """For the next pass. `past` is None if its rows differ in length."""
        self._past, self._added = past, {}
        return self

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._added[layer_idx] = key_states.shape[2]
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._past is None:
            raise EvalkitError("The model asks for the one length of rows that have several.")
        return self._past + self._added.get(layer_idx, 0)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._past or 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return (self._past or 0) + query_length, 0


class PrefixCache:
    """`capacity` is the most tokens that it will have to hold. It reads `chunk` at a time, if the model allows."""

    def __init__(self, body: Body, fast_paths: FastPaths, capacity: int, chunk: int) -> None:
        self.body, self._support, self._capacity = body, fast_paths.cache, capacity
        self._chunk = chunk if fast_paths.chunks else None
        self.keys = KeyValueCache(capacity, chunk, body.plan.offloaded_caches) if fast_paths.stores_keys else None
        self._state: Any = None  # transformers' cache, or what a model's own `forward_with_state` gave.
        self._read: Ids = np.empty(0, np.int32)
        self._is_long = False
        self._takes_snapshots = fast_paths.snapshots
        self._snapshot: tuple[int, Any] = 0, None  # The state after so many tokens, for one that cannot be rewound.

    @property
    def _slides(self) -> bool:
        """Whether a rewind could need keys that are gone."""
        return self.keys is not None and self._support is CacheSupport.REWINDS and self.keys.may_slide

    def knows(self, tokens: Ids) -> int:
        """How many of these it has read, rounded down: to save a few tokens, a batch is not worth reordering."""
        return shared_length(self._read, tokens) // _STRETCH * _STRETCH

    def forget(self) -> None:
        self._rewind(0)

    def evict_after(self, context: int) -> None:
        """The next sequence's tokens after so many see only what an eviction keeps of those. With 0, they see all."""
        if self.keys and context != self.keys.context:
            # What was read after the last context saw too little. And the new one's last tokens must come in one pass.
            limits = [self.keys.context or len(self._read), max(0, context - OBSERVED) if context else len(self._read)]
            self.keys.context = context
            self._rewind(min(len(self._read), *limits))

    def _between_passes(self, length: int) -> int:
        """The last place up to this one at which a pass may end: not among the queries that an eviction observes."""
        context = self.keys.context if self.keys else 0
        return max(0, context - OBSERVED) if context - OBSERVED < length < context else length

    def fork(self, tokens: Ids) -> Self:
        """A copy that is to read these next. Only for a model that `decodes_together`, which has no other state."""
        assert self.keys
        forked, shared = copy(self), shared_length(self._read, tokens)
        forked.keys = self.keys.fork(shared)
        forked._rewind(shared)
        return forked

    def branches(self, count: int) -> list[Branch]:
        """So many continuations of what it has read. It must read nothing else while they are in use."""
        assert self.keys
        keys = Branches(self.keys)
        return [Branch(keys, number) for number in range(count)]

    def read(self, tokens: Ids, first: int, bookmark: int = 0) -> Tensor:
        """The [len(tokens) - first, width] hidden states of `tokens[first:]`.

        `bookmark` is how many of the tokens the next sequences are known to start with.
        """
        if self._support is CacheSupport.NONE:
            return self.body.hidden(_as_batch(tokens), first)[0]
        if (is_long := uses_long_factors(self.body.module, len(tokens))) != self._is_long:
            self.forget()  # LongRoPE has switched its frequencies, and the stored keys were made with the others.
        self._is_long = is_long
        self._rewind(shared := shared_length(self._read, tokens[:first]))
        if self._support is CacheSupport.TOKENS and len(tokens) - len(self._read) > _MOST_SINGLE_TOKENS:
            self.forget()
        if self._takes_snapshots and min(bookmark, first) > max(NEARBY, len(self._read) + NEARBY):
            self.snapshot(tokens[: min(bookmark, first)])
        if len(self._read) and self._support is CacheSupport.TOKENS:
            steps = [self._go_on(tokens[: at + 1], at) for at in range(len(self._read), len(tokens))]
            return torch.cat(steps[first - len(tokens) :])
        if self._chunk:
            # A sliding layer drops old keys, so those at the place to which the next sequence will rewind are saved.
            # Without a `bookmark`, that place is guessed to be where this sequence parts from the last.
            place = min(bookmark, first) or shared // NEARBY * NEARBY
            # A very short start is not worth saving. It would also be the first pass, whose keys' mean is taken from
            # all later keys in 16 bits (see `LayerCache.centre`), and a few keys give a poor mean.
            if self._slides and place > max(NEARBY - 1, len(self._read)):
                self._catch_up(tokens[:place])
                self.keys.bookmark()  # type: ignore[union-attr]
            # The last chunk holds all the wanted positions, and as many before them as fill it.
            whole_chunks = (len(tokens) - len(self._read) - 1) // self._chunk * self._chunk
            self._catch_up(tokens[: min(first, len(self._read) + whole_chunks)])
        return self._go_on(tokens, first)

    def snapshot(self, tokens: Ids) -> None:
        """Read on to the end of these, and keep a copy of the state there, to which later reads can go back."""
        if self._support is CacheSupport.TOKENS:
            self.forget()
        self._catch_up(tokens)
        self._snapshot = len(self._read), deepcopy(self._state)
        if self.keys and self.keys.may_slide:
            self.keys.bookmark()

    def enlist(self, tokens: Ids, first: int) -> range:
        """Get ready for `read_together`, whose pass then reads these positions: the last one only."""
        assert first == len(tokens) - 1
        self._rewind(shared_length(self._read, tokens[:first]))
        self._catch_up(tokens[:first])
        self._read = tokens
        return range(first, len(tokens))

    def _catch_up(self, tokens: Ids) -> None:
        """Read on to the end of these, for the cache alone."""
        while (start := len(self._read)) < (stop := self._between_passes(len(tokens))):
            stop = self._between_passes(min(stop, start + (self._chunk or stop)))
            part = tokens[: stop if stop > start or not self.keys else self.keys.context]
            self._go_on(part, len(part) - 1)

    def _rewind(self, length: int) -> None:
        if (length := self._between_passes(length)) == len(self._read):
            return
        if self._support is not CacheSupport.REWINDS:
            self._snapshot = self._snapshot if self._snapshot[0] <= length else (0, None)
            length, self._state = self._snapshot[0], deepcopy(self._snapshot[1])
        elif self.keys is None:
            self._state.crop(length - len(self._read))
        self._read = self._read[: self.keys.rewind(length) if self.keys else length]

    def _go_on(self, tokens: Ids, first: int) -> Tensor:
        """One pass over those that are not yet read."""
        body, start = self.body, len(self._read)
        new, self._read = _as_batch(tokens[start:]), tokens
        if has_own_state(body.module):
            hidden, self._state = body.hidden_and_state(new, self._state)
            return hidden[0, first - start :]
        if self._state is None:
            self._state = self._new_state()
        with using([self.keys] if self.keys else [], new.shape[1]):
            state = self._state.after(start) if self.keys else self._state
            return body.hidden(new, first - start, cache=state, use_cache=True)[0]

    def _new_state(self) -> Cache:
        """A cache that is to rewind is made without the config, so that a layer which keeps other state fails in it."""
        config = None if self._support is CacheSupport.REWINDS else self.body.module.config
        if self.keys:
            return _WithoutKeys(config)
        if config is None:
            return Cache(layer_class_to_replicate=partial(_PreallocatedLayer, self._capacity))
        return DynamicCache(config=config)


class Branch:
    """One of several continuations of a cache's sequence. They are read with `read_together`."""

    def __init__(self, keys: Branches, number: int) -> None:
        self.keys, self._number, self._trunk = keys, number, keys.trunk.length
        self._read: Ids = np.empty(0, np.int32)  # After the trunk.

    def unread(self, tokens: Ids, first: int) -> int:
        """How many of the tokens must go through the model, for the hidden states of those from `first` on."""
        return len(tokens) - self._trunk - shared_length(self._read, tokens[self._trunk : first])

    def enlist(self, tokens: Ids, first: int) -> range:
        positions = range(len(tokens) - self.unread(tokens, first), len(tokens))
        self.keys.add(self._number, positions)
        self._read = tokens[self._trunk :]
        return positions

    def forget(self) -> None:
        self.keys.forget(self._number)
        self._read = self._read[:0]


def read_together(body: Body, reads: Sequence[tuple[PrefixCache | Branch, Ids, int]]) -> Tensor:
    """For each (cache, tokens, first), the hidden states of `tokens[first:]`: [all their positions, width].

    It is one pass, with a row for each token. The branches of one trunk must be neighbours.
    """
    ids, positions, wanted = list[int](), list[int](), list[int]()
    for cache, tokens, first in reads:
        new = cache.enlist(tokens, first)
        wanted += range(len(ids) + first - new.start, len(ids) + len(new))
        ids += tokens[new.start :].tolist()
        positions += new
    with using(list(dict.fromkeys(cache.keys for cache, _, _ in reads)), 1):
        places = upload(torch.tensor(positions)[:, None], body.plan.device)
        state = _WithoutKeys().after(None)
        hidden = body.hidden(torch.tensor(ids)[:, None], position_ids=places, cache=state, use_cache=True)[:, 0]
    return hidden if len(wanted) == len(ids) else hidden[upload(torch.tensor(wanted), hidden.device)]


def _as_batch(tokens: Ids) -> Tensor:
    return torch.from_numpy(tokens.astype(np.int64))[None]
