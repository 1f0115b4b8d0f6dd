"""One layer's attention, as bands of distances that are attended to apart and then merged.

Plain attention has one band. A method such as Self-Extend adds a far one, whose queries and keys it moves to other
positions. Each key is prepared for its band once (moved, centred and rounded), and a cache keeps it in that form.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from evalkit.kernels.attention import Attended, CausalWindow, attend, attend_for_output, merge
from evalkit.kernels.cache import LayerCache
from evalkit.kernels.masks import Mask

# Takes [batch, heads, positions, width] vectors, and their positions as a range or a tuple.
Move = Callable[[Tensor, Sequence[int]], Tensor]


class AttentionCall(NamedTuple):
    """What one layer attends with. Tensors are [batch, heads, positions, width], and RoPE is already applied."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Mask
    cap: float | None  # Scores are soft-capped to this, as in Gemma 2.

    def plainly(self, visible: CausalWindow | None = None) -> Attended:
        return attend(self.query, self.key, self.value, self.scale, visible or self.mask.visible, self.cap)

    @property
    def stop(self) -> int:
        """The position after the last query's."""
        return self.mask.first_key + self.mask.visible.offset + self.query.shape[2]


@dataclass(frozen=True)
class Band:
    """The keys whose distance from a query is at least `start`, and less than `stop`."""

    start: int = 0
    stop: int | None = None
    move_queries: Move | None = None
    move_keys: Move | None = None


# Takes a layer's mask and the sequence's length so far. Gives the same bands at every length, nearest first.
Bands = Callable[[Mask, int], list[Band]]


def plain_band(mask: Mask, length: int) -> list[Band]:
    return [Band(stop=mask.visible.window)]


def attend_in_bands(
    call: AttentionCall, bands_of: Bands, dtype: torch.dtype | None, cache: LayerCache | None, wants_log_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it is wanted. `dtype` is what the kernels are to compute in."""
    if call.mask.real is not None and bands_of(call.mask, 0) != plain_band(call.mask, 0):
        return _attend_padded(call, call.mask.real, bands_of, dtype)
    bands, first_key = bands_of(call.mask, call.stop), call.mask.first_key
    # Rounding all of a model's own cache for one token gains nothing.
    dtype = kernel_dtype(call, None if cache is None and call.query.shape[2] == 1 else dtype)
    values = call.value[:, :, : call.stop - first_key].to(dtype)
    values = cache.extend("values", values, bands[-1].stop) if cache else values

    result = None
    for number, band in enumerate(bands):
        first = max(call.stop - call.query.shape[2], first_key + band.start)  # The first query with a key in the band.
        if cache or first < call.stop:
            keys, name = call.key[:, :, : call.stop - first_key], f"keys {number}"
            keys, centre = prepare_keys(keys, range(call.stop - keys.shape[2], call.stop), band, dtype, cache, name)
            keys = cache.extend(name, keys, band.stop) if cache else keys
        if first >= call.stop:
            continue
        query = call.query[:, :, first - call.stop :]
        query = band.move_queries(query, range(first, call.stop)) if band.move_queries else query
        held = min(keys.shape[2], values.shape[2])  # Both end at the last query's position.
        window = band.stop - band.start if band.stop else None  # A band is a causal window, moved back by its start.
        visible = CausalWindow(first - band.start - first_key, window, call.mask.visible.allowed)
        visible = visible.from_key(call.stop - held - first_key)
        arguments = query.to(dtype), keys[:, :, -held:], values[:, :, -held:], call.scale, visible, call.cap
        if len(bands) == 1 and not wants_log_sum:
            return attend_for_output(*arguments), None
        part = with_centre(attend(*arguments), query, centre, call.scale)
        if result is not None:
            shared_rows = Attended(*(whole[:, :, first - call.stop :] for whole in result))
            shared_rows.output[:], shared_rows.log_sum[:] = merge(shared_rows, part)
        result = result or part
    assert result is not None
    return result


def kernel_dtype(call: AttentionCall, wanted: torch.dtype | None) -> torch.dtype:
    """A cap is not blind to the centring of keys, so capped attention is never narrowed."""
    return call.query.dtype if wanted is None or call.cap else wanted


def prepare_keys(
    keys: Tensor, positions: Sequence[int], band: Band, dtype: torch.dtype, cache: LayerCache | None, name: str
) -> tuple[Tensor, Tensor | None]:
    """The keys in their band's form, and the centre that was taken from them.

    Some models' keys share a large part. Softmax ignores it, but in 16 bits it would leave no digits for the rest.
    """
    keys = band.move_keys(keys, positions) if band.move_keys else keys
    if dtype.itemsize >= keys.dtype.itemsize:
        return keys.to(dtype), None
    centre = cache.centre(name, keys) if cache else keys.mean(2, keepdim=True)
    return (keys - centre).to(dtype), centre


def with_centre(attended: Attended, query: Tensor, centre: Tensor | None, scale: float) -> Attended:
    """Ready to be merged. Within a band softmax ignores the centre, but its share against others depends on it."""
    output, log_sum = attended
    if centre is not None:
        shared = query.float().unflatten(1, (centre.shape[1], -1)) @ centre[:, :, None].float().mT
        log_sum = log_sum + scale * shared.flatten(1, 2)[..., 0]
    return Attended(output.to(query.dtype), log_sum)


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
