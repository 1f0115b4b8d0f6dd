"""The colours and the scale of losses, which the figures and the page share."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

# Okabe and Ito's, which colour-blind readers can tell apart, without the yellow, which is faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_NARROWEST, _WIDEST, _FLATTENING, _TICKS = 0.05, 0.3, 8, 7


class Compression(NamedTuple):
    """The scale asinh((loss - low) / width): linear near the best loss, and logarithmic far above it."""

    low: float
    width: float
    ticks: list[float]


def compression(losses: Sequence[float]) -> Compression | None:
    """None if a linear scale will do. A model that collapses is nats above the rest, which differ by hundredths."""
    if not losses:
        return None
    low, high = min(losses), max(losses)
    width = min(_WIDEST, max(_NARROWEST, median_low(losses) - low))
    if high - low <= _FLATTENING * width:
        return None
    step = math.asinh((high - low) / width) / _TICKS
    bounds = ([low + width * math.sinh((number + side) * step) for side in (0.2, 0.95)] for number in range(_TICKS))
    return Compression(low, width, [_roundest(*pair) for pair in bounds])


def about_zero(differences: Sequence[float]) -> Compression | None:
    """The same scale on both sides of zero."""
    found = compression([0, *map(abs, differences)])
    return found and found._replace(ticks=sorted(sign * tick for tick in found.ticks for sign in (-1, 1)))


def _roundest(low: float, high: float) -> float:
    steps = (times * 10.0**power for power in range(100, -9, -1) for times in (5, 2, 1))
    return next(round(tick, 9) + 0.0 for step in steps if (tick := math.ceil(low / step) * step) <= high)
