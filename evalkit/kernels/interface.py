"""evalkit's attention as transformers calls it: one function and one mask for every architecture."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from evalkit.errors import EvalkitError
from evalkit.kernels.banded import Evicted, attend_in_bands
from evalkit.kernels.bands import AttentionCall, Band, Bands, Rounding, plain_band, with_rounding
from evalkit.kernels.branches import BranchLayer, attend_from_branches
from evalkit.kernels.cache import LayerCache, caches_in_use
from evalkit.kernels.eviction import OBSERVED, Evictor, context_in_use
from evalkit.kernels.masks import Mask, describe_mask
from evalkit.models.internals import attention_name, configs_of, set_attention_name
from evalkit.usercode import is_from_library

IMPLEMENTATION = "evalkit"
_OPTIONS = "_evalkit_attention"
# What models pass along that does not change the attention.
_INERT = {"position_ids", "cache_position", "position_embeddings", "input_ids", "logits_to_keep"}


@dataclass(frozen=True)
class LayerOptions:
    """What is fixed for one attention layer. transformers hands its function the module, so they are kept on that."""

    bands: Bands = plain_band  # A method may show the model other positions than the true ones.
    is_last: bool = False  # No layer reads this one's output, so it need not compute positions that are not scored.
    dtype: torch.dtype | None = None  # Compute in this, whatever comes in.
    layer: int | None = None  # The decoder layer that it is in.
    rounding: Rounding | None = None  # These two are what `--cache` sets.
    evictor: Evictor | None = None

    def rounded_bands(self, mask: Mask, length: int) -> list[Band]:
        bands = with_rounding(self.bands(mask, length), self.rounding)
        if mask.irregular and (len(bands) > 1 or (self.evictor and self.evictor.acts_on(mask))):
            raise EvalkitError("This --cache needs attention that goes by distance alone, and the model's does not.")
        return bands

    def evicted(self, call: AttentionCall, cache: LayerCache | None) -> Evicted | None:
        context = cache.whole.context if cache else context_in_use.get()
        is_evicted = context and self.evictor and self.evictor.acts_on(call.mask)
        return Evicted(self.evictor, context, self.layer or 0) if self.evictor and is_evicted else None


Observed = list[tuple[nn.Module, AttentionCall]]
_observed: ContextVar[Observed | None] = ContextVar("observed", default=None)


@contextmanager
def observing() -> Iterator[Observed]:
    """Gives a list, which gets what each attention layer is called with meanwhile."""
    calls: Observed = []
    before = _observed.set(calls)
    try:
        yield calls
    finally:
        _observed.reset(before)


def options_of(module: nn.Module) -> LayerOptions:
    return vars(module).get(_OPTIONS) or LayerOptions()


def configure(module: nn.Module, **options: Any) -> None:
    vars(module)[_OPTIONS] = replace(options_of(module), **options)


def unconfigure(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_OPTIONS, None)


def has_users_attention(model: nn.Module) -> bool:
    """Whether the model is set to an attention function that someone registered themselves, under whatever name."""
    names = {(attention_name(config) or "eager").removeprefix("paged|") for config in configs_of(model)}
    tables = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
    functions = [table[name] for name in names - {IMPLEMENTATION} for table in tables if name in table]
    if "eager" in names:  # Each architecture has its own, in its own file.
        files = {sys.modules.get(type(module).__module__) for module in model.modules()}
        functions += [function for file in files if (function := getattr(file, "eager_attention_forward", None))]
    return not all(map(is_from_library, functions))


def use_attention(model: nn.Module, implementation: str) -> None:
    if implementation == IMPLEMENTATION:
        AttentionInterface.register(IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    for config in configs_of(model):
        set_attention_name(config, implementation)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    scored_positions: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, positions, width] in, and [batch, positions, heads, width] out.

    `scored_positions` is how many of the last positions the caller needs. It gives that to the model's forward, and
    transformers passes keywords that it does not know on to this function.
    """
    unknown = [name for name, given in others.items() if isinstance(given, Tensor) and name not in _INERT]
    if unknown or dropout or not isinstance(attention_mask, Mask):
        cause = unknown[0] if unknown else "dropout (call `model.eval()`)" if dropout else "a mask of its own"
        raise EvalkitError(f"evalkit's attention cannot run {type(module).__name__} with {cause}.")

    def run() -> Tensor:
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        with torch.autocast(query.device.type, enabled=False):  # Under it, RoPE widens queries but not values.
            call = AttentionCall(query, key.to(query.dtype), value.to(query.dtype), scale, attention_mask, softcap)
            if (observed := _observed.get()) is not None:
                observed.append((module, call))
            options, in_use = options_of(module), caches_in_use.get()
            caches = [cache.next_layer(options.layer) for cache in in_use]
            if len(caches) <= 1 and not any(isinstance(cache, BranchLayer) for cache in caches):
                return _attend_layer(options, s_aux, scored_positions, call, *caches)
            spans = zip(pairwise(accumulate((cache.rows for cache in in_use), initial=0)), caches, strict=True)
            return torch.cat([_attend_rows(options, s_aux, call, slice(*rows), cache) for rows, cache in spans])

    wants_gradients = torch.is_grad_enabled() and (query.requires_grad or value.requires_grad)
    return (_WithoutGradient.apply(run, query, key, value) if wants_gradients else run()), None


def _attend_rows(
    options: LayerOptions, sinks: Tensor | None, call: AttentionCall, rows: slice, cache: LayerCache | BranchLayer
) -> Tensor:
    """In a batch of single tokens, a row has a cache and a length of its own, or several rows share a trunk."""
    assert call.mask.for_token_at
    query, key, value = (part[rows].transpose(0, 2) for part in call[:3])  # [1, heads, rows, width]
    latest = cache.length if isinstance(cache, LayerCache) else max(cache.branches.new_positions)
    call = AttentionCall(query, key, value, call.scale, call.mask.for_token_at(latest), call.cap)
    if isinstance(cache, LayerCache):
        return _attend_layer(options, sinks, None, call, cache)
    is_evicted = options.evicted(call, cache.trunk) is not None
    output = _with_sinks(*attend_from_branches(call, options.rounded_bands, options.dtype, cache, is_evicted), sinks)
    return output.permute(2, 0, 1, 3).to(query.dtype)


def _with_sinks(output: Tensor, log_sum: Any, sinks: Tensor | None) -> Tensor:
    """A sink is a learnt score for each head, which takes its share of the softmax and has no value."""
    return output if sinks is None else output * torch.sigmoid(log_sum - sinks.view(1, -1, 1))[..., None]


def _attend_layer(
    options: LayerOptions,
    sinks: Tensor | None,
    scored: int | None,
    call: AttentionCall,
    cache: LayerCache | None = None,
) -> Tensor:
    """With `cache`, the call has only the new tokens' keys and values."""
    query, mask, skipped, evicted = call.query, call.mask, 0, options.evicted(call, cache)
    if options.is_last and scored and mask.visible.allowed is None:
        skipped = max(0, query.shape[2] - scored)
        if evicted and evicted.context - 1 in call.queries:  # The eviction's score may need the last queries.
            skipped = min(skipped, max(0, evicted.context - OBSERVED - call.queries.start))
        mask = replace(mask, visible=replace(mask.visible, offset=mask.visible.offset + skipped))
        call = call._replace(query=query[:, :, skipped:], mask=mask)
    output, log_sum = attend_in_bands(call, options.rounded_bands, options.dtype, cache, sinks is not None, evicted)
    output = _with_sinks(output, log_sum, sinks).transpose(1, 2).to(query.dtype)
    return nn.functional.pad(output, (0, 0, 0, 0, skipped, 0)) if skipped else output.contiguous()


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, but never lets a backward pass skip the attention unnoticed."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return run().clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise EvalkitError("evalkit's attention is for inference only. Train outside `evalkit.extend`.")
