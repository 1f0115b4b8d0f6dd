"""The one mechanism behind Self-Extend, StreamingLLM, ReRoPE and their kin.

A rule cuts the keys that a query sees into regions. In each, the query at i and the key at j stand at other positions,
`query(i)` and `key(j)`. Since neither depends on the other, every region can be run by a fused kernel.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Method, Target
lazy from evalkit.kernels.bands import Band
lazy from evalkit.methods.rotation import find_layers
lazy from evalkit.methods.rule_bands import bands_of_layer, install_rule
lazy from evalkit.models.limits import lift_sliding_window

Positions = NDArray[np.int64]
Place = Callable[[Positions], ArrayLike]  # Each position's new one, which need not be whole; or one for all.


@dataclass(frozen=True, kw_only=True)
class Region:
    """The keys from where the last region stopped, up to a distance of just under `stop`. None goes on without end."""

    stop: PositiveInt | None = None
    query: Place | None = None  # None keeps the true positions.
    key: Place | None = None
    sinks: PositiveInt | None = None  # Of those keys, only the sequence's first so many are seen.
    chunk: PositiveInt | None = None  # Distances count whole chunks of so many tokens: 0 is the query's own.


class PositionRule(Method):
    """A subclass writes `regions`."""

    needs_weights = False
    supports_cache = supports_padding = replaces_attention = True
    _layers: dict[str, Any]  # Each attention layer's rotation and own window, by its name.
    _seen: int  # The longest distance that the model met in training.

    @abstractmethod
    def regions(self, trained_ctx: int) -> list[Region]:
        """From the nearest keys to the farthest. Keys beyond the last are not seen."""

    def query_scale(self, i: Positions, trained_ctx: int) -> ArrayLike:
        """What the query at each position is multiplied by."""
        return 1

    def require_length(self, length: int, trained_ctx: int) -> None:
        """Raise `EvalkitError` for an input that is too long for these settings."""

    @property
    def adds_users_code(self) -> bool:
        return self.is_users and type(self).install is not PositionRule.install

    def checked(self, target: Target) -> Self:
        trained = target.longest_distance(name := self.describe().method)
        _require_sound(regions := self.regions(trained), name)
        if moves(regions) and target.require_rope(name) and target.rope in ("dynamic", "longrope"):
            raise EvalkitError(f"{name} needs fixed RoPE frequencies, and this model's {target.rope} ones vary.")
        if target.sliding_window and list(regions) == [Region(stop=target.sliding_window)]:
            raise EvalkitError(f"{name} would change nothing: every layer has a window of {trained} already.")
        functions = [function for region in regions for function in (region.query, region.key) if function]
        for function in (*functions, lambda i: self.query_scale(i, trained)):
            _require_elementwise(function, target.ctx + target.reply, name)
        self.require_length(target.ctx + target.reply if self.has_effect else target.ctx, trained)
        return self

    def remark(self, target: Target) -> str | None:
        lifts_window = target.ctx > (target.sliding_window or target.ctx)
        if not (target.ctx and target.trained_ctx and self.has_effect):
            return "only lifts the sliding window" if lifts_window and not self.has_effect else super().remark(target)
        ctx, trained = target.ctx, target.longest_distance(self.describe().method)
        shown = _shown_distances(self.regions(trained), ctx - 1)
        scales = np.any(self.query_scale(np.arange(ctx), trained) != np.float64(1))
        if np.array_equal(shown, np.arange(ctx)) and not (lifts_window or scales):
            return "no effect at this length"
        return "past its reach" if shown.max() > trained else None

    def calibrate(self, model: Any, forward: Callable[..., Any], trained_ctx: Any) -> Self:
        calibrated, seen = self.model_copy(), lift_sliding_window(model, trained_ctx)
        layers = find_layers(model, forward, seen, self.describe().method, moves(self.regions(seen)))
        calibrated._layers, calibrated._seen = layers, seen
        return calibrated

    def install(self, model: Any, trained_ctx: Any) -> None:
        lift_sliding_window(model, trained_ctx)
        install_rule(model, self, self._layers, self._seen)

    def expected_bands(self, own_window: int | None, trained_ctx: Any) -> list[Band]:
        bands = bands_of_layer(self, own_window, trained_ctx, lambda place, _: place)
        return bands or super().expected_bands(own_window, trained_ctx)


def moves(regions: list[Region]) -> bool:
    return any(region.query or region.key for region in regions)


def placed(place: Place | None, positions: Positions) -> NDArray[np.float64]:
    return np.broadcast_to(np.asarray(positions if place is None else place(positions), float), positions.shape)


def _shown_distances(regions: list[Region], query: int) -> NDArray[np.float64]:
    """The distances at which the query at this position sees its keys, from the nearest key on."""
    shown, stop = [], query + 1
    for region in regions:
        size = region.chunk or 1
        start = max(0, query // size + 1 - region.stop) * size if region.stop else 0
        keys = np.arange(start, min(stop, region.sinks or stop))[::-1]
        shown.append(placed(region.query, np.array([query])) - placed(region.key, keys))
        stop = start
    return np.concatenate(shown)


def _require_sound(regions: list[Region], name: str) -> None:
    if not (isinstance(regions, list | tuple) and regions and all(isinstance(each, Region) for each in regions)):
        raise EvalkitError(f"{name}'s `regions` must return a list of evalkit.Region.")
    *nearer, last = regions
    stops = [region.stop or np.inf for region in regions]
    if stops != sorted(set(stops)):
        raise EvalkitError(f"Each of {name}'s regions must stop further back than the one before it.")
    if len({region.chunk for region in regions}) > 1:
        raise EvalkitError(f"{name}'s regions must all have the same `chunk`, or none.")
    if any(region.sinks for region in nearer) or (last.sinks and (not nearer or last.stop or last.chunk)):
        raise EvalkitError(f"In {name}, sinks must be the last of several regions, without a `stop` or a `chunk`.")


def _require_elementwise(place: Place, length: int, name: str) -> None:
    """Prompts are read in pieces, so a function that looks at all its positions would give another result each time."""
    positions = np.unique(np.linspace(0, length - 1, 32).astype(np.int64))
    together, alone = placed(place, positions), [placed(place, np.array([each]))[0] for each in positions]
    if not (np.isfinite(together).all() and np.allclose(together, alone)):
        raise EvalkitError(f"{name} must give each position a finite value that depends on that position alone.")
