"""Chooses the fastest plan that fits a budget. It gives up speed in steps, and never context or precision."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch

from evalkit.backends.local.memory.estimate import SCATTER, Footprint
from evalkit.backends.local.memory.plan import Plan
from evalkit.errors import BudgetError
from evalkit.host import Limit
from evalkit.kernels.operators import mkl_is_faster
from evalkit.options import Dtype
from evalkit.units import GIB, MIB, format_size

# On the CPU, the prediction may be this far under the truth and the budget still holds. A GPU needs no margin,
# because its allocator is capped: a plan that proves too large fails there, and the run steps down.
_MARGIN = 1.12
# The most replies that are decoded together, and the most bytes that all but the first of their caches may take.
_REPLIES = {"cpu": (8, 512 * MIB), "accelerator": (16, 8 * GIB)}
# The most tokens of branches at once, and the most bytes that they may take. A few are kept on even the leanest plan.
_BRANCHES = {"cpu": (8192, 256 * MIB), "accelerator": (16384, 2 * GIB)}
_FEWEST_BRANCH_TOKENS = 256
_GPU_CHUNK = 8192  # Tokens of a prompt. A sliding layer's cache needs room for one chunk, so it is no larger.
_MOST_PREFETCHED = 512 * MIB
_TYPICAL_REPLY = 32  # Tokens.


def fitting_plans(footprint: Footprint, dtype: Dtype, devices: tuple[torch.device, ...], limit: Limit) -> list[Plan]:
    """Every plan that fits, fastest first."""
    margin = with_margin if devices[0].type == "cpu" else int
    peaks = {plan: margin(footprint.peak(plan)) for plan in ladder(footprint, dtype, devices)}
    fitting = [plan for plan, peak in peaks.items() if peak <= limit.bytes]
    if not fitting:
        # With room for the next process to start a little larger than this one.
        enough = (min(peaks.values()) // (16 * MIB) + 2) * 16 * MIB
        allowed = format_size(limit.bytes) + f", all that {limit.source} leaves," * (limit.source != "--memory")
        raise BudgetError(f"{allowed} cannot hold this model and text at {footprint.longest:,} tokens.", enough)
    return fitting


def with_margin(peak: int) -> int:
    return int((peak + SCATTER) * _MARGIN)


def fastest_plan(dtype: Dtype, device: torch.device) -> Plan:
    if device.type == "cpu":  # Sizes that stay near the processor's caches.
        return Plan(dtype, device, batch_tokens=2048, head_rows=2048, head_columns=1024, slice_tokens=2048)
    tokens = 32768 if device.type == "cuda" else 8192
    return Plan(dtype, device, batch_tokens=tokens, head_rows=4096, head_columns=16384, slice_tokens=tokens)


def ladder(footprint: Footprint, dtype: Dtype, devices: tuple[torch.device, ...]) -> Iterator[Plan]:
    plan = fastest_plan(dtype, devices[0])
    plan = replace(plan, copies_weights=footprint.storage.on_disk, f32_kernels=footprint.f32_kernels)
    # Replies are decoded a few rows at a time, where packed weights are up to twice as fast as plain ones.
    if not footprint.generates and mkl_is_faster(plan.device, plan.kernel_dtype, footprint.shape.width):
        plan = replace(plan, packs=False)
    if footprint.cached_tokens:
        plan = replace(plan, batch_tokens=min(plan.batch_tokens, _GPU_CHUNK))
    if len(devices) > 1:
        plan = replace(plan, layer_devices=_spread(footprint, plan, devices))
    yield (plan := replace(plan, replies=_most_replies(footprint, plan), branch_tokens=_branch_room(footprint, plan)))
    while plan.replies > 1 or plan.branch_tokens > _FEWEST_BRANCH_TOKENS:
        branch_tokens = max(plan.branch_tokens // 2, min(plan.branch_tokens, _FEWEST_BRANCH_TOKENS))
        plan = replace(plan, replies=max(1, plan.replies // 2), branch_tokens=branch_tokens)
        yield (plan := replace(plan, step="fewer replies at once"))
    yield from (_on_cpu if plan.device.type == "cpu" else _on_accelerator)(footprint, plan)


def _most_replies(footprint: Footprint, plan: Plan) -> int:
    most, room = _REPLIES["cpu" if plan.device.type == "cpu" else "accelerator"]
    each = sum(footprint.track_bytes(plan, track) for track in footprint.shape.tracks)
    return min(most, 1 + room // max(1, each)) if footprint.fast_paths.decodes_together else 1


def _branch_room(footprint: Footprint, plan: Plan) -> int:
    most, room = _BRANCHES["cpu" if plan.device.type == "cpu" else "accelerator"]
    each = sum(footprint.track_bytes(plan, track, 1) for track in footprint.shape.tracks)
    return max(_FEWEST_BRANCH_TOKENS, min(most, room // max(1, each))) if footprint.fast_paths.branches else 0


def _batch_sizes(footprint: Footprint, largest: int) -> list[int]:
    """By halves, down to one sequence, or to a chunk of one."""
    sizes, least = [largest], 512 if footprint.fast_paths.chunks else max(footprint.longest, 512)
    while sizes[-1] > least:
        sizes.append(sizes[-1] // 2)
    return sizes


def _widened(footprint: Footprint, plan: Plan) -> Plan | None:
    """Where the kernels take F32, weights can still be kept in 16 bits if that changes nothing."""
    if plan.kernel_dtype == torch.float32 and (plan.dtype != "f32" or footprint.storage.dtype.itemsize == 2):
        return replace(plan, widen_on_use=True, step="16-bit weights, widened a layer at a time")
    return None


def _streamed(plan: Plan, layers: int) -> Iterator[Plan]:
    for count in range(layers + 1):
        step = f"the head and {count} of {layers} layers streamed" if count else "the head streamed"
        step = f"{plan.step}, and {step}" if plan.offloaded_caches else step
        yield replace(plan, streamed_head=True, streamed_layers=count, step=step)


def _on_cpu(footprint: Footprint, plan: Plan) -> Iterator[Plan]:
    sizes = _batch_sizes(footprint, plan.batch_tokens)
    for size in sizes[1:]:
        yield (plan := replace(plan, batch_tokens=size, step="smaller batches"))
    yield (plan := replace(plan, head_rows=1024, step="smaller head tiles"))
    while plan.slice_tokens > 512:
        yield (plan := replace(plan, slice_tokens=plan.slice_tokens // 2, step="feed-forward layers in slices"))
    if widened := _widened(footprint, plan):
        yield replace(widened, slice_tokens=2048)
        yield (plan := widened)
    # Those come first that read the fewest streamed weights a token. A batch reads them once, whatever its size.
    plans = [
        replace(each, batch_tokens=size)
        for each in _streamed(plan, len(footprint.shape.layers))
        for size in sizes[::-1]
    ]
    yield from sorted(plans, key=lambda plan: (plan.streamed_layers + 1) / plan.batch_tokens)


def _on_accelerator(footprint: Footprint, plan: Plan) -> Iterator[Plan]:
    sizes, layers = _batch_sizes(footprint, plan.batch_tokens), footprint.shape.layers
    yield _trimmed(footprint, replace(plan, step="smaller tiles and slices"))
    yield from (_trimmed(footprint, replace(plan, batch_tokens=size, step="smaller batches")) for size in sizes[1:])
    if widened := _widened(footprint, plan):
        plan = widened
        yield from (_trimmed(footprint, replace(plan, batch_tokens=size)) for size in sizes)

    # What is left is to keep things on the host. Caches go first: on average a prompt has only half of one to upload.
    ahead = min(_MOST_PREFETCHED, max(layers, default=0) * footprint.storage.dtype.itemsize) * (
        plan.device.type == "cuda"
    )
    plans = []
    for size in sizes if footprint.cached_tokens else _batch_sizes(footprint, 2 * plan.batch_tokens):
        sized = _trimmed(footprint, replace(plan, batch_tokens=size))
        plans += (offloading := _offloading(footprint, sized))
        plans += _streamed(replace((offloading or [sized])[-1], prefetch_bytes=ahead), len(layers))
    leanest = replace(plans[-1], head_rows=1024, head_columns=1024, slice_tokens=512, prefetch_bytes=0)
    yield from sorted(plans, key=lambda plan: uploaded_bytes(footprint, plan))
    yield leanest


def _trimmed(footprint: Footprint, plan: Plan) -> Plan:
    """Tiles and slices shrink only while they set the peak, and never so far that launches would take the time."""
    while plan.head_columns > 4096 and footprint.in_head(plan) > footprint.in_attention(plan):
        plan = replace(plan, head_columns=plan.head_columns // 2)
    while plan.slice_tokens > 2048 and footprint.in_feedforward(plan) > footprint.in_attention(plan):
        plan = replace(plan, slice_tokens=plan.slice_tokens // 2)
    return plan


def _offloading(footprint: Footprint, plan: Plan) -> list[Plan]:
    """With more and more layers' caches in host memory, as far as that has room. The largest go first."""
    if not (footprint.cached_tokens and footprint.fast_paths.stores_keys and plan.device.type == "cuda"):
        return []
    sizes: Counter[int] = Counter()
    for track in footprint.shape.tracks:
        sizes.update({} if track.layer is None else {track.layer: footprint.track_bytes(plan, track)})
    # Among equals, each GPU gives up one in turn.
    turn = {layer: sum(plan.device_of(other) == plan.device_of(layer) for other in range(layer)) for layer in sizes}
    order = tuple(sorted(sizes, key=lambda layer: (-sizes[layer], turn[layer])))
    plans = (
        replace(
            plan, offloaded_caches=order[:count], step=f"the cache of {count} of {len(order)} layers in host memory"
        )
        for count in range(1, len(order) + 1)
    )
    return [plan for plan in plans if footprint.offloaded_bytes(plan) <= footprint.host_room]


def uploaded_bytes(footprint: Footprint, plan: Plan) -> float:
    """About how many cross the bus for each token that is read."""
    shape, offloaded = footprint.shape, set(plan.offloaded_caches)
    weights = sum(shape.layers[len(shape.layers) - plan.streamed_layers :]) + shape.head * plan.streamed_head
    caches = sum(footprint.track_bytes(plan, track) for track in shape.tracks if track.layer in offloaded)
    passes = 1 / footprint.tokens(plan) + footprint.generates * _TYPICAL_REPLY / footprint.longest
    return passes * (weights * footprint.storage.dtype.itemsize + caches)


def _spread(footprint: Footprint, plan: Plan, devices: tuple[torch.device, ...]) -> tuple[torch.device, ...]:
    """Consecutive layers on each device, in equal shares of the weights and the cache. The first also has the head."""
    shape, each = footprint.shape, plan.product_dtype.itemsize
    sizes = [size * each for size in shape.layers]
    for track in shape.tracks:
        sizes[track.layer or 0] += footprint.track_bytes(plan, track)
    ends = list(accumulate(sizes, initial=(shape.head + shape.other) * each))
    middles = (end - size / 2 for end, size in zip(ends[1:], sizes, strict=True))
    return tuple(devices[int(middle * len(devices) / (ends[-1] + 1))] for middle in middles)
