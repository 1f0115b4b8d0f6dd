"""Reads one sequence after another, and does not compute again what the model still remembers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer

from evalkit.backends.local.body import Body, CacheSupport
from evalkit.corpus.documents import Ids
from evalkit.models.rope import uses_long_factors


def has_own_state(model: nn.Module) -> bool:
    return hasattr(model, "forward_with_state")


def shared_length(first: Ids, second: Ids) -> int:
    """Of the prefix that two sequences have in common."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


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


class PrefixCache:
    """`capacity` is the most tokens that it will have to hold."""

    def __init__(self, body: Body, support: CacheSupport, capacity: int) -> None:
        self.body, self._support, self._capacity = body, support, capacity
        self._state: Any = None
        self._read: Ids = np.empty(0, np.int32)
        self._is_long = False

    def forget(self) -> None:
        self._rewind(0)

    def read(self, tokens: Ids, first: int) -> Tensor:
        """The [len(tokens) - first, width] hidden states of `tokens[first:]`."""
        if self._support is CacheSupport.NONE:
            return self.body.hidden(_as_batch(tokens), first)[0]
        if (is_long := uses_long_factors(self.body.module, len(tokens))) != self._is_long:
            self.forget()  # LongRoPE has switched its frequencies, and the stored keys were made with the others.
        self._is_long = is_long
        self._rewind(shared_length(self._read, tokens[:first]))
        start = len(self._read)
        if start and self._support is CacheSupport.TOKENS:
            steps = [self._go_on(tokens[at : at + 1], 0) for at in range(start, len(tokens))]
            hidden = torch.cat(steps[first - start :])
        else:
            hidden = self._go_on(tokens[start:], first - start)
        self._read = tokens
        return hidden

    def _rewind(self, length: int) -> None:
        if length == len(self._read):
            return
        if self._support is CacheSupport.REWINDS:
            self._state.crop(length - len(self._read))
            self._read = self._read[:length]
        else:
            self._state, self._read = None, self._read[:0]

    def _go_on(self, tokens: Ids, first: int) -> Tensor:
        if has_own_state(self.body.module):
            hidden, self._state = self.body.hidden_and_state(_as_batch(tokens), self._state)
            return hidden[0, first:]
        if self._state is None and self._support is CacheSupport.REWINDS:
            self._state = Cache(layer_class_to_replicate=lambda: _PreallocatedLayer(self._capacity))
        elif self._state is None:
            self._state = DynamicCache(config=self.body.module.config)
        return self.body.hidden(_as_batch(tokens), first, cache=self._state, use_cache=True)[0]


def _as_batch(tokens: Ids) -> Tensor:
    return torch.from_numpy(tokens.astype(np.int64))[None]
