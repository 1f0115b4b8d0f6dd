"""evalkit's attention as transformers calls it: one function and one mask for every architecture."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import Attended, CausalWindow, attend, attend_for_output
from evalkit.models.internals import attention_name, configs_of, set_attention_name
from evalkit.usercode import is_from_library

IMPLEMENTATION = "evalkit"
_OPTIONS = "_evalkit_attention"
# What models pass along that does not change the attention.
_INERT = {"position_ids", "cache_position", "position_embeddings", "input_ids", "logits_to_keep"}


@dataclass(frozen=True)
class Mask:
    """A description of a mask, in place of transformers' length-by-length matrix."""

    visible: CausalWindow
    first_key: int = 0  # The position of the first key that the cache still holds.
    real: Tensor | None = None  # [batch, positions]: False at padding.
    irregular: bool = False  # It is more than a window and padding: chunks, say, or packed sequences.

    ndim = 4  # With a static cache, `generate` makes the mask itself, and the model takes it for a finished one.

    def contiguous(self) -> "Mask":
        return self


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


Attender = Callable[[AttentionCall], Attended]


@dataclass(frozen=True)
class LayerOptions:
    """What is fixed for one attention layer. transformers hands its function the module, so they are kept on that."""

    attender: Attender | None = None  # A method's replacement for plain attention.
    is_last: bool = False  # No layer reads this one's output, so it need not compute positions that are not scored.
    dtype: torch.dtype | None = None  # Compute in this, whatever comes in.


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
        AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    for config in configs_of(model):
        set_attention_name(config, implementation)


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask
    first_query, first_key = int(q_offset), int(kv_offset)
    seen = first_query + q_length
    real = None if attention_mask is None or bool(attention_mask[:, :seen].all()) else attention_mask[:, :seen]

    def allowed(rows: slice, keys: slice, padding: Tensor | None = attention_mask) -> Tensor:
        sizes = batch_size, rows.stop - rows.start, keys.stop - keys.start
        starts = first_query + rows.start, first_key + keys.start
        return sdpa_mask(
            *sizes, *starts, mask_function, padding, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )

    visible = CausalWindow(first_query - first_key, local_size)
    hides, shows = False, False
    if mask_function is not causal_mask_function:
        hides, shows = _against_band(visible, allowed, q_length, kv_length)
    irregular = hides or shows
    if irregular or real is not None:
        visible = replace(visible, window=None if shows else local_size, allowed=allowed)
    return Mask(visible, first_key, real, irregular)


def _against_band(visible: CausalWindow, allowed: Callable[..., Tensor], queries: int, keys: int) -> tuple[bool, bool]:
    """Whether a model's mask hides keys inside its window, and whether it shows keys outside, by a sample of rows.

    Chunks and packed sequences do the first. A mask that keeps the prompt in sight does the second.
    """
    hides = shows = False
    step = max(1, (visible.window or queries) - 1)
    rows = {0, max(0, queries - 2), queries - 1, *range(0, queries, max(step, queries // 64))}
    for row in rows:
        got = allowed(slice(row, row + 1), slice(0, keys), None)
        distance = row + visible.offset - torch.arange(keys, device=got.device)
        if bool((got & (distance < 0)).any()):
            raise EvalkitError("The model attends to later tokens, so it cannot predict them. Give a causal one.")
        band = (distance >= 0) & (distance < (visible.window or keys))
        hides, shows = hides or bool((band & ~got).any()), shows or bool((got & ~band).any())
    return hides, shows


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
            return _attend_layer(options_of(module), call, s_aux, scored_positions)

    wants_gradients = torch.is_grad_enabled() and (query.requires_grad or value.requires_grad)
    return (_WithoutGradient.apply(run, query, key, value) if wants_gradients else run()), None


def _attend_layer(options: LayerOptions, call: AttentionCall, sinks: Tensor | None, scored: int | None) -> Tensor:
    query, key, value, scale, mask, cap = call
    dtype, skipped = query.dtype, 0
    if options.is_last and scored and mask.visible.allowed is None:
        skipped = max(0, query.shape[2] - scored)
        query = query[:, :, skipped:]
        mask = replace(mask, visible=replace(mask.visible, offset=mask.visible.offset + skipped))
    if options.attender is None and sinks is None:
        if options.dtype and not cap:
            query, key, value = narrow(query, key, value, options.dtype)
        output = attend_for_output(query, key, value, scale, mask.visible, cap)
    else:
        output, log_sum = (options.attender or AttentionCall.plainly)(call._replace(query=query, mask=mask))
        if sinks is not None:  # A learnt score for each head, which takes its share of the softmax and has no value.
            output = output * torch.sigmoid(log_sum - sinks.view(1, -1, 1))[..., None]
    output = output.transpose(1, 2).to(dtype)
    return nn.functional.pad(output, (0, 0, 0, 0, skipped, 0)) if skipped else output.contiguous()


def narrow(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Round to 16 bits after centring the keys: softmax ignores what they share, and rounding would not."""
    return query.to(dtype), (key - key.mean(2, keepdim=True)).to(dtype), value.to(dtype)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, but never lets a backward pass skip the attention unnoticed."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return run().clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise EvalkitError("evalkit's attention is for inference only. Train outside `self_extend`.")
