"""Predicts a plan's peak memory from a model's structure, which needs no weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from evalkit.backends.local import feedforward
from evalkit.backends.local.body import FastPaths
from evalkit.backends.local.head import head_name, own_head_rows
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.rebuild import LARGE, is_table
from evalkit.kernels.attention import SCORES_AT_ONCE
from evalkit.kernels.operators import kernel_cache_bytes
from evalkit.models.internals import own_parameters
from evalkit.models.limits import decoder_layers, idle_modules, text_config
from evalkit.models.weights import Storage
from evalkit.units import MIB

# The next four are fitted to the runs of benchmarks/budget.py.
# Library code that is paged in.
_RUNNING_BYTES = {"cpu": 24 * MIB, "cuda": 192 * MIB, "mps": 256 * MIB}
_STREAM_COPIES = 7  # Tensors of the residual stream's size that are alive at once.
_PROJECTION_COPIES = 1.5  # Of each projection's output: itself, and its rotated or reshaped form.
_ALLOCATOR_SLACK = 1.35  # Freed blocks that the next request does not fit.
# A process's peak differs by about this much from run to run, and a budget must hold for the high ones.
SCATTER = 24 * MIB


def lasting_bytes(device: torch.device) -> int:
    """What running any model adds to the process, and stays when the run is over."""
    return _RUNNING_BYTES[device.type] + kernel_cache_bytes(device)


@dataclass(frozen=True)
class Shape:
    """Counts of weights, and of values that each token holds."""

    width: int
    vocabulary: int
    heads: int
    layers: tuple[int, ...]
    head: int
    other: int  # Large weights outside the layers and the head.
    small: int
    total: int
    largest_block: int  # The most weights that are widened at once.
    projections: int  # Values a token, outside sliced feed-forward blocks.
    feedforward: int
    cached: int  # Keys and values a token, over all layers.

    @classmethod
    def of(cls, model: nn.Module, vocabulary: int | None = None) -> Self:
        config, layers, name = text_config(model), decoder_layers(model), head_name(model)
        head: Any = model.get_submodule(name).weight if name else torch.empty(0, 0)
        widest = max((p.shape[-1] for p in model.parameters() if p.ndim), default=1)
        width = getattr(config, "hidden_size", None) or widest
        heads = _first_count(config, "num_attention_heads") or max(1, width // 64)
        counts = tuple(sum(p.numel() for p in layer.parameters() if p.numel() >= LARGE) for layer in layers)
        tables = {id(module.weight): module.weight.numel() for module in model.modules() if is_table(module)}
        total = sum(p.numel() for p in model.parameters())
        small = sum(p.numel() for p in model.parameters() if p.numel() < LARGE)
        counted = sum(counts) + small + sum(tables.values()) + (0 if id(head) in tables else head.numel())
        idle = {id(p): p.numel() for part in idle_modules(model) for p in part.parameters(False) if p.numel() >= LARGE}
        counted += sum(size for weight, size in idle.items() if weight not in tables)
        # Layers of equal size are alike, and tracing each takes a millisecond.
        kinds = [_layer_needs(layer, config) for layer in dict(zip(counts, layers, strict=True)).values()]
        block, projections, sliced = (max(column) for column in zip(*kinds, (0, 0, 0), strict=True))
        key_width = _first_count(config, "head_dim") or width // heads
        return cls(
            width=width,
            vocabulary=vocabulary or len(head) or _first_count(config, "vocab_size") or 0,
            heads=heads,
            layers=counts,
            head=head.numel(),
            other=max(0, total - counted),
            small=small,
            total=total,
            largest_block=block,
            projections=projections,
            feedforward=sliced,
            cached=2 * len(layers) * key_width * (_first_count(config, "num_key_value_heads") or heads),
        )


def _first_count(config: Any, *fields: str) -> int:
    values = (getattr(config, field, None) for field in fields)
    return next((max(value) if isinstance(value, list) else value for value in values if value), 0)


def _layer_needs(layer: nn.Module, config: Any) -> tuple[int, int, int]:
    """A layer's largest block of weights, and its values a token outside and inside sliced blocks."""
    block = projections = sliced = 0
    pending = [layer]
    while pending:
        module = pending.pop()
        own = list(module.parameters(recurse=False))
        if feedforward.trace(module, []):
            block = max(block, sum(p.numel() for p in module.parameters()))
            sliced = max(sliced, sum(_outputs(child) for child in module.children()))
            continue
        block = max(block, sum(p.numel() for p in own))
        projections += _outputs(module)
        if hasattr(module, "num_experts"):  # At worst, every token goes to one expert.
            projections += sum(max(p.shape[1:]) for p in own if p.ndim == 3)
        if "A_log" in own_parameters(module):  # Scans keep a state for every token.
            state = _first_count(config, "state_size", "mamba_d_state", "linear_key_head_dim") or 16
            projections += 4 * state * _first_count(config, "hidden_size")
        pending.extend(module.children())
    return block, projections, sliced


def _outputs(module: nn.Module) -> int:
    return module.nf if isinstance(module, Conv1D) else module.out_features if isinstance(module, nn.Linear) else 0


@dataclass(frozen=True)
class Footprint:
    """A model, the work asked of it, and what the process holds already."""

    shape: Shape
    storage: Storage
    fast_paths: FastPaths
    baseline: int
    longest: int  # The most tokens in one sequence.
    replaces_attention: bool = False  # The method keeps rotated copies of queries and keys.
    cached_tokens: int = 0

    def peak(self, plan: Plan) -> int:
        """On the fullest device."""
        devices = dict.fromkeys((plan.device, *plan.layer_devices))
        weights = max(self._resident(plan, device) for device in devices)
        working = self.working(plan) + self._cached(plan)
        return int(self.baseline + lasting_bytes(plan.device) + weights + working)

    def working(self, plan: Plan) -> int:
        """What a batch needs for a moment."""
        slack = _ALLOCATOR_SLACK if plan.device.type == "cpu" else 1.15
        return int(slack * max(self._in_layers(plan), self._in_head(plan)))

    def _resident(self, plan: Plan, device: torch.device) -> int:
        shape, storage = self.shape, self.storage
        narrow = storage.dtype if plan.dtype == "f32" else plan.product_dtype
        dtype = narrow if plan.widen_on_use else plan.kernel_dtype
        # Weights that are on the device anyway are used in place, unless they are converted or packed.
        in_memory = storage.loaded_on == device or (device.type == "cpu" and not storage.on_disk)
        in_place = in_memory and dtype == storage.dtype and (plan.widen_on_use or device.type != "cpu")
        kept = shape.layers[: len(shape.layers) - plan.streamed_layers]
        places = plan.layer_devices or (plan.device,) * len(kept)
        count = sum(size for size, place in zip(kept, places, strict=False) if place == device)
        count = 0 if in_place else count
        if device == plan.device and not plan.streamed_head and (not in_place or plan.dtype == "bf16"):
            count += shape.head + shape.other  # A centred head is always a copy.
        loaded = shape.total * storage.dtype.itemsize if in_memory and storage.loaded_on is None else 0
        return count * dtype.itemsize + shape.small * 4 + loaded

    def _tokens(self, plan: Plan) -> int:
        return max(self.longest, plan.batch_tokens if self.fast_paths.batches else 0)

    def _in_layers(self, plan: Plan) -> int:
        shape, tokens, each = self.shape, self._tokens(plan), plan.stream_dtype.itemsize
        stream = _STREAM_COPIES * shape.width * tokens * each
        copies = _PROJECTION_COPIES + (0.5 if self.replaces_attention else 0)
        attention = int(copies * shape.projections * tokens * each)
        if self.fast_paths.attention:
            at_once = SCORES_AT_ONCE["cpu" if plan.device.type == "cpu" else "accelerator"]
            scores = min(at_once, shape.heads * tokens * self.longest // 4)
            attention += (6 if plan.device.type == "cpu" else 12) * scores
        else:  # The model's own attention holds its scores, a mask and their softmax.
            attention += 3 * 4 * shape.heads * self.longest * tokens
        rows = min(tokens, plan.slice_tokens) if self.fast_paths.fuses else tokens
        feed = (3 * shape.feedforward * rows // 2 + 2 * shape.width * tokens) * each
        fetched = 0
        if plan.widen_on_use or plan.streamed_layers:
            fetched = shape.largest_block * plan.kernel_dtype.itemsize
        # A weight on its way in exists twice for a moment: as stored, and converted.
        arriving = shape.largest_block // 2 * (self.storage.dtype.itemsize + plan.kernel_dtype.itemsize)
        return stream + max(attention + fetched // 2, feed + fetched, arriving)

    def _in_head(self, plan: Plan) -> int:
        shape, tokens = self.shape, self._tokens(plan)
        if not self.fast_paths.stubs_head:
            return 2 * 4 * tokens * shape.vocabulary
        hidden = 3 * 4 * tokens * shape.width
        if self.fast_paths.transform is None:
            return hidden + 4 * shape.head + 4 * 4 * own_head_rows(plan, shape.vocabulary) * shape.vocabulary
        return hidden + 3 * 4 * plan.head_columns * (min(tokens, plan.head_rows) + shape.width)

    def _cached(self, plan: Plan) -> int:
        return self.cached_tokens * self.shape.cached * plan.stream_dtype.itemsize
