"""The local back end as measures see it. It imports torch only to check or to run, so a stored record comes at once."""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from evalkit.backends.interface import Backend, Capability, SetUp, Work, Workload
from evalkit.backends.local.carried import carrying
from evalkit.backends.local.recheck import fault_of
from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError
from evalkit.host import Limit
from evalkit.methods.interface import ACTIVE, Method, NoMethod, Target
from evalkit.methods.treatments import Treatment
from evalkit.models.spec import ModelSpec
from evalkit.options import Dtype, MeasureOptions, ModelOptions
from evalkit.records.schema import BaseRecord, ModelFacts, Settings
lazy from evalkit.backends.local import devices
lazy from evalkit.backends.local.memory.admission import admit
lazy from evalkit.backends.local.memory.expected import Allowance
lazy from evalkit.backends.local.memory.timing import typical_cost
lazy from evalkit.backends.local.worker import Worker

_BF16_FROM_PARAMETERS = 2_000_000_000


def choose_dtype(facts: ModelFacts, options: ModelOptions) -> Dtype:
    by_size: Dtype = "f32" if facts.parameters < _BF16_FROM_PARAMETERS else "bf16"
    return by_size if options.dtype == "auto" else options.dtype


class LocalBackend(Backend):
    capabilities = frozenset(Capability)

    def __init__(self, spec: ModelSpec, options: MeasureOptions) -> None:
        self.spec, self.options = spec, options
        self.info, self.is_reproducible = spec.info, spec.can_be_keyed
        self.dtype = choose_dtype(self.info, options)
        # A live model is often scored by one rank of a training run, while the others wait elsewhere.
        self.spans_ranks = not spec.is_callers
        self._active: tuple[Method, Target] | None = getattr(spec.live, ACTIVE, None)

    @cached_property
    def tokenizer(self) -> Any:  # type: ignore[override]
        return self.spec.tokenizer

    def set_up(self, options: MeasureOptions, treatment: Treatment, ctx: int, reply: int = 0) -> SetUp[Settings]:
        if self._active and treatment.method != NoMethod():
            raise EvalkitError("The model is already under `self_extend` or `extend`. Leave out `extend=`.")
        if self._active:
            method, target = self._active
            if options.trained_ctx not in (None, target.trained_ctx):
                raise EvalkitError(
                    f"The model is under a rule that was made for a trained length of {target.trained_ctx}. "
                    "Give `trained_ctx=` to `self_extend` or `extend` instead."
                )
            treatment = replace(treatment, method=method)
        return super().set_up(options, treatment, ctx, reply)

    def target(self, options: MeasureOptions, ctx: int) -> Target:
        """Inside `evalkit.extend` a model's sliding window is lifted, so what it was before is taken from there."""
        return self._active[1]._replace(ctx=ctx) if self._active else super().target(options, ctx)

    def known_length(self, options: MeasureOptions) -> int | None:
        _, trained, _, window, _ = self.target(options, 0)
        return min(trained, window) if self._active and trained and window else trained

    @cached_property
    def allowance(self) -> Allowance:
        """Taken once, before the command's first run. All its runs are planned from this one baseline."""
        _ = self.spec.source.structure, self.tokenizer  # Both stay in memory, so they belong to the baseline.
        chosen = devices.choose_devices(self.options.device, self.spec.source.storage(fetch=False).loaded_on)
        devices.release(chosen[0])
        return Allowance(chosen, baseline=devices.used_bytes(chosen[0]))

    def memory_limit(self, budget: int | None) -> Limit:
        return devices.memory_limit(self.allowance.devices, budget)

    def check(self, workload: Workload) -> None:
        admit(self, workload)

    def cost(self, workload: Workload, work: Work) -> float:
        return typical_cost(self.spec.source, workload, work)

    def with_options(self, options: MeasureOptions) -> Self:
        _ = self.allowance  # Taken now, so that every copy is judged from the same baseline.
        changed = copy.copy(self)
        changed.options, changed.dtype = options, choose_dtype(self.info, options)
        return changed

    def load(self, workload: Workload) -> AbstractContextManager[Any]:
        return Worker(self, workload).loaded()

    def staying_loaded(self) -> AbstractContextManager[None]:
        return carrying()

    def require_unchanged(self) -> None:
        self.spec.require_unchanged()

    def why_outdated(self, record: BaseRecord, corpus: Corpus) -> str | None:
        return fault_of(record, self.spec, corpus)
