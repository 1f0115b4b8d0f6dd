"""`evalkit needle`: asks a grid's questions, and reduces the answers to a record."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING, Any

from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures.needle.grading import RulerGrader
from evalkit.measures.needle.grid import Asked, Grid, open_grid, reply_tokens
from evalkit.measures.needle.replies import Replies
from evalkit.measures.session import for_record, require_budget
from evalkit.options import NeedleOptions
from evalkit.records.retrieval import found_at, with_effective_length
from evalkit.records.schema import Cell, Extension, NeedleMetrics, NeedleRecord, NeedleSettings, Trial
from evalkit.records.statistics import wilson_interval

if TYPE_CHECKING:
    from evalkit.engine.answerer import Question
    from evalkit.engine.engine import Request


def needle_all(model: Any, tokenizer: Any, options: NeedleOptions) -> list[NeedleRecord]:
    """One record for each extension."""
    extensions = [parse_extension(text) for text in options.extend]
    grid = open_grid(model, tokenizer, options)
    session, wanted = grid.session, list(dict.fromkeys(map(grid.settings, extensions)))
    records: dict[NeedleSettings, NeedleRecord] = {}

    def is_stored(settings: NeedleSettings) -> bool:
        if settings not in records and (
            found := session.stored(NeedleRecord, session.key("needle", settings), settings)
        ):
            records[settings] = found
        return settings in records

    missing = [settings for settings in wanted if not is_stored(settings)]
    # The effective length is measured against the unpatched model at the shortest length, so that one runs first.
    unpatched = next((settings for settings in wanted if settings.extension.method == "none"), None)
    if missing and unpatched is None and wanted[0].depths:
        unpatched = wanted[0].model_copy(update={"extension": Extension(), "ctx": wanted[0].ctx[:1]})
        missing += [] if is_stored(unpatched) else [unpatched]
    require_budget((session, _request(grid, settings)) for settings in missing)
    asker = _Asker(grid, wanted[0].ctx)
    for settings in sorted(missing, key=lambda settings: settings != unpatched):
        key = session.key("needle", settings)
        records[settings] = session.save(asker.measure(settings, key, records.get(unpatched or settings)), settings)
        session.finish([key])
    return [records[settings] for settings in wanted]


def prompt_text(model: Any, tokenizer: Any, options: NeedleOptions, ctx: int, depth: float | None, trial: int) -> str:
    """The prompt of one trial, counted from 1, of the run with these options. A depth of None is the control."""
    grid = open_grid(model, tokenizer, options)
    trials = grid.settings(Extension()).trials
    if not 1 <= trial <= trials:
        raise EvalkitError(f"There is no trial {trial}: they run from 1 to {trials}.")
    return grid.prompt(ctx, depth, trial - 1).text


def _request(grid: Grid, settings: NeedleSettings) -> "Request":
    longest = settings.ctx[-1] + reply_tokens(settings.max_new_tokens, settings.think)
    whole_grid = settings.model_copy(update={"ctx": grid.options.ctx or settings.ctx})
    return grid.session.request(settings, longest, grid.host_bytes(whole_grid), cached_tokens=longest)


class _Asker:
    """Asks one grid's questions under each extension."""

    def __init__(self, grid: Grid, contexts: tuple[int, ...]) -> None:
        self._grid, self._contexts = grid, contexts

    @cached_property
    def _everything(self) -> list[Asked]:
        return list(self._grid.questions(self._contexts))

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._grid.framer)

    def measure(self, settings: NeedleSettings, key: str, unpatched: NeedleRecord | None) -> NeedleRecord:
        from evalkit.engine.answerer import Answerer

        session, everything = self._grid.session, [one for one in self._everything if one.ctx in settings.ctx]
        jobs = [self._jobs(one, settings) for one in everything]
        with session.running(_request(self._grid, settings), [key], Answerer) as runner:
            results = iter(runner.run([job for its in jobs for job in its]))
            run = session.describe_run(runner)
        trials = [
            self._grade(one, its, [next(results).values for _ in its])
            for one, its in zip(everything, jobs, strict=True)
        ]
        cells: list[Cell] = []
        controls: list[Cell] = []
        by_cell = groupby(
            zip(everything, trials, strict=True), lambda two: (two[0].ctx, two[0].depth, two[0].is_control)
        )
        for (ctx, depth, is_control), its in by_cell:
            (controls if is_control else cells).append(_cell(ctx, depth, [trial for _, trial in its]))
        record = NeedleRecord(
            key=key,
            model=session.subject.info,
            text=session.text,
            run=run,
            settings=for_record(settings),
            metrics=_metrics(settings, cells, controls, unpatched),
            cells=cells,
            controls=controls,
        )
        return with_effective_length(record, found_at(unpatched or record, settings.ctx[0])) if controls else record

    def _jobs(self, asked: Asked, settings: NeedleSettings) -> list["Question"]:
        """The first gets the reply. The others only score another alias of the answer."""
        from evalkit.engine.answerer import Question, Thought

        replies, most = self._replies, settings.max_new_tokens
        closed = partial(replies.closed_thought, asked.opening, reply_tokens(0, settings.think))
        thought = Thought(settings.think, replies.thought_is_over, closed) if settings.think else None
        first, *others = {answer[:most].tobytes(): answer[:most] for answer in asked.answer_ids}.values()
        job = Question(asked.ids, len(asked.ids) - 1, first, partial(replies.is_settled, asked.grader), most, thought)
        return [job, *(replace(job, targets=alias, max_new_tokens=0) for alias in others)]

    def _grade(self, asked: Asked, jobs: list["Question"], results: list[Values]) -> Trial:
        _, thought, generated = jobs[0].parts(results[0])
        reply, finished = self._replies.read(generated)
        verdict = asked.grader.verdict(reply, finished)
        # A reply that ran out of room is right if what it has said is, and otherwise cut off rather than wrong.
        right = verdict if verdict is not None else asked.grader.verdict(reply, True)
        loss = min(float(job.parts(values)[0].sum(dtype=float)) for job, values in zip(jobs, results, strict=True))
        return Trial(
            expected=list(asked.grader.answers),
            answer=reply,
            outcome="right" if right else "cut off" if verdict is None else "wrong",
            answer_loss=round(loss, 5),
            ruler_score=asked.grader.score(reply) if isinstance(asked.grader, RulerGrader) else None,
            thought=self._replies.thought_text(thought) if thought else None,
            thought_was_cut=bool(thought) and not self._replies.thought_is_over(thought),
        )


def _cell(ctx: int, depth: float | None, trials: list[Trial]) -> Cell:
    right = sum(trial.outcome == "right" for trial in trials)
    return Cell(
        ctx=ctx,
        depth=depth,
        accuracy=right / len(trials),
        interval=wilson_interval(right, len(trials)),
        answer_loss=fmean(trial.answer_loss for trial in trials),
        trials=trials,
    )


def _metrics(
    settings: NeedleSettings, cells: list[Cell], controls: list[Cell], unpatched: NeedleRecord | None
) -> NeedleMetrics:
    by_ctx = {ctx: fmean(cell.accuracy for cell in cells if cell.ctx == ctx) for ctx in settings.ctx}
    baseline = (unpatched.metrics.accuracy_by_ctx if unpatched else by_ctx)[settings.ctx[0]] if controls else None
    trials = [trial for cell in cells for trial in cell.trials]
    scores = [trial.ruler_score for trial in trials if trial.ruler_score is not None]
    return NeedleMetrics(
        accuracy=fmean(cell.accuracy for cell in cells),
        accuracy_by_ctx=by_ctx,
        control_accuracy=fmean(cell.accuracy for cell in controls) if controls else None,
        baseline_accuracy=baseline,
        effective_ctx=None,
        cut_off=sum(trial.outcome == "cut off" for trial in trials),
        ruler_score=100 * fmean(scores) if scores else None,
    )
