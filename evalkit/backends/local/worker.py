"""One run of the local back end: it loads the model, and steps down to a leaner plan whenever memory runs short."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from evalkit.backends.interface import Capability, Workload
from evalkit.backends.local import devices, divergence
from evalkit.backends.local.backend import LocalBackend
from evalkit.backends.local.chunked_prefill import ChunkedScorer
from evalkit.backends.local.engine import Allowance, Engine, expected_footprint, out_of_memory
from evalkit.backends.local.generator import Generator
from evalkit.backends.local.memory.meter import PeakMeter
from evalkit.backends.local.memory.planner import fitting_plans, ladder
from evalkit.backends.local.patches import SharedCode
from evalkit.backends.local.scorer import Scorer
from evalkit.backends.requests import Batch, ScoreRequest
from evalkit.errors import EvalkitError
from evalkit.records.schema import Run
from evalkit.units import format_size

log = logging.getLogger(__name__)


def require_budget(backend: LocalBackend, workload: Workload) -> None:
    """Raise `BudgetError` if no plan will fit."""
    allowance = _allowance(backend, workload)
    footprint = expected_footprint(backend.spec.source, workload, allowance)
    limit = devices.memory_limit(allowance.devices, workload.memory)
    fitting_plans(footprint, workload.set_up.settings.dtype, allowance.devices, limit)


def _allowance(backend: LocalBackend, workload: Workload) -> Allowance:
    """Only a budget for the CPU covers the measure's text and results. In a comparison it leaves the second room."""
    reserved = workload.host_bytes if backend.allowance.devices[0].type == "cpu" else 0
    reserved += _least_memory(*workload.second) + divergence.WORKING_BYTES if workload.second else 0
    return replace(backend.allowance, reserved=reserved)


def _least_memory(backend: Any, workload: Workload) -> int:
    """What a model needs on its smallest plan, beyond what the process holds."""
    footprint = expected_footprint(backend.spec.source, workload, Allowance(backend.allowance.devices))
    return min(map(footprint.peak, ladder(footprint, workload.set_up.settings.dtype, backend.allowance.devices)))


class Worker:
    def __init__(self, backend: LocalBackend, workload: Workload) -> None:
        self._backend, self._workload, self._devices = backend, workload, backend.allowance.devices
        self._engines: list[Engine] = []  # Two in a comparison. The last was planned last, so it covers both.

    @contextmanager
    def loaded(self) -> Iterator[Self]:
        devices.release(self._devices[0])
        with ExitStack() as stack:
            stack.enter_context(devices.exact_arithmetic(self._devices[0]))
            stack.enter_context(devices.bounded(self._devices, self._workload.memory))
            self._peak = stack.enter_context(PeakMeter(self._devices))
            try:
                self._calculator: Any = self._start(stack)
                self._peak_seen = self._peak.read()
                yield self
            except Exception as error:
                if devices.is_out_of_memory(error) and not isinstance(error, EvalkitError):
                    raise out_of_memory(self._devices[0], "outside the model's passes") from error
                raise
            finally:  # The caller may still name this object, and the next run needs the weights' memory.
                self._calculator, self._engines = None, []

    def _start(self, stack: ExitStack) -> Any:
        """Load the model or the two, and choose what turns their hidden states into results."""
        workload = self._workload
        engine = self._load(stack, self._backend, workload, _allowance(self._backend, workload))
        if workload.second:
            other: Any = workload.second[0]
            held = engine.footprint.peak(engine.plan) - _least_memory(*workload.second)
            second = self._load(stack, other, workload.second[1], Allowance(other.allowance.devices, baseline=held))
            return divergence.Comparer(engine, second)
        if Capability.GENERATE in workload.needs:
            return Generator(engine)
        return ChunkedScorer(engine) if workload.piece else Scorer(engine)

    def _load(self, stack: ExitStack, backend: LocalBackend, workload: Workload, allowance: Allowance) -> Engine:
        method = workload.set_up.method
        shared = stack.enter_context(SharedCode(backend.spec.source.structure)) if method.is_users else None
        self._engines.append(engine := Engine(backend.spec.source, workload, allowance, len(backend.tokenizer.inner)))
        # Such a change would reach a second model, or pile up each time that the method is installed.
        if shared and (changed := shared.changes()) and (self._workload.second or not method.needs_weights):
            raise EvalkitError(
                f"{method.describe().method} replaces {changed[0][1]} for every model of this type. "
                "Change only the model that it is given, with hooks or `types.MethodType`."
            )
        if backend.options.progress:
            engine.announce()
            for dropped in engine.dropped:
                log.warning("Slower, without %s.", dropped)
        return engine

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        return self._calculator.batches(requests)

    def run(self, requests: Sequence[ScoreRequest]) -> list[Any]:
        """The requests were batched for the first rank's first plan. Under a leaner plan they are several batches."""
        results: dict[int, Any] = {}
        for batch in self.batches(requests):
            results.update(zip(batch.requests, self._run_batch([requests[i] for i in batch.requests]), strict=True))
        return [results[index] for index in range(len(requests))]

    score = generate = compare = run  # The workload has already said which of the three is wanted.

    def _run_batch(self, requests: list[ScoreRequest]) -> list[Any]:
        engine, budget = self._engines[-1], self._workload.memory
        try:
            results = self._calculator.run(requests)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
        else:
            # Nothing stops a process from passing its budget on the CPU, so a wrong prediction is caught here.
            if budget and (peak := self._peak.read()) > max(budget, self._peak_seen):
                self._peak_seen = peak
                log.warning("Memory reached %s, which is over the budget. Stepping down.", format_size(peak))
                engine.step_down()
            return results
        engine.recover()  # Outside the handler, where the failed attempt's tensors are no longer held.
        return self.run(requests)

    def describe_run(self, seconds: float) -> Run:
        return devices.describe_run(
            seconds,
            self._devices[0],
            peak_memory_bytes=self._peak.read(),
            predicted_peak_bytes=self._engines[-1].predicted_peak,
            memory_budget_bytes=self._workload.memory,
            plan=self._engines[-1].step,
            dropped=list(dict.fromkeys(dropped for engine in self._engines for dropped in engine.dropped)),
        )
