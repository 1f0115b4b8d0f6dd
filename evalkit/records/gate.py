"""`compare --fail-above`: whether the second of two results is worse than the first by more than a limit."""

from typing import NamedTuple

from evalkit.errors import EvalkitError
from evalkit.records.paired import LengthComparison
from evalkit.records.schema import Comparison, Estimate
from evalkit.units import format_length


class Gate(NamedTuple):
    fails: bool
    message: str


def require_same_windows(found: Comparison | LengthComparison) -> None:
    """For two stored records. More context lowers the loss, so a forgotten `--ctx` could let a worse model pass."""
    if isinstance(found, Comparison):
        sides = found.first.settings, found.second.settings
        first, second = (f"--protocol {each.protocol} --ctx {each.ctx} --stride {each.stride}" for each in sides)
        if first != second:
            raise EvalkitError(f"A was scored with {first}, and B with {second}. For --fail-above, score both alike.")


def gate(found: Comparison | LengthComparison, limit: float) -> Gate:
    """It goes by the measured difference, at the length where that is worst. `limit` is in the printed unit."""
    if isinstance(found, Comparison):
        worse, unit, place = found.difference, str(found.unit), ""
    elif found.unpaired:
        lengths = ", ".join(map(format_length, found.unpaired))
        raise EvalkitError(f"B lacks what A was asked at {lengths}, so --fail-above cannot judge. Run both alike.")
    else:
        factor, unit = (1, "nats a token") if found.is_of_losses else (-100, "points")
        gap = max(found.lengths, key=lambda gap: factor * gap.difference.value)
        value, margin, place = gap.difference.value, gap.difference.margin, f" at {format_length(gap.ctx)}"
        # Rounded, so that 3 of 100 samples are 3 points and not a hair more.
        worse = Estimate(value=round(factor * value, 9) + 0.0, margin=margin and abs(factor) * margin)
    fails = worse.value > limit
    size, way = worse.model_copy(update={"value": abs(worse.value)}), "gains" if worse.value < 0 else "loses"
    amount = f"{size:{'.1f' if unit == 'points' else '.5f'}} {unit}{place}"
    message = f"{'Failed' if fails else 'Passed'}: against A, B {way} {amount}. It may lose {limit:g}."
    if worse.margin is None or abs(worse.value - limit) < worse.margin:
        message += " Other texts or samples could fall on the other side of that limit."
    return Gate(fails, message)
