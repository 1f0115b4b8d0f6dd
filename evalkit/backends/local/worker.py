"""One run of the local back end: it loads the model, and steps down to a leaner plan whenever memory runs short."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from evalkit.backends.interface import Capability, Workload
from evalkit.backends.local import devices, divergence
from evalkit.backends.local.backend import LocalBackend
from evalkit.backends.local.carried import leave
from evalkit.backends.local.chunked_prefill import ChunkedScorer
from evalkit.backends.local.crosscheck import WrongDeviceError
from evalkit.backends.local.engine import Engine, out_of_memory
from evalkit.backends.local.generator import Generator
from evalkit.backends.local.memory.admission import allowance_for, second_models_memory
from evalkit.backends.local.memory.expected import Allowance
from evalkit.backends.local.memory.meter import PeakMeter, WorkingMeter
from evalkit.backends.local.scorer import Scorer
from evalkit.backends.local.shared_code import SharedCode
from evalkit.backends.requests import Batch, ScoreRequest
from evalkit.errors import EvalkitError
from evalkit.kernels.attention import failed_kernels
from evalkit.models.checkpoint import Checkpoint
from evalkit.records.schema import Run
from evalkit.units import format_size

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, backend: LocalBackend, workload: Workload) -> None:
        self._backend, self._workload, self._devices = backend, workload, backend.allowance.devices
        self._engines: list[Engine] = []  # Two in a comparison. The last was planned last, so it covers both.
        self._calculator: Any = None
        self._batched_for: object = None  # The plan under which this rank last cut batches.

    @contextmanager
    def loaded(self) -> Iterator[Self]:
        try:
            with ExitStack() as stack:
                try:
                    self._load_on_devices(stack)
                except WrongDeviceError as error:
                    log.debug("The device's fault:", exc_info=True)
                    self._move_to_cpu(str(error))
                if self._calculator is None:  # Outside the handler, where the failed attempt is no longer held.
                    stack.close()
                    self._load_on_devices(stack)
                yield self
                leave(self._engines[0].carried() if len(self._engines) == 1 else None)
        except Exception as error:
            if devices.is_out_of_memory(error) and not isinstance(error, EvalkitError):
                raise out_of_memory(self._devices[0], "outside the model's passes") from error
            raise
        finally:  # The caller may still name this object, and the next run needs the weights' memory.
            has_pinned = any(each.plan.prefetch_bytes or each.plan.offloaded_caches for each in self._engines)
            self._calculator, self._engines = None, []
            if has_pinned:
                devices.release(self._devices[0])

    def _load_on_devices(self, stack: ExitStack) -> None:
        devices.release(self._devices[0])
        failed_kernels.clear()
        stack.enter_context(devices.exact_arithmetic(self._devices[0]))
        stack.enter_context(devices.bounded(self._devices, self._workload.memory))
        self._peak = stack.enter_context(PeakMeter(self._devices))
        self._calculator = self._start(stack)
        self._peak_seen = self._peak.read()
        self._is_learning = self._devices[0].type == "cuda" and len(self._engines) == 1

    def _move_to_cpu(self, reason: str) -> None:
        """For the rest of the command."""
        name, cpu, self._engines = devices.describe(self._devices[0]), torch.device("cpu"), []
        log.warning("%s cannot be trusted with this model: %s. Running on the CPU instead.", name, reason)
        backends: list[Any] = [self._backend, *(self._workload.second or ())[:1]]
        for backend in backends:
            backend.allowance = Allowance((cpu,), devices.used_bytes(cpu), dropped=(f"{name}: {reason}",))
        self._devices = (cpu,)

    def _start(self, stack: ExitStack) -> Any:
        """Load the model or the two, and choose what turns their hidden states into results."""
        workload = self._workload
        reserved = second_models_memory(self._backend, workload)  # Now, while all that is free still is.
        engine = self._load(stack, self._backend, workload, allowance_for(self._backend, workload))
        if workload.second:
            other: Any = workload.second[0]
            # The second is planned on top of the first's peak, less the part that was reserved there for it.
            held = engine.footprint.peak(engine.plan) - reserved
            second = self._load(stack, other, workload.second[1], Allowance(other.allowance.devices, baseline=held))
            return divergence.Comparer(engine, second)
        if Capability.GENERATE in workload.needs:
            return Generator(engine)
        return ChunkedScorer(engine) if workload.piece else Scorer(engine)

    def _load(self, stack: ExitStack, backend: LocalBackend, workload: Workload, allowance: Allowance) -> Engine:
        method, source = workload.set_up.method, backend.spec.source
        shared = stack.enter_context(SharedCode(source.structure, method))
        if isinstance(source, Checkpoint):
            shared.require_stock()
        # A patch to shared code would also reach a second model, or pile up if the method is installed several times.
        is_patched = partial(shared.is_patched, allowed=method.needs_weights and not self._workload.second)
        self._engines.append(engine := Engine(source, workload, allowance, len(backend.tokenizer.inner), is_patched))
        if backend.options.progress:
            engine.announce()
            for dropped in engine.dropped:
                log.warning("Slower, without %s.", dropped)
        return engine

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        self._batched_for = self._engines[-1].plan
        return self._calculator.batches(requests)

    def run(self, requests: Sequence[ScoreRequest]) -> list[Any]:
        """A batch that was cut on another rank, or before a step down, may be several under the present plan."""
        if self._batched_for is self._engines[-1].plan or len(batches := self._calculator.batches(requests)) == 1:
            return self._run_batch(requests)
        results: dict[int, Any] = {}
        for batch in batches:
            results.update(zip(batch.requests, self.run([requests[index] for index in batch.requests]), strict=True))
        return [results[index] for index in range(len(requests))]

    score = generate = compare = run  # The workload has already said which of the three is wanted.

    def _run_batch(self, requests: Sequence[ScoreRequest]) -> list[Any]:
        engine, budget = self._engines[-1], self._workload.memory
        with WorkingMeter(self._devices if self._is_learning else (), not self._backend.spec.is_callers) as working:
            results = self._attempt(requests)
        if results is None:
            self._is_learning = False  # Or it might go back up to the plan that has just failed.
            engine.recover()
            return self.run(requests)
        in_fp16 = [each for each in self._engines if each.plan.kernel_dtype == torch.float16]
        if in_fp16 and not all(np.isfinite(part).all() for result in results for part in astuple(result)):
            log.warning("This model's values are too large for FP16. Going on with F32 kernels, which are slower.")
            for each in in_fp16:
                each.use_f32_kernels("this model's values are too large for FP16")
            return self.run(requests)
        if working.bytes:
            self._is_learning = not engine.learn(working.bytes, max(len(request.tokens) for request in requests))
        # Nothing stops a process from passing its budget on the CPU, so a wrong prediction is caught here.
        if budget and (peak := self._peak.read()) > max(budget, self._peak_seen):
            self._peak_seen = peak
            log.warning("Memory reached %s, which is over the budget. Stepping down.", format_size(peak))
            engine.step_down()
        return results

    def _attempt(self, requests: Sequence[ScoreRequest]) -> list[Any] | None:
        """None if memory ran out. The error ends here, and with it its hold on the failed attempt's tensors."""
        try:
            return self._calculator.run(requests)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
        return None

    def describe_run(self, seconds: float) -> Run:
        return devices.describe_run(
            seconds,
            self._devices[0],
            peak_memory_bytes=self._peak.read(),
            predicted_peak_bytes=self._engines[-1].predicted_peak,
            memory_budget_bytes=self._workload.memory,
            plan=self._engines[-1].step,
            cache=self._engines[0].cache_parts,
            dropped=list(dict.fromkeys(dropped for engine in self._engines for dropped in engine.dropped)),
        )
