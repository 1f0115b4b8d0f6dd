"""The colours and the scale of losses, which the figures and the page share."""

from collections.abc import Sequence
from statistics import median_low

# Okabe and Ito's, which colour-blind readers can tell apart, without the yellow, which is faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_NARROWEST, _WIDEST, _FLATTENING = 0.05, 0.3, 8


def compression(losses: Sequence[float]) -> tuple[float, float] | None:
    """The `low` and `width` of the scale asinh((loss - low) / width), or None if a linear one will do.

    A model that collapses at some length is nats above the rest, which differ by hundredths. This scale is linear
    near the best loss and logarithmic far above it, so both can be seen.
    """
    if not losses:
        return None
    low = min(losses)
    width = min(_WIDEST, max(_NARROWEST, median_low(losses) - low))
    return (low, width) if max(losses) - low > _FLATTENING * width else None
