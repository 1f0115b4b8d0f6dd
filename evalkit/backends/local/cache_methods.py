"""Puts a `--cache` into a model, and works out what a real cache of that kind would hold."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from evalkit.kernels import interface
from evalkit.kernels.bands import tokens_kept
from evalkit.kernels.interface import Observed
from evalkit.kernels.masks import Mask
from evalkit.methods.caches import PLAIN_BITS, Cache
from evalkit.models.limits import text_config
from evalkit.records.schema import CachePart
from evalkit.units import LONGEST_CONTEXT


class AttentionLayer(NamedTuple):
    name: str
    mask: Mask
    numbers: int  # Of keys and values, for each token. 0 if it reads another layer's.
    widths: tuple[int, int]  # Of a head's keys, and of its values.


def layers_of(observed: Observed, model: nn.Module) -> list[AttentionLayer]:
    names, layers, earlier = {module: name for name, module in model.named_modules()}, [], set()
    for module, call in observed:  # The calls are all still held, so tensors with one address are the same.
        numbers = sum(part.shape[1] * part.shape[3] for part in (call.key, call.value))
        is_shared, widths = call.key.data_ptr() in earlier, (call.key.shape[3], call.value.shape[3])
        layers.append(AttentionLayer(names[module], call.mask, 0 if is_shared else numbers, widths))
        earlier.add(call.key.data_ptr())
    return layers


class CacheLayout:
    """What a model's attention layers keep. `model` has its method installed, which may hide keys or lift a window."""

    def __init__(self, layers: list[AttentionLayer], model: nn.Module) -> None:
        # For each layer: whether it slides of itself, its numbers a token, and the most tokens that it keeps.
        self._layers: list[tuple[bool, int, int | None]] = []
        self.head_widths = {width for layer in layers for width in layer.widths}
        for name, mask, numbers, _ in layers:
            options = interface.options_of(model.get_submodule(name))
            kept = tokens_kept(options.bands(mask, 1))
            self._layers.append(
                (mask.visible.window is not None, numbers, kept if kept and kept < LONGEST_CONTEXT else None)
            )
        # Beside layers that see everything, sliding ones hold too little to be worth an eviction. kvpress leaves them.
        self._evicts_sliding = all(slides for slides, _, _ in self._layers)

    def keeps_more_than(self, tokens: int) -> bool:
        return any(kept is None or kept > tokens for _, _, kept in self._layers)

    def install(self, cache: Cache, model: nn.Module) -> None:
        rounding = cache.rounding(getattr(text_config(model), "model_type", ""))
        evictor = cache.evictor(self._evicts_sliding)
        for module in model.modules() if rounding or evictor else ():
            interface.configure(module, rounding=rounding, evictor=evictor)

    def parts(self, cache: Cache, after_context: int) -> list[CachePart]:
        """`after_context` tokens come after an eviction, and all stay."""
        rounding, evictor = cache.rounding(), cache.evictor(self._evicts_sliding)
        bits: dict[int | None, float] = defaultdict(float)
        for slides, numbers, kept in self._layers:
            share = evictor.share if evictor and (self._evicts_sliding or not slides) else 1
            bits[kept] += numbers * cache.stored_bits * share
            if share < 1 and after_context:
                bits[min(after_context, kept or after_context)] += numbers * cache.stored_bits * (1 - share)
            if rounding and rounding.group:
                bits[min(rounding.group, kept or rounding.group)] += numbers * (PLAIN_BITS - cache.stored_bits)
        return [CachePart(bytes_a_token=each / 8, most_tokens=kept) for kept, each in bits.items()]
