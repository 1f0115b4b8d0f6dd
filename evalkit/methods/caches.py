"""What `--cache` takes: ways to make the cache of keys and values smaller. Here are the base and those that round."""

from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from evalkit.plugins import Plugin
lazy from evalkit.kernels.bands import Rounding
lazy from evalkit.kernels.eviction import Evictor
lazy from evalkit.kernels.rounding import BLOCK, GGML_TYPES, Round, by_channel, by_token, can_rotate, in_pairs, rotated

PLAIN_BITS = 16  # What a deployment keeps of each number, whatever dtype evalkit runs in.
_SCALE_BITS = 16 / 32  # One such number for each block.
# Converting these to GGUF reorders their keys' channels, so other channels share a block's scale there.
_PAIRED_IN_GGUF = {"llama", "mistral", "mixtral", "ministral", "ministral3", "smollm3", "granite", "granitemoe", "olmo"}


class Cache(Plugin):
    evicts: ClassVar[bool] = False

    @property
    def stored_bits(self) -> float:
        """For each number that it keeps, with its share of the scales."""
        return PLAIN_BITS

    def rounding(self, model_type: str = "") -> Rounding | None:
        """`model_type` is the config's."""
        return None

    def remark_on_heads(self, widths: set[int]) -> str | None:
        """What its settings promise, and it cannot do to keys or values with so many channels a head."""
        return None

    def evictor(self, in_sliding_layers: bool) -> Evictor | None:
        return None

    def context_of(self, before_question: int | None, prompt: int) -> int:
        """How many of a prompt's tokens are read before it evicts; 0 if it never does."""
        return 0


class FullCache(Cache):
    name = "full"


class Q8(Cache):
    """llama.cpp's type of this name, for keys after RoPE and for values."""

    name = "q8_0"
    rotate: bool = True

    @property
    def stored_bits(self) -> float:
        return 8 + _SCALE_BITS

    def rounding(self, model_type: str = "") -> Rounding:
        keys: Round
        keys = values = GGML_TYPES[self.name]
        if self.rotate:
            keys, values = partial(rotated, keys, True), partial(rotated, values, False)
        return Rounding(partial(in_pairs, keys) if model_type in _PAIRED_IN_GGUF else keys, values)

    def remark_on_heads(self, widths: set[int]) -> str | None:
        unrotated = " or ".join(str(width) for width in sorted(widths) if self.rotate and not can_rotate(width))
        if not unrotated:
            return None
        return f"as in llama.cpp, heads of {unrotated} channels are not rotated, although the record says rotate=yes"


class Q4(Q8):
    name = "q4_0"

    @property
    def stored_bits(self) -> float:
        return 4 + _SCALE_BITS


class Kivi(Cache):
    """KIVI (Liu et al., 2024): keys are rounded by channel and values by token. The latest 32 tokens stay exact."""

    name = "kivi"
    bits: Annotated[int, Field(ge=1, le=8)] = 2

    @property
    def stored_bits(self) -> float:
        return self.bits + 2 * _SCALE_BITS

    def rounding(self, model_type: str = "") -> Rounding:
        return Rounding(partial(by_channel, self.bits), partial(by_token, self.bits), group=BLOCK)
