"""`evalkit tasks`: samples each task at each length until the goal is met, and reduces the replies to a record."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any

from evalkit.backends.interface import SetUp, Work, Workload
from evalkit.corpus.documents import Corpus
from evalkit.measures.asking import needs_of
from evalkit.measures.task_cells import TaskCells
from evalkit.measures.task_run import Pool, Sampled, TaskRun
from evalkit.methods.treatments import Treatments
from evalkit.options import TasksOptions
from evalkit.records import abilities, task_scores
from evalkit.records.privacy import is_withheld
from evalkit.records.schema import (
    Mean,
    TaskCell,
    TaskLength,
    TasksMetrics,
    TasksRecord,
    TasksSettings,
    mean_answer_loss,
)
from evalkit.run.lifecycle import Job, Measure
from evalkit.run.runner import Runner
from evalkit.run.session import Session
from evalkit.task.interface import ReadyTask
from evalkit.task.scenes import SceneTask
from evalkit.units import counted, format_duration

log = logging.getLogger(__name__)

_USUAL_QUESTIONS, _QUESTION_TOKENS, _ANSWER_TOKENS = 10, 24, 12  # Roughly, for a haystack of the suite.


class Tasks(Measure[TasksSettings, TasksRecord]):
    """One record for each method."""

    kind = "tasks"

    def __init__(self, model: Any, tokenizer: Any, options: TasksOptions, corpus: Corpus | None = None) -> None:
        self._start, treatments = time.monotonic(), Treatments(options)
        self.cells = TaskCells(model, tokenizer, options, corpus)
        self.session, self._spent = self.cells.session, 0.0
        # Ready samples without nominal lengths have one length, and so no effective length.
        self._has_baseline = has_lengths = any(
            each.facts.ctx or not isinstance(each.task, ReadyTask) for each in self.cells.all
        )
        wanted, self.left_out = treatments.each(lambda each, _: self.cells.set_up(each)), treatments.left_out
        self._adds_baseline = has_lengths and not any(set_up.settings.is_unchanged for set_up in wanted)
        share = {"seconds": options.time and round(options.time / (len(wanted) + self._adds_baseline), 3)}
        self.wanted = [replace(set_up, settings=set_up.settings.model_copy(update=share)) for set_up in wanted]

    def prerequisites(self) -> list[SetUp[TasksSettings]]:
        """The effective length is measured against the unpatched model at the shortest length."""
        first = self.wanted[0].settings
        tasks = tuple(task for task in first.tasks if task.ctx in (None, first.ctx[0]))
        settings = first.unchanged(tasks=tasks, ctx=first.ctx[:1], given_ctx=first.ctx[:1])
        return [SetUp(settings)] if self._adds_baseline else []

    def answers(self, stored: TasksRecord) -> bool:
        """If its time ran out before its margin was reached, the same command goes on from it."""
        return not (stored.settings.within and stored.metrics.ran_out_of_time)

    def workloads(self, run: list[SetUp[TasksSettings]]) -> list[tuple[Session, Workload]]:
        settings, expected = run[0].settings, self._expected_work(run[0].settings)
        samples = expected.sequences + (settings.seconds or 0) * 10
        longest, needs = self.cells.longest(settings.ctx), needs_of(self.cells.tasks, settings.think)
        workload = self.session.workload(run[0], longest, self.cells.host_bytes(samples), *needs)
        return [(self.session, replace(workload, shares_haystacks=True))]

    def jobs_of(self, run: list[SetUp[TasksSettings]], scope: list[str], is_first: bool) -> list[Job]:
        ((session, workload),), settings = self.workloads(run), run[0].settings

        def rounds() -> Any:
            return self._new_run(settings, _pool_of(self._earlier(run[0]))).expected_requests()

        return [Job(session, workload, scope, self._expected_work(settings), rounds)]

    def caveats(self) -> list[str]:
        settings = self.wanted[0].settings
        if settings.seconds:
            limit = format_duration(settings.seconds)
            return [
                f"Each run takes up to {limit}. The figures are for what it would take without that limit, at least."
            ]
        return ["How many samples it takes depends on the replies, so this is for a usual model."] * bool(
            settings.within
        )

    def _new_run(self, settings: TasksSettings, pool: Pool) -> TaskRun:
        return TaskRun([each for each in self.cells.all if each.ctx in settings.ctx], settings, pool)

    def _expected_work(self, settings: TasksSettings) -> Work:
        run, work = self._new_run(settings, {}), Work()
        for cell in run.cells:
            ctx, reply = cell.tally.ctx, cell.source.facts.max_new_tokens + (settings.think or 0)
            each = min(_USUAL_QUESTIONS, cell.source.most_samples(0)) if isinstance(cell.source.task, SceneTask) else 1
            haystacks = math.ceil(round(run.sampler.expected_haystacks(cell.tally)) / (each if settings.samples else 1))
            question = Work.of(ctx, _ANSWER_TOKENS, known=max(0, ctx - _QUESTION_TOKENS - _ANSWER_TOKENS), reply=reply)
            work += (replace(Work.of(ctx, 0), sequences=0) + question * each) * haystacks
        return work

    def measure(self, run: list[SetUp[TasksSettings]], scope: list[str]) -> list[TasksRecord]:
        ((session, workload),), settings = self.workloads(run), run[0].settings
        earlier = session.ranks.from_leader(self._earlier(run[0]))
        sampling = self._new_run(settings, _pool_of(earlier))
        self._spent += settings.seconds or 0  # What one run leaves of its time, or takes too much, goes to the next.
        with ExitStack() as stack:

            @cache
            def runner() -> Runner:
                return stack.enter_context(session.running(workload, scope))

            sampling.run(runner, session.ranks, settings.seconds and self._start + self._spent)
            how_it_ran = runner().describe_run() if runner.cache_info().currsize else earlier[-1].run
        if sampling.reused:
            log.info("%s came from earlier records; --force asks them again.", counted(sampling.reused, "sample"))

        marks = {ctx: [each.tally.marks for each in sampling.cells if each.tally.ctx == ctx] for ctx in settings.ctx}
        correlations = {ctx: task_scores.correlation_in(alike) for ctx, alike in marks.items() if alike}
        cells = [_cell(each, correlations[each.tally.ctx]) for each in sampling.cells]
        lengths = [
            _length([c for c in cells if c.ctx == ctx], correlation) for ctx, correlation in correlations.items()
        ]
        unpatched = next((each for each in self.records.values() if each.settings.is_unchanged), None)
        baseline = (unpatched.lengths if unpatched else lengths)[0] if self._has_baseline else None
        metrics = TasksMetrics(baseline=baseline, ran_out_of_time=sampling.ran_out_of_time)
        header = self.header(run[0], how_it_ran)
        record = TasksRecord(**header, settings=settings, metrics=metrics, lengths=lengths, cells=cells)
        found = {"effective_ctx": abilities.effective_length(record), "fails_first": abilities.first_to_fail(record)[1]}
        return [record.model_copy(update={"metrics": metrics.model_copy(update=found)})]

    def _earlier(self, set_up: SetUp[TasksSettings]) -> list[TasksRecord]:
        """Records of the same model and set-up, with any tasks, lengths and goal. Their samples are not asked again."""
        session = self.session
        # These may differ. `chat` and `max_new_tokens` are also in each task's facts, by which the pool is looked up.
        free = {"tasks", "ctx", "given_ctx", "chat", "max_new_tokens", "samples", "within", "seconds"}
        if not (session.store and session.can_reuse(set_up.treatment)) or session.options.force:
            return []
        return [
            record
            for record in session.store.of_model(session.backend.info.fingerprint, self.kind)
            if isinstance(record, TasksRecord)
            and record.settings.model_dump(exclude=free) == set_up.settings.model_dump(exclude=free)
            and record.text.sha256 == session.text.sha256
            and not (is_withheld(record) or session.backend.why_outdated(record, session.corpus))
        ]


def _pool_of(records: list[TasksRecord]) -> Pool:
    """Where several have a haystack, the fullest form is kept, and of those the latest."""
    found = [
        ((record.facts_of(cell), ctx, haystack.number), haystack)
        for record in records
        for cell in record.cells
        for ctx in (cell.ctx, 0)  # Ready samples are looked up under 0: their cell's length is that of the longest.
        for haystack in cell.haystacks
    ]
    return dict(sorted(found, key=lambda pair: (len(pair[1].trials), pair[1].controls is not None)))


def _cell(sampled: Sampled, correlation: float) -> TaskCell:
    haystacks, facts = [sampled.haystacks[place] for place in range(sampled.places)], sampled.source.facts
    trials = [trial for haystack in haystacks for trial in haystack.trials]
    controls = [trial for haystack in haystacks for trial in haystack.controls or ()]
    score = task_scores.mean_of([sampled.tally.marks], correlation)
    return TaskCell(
        task=facts.name,
        family=facts.family,
        ctx=sampled.source.ctx,
        score=score.value,
        margin=score.margin,
        samples=len(trials),
        answer_loss=mean_answer_loss(trials),
        control=fmean(trial.score or 0 for trial in controls) if controls else None,
        control_loss=mean_answer_loss(controls),
        haystacks=haystacks,
    )


def _mean(cells: list[TaskCell], correlation: float) -> Mean:
    mean = task_scores.mean_of([list(map(task_scores.marks_of, cell.haystacks)) for cell in cells], correlation)
    controls = [cell.control for cell in cells if cell.control is not None]
    return Mean(score=mean.value, margin=mean.margin, control=fmean(controls) if len(controls) == len(cells) else None)


def _length(cells: list[TaskCell], correlation: float) -> TaskLength:
    families = {family: [cell for cell in cells if cell.family == family] for family in (cell.family for cell in cells)}
    return TaskLength(
        **dict(_mean(cells, correlation)),
        ctx=cells[0].ctx,
        families={name: _mean(own, correlation) for name, own in families.items()},
    )
