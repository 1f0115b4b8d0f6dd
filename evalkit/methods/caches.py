"""What `--cache` takes: ways to make the cache of keys and values smaller. Here are the base and those that round."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from evalkit.plugins import Plugin

if TYPE_CHECKING:
    from evalkit.kernels.bands import Rounding
    from evalkit.kernels.eviction import Evictor

PLAIN_BITS = 16  # What a deployment keeps of each number, whatever dtype evalkit runs in.
_SCALE_BITS = 16 / 32  # One such number for each block.


class Cache(Plugin):
    evicts: ClassVar[bool] = False

    @property
    def stored_bits(self) -> float:
        """For each number that it keeps, with its share of the scales."""
        return PLAIN_BITS

    def rounding(self) -> "Rounding | None":
        return None

    def evictor(self, in_sliding_layers: bool) -> "Evictor | None":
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

    def rounding(self) -> "Rounding":
        from evalkit.kernels.bands import Rounding
        from evalkit.kernels.rounding import GGML_TYPES, rotated

        plain = GGML_TYPES[self.name]
        if not self.rotate:
            return Rounding(plain, plain)
        return Rounding(partial(rotated, plain, True), partial(rotated, plain, False))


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

    def rounding(self) -> "Rounding":
        from evalkit.kernels.bands import Rounding
        from evalkit.kernels.rounding import BLOCK, by_channel, by_token

        return Rounding(partial(by_channel, self.bits), partial(by_token, self.bits), group=BLOCK)
