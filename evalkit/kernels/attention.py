"""Causal attention in blocks of queries, so that memory is linear in length on every device.

Queries are [batch, heads, queries, width]; keys and values may have fewer heads.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from evalkit.kernels import operators

log = logging.getLogger(__name__)

LOG2_E = math.log2(math.e)
# The score of a hidden key. With -inf, a padded query that sees no key would give NaN, which later layers spread.
_HIDDEN = -1e30
SCORES_AT_ONCE = {"cpu": 2**22, "accelerator": 2**25}
_KEYS_AT_ONCE = 2048
_FUSED_BLOCK = {"cpu": 128, "accelerator": 1024}
# Below this many scores a head, a call for each head costs more than oneDNN gains.
_ONEDNN_FROM_SCORES = 2**17
# The fused kernels that were wanted and failed their trial, each with the reason. A run clears it when it starts.
failed_kernels: dict[str, str] = {}


class Attended(NamedTuple):
    output: Tensor
    log_sum: Tensor  # Of each query's exponentiated scores, in F32.


@dataclass(frozen=True)
class CausalWindow:
    """Which keys each query sees: query i sees key j where 0 <= i + offset - j < window.

    `offset` is the number of keys before the first query, as with a cache. `allowed(queries, keys)` hides more.
    """

    offset: int = 0
    window: int | None = None
    allowed: Callable[[slice, slice], Tensor] | None = None

    def blocks(self, queries: int, size: int) -> Iterator[tuple[slice, slice]]:
        """Each block of queries, with the keys that any of them can see.

        The largest comes first, so that each block's scores fit in the memory that the last one freed.
        """
        for start in reversed(range(0, queries, size)):
            stop = min(start + size, queries)
            first_key = max(0, self.offset + start - self.window + 1) if self.window else 0
            yield slice(start, stop), slice(first_key, self.offset + stop)

    def is_plain(self, queries: int) -> bool:
        return self.allowed is None and (self.window is None or self.window >= self.offset + queries)

    def from_key(self, first: int) -> CausalWindow:
        """The same, for keys whose `first` earliest ones have been left out."""
        allowed = self.allowed

        def shifted(rows: slice, keys: slice) -> Tensor:
            assert allowed
            return allowed(rows, slice(keys.start + first, keys.stop + first))

        return CausalWindow(self.offset - first, self.window, shifted if allowed else None)


Route = Callable[[Tensor, Tensor, Tensor, float, CausalWindow], Attended | Tensor]


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow, cap: float | None = None
) -> Attended:
    """Attention by the fastest route that this device has. `cap` soft-caps the scores."""
    key, value, visible = _in_sight(query, key, value, visible)
    if _by_head_is_faster(query, key, visible):
        return _attend_explicitly(query, key, value, scale, visible, cap, by_head=True)
    width, value_width = query.shape[-1], value.shape[-1]
    if cap is None and query.is_cuda and value_width < width:  # As in DeepSeek. The kernels want one width.
        output, log_sum = attend(query, key, F.pad(value, (0, width - value_width)), scale, visible)
        return Attended(output[..., :value_width], log_sum)
    if cap is None and value_width == width:
        if visible.allowed is None and has_flash(query.device, query.dtype, width):
            return _attend_flash(query, key, value, scale, visible)
        if not query.is_mps and has_fused(query.device, query.dtype, width):
            return _attend_fused(query, key, value, scale, visible)
    return _attend_explicitly(query, key, value, scale, visible, cap, by_head=False)


def attend_for_output(
    query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow, cap: float | None = None
) -> Tensor:
    """`attend` without the log-sum-exp. torch's public function can then serve, which has more kernels to pick from."""
    key, value, visible = _in_sight(query, key, value, visible)
    device, dtype, width = query.device, query.dtype, query.shape[-1]
    if cap is None and value.shape[-1] == width:
        if visible.offset == 0 and visible.is_plain(query.shape[2]) and has_flash(device, dtype, width):
            # On recent cards it picks cuDNN's kernel, which is faster still. Without any, it would store all scores.
            arguments = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
            if torch.backends.cuda.can_use_flash_attention(arguments):
                return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        if query.is_mps and _passes_trial(_attend_publicly, device, dtype, width):
            return _attend_publicly(query, key, value, scale, visible)
    return attend(query, key, value, scale, visible, cap).output


def attend_to_all(query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None = None) -> Attended:
    """Every query sees every key."""
    width, after_keys = query.shape[-1], CausalWindow(key.shape[2])
    if (by_head := _by_head_is_faster(query, key, after_keys)) or cap or value.shape[-1] != width or query.is_mps:
        return _attend_explicitly(query, key, value, scale, after_keys, cap, by_head)
    if has_fused(query.device, query.dtype, width):
        return Attended(*operators.fused_attention(query, key, value, scale, causal=False))
    return _attend_explicitly(query, key, value, scale, after_keys, cap, by_head=False)


def attend_where(
    query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, masks: list[Tensor]
) -> Attended:
    """Each query sees the keys that all the masks show. They broadcast to [batch, key heads, queries, keys]."""
    result, key, value = _empty_result(query, value), key.float(), value.float()
    size = max(1, SCORES_AT_ONCE[_kind(query)] // (query.shape[:2].numel() * key.shape[2]))
    for rows in (slice(start, start + size) for start in range(0, query.shape[2], size)):
        scores = scores_of(query[:, :, rows], key, scale, cap)
        for mask in masks:
            scores.masked_fill_(~(mask if mask.shape[-2] == 1 else mask[..., rows, :]).unsqueeze(-3), _HIDDEN)
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).mul_(LOG2_E).exp2_().sum(-1, keepdim=True).flatten(1, 2)
        result.output[:, :, rows] = _times_transposed(scores.flatten(1, 2), value.mT).div_(total)
        result.log_sum[:, :, rows] = total.log_().add_(top.flatten(1, 2))[..., 0]
    return result


def scores_of(query: Tensor, key: Tensor, scale: float, cap: float | None) -> Tensor:
    """[batch, key heads, query heads that share one, queries, keys], in F32."""
    scores = _times_transposed(query.float() * scale, key.float()).unflatten(1, (key.shape[1], -1))
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def _in_sight(query: Tensor, key: Tensor, value: Tensor, visible: CausalWindow) -> tuple[Tensor, Tensor, CausalWindow]:
    """Without the keys that no query sees. One new token then sees all that are left, and needs no mask."""
    _, keys = next(visible.blocks(query.shape[2], query.shape[2]))
    if keys == slice(0, key.shape[2]):
        return key, value, visible
    return key[:, :, keys], value[:, :, keys], visible.from_key(keys.start)


def has_flash(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    could = device.type == "cuda" and dtype.itemsize == 2 and operators.has_bf16_products(device)
    return could and width <= 256 and width % 8 == 0 and _passes_trial(_attend_flash, device, dtype, width)


def has_fused(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    return _passes_trial(_attend_fused, device, dtype, width)


def _passes_trial(route: Route, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    if fault := _fault_in_trial(route, device, dtype, width):
        failed_kernels["FlashAttention" if route is _attend_flash else "fused attention"] = fault
    return not fault


@cache
def _fault_in_trial(route: Route, device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """None if a fused kernel runs here, and gives what the explicit form gives on the CPU."""
    noise = torch.randn(3, 1, 4, 1100, width, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    tolerance, fault = 2e-4 if dtype == torch.float32 else 6e-2, None
    # A whole pass, a window after a cache, and one token after many: libraries have another kernel for each.
    for queries, visible in (37, CausalWindow()), (37, CausalWindow(20, 24)), (1, CausalWindow(1099)):
        parts = 2 * noise[0, :, :, :queries], *noise[1:, :, :2, : visible.offset + queries]
        query, key, value = (part.float() for part in parts)
        expected = _attend_explicitly(query, key, value, width**-0.5, visible, None, by_head=False)
        try:
            query, key, value = (part.to(device) for part in parts)
            got = route(query, key, value, width**-0.5, visible)
            pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected.output)]
            if not all(torch.allclose(ours.cpu().float(), wanted, 0, tolerance) for ours, wanted in pairs):
                fault = "torch's kernel disagrees with the plain form"
        except RuntimeError as error:
            if operators.is_out_of_memory(error):  # That says nothing of the kernel, and must not be remembered.
                raise
            log.debug("A fused attention kernel failed.", exc_info=error)
            fault = f"torch's kernel raised {type(error).__name__}"
    return fault


def merge(first: Attended, second: Attended) -> Attended:
    """Attention over two disjoint sets of keys, as if under one softmax."""
    share = torch.sigmoid(second.log_sum - first.log_sum)[..., None].to(first.output.dtype)
    return Attended(first.output.lerp(second.output, share), torch.logaddexp(first.log_sum, second.log_sum))


def _kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "accelerator"


def _by_head_is_faster(query: Tensor, key: Tensor, visible: CausalWindow) -> bool:
    rows = query.shape[2] * query.shape[1] // key.shape[1]
    keys = min(visible.offset + query.shape[2], visible.window or math.inf)
    large = rows >= 64 and rows * keys >= _ONEDNN_FROM_SCORES
    has_both = query.dtype == torch.float32 and operators.has_onednn(query.device, query.dtype)
    return large and visible.allowed is None and has_both and _by_head_wins_trial()


@cache
def _by_head_wins_trial() -> bool:
    """torch's fused attention multiplies with MKL, which on some processors has half the speed of oneDNN.

    On others it is as fast, and then the fused form wins. Their names and features do not tell the two kinds apart.
    """
    query = torch.ones(1, 2, 2048, 64, dtype=torch.float32, device="cpu")
    arguments = query, query, query, 1 / 64, CausalWindow()
    routes = partial(_attend_explicitly, *arguments, cap=None, by_head=True), partial(_attend_fused, *arguments)
    if not has_fused(query.device, query.dtype, 64):
        return True
    by_head, fused = operators.fastest_times(*routes, repeats=3)
    return by_head < fused


def _empty_result(query: Tensor, value: Tensor) -> Attended:
    batch, heads, queries, _ = query.shape
    # Laid out as the model wants it next, to save a copy.
    output = query.new_empty(batch, queries, heads, value.shape[-1]).transpose(1, 2)
    return Attended(output, query.new_empty(batch, heads, queries, dtype=torch.float32))


def _attend_flash(query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow) -> Attended:
    window = None if visible.is_plain(query.shape[2]) else visible.window
    return Attended(*operators.flash_attention(query, key, value, scale, window))


def _attend_publicly(query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow) -> Tensor:
    """For a Mac, whose only fused kernel is the public one. It may hold its scores, so it gets a block at a time."""
    output = _empty_result(query, value).output
    for rows, keys in visible.blocks(query.shape[2], _block_size(query, visible)):
        parts = query[:, :, rows].contiguous(), key[:, :, keys].contiguous(), value[:, :, keys].contiguous()
        bias = _bias(query, visible, rows, keys)
        output[:, :, rows] = F.scaled_dot_product_attention(*parts, bias, scale=scale, enable_gqa=True)
    return output


def _bias(query: Tensor, visible: CausalWindow, rows: slice, keys: slice) -> Tensor:
    shape = (len(query) if visible.allowed else 1, 1, rows.stop - rows.start, keys.stop - keys.start)
    return _hide(query.new_zeros(shape), visible, rows, keys)


def _block_size(query: Tensor, visible: CausalWindow) -> int:
    """So many queries of every head have no more than `SCORES_AT_ONCE`. A power of two keeps the shapes few."""
    batch, heads, queries, _ = query.shape
    reach = min(visible.offset + queries, visible.window or math.inf)
    return 2 ** int(math.log2(max(16, min(1024, SCORES_AT_ONCE[_kind(query)] / (batch * heads * reach)))))


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow) -> Attended:
    def over(rows: slice, keys: slice, causal: bool, bias: Tensor | None = None) -> Attended:
        return Attended(
            *operators.fused_attention(query[:, :, rows], key[:, :, keys], value[:, :, keys], scale, causal, bias)
        )

    queries, everyone = query.shape[2], slice(None)
    if visible.is_plain(queries):
        if queries == 1:
            return over(everyone, slice(visible.offset + 1), causal=False)
        own = over(everyone, slice(visible.offset, visible.offset + queries), causal=True)
        return merge(own, over(everyone, slice(visible.offset), causal=False)) if visible.offset else own
    result = _empty_result(query, value)
    for rows, keys in visible.blocks(queries, _FUSED_BLOCK[_kind(query)]):
        bias = _bias(query, visible, rows, keys)
        result.output[:, :, rows], result.log_sum[:, :, rows] = over(rows, keys, False, bias)
    return result


def _attend_explicitly(
    query: Tensor, key: Tensor, value: Tensor, scale: float, visible: CausalWindow, cap: float | None, by_head: bool
) -> Attended:
    batch, heads, queries, _ = query.shape
    sharing = heads // key.shape[1]
    result = _empty_result(query, value)
    if not by_head:
        _attend_blocks(query, key.float(), value.float(), scale, visible, cap, _block_size(query, visible), result)
        return result
    reach = min(visible.offset + queries, visible.window or math.inf)
    # Tall blocks multiply faster, but waste more work on the masked corners.
    reach = min(reach, _KEYS_AT_ONCE) if visible.is_plain(queries) else reach
    size = 512 if sharing == 1 and not visible.window else 256
    size = int(max(64, min(size, SCORES_AT_ONCE["cpu"] // (sharing * reach) // 64 * 64)))
    for row, head in product(range(batch), range(key.shape[1])):
        sharers = row, slice(head * sharing, (head + 1) * sharing)
        head_key, head_value = key[row, head].contiguous(), value[row, head].contiguous()
        into = Attended(result.output[sharers], result.log_sum[sharers])
        _attend_blocks(query[sharers], head_key, head_value, scale, visible, cap, size, into)
    return result


def _attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    visible: CausalWindow,
    cap: float | None,
    size: int,
    into: Attended,
) -> None:
    """Scores are kept in base 2, because `exp2` is several times faster than `exp` on the CPU.

    If the keys end where the queries begin, nothing is hidden.
    """
    held = key.shape[-2]
    query = query.float() * (scale / cap if cap else scale * LOG2_E)
    stretch = _KEYS_AT_ONCE if key.ndim == 2 and visible.is_plain(query.shape[-2]) else math.inf

    def over(rows: slice, keys: slice, masked: bool) -> Attended:
        scores = _times_transposed(query[..., rows, :], key[..., keys, :])
        if cap:
            scores.tanh_().mul_(cap * LOG2_E)
        top = (_hide(scores, visible, rows, keys) if masked else scores).amax(-1, keepdim=True)
        total = scores.sub_(top).exp2_().sum(-1, keepdim=True)
        output = _times_transposed(scores, value[..., keys, :].mT).div_(total)
        return Attended(output, total.log2_().add_(top).squeeze(-1).div_(LOG2_E))

    for rows, keys in visible.blocks(query.shape[-2], size):
        # Whole stretches of keys that every row sees go separately, which keeps shapes few and scores small.
        stretches = int(min(visible.offset + rows.start, held - 1) // stretch)
        last = slice(max(keys.start, stretches * _KEYS_AT_ONCE), keys.stop)
        result = over(rows, last, masked=held > visible.offset)
        for start in range(0, stretches * _KEYS_AT_ONCE, _KEYS_AT_ONCE):
            result = merge(result, over(rows, slice(start, start + _KEYS_AT_ONCE), masked=False))
        into.output[..., rows, :], into.log_sum[..., rows] = result


def _times_transposed(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.mT`, where several heads of `rows` may share one of `matrix`."""
    if matrix.ndim == 2:
        return operators.linear(rows, matrix)
    stacked = rows.reshape(*matrix.shape[:2], -1, rows.shape[-1])
    return (stacked @ matrix.mT).view(*rows.shape[:-1], -1)


def _hide(scores: Tensor, visible: CausalWindow, rows: slice, keys: slice) -> Tensor:
    """Mask a block in place, touching only its two corners unless `visible.allowed` needs more."""
    height, width = scores.shape[-2:]
    future = _triangle(height, scores.device, scores.dtype)
    scores[..., width - height :].add_(future)
    if visible.window:
        # The block's first row sees all of its keys that are early enough; each next row loses one more.
        slack = keys.start - (visible.offset + rows.start - visible.window + 1)
        if slack < height - 1:
            past = future.mT[:, slack:][:, :width]
            scores[..., : past.shape[1]].add_(past)
    if visible.allowed:
        scores.masked_fill_(~visible.allowed(rows, keys).to(scores.device), _hidden_in(scores.dtype))
    return scores


def _hidden_in(dtype: torch.dtype) -> float:
    return max(_HIDDEN, torch.finfo(dtype).min)


@lru_cache(maxsize=8)
def _triangle(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.full((size, size), -torch.inf, device=device, dtype=dtype).triu_(1)
