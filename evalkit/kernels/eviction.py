"""Eviction: once a context has been read, each key head keeps a share of its keys for the tokens that follow.

The others stay in the cache and are masked. So keys keep their positions, and the next prompt can still start from
any part of this one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import scores_of
from evalkit.kernels.bands import AttentionCall, Band
from evalkit.kernels.forms import Form, Held
from evalkit.kernels.masks import Mask
from evalkit.kernels.operators import upload

OBSERVED = 64  # The context's last so many queries come in one pass, so that a score can use their attention.
# For a pass without a cache: how many of each row's first tokens are its context.
context_in_use: ContextVar[int] = ContextVar("context_in_use", default=0)


@dataclass(frozen=True)
class Context:
    """One layer's context as its last token sees it, in F32. Tokens are in order."""

    keys: Tensor  # [key heads, tokens, width], after RoPE.
    values: Tensor  # [key heads, tokens, width]
    # Gives the attention weights of the last n tokens, for n up to 64: [key heads, heads that share one, n, tokens].
    attention: Callable[[int], Tensor]
    layer: int


class Evictor(NamedTuple):
    scores: Callable[[Context], Tensor]  # [key heads, tokens]. The highest are kept.
    share: float
    in_sliding_layers: bool

    def acts_on(self, mask: Mask) -> bool:
        return self.in_sliding_layers or mask.visible.window is None


@contextmanager
def evicting_after(context: int) -> Iterator[None]:
    before = context_in_use.set(context)
    try:
        yield
    finally:
        context_in_use.reset(before)


def choose_keys(
    call: AttentionCall, bands: list[Band], held: dict[Form, Held], evictor: Evictor, context: int, layer: int
) -> Tensor:
    """[batch, key heads, context]: True where a key is kept. The call has the context's last queries."""
    seen = [(span, Form.pair_of(band)) for band in bands if (span := band.keys_of(context - 1))]
    seen.sort(key=lambda pair: pair[0].start)
    keys, values = (torch.cat([held[forms[at]].uncentred(span) for span, forms in seen], 2) for at in (0, 1))
    positions = torch.cat([torch.arange(span.start, span.stop, device=keys.device) for span, _ in seen])

    def attention(row: int, queries: int) -> Tensor:
        if not 0 < queries <= OBSERVED:
            raise EvalkitError(f"An eviction can have the attention of 1 to {OBSERVED} last tokens, not {queries}.")
        weights = _weights(call, bands, held, range(max(0, context - queries), context), slice(row, row + 1))
        return weights if len(positions) == context else weights[..., positions]

    kept = torch.zeros(*keys.shape[:2], context, dtype=torch.bool, device=keys.device)
    for row in range(len(keys)):
        scores = evictor.scores(Context(keys[row], values[row], partial(attention, row), layer))
        best = scores.topk(max(1, int(len(positions) * evictor.share)), sorted=False).indices
        kept[row].scatter_(1, positions[best].expand(keys.shape[1], -1), True)
    return kept


def _weights(call: AttentionCall, bands: list[Band], held: dict[Form, Held], queries: range, row: slice) -> Tensor:
    """[key heads, heads that share one, queries, every position up to the last query's]"""
    query, heads = call.queries_at(queries)[row], call.key.shape[1]
    shape = heads, query.shape[1] // heads, len(queries), queries.stop
    scores = torch.full(shape, -torch.inf, device=query.device, dtype=torch.float32)
    for band in bands:
        if span := band.keys_of_any(queries):
            moved = band.move_queries(query, queries) if band.move_queries else query
            own = scores_of(moved, held[Form.pair_of(band)[0]].uncentred(span)[row], call.scale, call.cap)[0]
            place = scores[..., span.start : span.stop]
            place[:] = torch.where(band_mask(band, queries, span, query.device), own, place)
    return scores.softmax(-1)


def band_mask(band: Band, queries: Sequence[int], keys: range, device: torch.device) -> Tensor:
    """[queries, keys]: True where the band shows a key."""
    ends = torch.tensor([(span.start, span.stop) for span in map(band.keys_of, queries)], device="cpu")
    ends, positions = upload(ends, device), torch.arange(keys.start, keys.stop, device=device)
    return (ends[:, :1] <= positions) & (positions < ends[:, 1:])


def kept_mask(kept: Tensor, keys: range) -> Tensor:
    """[batch, key heads, 1, keys]. Those after the context are all kept."""
    part = kept[:, :, keys.start : keys.stop]
    return torch.cat([part, part.new_ones(*part.shape[:2], len(keys) - part.shape[2])], 2)[:, :, None]
