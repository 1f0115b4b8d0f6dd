"""Predicts a plan's peak memory from a model's shape, which needs no weights.

Weights and caches are counted exactly. Working memory is estimated, and on CUDA then learnt from the first batch.
"""

from dataclasses import dataclass

import torch

from evalkit.backends.local.body import FastPaths
from evalkit.backends.local.head import own_head_rows
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.shape import Shape, Track
from evalkit.kernels.attention import SCORES_AT_ONCE
from evalkit.kernels.cache import room_for
from evalkit.kernels.eviction import OBSERVED
from evalkit.kernels.operators import kernel_cache_bytes
from evalkit.models.weights import Storage
from evalkit.units import MIB

# Library code that is paged in. On a GPU, the libraries' workspaces.
_RUNNING_BYTES = {"cpu": 24 * MIB, "cuda": 192 * MIB, "mps": 256 * MIB}
# Freed blocks that the next request does not fit, as a factor on working memory.
_ALLOCATOR_SLACK = {"cpu": 1.35, "cuda": 1.15, "mps": 1.35}
# Tensors of the residual stream's size that are alive at once, and copies of each projection's output. A GPU's are
# those of a Llama layer while it applies RoPE. The CPU's are fitted to the resident memory in benchmarks/budget.py.
_STREAM_COPIES = {"cpu": 7, "accelerator": 5}
_PROJECTION_COPIES = {"cpu": 1.5, "accelerator": 1.0}
# A process's peak differs by about this much from run to run, and a budget must hold for the high ones.
SCATTER = 24 * MIB


def lasting_bytes(device: torch.device) -> int:
    """What running any model adds to the process, and stays when the run is over."""
    return _RUNNING_BYTES[device.type] + kernel_cache_bytes(device)


@dataclass(frozen=True)
class Footprint:
    """A model, the work asked of it, and what the process holds already."""

    shape: Shape
    storage: Storage
    fast_paths: FastPaths
    baseline: int
    longest: int  # The most tokens in one sequence, or in one piece of a document.
    replaces_attention: bool = False  # The method keeps rotated copies of queries and keys.
    cached_tokens: int = 0
    generates: bool = False
    narrows_cache: bool = False  # The cache is in the attention's dtype, not the stream's.
    host_room: float = torch.inf  # For caches that a GPU cannot hold.
    rounds_weights: bool = False
    rounds_keys: bool = False
    evicts: bool = False
    f32_kernels: bool = False
    learnt: float = 1.0  # The working memory that a batch took, over the estimate.

    def peak(self, plan: Plan) -> int:
        """On the fullest device."""
        devices = dict.fromkeys((plan.device, *plan.layer_devices))
        held = max(self.resident(plan, device) + self._cached(plan, device) for device in devices)
        return self.baseline + lasting_bytes(plan.device) + held + self.working(plan)

    def working(self, plan: Plan) -> int:
        """What a batch needs for a moment, with the allocator's gaps."""
        return int(_ALLOCATOR_SLACK[plan.device.type] * self.learnt * self.live_working(plan))

    def live_working(self, plan: Plan) -> int:
        in_layers = max(self.in_attention(plan), self.in_feedforward(plan), self.arriving(plan))
        return max(in_layers, self.in_head(plan)) + plan.prefetch_bytes

    def tokens(self, plan: Plan) -> int:
        """The most in one pass."""
        if self.cached_tokens:
            return min(self.longest, plan.batch_tokens) if self.fast_paths.chunks else self.longest
        return max(self.longest, plan.batch_tokens if self.fast_paths.batches else 0)

    def resident(self, plan: Plan, device: torch.device) -> int:
        shape, storage = self.shape, self.storage
        narrow = storage.dtype if plan.dtype == "f32" else plan.product_dtype
        dtype = narrow if plan.widen_on_use else plan.kernel_dtype
        # Weights that are on the device anyway are used in place, unless they are converted or packed.
        in_memory = storage.loaded_on == device or (device.type == "cpu" and not storage.on_disk)
        in_place = in_memory and dtype == storage.dtype and (plan.widen_on_use or device.type != "cpu")
        in_place &= not self.rounds_weights
        kept = shape.layers[: len(shape.layers) - plan.streamed_layers]
        count = sum(size for layer, size in enumerate(kept) if plan.device_of(layer) == device)
        count = 0 if in_place else count
        if device == plan.device and not plan.streamed_head and (not in_place or plan.dtype == "bf16"):
            count += shape.head + shape.other  # A centred head is always a copy.
        loaded = shape.total * storage.dtype.itemsize if in_memory and storage.loaded_on is None else 0
        return count * dtype.itemsize + shape.small * 4 + loaded

    def track_bytes(self, plan: Plan, track: Track, tokens: int | None = None) -> int:
        """Of one sequence. By default, of as many tokens as it has room for on the device."""
        reach = track.reach if self.fast_paths.stores_keys else None
        dtype = (self.narrows_cache and plan.attention_dtype) or plan.stream_dtype
        tokens = tokens or room_for(self.cached_tokens, self.tokens(plan), reach)
        return min(tokens, track.sinks or tokens) * track.width * dtype.itemsize

    def _cached(self, plan: Plan, device: torch.device) -> int:
        total, offloaded = 0, set(plan.offloaded_caches)
        for track in self.shape.tracks if self.cached_tokens else ():
            if plan.device_of(track.layer) == device and track.layer not in offloaded:
                total += self.track_bytes(plan, track)
                if device.type == "cpu" and self.generates and (track.reach or torch.inf) < self.cached_tokens:
                    total += self.track_bytes(plan, track, track.reach)  # A bookmark, which is in host memory.
        own = [track for track in self.shape.tracks if plan.device_of(track.layer) == device]
        return plan.replies * total + plan.branch_tokens * sum(self.track_bytes(plan, track, 1) for track in own)

    def offloaded_bytes(self, plan: Plan) -> int:
        """Of the caches that the plan keeps in host memory."""
        offloaded = set(plan.offloaded_caches)
        return sum(self.track_bytes(plan, t, self.cached_tokens) for t in self.shape.tracks if t.layer in offloaded)

    def _stream(self, plan: Plan) -> int:
        return self.shape.width * self.tokens(plan) * plan.stream_dtype.itemsize

    def _fetched(self, plan: Plan) -> int:
        """Weights that exist only while they are in use."""
        is_passing = plan.widen_on_use or plan.streamed_layers
        return self.shape.largest_block * plan.kernel_dtype.itemsize if is_passing else 0

    def arriving(self, plan: Plan) -> int:
        """A weight on its way in exists twice for a moment: as stored, and converted."""
        twice = self.shape.largest_block // 2 * (self.storage.dtype.itemsize + plan.kernel_dtype.itemsize)
        return twice + _STREAM_COPIES["cpu"] * self._stream(plan) * (plan.device.type == "cpu")

    def in_attention(self, plan: Plan) -> int:
        shape, tokens, kind = self.shape, self.tokens(plan), "cpu" if plan.device.type == "cpu" else "accelerator"
        copies = _PROJECTION_COPIES[kind] + (0.5 if self.replaces_attention else 0)
        total = int(copies * shape.projections * tokens * plan.stream_dtype.itemsize)
        keys = max(self.longest, self.cached_tokens)
        if not self.fast_paths.attention:  # The model's own attention holds its scores, a mask and their softmax.
            total += 3 * 4 * shape.heads * keys * tokens
        elif plan.device.type != "cuda" or shape.caps_scores:  # CUDA's fused kernels hold no scores.
            total += (6 if kind == "cpu" else 12) * min(SCORES_AT_ONCE[kind], shape.heads * tokens * keys // 4)
        # One layer's keys and values: uploaded from the host, or converted from a cache in another dtype.
        is_converted = self.cached_tokens and plan.attention_dtype and not self.narrows_cache
        if plan.offloaded_caches or is_converted:
            total += (3 if is_converted else 2) * max((self.track_bytes(plan, t) for t in shape.tracks), default=0)
        widest = max((track.width for track in shape.tracks), default=0)
        total += 5 * 4 * widest * tokens * self.rounds_keys
        if self.evicts:  # One layer's keys and values in F32, the last queries' weights, and explicit attention.
            scores = 3 * shape.heads * OBSERVED * keys + min(SCORES_AT_ONCE[kind], shape.heads * tokens * keys)
            total += 4 * (4 * widest * max(keys, tokens) + scores)
        total += 3 * shape.expanded * self.cached_tokens * plan.stream_dtype.itemsize
        return _STREAM_COPIES[kind] * self._stream(plan) + total + self._fetched(plan) // 2

    def in_feedforward(self, plan: Plan) -> int:
        shape, tokens = self.shape, self.tokens(plan)
        rows = min(tokens, plan.slice_tokens) if self.fast_paths.fuses else tokens
        if plan.device.type == "cpu":
            inside = 3 * shape.feedforward * rows // 2 * plan.stream_dtype.itemsize
            return (_STREAM_COPIES["cpu"] + 2) * self._stream(plan) + inside + self._fetched(plan)
        each = plan.kernel_dtype.itemsize if self.fast_paths.fuses else 3 * plan.stream_dtype.itemsize // 2
        inside = each * (shape.feedforward * rows + shape.routed * tokens * plan.groups_experts)
        copies = _STREAM_COPIES["accelerator"] + (rows < tokens)  # The slices' results, and then the same joined.
        return copies * self._stream(plan) + inside + self._fetched(plan)

    def in_head(self, plan: Plan) -> int:
        shape, tokens = self.shape, self.tokens(plan)
        if not self.fast_paths.stubs_head:
            return 2 * 4 * tokens * shape.vocabulary
        hidden = 3 * 4 * tokens * shape.width
        if self.fast_paths.transform is None:
            return hidden + 4 * shape.head + 4 * 4 * own_head_rows(plan, shape.vocabulary) * shape.vocabulary
        if plan.device.type == "cpu":
            return hidden + 3 * 4 * plan.head_columns * (min(tokens, plan.head_rows) + shape.width)
        # A tile of logits and a spare one, and a tile of the weight while it is centred.
        rows = 64 if self.generates and not plan.branch_tokens else min(tokens, plan.head_rows)
        return hidden + min(plan.head_columns, shape.vocabulary) * (2 * 4 * rows + 8 * shape.width)
