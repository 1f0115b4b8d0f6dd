"""Whether a run can keep to its budget. It is settled before any weight is read."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from evalkit.backends.interface import Workload
from evalkit.backends.local import divergence
from evalkit.backends.local.backend import LocalBackend
from evalkit.backends.local.memory.estimate import Footprint
from evalkit.backends.local.memory.expected import Allowance, expected_footprint
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.planner import fitting_plans, ladder, with_margin
from evalkit.errors import BudgetError
from evalkit.host import Limit


class Admitted(NamedTuple):
    plan: Plan
    footprint: Footprint
    limit: Limit


def admit(backend: LocalBackend, workload: Workload) -> Admitted:
    """The fastest plan that is expected to fit. Raises `BudgetError` if there is none."""
    allowance = allowance_for(backend, workload)
    footprint = expected_footprint(backend.spec.source, workload, allowance)
    limit = backend.memory_limit(workload.memory)
    fits = partial(fitting_plans, dtype=workload.set_up.settings.dtype, devices=allowance.devices, limit=limit)
    try:
        return Admitted(fits(footprint)[0], footprint, limit)
    except BudgetError:
        if workload.set_up.method.needs_weights:  # It may turn out to need the model's own attention, so name that.
            fits(replace(footprint, fast_paths=replace(footprint.fast_paths, attention=False)))
        raise


def allowance_for(backend: LocalBackend, workload: Workload) -> Allowance:
    """Only a budget for the CPU covers the measure's text and results. A comparison reserves the second model's too."""
    allowance = _for_one(backend, workload)
    return replace(allowance, reserved=allowance.reserved + second_models_memory(backend, workload))


def _for_one(backend: LocalBackend, workload: Workload) -> Allowance:
    reserved = workload.host_bytes if backend.allowance.devices[0].type == "cpu" else 0
    reserved += divergence.WORKING_BYTES if workload.second else 0
    return replace(backend.allowance, reserved=reserved + workload.spare_bytes)


def second_models_memory(backend: LocalBackend, workload: Workload) -> int:
    """Enough to keep all its weights, if both models can. Otherwise the first's large batches would make it stream."""
    if not workload.second:
        return 0
    other: Any = workload.second[0]
    least, whole = _least_memory(other, workload.second[1], Allowance(other.allowance.devices))
    both = whole + _least_memory(backend, workload, _for_one(backend, workload))[1]
    needed = with_margin(both) if backend.allowance.devices[0].type == "cpu" else both
    return whole if needed <= backend.memory_limit(workload.memory).bytes else least


def _least_memory(backend: LocalBackend, workload: Workload, allowance: Allowance) -> tuple[int, int]:
    """A model's peak on its smallest plan, and on the smallest that streams nothing."""
    footprint = expected_footprint(backend.spec.source, workload, allowance)
    peaks = {
        plan: footprint.peak(plan) for plan in ladder(footprint, workload.set_up.settings.dtype, allowance.devices)
    }
    return min(peaks.values()), min(peak for plan, peak in peaks.items() if not plan.streamed_head)
