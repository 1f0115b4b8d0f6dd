"""The published position rules besides Self-Extend.

Each default is its authors', as a share of the trained length, except the two ReRoPEs' windows. Those are twice as
wide, for the reason in docs/long-context.md.
"""

import math
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Target
from evalkit.methods.position_rule import PositionRule, Positions, Region
from evalkit.options import Length

Sinks = Annotated[int, Field(ge=0, le=2**20)]


class _Windowed(PositionRule):
    """A rule that keeps true positions within a window. Its other settings follow in `defaults`."""

    window: Length | None = None

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        raise NotImplementedError

    def resolve(self, target: Target) -> Self:
        defaults = self.defaults(target.longest_distance(self.name), target.ctx)
        return self.with_settings(**{name: max(1, value) for name, value in defaults.items()} | self.settings())

    @property
    def width(self) -> int:
        """The window, once that is resolved."""
        assert self.window
        return self.window


class Window(_Windowed):
    """Only the latest tokens are seen."""

    name = "window"

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        return {"window": trained}

    def regions(self, trained_ctx: int) -> list[Region]:
        return [Region(stop=self.window)]


class Streaming(_Windowed):
    """StreamingLLM (Xiao et al., 2023): the first tokens stay in sight, as if they stood just before the window."""

    name = "streaming"
    sinks: Sinks = 4

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        if self.sinks >= trained and not self.window:
            raise EvalkitError(f"{self.sinks} sinks leave no window within {trained} tokens. Give fewer, or a window.")
        return {"window": trained - self.sinks}

    def regions(self, trained_ctx: int) -> list[Region]:
        first = Region(sinks=self.sinks or None, query=lambda i: np.minimum(i, self.sinks + self.width - 1))
        return [Region(stop=self.window), first][: 2 if self.sinks else 1]


class LmInfinite(Window):
    """LM-Infinite (Han et al., 2023): the first tokens stay in sight, all at the trained length's distance."""

    name = "lm-infinite"
    sinks: Sinks = 10

    def regions(self, trained_ctx: int) -> list[Region]:
        first = Region(sinks=self.sinks or None, query=lambda i: trained_ctx, key=lambda j: 0)
        return [Region(stop=self.window), first][: 2 if self.sinks else 1]


class Rerope(_Windowed):
    """ReRoPE (Su, 2023): every far key is at the window's distance."""

    name = "rerope"

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        return {"window": trained // 2}

    def regions(self, trained_ctx: int) -> list[Region]:
        return [Region(stop=self.window), Region(query=lambda i: self.width, key=lambda j: 0)]

    def query_scale(self, i: Positions, trained_ctx: int) -> ArrayLike:
        """More keys would otherwise flatten the softmax."""
        return np.maximum(1, np.log(i + 1) / math.log(max(2, trained_ctx)))


class LeakyRerope(Rerope):
    """Beyond the window, distances grow `factor` times more slowly."""

    name = "leaky-rerope"
    factor: Annotated[float, Field(ge=1, le=1e6)] | None = None

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        window = self.window or trained // 4
        return {"window": window, "factor": max(16, math.ceil((wanted - window) / max(1, trained - window)))}

    def regions(self, trained_ctx: int) -> list[Region]:
        window, factor = self.width, self.factor or 1
        return [Region(stop=window), Region(query=lambda i: window + (i - window) / factor, key=lambda j: j / factor)]


class DualChunk(_Windowed):
    """Dual Chunk Attention (An et al., 2024): positions start again in each chunk of `chunk - window` tokens."""

    name = "dual-chunk"
    chunk: Length | None = None

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        return {"chunk": 3 * trained // 4, "window": trained // 8}

    def regions(self, trained_ctx: int) -> list[Region]:
        if (size := (farthest := self.chunk or 0) - self.width) < 1:
            raise EvalkitError(f"dual-chunk's window of {self.window} must be under its chunk of {self.chunk}.")

        def within(positions: Positions) -> Positions:
            return positions % size

        own = Region(stop=1, chunk=size, query=within, key=within)
        previous = Region(stop=2, chunk=size, query=lambda i: np.minimum(i % size + size, farthest), key=within)
        return [own, previous, Region(chunk=size, query=lambda i: farthest, key=within)]


class String(_Windowed):
    """STRING (An et al., 2024): distances from `shift` on start again at `window`: short ones are better trained."""

    name = "string"
    shift: Length | None = None

    def defaults(self, trained: int, wanted: int) -> dict[str, float]:
        return {"shift": trained // 3, "window": min(128, trained // 16)}

    def regions(self, trained_ctx: int) -> list[Region]:
        if (saved := (self.shift or 0) - self.width) < 1:
            raise EvalkitError(f"string's window of {self.window} must be under its shift of {self.shift}.")
        return [Region(stop=self.shift), Region(query=lambda i: i - saved)]
