"""Whether a run can keep to its budget. It is settled before any weight is read."""

from dataclasses import replace
from functools import partial
from typing import Any

from evalkit.backends.interface import Workload
from evalkit.backends.local import devices, divergence
from evalkit.backends.local.backend import LocalBackend
from evalkit.backends.local.engine import Allowance, expected_footprint
from evalkit.backends.local.memory.planner import fitting_plans, ladder
from evalkit.errors import BudgetError


def require_budget(backend: LocalBackend, workload: Workload) -> None:
    """Raise `BudgetError` if no plan will fit."""
    allowance = allowance_for(backend, workload)
    footprint = expected_footprint(backend.spec.source, workload, allowance)
    limit = devices.memory_limit(allowance.devices, workload.memory)
    fits = partial(fitting_plans, dtype=workload.set_up.settings.dtype, devices=allowance.devices, limit=limit)
    try:
        fits(footprint)
    except BudgetError:
        if workload.set_up.method.needs_weights:  # It may turn out to need the model's own attention, so name that.
            fits(replace(footprint, fast_paths=replace(footprint.fast_paths, attention=False)))
        raise


def allowance_for(backend: LocalBackend, workload: Workload) -> Allowance:
    """Only a budget for the CPU covers the measure's text and results. A comparison reserves the second model's too."""
    reserved = workload.host_bytes if backend.allowance.devices[0].type == "cpu" else 0
    reserved += least_memory(*workload.second) + divergence.WORKING_BYTES if workload.second else 0
    return replace(backend.allowance, reserved=reserved)


def least_memory(backend: Any, workload: Workload) -> int:
    """What a model needs on its smallest plan, beyond what the process holds."""
    footprint = expected_footprint(backend.spec.source, workload, Allowance(backend.allowance.devices))
    return min(map(footprint.peak, ladder(footprint, workload.set_up.settings.dtype, backend.allowance.devices)))
