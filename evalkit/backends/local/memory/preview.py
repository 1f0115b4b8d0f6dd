"""`evalkit plan`: what a command would do, from a rehearsal of its measure that reads no weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from evalkit.backends.interface import Work
from evalkit.backends.local.backend import LocalBackend
from evalkit.backends.local.memory.rehearsal import Rehearsal
from evalkit.errors import EvalkitError
from evalkit.options import Dtype
from evalkit.units import counted, format_size
lazy from evalkit.backends.local.memory import timing
lazy from evalkit.backends.local.memory.admission import Admitted, admit
lazy from evalkit.backends.local.memory.counting import counter

_ENOUGH_TOKENS = 2**21  # A run with more is judged by its first so many, so that a huge text is not tokenised.


class RunPlan(BaseModel):
    """One loading of a model. The defaults are for a command that has nothing to run."""

    model: str
    parameters: int
    ctx: int = 0
    longest_input: int = 0  # With a reply it is more than `ctx`, and less if no document fills that.
    dtype: Dtype
    extension: str = "none"
    device: str = ""
    step: str = "nothing to run"
    batch_tokens: int = 0
    head_tile: tuple[int, int] = (0, 0)
    slice_tokens: int = 0
    widen_on_use: bool = False
    streamed_layers: int = 0
    offloaded_caches: int = 0  # Layers whose cache is in host memory.
    replies: int = 1  # That are decoded together.
    predicted_peak_bytes: int = 0
    memory_budget_bytes: int = 0
    tokens: int = 0  # To be read. What requests share counts once, and finished work not at all.
    tokens_are_counted: bool = True  # Or they are estimated.
    reply_tokens: int = 0  # The most that are written.
    seconds: float | None = None  # None for a device that is not here.
    longest_seconds: float | None = None  # If every reply runs to its limit.


class PlanReport(RunPlan):
    """Its tokens and seconds are the whole command's. The other fields are those of the run with the highest peak."""

    command: str
    runs: list[RunPlan]
    notes: list[str]  # What was assumed or left out.


def preview(command: str, rehearse: Callable[..., list[Any]]) -> PlanReport:
    """`rehearse` is that of a `run.command.Command`, whose measures and jobs this layer cannot name."""
    # Every model is admitted before any work is counted. Tokenising and the trial would add to the process's size.
    admitted = iter([job for jobs in rehearse(_admit) for job in jobs])
    notes: list[str] = []
    idle: list[RunPlan] = []

    def describe(measure: Any, _: int) -> list[RunPlan]:
        backend = measure.session.backend
        idle.append(RunPlan(model=backend.info.source, parameters=backend.info.parameters, dtype=backend.dtype))
        notes.extend(_notes(measure))
        return [_describe(job, next(admitted), measure.session.can_tokenise) for job in measure.jobs()]

    runs = [run for runs in rehearse(describe, admit=False) for run in runs]
    totals: dict[str, Any] = {"tokens_are_counted": all(run.tokens_are_counted for run in runs)}
    for name in ("tokens", "reply_tokens", "seconds", "longest_seconds"):
        parts = [getattr(run, name) for run in runs]
        totals[name] = None if None in parts else sum(parts)
    highest = max(runs or idle, key=lambda run: run.predicted_peak_bytes)
    return PlanReport(**dict(highest) | totals, command=command, runs=runs, notes=list(dict.fromkeys(notes)))


def _admit(measure: Any, left_behind: int) -> list[Admitted]:
    if not isinstance(measure.session.backend, Rehearsal):
        raise EvalkitError("A plan is for a model that evalkit loads, not for a back end that is already set up.")
    return [admit(job.session.backend, replace(job.workload, spare_bytes=left_behind)) for job in measure.jobs()]


def _describe(job: Any, admitted: Admitted, has_tokens: bool) -> RunPlan:
    """A key model's requests come from the main model's tokens, so `has_tokens` says whether those can be had."""
    backend, settings, (plan, footprint, limit) = job.session.backend, job.workload.set_up.settings, admitted
    work, is_counted = _count(job) if has_tokens and job.session.can_tokenise else (job.rough_work, False)
    seconds: list[float | None] = [None, None]
    if not backend.lacks_device:
        run = backend.spec.source.structure, footprint.shape, job.workload, work, plan
        rates = timing.measure_rates(footprint.shape, plan)
        seconds = [round(timing.seconds(*run, rates, reply), 2) for reply in (timing.USUAL_REPLY, 1)]
    ctx = getattr(settings, "ctx", None)  # A number, several, or "full". A key model's settings have none.
    if not isinstance(ctx, int):
        ctx = min(ctx[-1], job.workload.longest) if isinstance(ctx, tuple) else job.workload.longest
    return RunPlan(
        model=backend.info.source,
        parameters=backend.info.parameters,
        ctx=ctx,
        longest_input=job.workload.longest,
        dtype=settings.dtype,
        extension=settings.changes(),
        device=",".join(map(str, backend.allowance.devices)),
        step=plan.step,
        batch_tokens=footprint.tokens(plan),
        head_tile=(plan.head_rows, plan.head_columns),
        slice_tokens=plan.slice_tokens,
        widen_on_use=plan.widen_on_use,
        streamed_layers=plan.streamed_layers,
        offloaded_caches=len(plan.offloaded_caches),
        replies=plan.replies,
        predicted_peak_bytes=footprint.peak(plan),
        memory_budget_bytes=limit.bytes,
        tokens=round(work.tokens),
        tokens_are_counted=is_counted,
        reply_tokens=round(work.reply_tokens),
        seconds=seconds[0],
        longest_seconds=seconds[1],
    )


def _count(job: Any) -> tuple[Work, bool]:
    """The work that is left, and whether all of it was counted."""
    count = counter(job.session.backend.spec.source.structure, job.workload)
    journal, work = job.session.journal(job.workload, job.scope), Work()
    seen = unfinished = 0.0  # Shares of the job.
    for requests, share in job.rounds():
        if work.tokens >= _ENOUGH_TOKENS:
            return work * (1 + (1 - seen) / unfinished), False
        distinct = {request.id: request for request in requests}
        finished = journal.find(distinct)
        work += count([request for id, request in distinct.items() if id not in finished])
        seen += share
        unfinished += share * (1 - len(finished) / max(1, len(distinct)))
    return work, True


def _notes(measure: Any) -> list[str]:
    session, backend = measure.session, measure.session.backend
    name, budget, notes = backend.info.name, session.options.memory, [*measure.left_out, *measure.caveats()]
    if stored := sum(set_up in measure.records for set_up in measure.wanted):
        presumed = " if its weights are the same, which a plan does not check" * backend.spec.is_presumed
        notes.append(f"{name} has {counted(stored, 'stored record')}, which will be used{presumed}. --force plans all.")
    if not backend.has_tokenizer:
        notes.append(
            f"{name} has no tokenizer, which the command needs. Its memory is taken from the vocabulary's size."
        )
    if not session.has_text:
        notes.append("WikiText cannot be had here, so this is for a text of its size.")
    if not session.can_tokenise:
        notes.append(
            "With nothing tokenised, the peak is for inputs that fill the context, and tokens go by the bytes."
        )
    if backend.lacks_device:
        notes.append(f"This machine has no {session.options.device}, so there is no estimate of the time.")
    elif budget and session.options.device and (here := LocalBackend.memory_limit(backend, budget)).bytes < budget:
        notes.append(
            f"Here, {here.source} leaves only {format_size(here.bytes)}, and the command would keep to that. "
            "Leave out --device to plan for it."
        )
    return notes
