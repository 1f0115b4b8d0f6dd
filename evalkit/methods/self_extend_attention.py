"""Self-Extend's attention, as two fused attentions that are merged: one over near keys, and one over far ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import Attended, CausalWindow, attend, merge
from evalkit.kernels.interface import AttentionCall, Mask
from evalkit.methods.rotation import Rotation, turns_to_groups
from evalkit.methods.self_extend import require_reach


@dataclass(frozen=True)
class GroupedAttention:
    """One layer's attention under Self-Extend."""

    rotation: Rotation
    group: int
    window: int
    trained: int

    def __call__(self, call: AttentionCall) -> Attended:
        mask, own_window = call.mask, call.mask.visible.window
        if self.group == 1 or (own_window and own_window <= self.trained):
            return call.plainly()
        if mask.irregular:
            raise EvalkitError("Self-Extend takes one sequence a row, not packed sequences or a custom mask.")
        return self._attend(call) if mask.real is None else self._attend_padded(call, mask.real)

    def _attend(self, call: AttentionCall) -> Attended:
        """Keys within the window keep their positions. For the rest, both sides are rotated to grouped ones."""
        group, window, visible, first_key = self.group, self.window, call.mask.visible, call.mask.first_key
        length = first_key + visible.offset + call.query.shape[2]
        require_reach(group, window, self.trained, min(length, visible.window or length))
        near = call.plainly(CausalWindow(visible.offset, window))
        first = max(0, window - visible.offset)  # The first query that has any key outside its window.
        far_queries, far_keys = call.query.shape[2] - first, length - window - first_key
        if far_queries <= 0:
            return near

        query_turns = turns_to_groups(self.rotation, length - far_queries, length, group, window - window // group)
        key_turns = turns_to_groups(self.rotation, first_key, length - window, group, 0)
        query = self.rotation.turn(call.query[:, :, first:], query_turns)
        key, value = self.rotation.turn(call.key[:, :, :far_keys], key_turns), call.value[:, :, :far_keys]
        # The far keys of each query are those of causal attention, moved back by the window.
        shifted = CausalWindow(visible.offset + first - window, visible.window - window if visible.window else None)
        far = attend(query, key, value, call.scale, shifted, call.cap)
        output, log_sum = near.output[:, :, first:], near.log_sum[:, :, first:]
        output[:], log_sum[:] = merge(Attended(output, log_sum), far)
        return near

    def _attend_padded(self, call: AttentionCall, real: Tensor) -> Attended:
        """Each row alone, without its padding, so that groups start at its first real token."""
        query, key, value, scale, mask, cap = call
        output = query.new_zeros(*query.shape[:3], value.shape[-1])
        log_sum = query.new_zeros(query.shape[:3], dtype=torch.float32)
        for row, is_real in enumerate(real.to(query.device)):
            keys = is_real[mask.first_key :].nonzero()[:, 0]
            queries = keys[keys >= mask.visible.offset] - mask.visible.offset
            if len(queries):
                this, visible = slice(row, row + 1), CausalWindow(len(keys) - len(queries), mask.visible.window)
                unpadded = Mask(visible, first_key=int(is_real[: mask.first_key].sum()))
                parts = query[this, :, queries], key[this, :, keys], value[this, :, keys]
                alone = AttentionCall(*parts, scale, unpadded, cap)
                output[this, :, queries], log_sum[this, :, queries] = self._attend(alone)
        return Attended(output, log_sum)
