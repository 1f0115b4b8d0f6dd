"""Self-Extend's attention, as two fused attentions that are merged: one over near keys, and one over far ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import Attended, CausalWindow, attend, merge
from evalkit.kernels.interface import Mask
from evalkit.methods.rotation import Rotation, turns_to_groups
from evalkit.methods.self_extend import require_reach


@dataclass(frozen=True)
class GroupedAttention:
    """One layer's attention under Self-Extend. Tensors are [batch, heads, positions, width]."""

    rotation: Rotation
    group: int
    window: int
    trained: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Mask, cap: float | None
    ) -> Attended:
        own_window = mask.visible.window
        if self.group == 1 or (own_window and own_window <= self.trained):
            return attend(query, key, value, scale, mask.visible, cap)
        if mask.irregular:
            raise EvalkitError("Self-Extend takes one sequence a row, not packed sequences or a custom mask.")
        if mask.real is None:
            return self._attend(query, key, value, scale, mask.visible, mask.first_key, cap)
        return self._attend_padded(query, key, value, scale, mask, mask.real, cap)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        visible: CausalWindow,
        first_key: int,
        cap: float | None,
    ) -> Attended:
        """Keys within the window keep their positions. For the rest, both sides are rotated to grouped ones."""
        group, window = self.group, self.window
        length = first_key + visible.offset + query.shape[2]
        require_reach(group, window, self.trained, min(length, visible.window or length))
        near = attend(query, key, value, scale, CausalWindow(visible.offset, window), cap)
        first = max(0, window - visible.offset)
        far_queries, far_keys = query.shape[2] - first, length - window - first_key
        if far_queries <= 0:
            return near
        query_turns = turns_to_groups(self.rotation, length - far_queries, length, group, window - window // group)
        key_turns = turns_to_groups(self.rotation, first_key, length - window, group, 0)
        far = attend(
            self.rotation.turn(query[:, :, first:], query_turns),
            self.rotation.turn(key[:, :, :far_keys], key_turns),
            value[:, :, :far_keys],
            scale,
            CausalWindow(visible.offset + first - window, visible.window - window if visible.window else None),
            cap,
        )
        near.output[:, :, first:], near.log_sum[:, :, first:] = merge(
            Attended(near.output[:, :, first:], near.log_sum[:, :, first:]), far
        )
        return near

    def _attend_padded(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        mask: Mask,
        real: Tensor,
        cap: float | None,
    ) -> Attended:
        """Each row alone, without its padding, so that groups start at its first real token."""
        output = query.new_zeros(*query.shape[:3], value.shape[-1])
        log_sum = query.new_zeros(query.shape[:3], dtype=torch.float32)
        for row, is_real in enumerate(real.to(query.device)):
            keys = is_real[mask.first_key :].nonzero()[:, 0]
            queries = keys[keys >= mask.visible.offset] - mask.visible.offset
            if len(queries):
                this = slice(row, row + 1)
                visible = CausalWindow(len(keys) - len(queries), mask.visible.window)
                dropped = int(is_real[: mask.first_key].sum())
                output[this, :, queries], log_sum[this, :, queries] = self._attend(
                    query[this, :, queries], key[this, :, keys], value[this, :, keys], scale, visible, dropped, cap
                )
        return Attended(output, log_sum)
