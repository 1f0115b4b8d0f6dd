"""transformers' attention masks as descriptions, so that none is ever a length-by-length matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import CausalWindow


@dataclass(frozen=True)
class Mask:
    visible: CausalWindow
    first_key: int = 0  # The position of the first key that the cache still holds.
    real: Tensor | None = None  # [batch, positions]: False at padding.
    irregular: bool = False  # It is more than a window and padding: chunks, say, or packed sequences.
    for_token_at: Callable[[int], Mask] | None = None  # The same layer's mask for one new token of one sequence.

    ndim = 4  # With a static cache, `generate` makes the mask itself, and the model takes it for a finished one.

    def contiguous(self) -> Mask:
        return self

    def __getitem__(self, index: Any) -> Mask:
        """Gemma 4 cuts its masks to the positions whose logits are wanted. evalkit always asks for all of them."""
        if not all(part in (slice(None), slice(0, None)) for part in (index if isinstance(index, tuple) else [index])):
            raise TypeError("A part of a mask's description cannot be taken.")
        return self


def describe_mask(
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
    """transformers calls this where it would make a mask."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    first_query, first_key = int(q_offset), int(kv_offset)
    seen = first_query + q_length
    real = None if attention_mask is None or bool(attention_mask[:, :seen].all()) else attention_mask[:, :seen]

    def allowed(rows: slice, keys: slice, padding: Tensor | None = attention_mask, on: Any = device) -> Tensor:
        sizes = batch_size, rows.stop - rows.start, keys.stop - keys.start
        starts = first_query + rows.start, first_key + keys.start
        return sdpa_mask(
            *sizes, *starts, mask_function, padding, allow_is_causal_skip=False, use_vmap=use_vmap, device=on
        )

    @cache  # Every layer asks.
    def for_token_at(position: int) -> Mask:
        return describe_mask(1, 1, position + 1, position, 0, mask_function, None, local_size, use_vmap, device)

    visible = CausalWindow(first_query - first_key, local_size)
    hides, shows = False, False
    if mask_function is not causal_mask_function:
        try:  # On a GPU, each row that is looked at would cost launches and a wait.
            hides, shows = _against_band(visible, partial(allowed, padding=None, on="cpu"), q_length, kv_length)
        except RuntimeError:  # The function holds tensors that are on the GPU.
            hides, shows = _against_band(visible, partial(allowed, padding=None), q_length, kv_length)
    irregular = hides or shows
    if irregular or real is not None:
        visible = replace(visible, window=None if shows else local_size, allowed=allowed)
    return Mask(visible, first_key, real, irregular, for_token_at)


def _against_band(
    visible: CausalWindow, allowed: Callable[[slice, slice], Tensor], queries: int, keys: int
) -> tuple[bool, bool]:
    """Whether a model's mask hides keys inside its window, and whether it shows keys outside, by a sample of rows.

    Chunks and packed sequences do the first. A mask that keeps the prompt in sight does the second.
    """
    step = max(1, (visible.window or queries) - 1)
    rows = list({0, max(0, queries - 2), queries - 1, *range(0, queries, max(step, queries // 64))})
    # [batch, 1, rows, keys]. A mask that is the same for the whole batch is a view of one row, and stays one.
    parts = [allowed(slice(row, row + 1), slice(0, keys)) for row in rows]
    got = torch.cat([part if part.stride(0) else part[:1] for part in parts], dim=2).cpu()
    own, key = torch.tensor(rows, device="cpu")[:, None] + visible.offset, torch.arange(keys, device="cpu")
    if (got & (key > own)).any():
        raise EvalkitError("The model attends to later tokens, so it cannot predict them. Give a causal one.")
    band = (key <= own) & (key > own - (visible.window or keys))
    return bool((band & ~got).any()), bool((got & ~band).any())
