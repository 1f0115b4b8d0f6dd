"""Self-Extend (Jin et al., 2024): far tokens share grouped positions, and near ones keep their own."""

import math
from typing import Self

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Target
from evalkit.methods.position_rule import PositionRule, Region
from evalkit.options import Length

# The default window, and the largest distance that the model is shown, as shares of its trained length.
# docs/long-context.md has the measurements behind them.
_WINDOW_SHARE = 1 / 4
_DISTANCE_SHARE = 3 / 4


class SelfExtend(PositionRule):
    name = "self-extend"
    group: Length | None = None
    window: Length | None = None

    @property
    def has_effect(self) -> bool:
        return self.group != 1

    def resolve(self, target: Target) -> Self:
        target.require_rope(self.name)
        trained, wanted = target.longest_distance(self.name), target.ctx
        window = self.window or max(1, int(trained * _WINDOW_SHARE))
        if window >= trained:
            raise EvalkitError(f"Self-Extend's window of {window} must be under the trained length, {trained}.")
        room = max(trained * _DISTANCE_SHARE - window, (trained - window) / 3)  # For the grouped positions.
        comfortable = math.ceil((wanted - window) / room) if wanted > trained else 1
        group = self.group or max(comfortable, _smallest_group(window, trained, wanted))
        return self.with_settings(group=group, window=window)

    def regions(self, trained_ctx: int) -> list[Region]:
        group, window = self.group or 1, self.window or 1
        # Queries move further on than keys, so that the grouped distances begin where the near ones end.
        far = Region(query=lambda i: i // group + window - window // group, key=lambda j: j // group)
        return [Region(stop=window), far]

    def require_length(self, length: int, trained_ctx: int) -> None:
        group, window = self.group or 1, self.window or 1
        if length > (longest := reach(group, window, trained_ctx)):
            raise EvalkitError(
                f"Self-Extend with group {group} and window {window} reaches {longest} tokens on this model, "
                f"not {length}. Use group={_smallest_group(window, trained_ctx, length)} or more."
            )


def reach(group: int, window: int, trained: int) -> int:
    """The longest input in which Self-Extend shows the model no distance that it was not trained on."""
    return (trained - window + window // group) * group


def _smallest_group(window: int, trained: int, wanted: int) -> int:
    group = max(1, (wanted - window) // (trained - window))
    while reach(group, window, trained) < wanted:
        group += 1
    return group
