"""What one run of a command leaves for the next, so that a model is loaded and converted once for all its methods."""

from __future__ import annotations  # Or `NamedTuple` would read them, and so import torch.

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

lazy from evalkit.backends.local.linear import Weight
lazy from evalkit.backends.local.memory.plan import Plan
lazy from evalkit.models.weights import Loaded


class Carried(NamedTuple):
    source: object  # What it was loaded from.
    loaded: Loaded
    plan: Plan
    rounded_to: str | None
    weights: dict[str, Weight]  # As that plan holds them.
    bytes: int  # That all this takes on the plan's device.


# There is room for one model only. Loading another, such as a curve's key model, needs the memory.
_slot: ContextVar[list[Carried] | None] = ContextVar("carried", default=None)


@contextmanager
def carrying() -> Iterator[None]:
    before = _slot.set([])
    try:
        yield
    finally:
        _slot.reset(before)


def leave(carried: Carried | None) -> None:
    if (slot := _slot.get()) is not None:
        slot[:] = [carried] if carried else []


def take(source: object) -> Carried | None:
    """Whatever was left of another model is let go."""
    slot = _slot.get()
    carried = slot.pop() if slot else None
    return carried if carried and carried.source is source else None
