"""Turns a position rule's regions into the bands of each of a model's attention layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.kernels.bands import Band, Chunks
from evalkit.kernels.interface import configure
from evalkit.kernels.masks import Mask
from evalkit.kernels.operators import upload
from evalkit.methods.position_rule import Place, PositionRule, Region, moves, placed
from evalkit.methods.rotation import Layer, Rotation

_FEW_POSITIONS = 64


def install_rule(model: nn.Module, rule: PositionRule, layers: dict[str, Layer], trained: int) -> None:
    @cache  # Layers of one kind share their bands, and so the turns that those have worked out.
    def bands_of(layer: Layer) -> list[Band]:
        @cache
        def mover(place: Place | None, scale: Place | None) -> Any:
            place = place if layer.rotation else None
            return _Mover(layer.rotation, place, scale) if place or scale else None

        return bands_of_layer(rule, layer.window, trained, mover)

    sees_far = (layer for layer in layers.values() if (layer.window or np.inf) > trained)
    only_moves = moves(regions := rule.regions(trained)) and not _hides_within(regions, np.inf)
    if only_moves and not any(layer.rotation for layer in sees_far):
        raise EvalkitError(
            f"{rule.describe().method} would change no layer of {type(model).__name__}: those with RoPE see only "
            "nearby tokens, and those that see far have no positions."
        )
    if rule.has_effect and not any(map(bands_of, layers.values())):
        raise EvalkitError(f"{rule.describe().method} would change no layer: each has a shorter window of its own.")
    for name, layer in layers.items():
        if bands := bands_of(layer):
            configure(model.get_submodule(name), bands=_RuleBands(rule, bands, layer.window, trained))


def bands_of_layer(rule: PositionRule, own_window: int | None, trained: int, mover: Callable[..., Any]) -> list[Band]:
    """Empty for a layer that the rule leaves as it is. `mover(place, scale)` makes a band's move.

    A layer with a short window of its own never meets a new distance. The rule takes that window's place only if it
    would hide some of the window's keys.
    """
    if own_window and own_window <= trained:
        trained, own_window = own_window, None
        if not _hides_within(rule.regions(trained), trained):
            return []
    scales = type(rule).query_scale is not PositionRule.query_scale
    scale, bands, start = (lambda i: rule.query_scale(i, trained)) if scales else None, [], 0
    for region in rule.regions(trained) if rule.has_effect else ():
        movers = mover(region.query, scale), mover(region.key, None)
        if region.chunk:
            bands.append(Band(0, own_window, *movers, chunks=Chunks(region.chunk, start, region.stop)))
        elif region.sinks:
            bands.append(Band(start, None, *movers, sinks=region.sinks))
        elif start < (own_window or np.inf):
            bands.append(Band(start, min(filter(None, (region.stop, own_window)), default=None), *movers))
        start = region.stop or 0
    return bands


def _hides_within(regions: list[Region], distance: float) -> bool:
    last = regions[-2] if regions[-1].sinks else regions[-1]
    return last.stop is not None and (last.stop - 1) * (last.chunk or 1) + 1 < distance


@dataclass(frozen=True)
class _RuleBands:
    rule: PositionRule
    bands: list[Band]
    own_window: int | None
    trained: int

    def __call__(self, mask: Mask, length: int) -> list[Band]:
        if mask.irregular:
            name = self.rule.describe().method
            raise EvalkitError(
                f"{name} cannot change a layer that attends in chunks, to packed sequences or by a custom mask."
            )
        self.rule.require_length(min(length, self.own_window or length), self.trained)
        return self.bands


class _Mover:
    """Rotates vectors on from their true positions to those that `place` gives, and multiplies them by `scale`."""

    def __init__(self, rotation: Rotation | None, place: Place | None, scale: Place | None) -> None:
        self._rotation = rotation
        # Every layer asks for the same. A prompt's factors are large, and new tokens come from many replies in turn.
        factors = partial(_factors, rotation, place, scale)
        self._of_many, self._of_few = lru_cache(maxsize=4)(factors), lru_cache(maxsize=64)(factors)

    def __call__(self, vectors: Tensor, positions: Sequence[int]) -> Tensor:
        turns, scales = (self._of_few if len(positions) <= _FEW_POSITIONS else self._of_many)(positions, vectors.device)
        turned = self._rotation.turn(vectors, turns) if self._rotation and turns is not None else vectors
        return turned if scales is None else (turned * scales).to(vectors.dtype)


def _factors(
    rotation: Rotation | None, place: Place | None, scale: Place | None, positions: Sequence[int], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """The turns and the scales, or None for either that changes nothing. Angles need F64, which a Mac's GPU lacks."""
    old = np.array(positions, np.int64)
    new, scales = placed(place, old), placed(scale or np.ones_like, old)
    turns = None
    if rotation and not np.array_equal(old, new):
        turns = upload(rotation.between(torch.from_numpy(old), torch.from_numpy(new.copy())), device)
    return turns, None if (scales == 1).all() else upload(torch.from_numpy(scales.astype(np.float32))[:, None], device)
