"""Reads one sequence after another, and does not compute again what the model still remembers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer

from evalkit.corpus.documents import Ids
from evalkit.engine.model import Body, Memory
from evalkit.models.limits import uses_long_factors


def has_own_memory(model: nn.Module) -> bool:
    return hasattr(model, "forward_with_state")


class _RoomyLayer(DynamicLayer):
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


class Reader:
    def __init__(self, body: Body, memory: Memory, capacity: int) -> None:
        self.body, self._memory, self._capacity = body, memory, capacity
        self._state: Any = None
        self._read: Ids = np.empty(0, np.int32)
        self._is_long = False

    def forget(self) -> None:
        self._rewind(0)

    def read(self, tokens: Ids, first: int) -> Tensor:
        """The hidden states of `tokens[first:]`."""
        if self._memory is Memory.NONE:
            return self.body.hidden(_as_batch(tokens), first)[0]
        if (is_long := uses_long_factors(self.body.module, len(tokens))) != self._is_long:
            self.forget()  # LongRoPE has switched its frequencies, and the stored keys were made with the others.
        self._is_long = is_long
        comparable = min(len(self._read), first)
        differs = np.flatnonzero(self._read[:comparable] != tokens[:comparable])
        self._rewind(int(differs[0]) if len(differs) else comparable)
        start = len(self._read)
        if start and self._memory is Memory.TOKENS:
            steps = [self._go_on(tokens[at : at + 1], 0) for at in range(start, len(tokens))]
            hidden = torch.cat(steps[first - start :])
        else:
            hidden = self._go_on(tokens[start:], first - start)
        self._read = tokens
        return hidden

    def _rewind(self, length: int) -> None:
        if length == len(self._read):
            return
        if self._memory is Memory.REWINDS:
            self._state.crop(length - len(self._read))
            self._read = self._read[:length]
        else:
            self._state, self._read = None, self._read[:0]

    def _go_on(self, tokens: Ids, first: int) -> Tensor:
        if has_own_memory(self.body.module):
            hidden, self._state = self.body.hidden_and_state(_as_batch(tokens), self._state)
            return hidden[0, first:]
        if self._state is None and self._memory is Memory.REWINDS:
            self._state = Cache(layer_class_to_replicate=lambda: _RoomyLayer(self._capacity))
        elif self._state is None:
            self._state = DynamicCache(config=self.body.module.config)
        return self.body.hidden(_as_batch(tokens), first, cache=self._state, use_cache=True)[0]


def _as_batch(tokens: Ids) -> Tensor:
    return torch.from_numpy(tokens.astype(np.int64))[None]
