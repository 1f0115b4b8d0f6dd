"""Self-Extend's attention, as two bands: near keys keep their positions, and far ones are moved to their groups'."""

from dataclasses import dataclass
from functools import partial

from evalkit.errors import EvalkitError
from evalkit.kernels.bands import Band, plain_band
from evalkit.kernels.masks import Mask
from evalkit.methods.rotation import Rotation, move_to_groups
from evalkit.methods.self_extend import require_reach


@dataclass(frozen=True)
class GroupedBands:
    """One layer's bands under Self-Extend."""

    rotation: Rotation
    group: int
    window: int
    trained: int

    def __call__(self, mask: Mask, length: int) -> list[Band]:
        group, window, own_window = self.group, self.window, mask.visible.window
        if group == 1 or (own_window and own_window <= self.trained):
            return plain_band(mask, length)
        if mask.irregular:
            raise EvalkitError("Self-Extend takes one sequence a row, not packed sequences or a custom mask.")
        require_reach(group, window, self.trained, min(length, own_window or length))
        move = partial(move_to_groups, self.rotation, group)
        # Queries move further on than keys, so that the grouped distances begin where the near ones end.
        return [Band(0, window), Band(window, own_window, partial(move, window - window // group), partial(move, 0))]
