"""Self-Extend (Jin et al., 2024): far tokens share grouped positions, and near ones keep their own."""

import math
from collections.abc import Callable
from typing import Any, Self

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Method, Target
from evalkit.options import Length

# The default window, and the largest distance that the model is shown, as shares of its trained length.
# docs/long-context.md has the measurements behind them.
_WINDOW_SHARE = 1 / 4
_DISTANCE_SHARE = 3 / 4


class SelfExtend(Method):
    name = "self-extend"
    needs_weights = False
    supports_cache = supports_padding = replaces_attention = True
    group: Length | None = None
    window: Length | None = None
    _rotations: dict[str, Any]  # How each attention layer rotates its queries and keys, by the layer's name.
    _seen: int  # The longest distance that the model met in training.

    @property
    def has_effect(self) -> bool:
        return self.group != 1

    @property
    def near_keys(self) -> int:
        return self.window or 0 if self.has_effect else 0

    def resolve(self, target: Target) -> Self:
        trained, wanted = target.require_rope(self.name), target.ctx
        if target.rope in ("dynamic", "longrope"):
            raise EvalkitError(f"Self-Extend needs fixed RoPE frequencies, and this model's {target.rope} ones vary.")
        trained = min(trained, target.sliding_window or trained)
        window = self.window or max(1, int(trained * _WINDOW_SHARE))
        if window >= trained:
            raise EvalkitError(f"Self-Extend's window of {window} must be under the trained length, {trained}.")
        room = max(trained * _DISTANCE_SHARE - window, (trained - window) / 3)  # For the grouped positions.
        comfortable = math.ceil((wanted - window) / room) if wanted > trained else 1
        group = self.group or max(comfortable, _smallest_group(window, trained, wanted))
        require_reach(group, window, trained, wanted)
        return self.with_settings(group=group, window=window)

    def calibrate(self, model: Any, forward: Callable[..., Any], trained_ctx: Any) -> Self:
        from evalkit.methods.rotation import find_rotations
        from evalkit.models.limits import lift_sliding_window

        calibrated, seen = self.model_copy(), lift_sliding_window(model, trained_ctx)
        calibrated._rotations, calibrated._seen = find_rotations(model, forward, seen), seen
        return calibrated

    def install(self, model: Any, trained_ctx: Any) -> None:
        from evalkit.kernels.interface import configure
        from evalkit.methods.self_extend_attention import GroupedBands
        from evalkit.models.limits import lift_sliding_window

        assert self.group and self.window
        lift_sliding_window(model, trained_ctx)
        for name, rotation in self._rotations.items():
            configure(model.get_submodule(name), bands=GroupedBands(rotation, self.group, self.window, self._seen))


def reach(group: int, window: int, trained: int) -> int:
    """The longest input in which Self-Extend shows the model no distance that it was not trained on."""
    return (trained - window + window // group) * group


def _smallest_group(window: int, trained: int, wanted: int) -> int:
    group = max(1, (wanted - window) // (trained - window))
    while reach(group, window, trained) < wanted:
        group += 1
    return group


def require_reach(group: int, window: int, trained: int, wanted: int) -> None:
    if wanted > reach(group, window, trained):
        raise EvalkitError(
            f"Self-Extend with group {group} and window {window} reaches {reach(group, window, trained)} tokens "
            f"on this model, not {wanted}. Use group={_smallest_group(window, trained, wanted)} or more."
        )
