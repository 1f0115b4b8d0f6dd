"""One layer's attention: its bands are attended to apart, by fused kernels, and merged as under one softmax."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from evalkit.kernels.attention import (
    Attended,
    CausalWindow,
    attend,
    attend_for_output,
    attend_to_all,
    attend_where,
    merge,
)
from evalkit.kernels.bands import AttentionCall, Band, Bands, Piece, plain_band
from evalkit.kernels.cache import LayerCache
from evalkit.kernels.eviction import Evictor, band_mask, choose_keys, kept_mask
from evalkit.kernels.forms import Form, Held, hold, kernel_dtype, with_centre
from evalkit.kernels.masks import Mask


class Evicted(NamedTuple):
    """The tokens after the first `context` see only the keys that `evictor` keeps of those."""

    evictor: Evictor
    context: int
    layer: int


def attend_in_bands(
    call: AttentionCall,
    bands_of: Bands,
    dtype: torch.dtype | None,
    cache: LayerCache | None,
    wants_log_sum: bool,
    evicted: Evicted | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it is wanted. `dtype` is what the kernels are to compute in."""
    if call.mask.real is not None and bands_of(call.mask, 0) != plain_band(call.mask, 0):
        return _attend_padded(call, call.mask.real, bands_of, dtype)
    bands, queries = bands_of(call.mask, call.stop), call.queries
    # One token on transformers' own cache: converting all its keys to 16 bits would cost more than it saves.
    dtype = kernel_dtype(call, None if cache is None and len(queries) == 1 else dtype)
    held, kept, after = hold(call, bands, dtype, cache), None, range(call.stop, call.stop)
    if evicted and call.stop >= evicted.context:
        chosen, after = cache.whole.kept if cache else {}, range(max(queries.start, evicted.context), call.stop)
        if queries.start < evicted.context:
            chosen[cache.call if cache else 0] = choose_keys(call, bands, held, *evicted)
        kept = chosen[cache.call if cache else 0]

    work = {band: list(band.pieces(range(queries.start, after.start))) for band in bands}
    for band in bands if after else ():
        work[band] += [Piece(after, span)] if (span := band.keys_of_any(after)) else []
    is_one_call, result = sum(map(len, work.values())) == 1, None
    for band, piece, query in _with_queries(call, work):
        keys, values = (held[form] for form in Form.pair_of(band))
        arguments = query.to(dtype), keys.at(piece.keys), values.at(piece.keys), call.scale
        if piece.is_causal:
            if is_one_call and not wants_log_sum:
                return attend_for_output(*arguments, _window(call.mask, band, piece), call.cap), None
            part = attend(*arguments, _window(call.mask, band, piece), call.cap)
        elif piece.is_whole:
            part = attend_to_all(*arguments, call.cap)
        else:
            masks = [] if len(piece.queries) == 1 else [band_mask(band, piece.queries, piece.keys, query.device)]
            masks += [kept_mask(kept, piece.keys)] if kept is not None and piece.queries == after else []
            part = attend_where(*arguments, call.cap, masks)
        part = with_centre(part, query, keys.centre, call.scale)
        if result is None and piece.queries == queries:
            result = part
            continue
        result = result or Attended(*(each.new_empty(*each.shape[:2], len(queries), *each.shape[3:]) for each in part))
        rows = slice(piece.queries.start - queries.start, piece.queries.stop - queries.start)
        own = Attended(*(whole[:, :, rows] for whole in result))
        # Every query has keys in the first band, so that is what fills the result.
        own.output[:], own.log_sum[:] = part if band is bands[0] else merge(own, part)
    assert result is not None
    return result


def _with_queries(call: AttentionCall, work: dict[Band, list[Piece]]) -> Iterator[tuple[Band, Piece, Tensor]]:
    """Queries are moved once for all of a band's pieces."""
    for band, pieces in work.items():
        if pieces:
            positions = range(pieces[0].queries.start, pieces[-1].queries.stop)
            query = call.queries_at(positions)
            moved = Held(band.move_queries(query, positions) if band.move_queries else query, positions.start)
            yield from ((band, piece, moved.at(piece.queries)) for piece in pieces)


def _window(mask: Mask, band: Band, piece: Piece) -> CausalWindow:
    """A band is a causal window, moved back by its start. The model's mask counts keys from its `first_key`."""
    width = band.stop - band.start if band.stop else None
    visible = CausalWindow(piece.queries.start - band.start - mask.first_key, width, mask.visible.allowed)
    return visible.from_key(piece.keys.start - mask.first_key)


def _attend_padded(call: AttentionCall, real: Tensor, bands_of: Bands, dtype: torch.dtype | None) -> Attended:
    """Each row alone, without its padding, so that its positions start at its first real token."""
    query, key, value, scale, mask, cap = call
    output = query.new_zeros(*query.shape[:3], value.shape[-1])
    log_sum = query.new_zeros(query.shape[:3], dtype=torch.float32)
    for row, is_real in enumerate(real.to(query.device)):
        keys = is_real[mask.first_key :].nonzero()[:, 0]
        queries = keys[keys >= mask.visible.offset] - mask.visible.offset
        if len(queries):
            this, visible = slice(row, row + 1), CausalWindow(len(keys) - len(queries), mask.visible.window)
            unpadded = Mask(visible, first_key=int(is_real[: mask.first_key].sum()))
            alone = AttentionCall(
                query[this, :, queries], key[this, :, keys], value[this, :, keys], scale, unpadded, cap
            )
            parts = attend_in_bands(alone, bands_of, dtype, None, wants_log_sum=True)
            output[this, :, queries], log_sum[this, :, queries] = parts  # type: ignore[assignment]
    return Attended(output, log_sum)
