"""The length up to which a model's context works, from a pass, a fail or "cannot tell" at each tested length."""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple, Self


class Verdict(NamedTuple):
    holds_to: int  # Shown for this length and every shorter one that was tested. 0 if for none.
    unclear_at: int | None  # The next length, if the data cannot tell there.
    fails_at: int | None  # The shortest length at which it is shown to fall short.

    @classmethod
    def of(cls, shown: Mapping[int, bool | None]) -> Self:
        """`shown` has the lengths in rising order: True where it holds, False where it fails, and None if unclear."""
        held, lengths = list(takewhile(shown.get, shown)), list(shown)
        after = lengths[len(held)] if len(held) < len(lengths) else None
        return cls(
            holds_to=max(held, default=0),
            unclear_at=after if after and shown[after] is None else None,
            fails_at=next((length for length in lengths if shown[length] is False), None),
        )

    @property
    def length(self) -> int | None:
        """As one number: 0 if the shortest length falls short, and None if nothing is shown there."""
        return None if self.unclear_at and not self.holds_to else self.holds_to

    @property
    def summary(self) -> int | str:
        """For a table's cell."""
        if not self.unclear_at:
            return self.holds_to or f"under {self.fails_at}"
        start = f"at least {self.holds_to}" if self.holds_to else "cannot tell"
        return f"{start}; under {self.fails_at}" if self.fails_at else start
