"""Chooses the fastest plan that fits a budget. It gives up speed in steps, and never context or precision."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch

from evalkit.backends.local.memory.estimate import SCATTER, Footprint
from evalkit.backends.local.memory.plan import Plan
from evalkit.errors import BudgetError
from evalkit.host import Limit
from evalkit.options import Dtype
from evalkit.units import MIB, format_size

# The prediction may be this far under the truth, and the budget still holds.
_MARGIN = 1.12


def fitting_plans(footprint: Footprint, dtype: Dtype, devices: tuple[torch.device, ...], limit: Limit) -> list[Plan]:
    """Every plan that fits, fastest first."""
    peaks = {plan: with_margin(footprint.peak(plan)) for plan in ladder(footprint, dtype, devices)}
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
    return Plan(dtype, device, batch_tokens=32768, head_rows=4096, head_columns=16384, slice_tokens=32768)


def ladder(footprint: Footprint, dtype: Dtype, devices: tuple[torch.device, ...]) -> Iterator[Plan]:
    plan = replace(fastest_plan(dtype, devices[0]), copies_weights=footprint.storage.on_disk)
    if len(devices) > 1:
        plan = replace(plan, layer_devices=_spread(footprint, devices))
    yield plan
    while plan.batch_tokens > max(footprint.longest, 512):
        yield (plan := replace(plan, batch_tokens=plan.batch_tokens // 2, step="smaller batches"))
    while plan.head_columns > 1024:
        yield (plan := replace(plan, head_columns=plan.head_columns // 2, step="smaller head tiles"))
    yield (plan := replace(plan, head_rows=1024, step="smaller head tiles"))
    while plan.slice_tokens > 512:
        yield (plan := replace(plan, slice_tokens=plan.slice_tokens // 2, step="feed-forward layers in slices"))
    if plan.kernel_dtype == torch.float32 and (dtype != "f32" or footprint.storage.dtype.itemsize == 2):
        plan = replace(plan, widen_on_use=True, step="16-bit weights, widened a layer at a time")
        yield replace(plan, slice_tokens=2048)
        yield plan
    yield from _streaming(replace(plan, streamed_head=True), len(footprint.shape.layers))


def _streaming(plan: Plan, layers: int) -> list[Plan]:
    """In the order of the weights that are read for each token: more windows at once make up for more layers."""
    # At this many tokens, reading a weight is a small part of the cost of multiplying by it.
    enough = 2048 if plan.device.type == "cpu" else 65536
    batches = [plan.batch_tokens << shift for shift in range(8) if plan.batch_tokens << shift <= enough]
    plans = [
        replace(
            plan,
            streamed_layers=count,
            batch_tokens=batch,
            step=f"the head and {count} of {layers} layers streamed" if count else "the head streamed",
        )
        for count in range(layers + 1)
        for batch in batches or [plan.batch_tokens]
    ]
    return sorted(plans, key=lambda plan: (plan.streamed_layers + 1) / plan.batch_tokens)


def _spread(footprint: Footprint, devices: tuple[torch.device, ...]) -> tuple[torch.device, ...]:
    """Consecutive layers on each device, in equal shares of the weights. The first also has the head."""
    shape = footprint.shape
    ends = list(accumulate(shape.layers, initial=shape.head + shape.other))
    middles = (end - size / 2 for end, size in zip(ends[1:], shape.layers, strict=True))
    return tuple(devices[int(middle * len(devices) / (ends[-1] + 1))] for middle in middles)
