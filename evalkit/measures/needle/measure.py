"""`evalkit needle`: asks a grid's questions, and reduces the answers to a record."""

from functools import partial
from itertools import groupby, takewhile
from statistics import fmean
from typing import Any

from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures.needle.grading import RulerGrader
from evalkit.measures.needle.grid import Asked, Grid
from evalkit.measures.session import for_record
from evalkit.models.tokens import Tokenizer
from evalkit.options import NeedleOptions
from evalkit.records.schema import Cell, Extension, NeedleMetrics, NeedleRecord, NeedleSettings, Trial
from evalkit.records.statistics import wilson_interval

# The effective length, after NoLiMa.
_KEPT_SHARE, _LOWEST_BASELINE = 0.85, 0.5


def needle_all(model: Any, tokenizer: Any, options: NeedleOptions) -> list[NeedleRecord]:
    """One record for each extension."""
    extensions = [parse_extension(text) for text in options.extend]
    grid = Grid(model, tokenizer, options)
    wanted = list(dict.fromkeys(grid.settings(extension) for extension in extensions))
    unpatched = next((settings for settings in wanted if settings.extension.method == "none"), None)
    records = {unpatched: _record(grid, unpatched, None)} if unpatched else {}
    for settings in wanted:
        if settings not in records:
            records[settings] = _record(grid, settings, records[unpatched] if unpatched else None)
    return [records[settings] for settings in wanted]


def prompt_text(model: Any, tokenizer: Any, options: NeedleOptions, ctx: int, depth: float | None, trial: int) -> str:
    """The prompt of one trial, counted from 1, of the run with these options. A depth of None is the control."""
    grid = Grid(model, tokenizer, options)
    settings = grid.settings(Extension())
    if not 1 <= trial <= settings.trials:
        raise EvalkitError(f"There is no trial {trial}: they run from 1 to {settings.trials}.")
    if not grid.is_ready_made and (ctx not in settings.ctx or depth not in (*settings.depths, None)):
        raise EvalkitError("That length and depth are not in the grid. Give the run's own --ctx and --depths too.")
    return grid.prompt(ctx, depth, trial - 1).text


def _record(grid: Grid, settings: NeedleSettings, unpatched: NeedleRecord | None) -> NeedleRecord:
    session = grid.session
    key = session.key("needle", settings)
    record = session.stored(NeedleRecord, key, settings)
    if record is None:
        if unpatched is None and settings.extension.method != "none" and not grid.is_ready_made:
            # The effective length is measured against the unpatched model at the shortest length.
            unpatched = _record(
                grid, settings.model_copy(update={"extension": Extension(), "ctx": settings.ctx[:1]}), None
            )
        record = _measure(grid, settings, key, unpatched)
        session.save(record)
    session.finish([key])
    return record


class Replies:
    """Turns generated ids into text, which ends at the first special token that is no mark of thinking."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stops = {id for id, text in tokenizer.special_tokens().items() if "think" not in text.lower()}

    def read(self, ids: list[int]) -> tuple[str, bool]:
        said = list(takewhile(lambda id: id not in self._stops, ids))
        return self._tokenizer.decode(said), len(said) < len(ids)

    def is_settled(self, asked: Asked, ids: list[int]) -> bool:
        return asked.grader.verdict(*self.read(ids)) is not None


def _measure(grid: Grid, settings: NeedleSettings, key: str, unpatched: NeedleRecord | None) -> NeedleRecord:
    from evalkit.engine.answerer import Answerer, Question

    session, everything = grid.session, grid.everything(settings)
    replies = Replies(session.subject.tokenizer)
    jobs = [
        Question(
            one.prompt.ids,
            len(one.prompt.ids) - 1,
            one.prompt.answer_ids[: settings.max_new_tokens],
            partial(replies.is_settled, one),
            settings.max_new_tokens,
        )
        for one in everything
    ]
    longest = settings.ctx[-1] + settings.max_new_tokens
    with session.running(session.request(settings, longest, cached_tokens=longest), [key], Answerer) as runner:
        results = runner.run(jobs)
        run = session.describe_run(runner)
    graded = [
        (one, _grade(one, replies, done.values[: len(job.targets)], done.values[len(job.targets) :]))
        for one, job, done in zip(everything, jobs, results, strict=True)
    ]
    cells: list[Cell] = []
    controls: list[Cell] = []
    for (ctx, depth, is_control), its in groupby(graded, lambda pair: (pair[0].ctx, pair[0].depth, pair[0].is_control)):
        (controls if is_control else cells).append(_cell(ctx, depth, [trial for _, trial in its]))
    return NeedleRecord(
        key=key,
        model=session.subject.info,
        text=session.text,
        run=run,
        settings=for_record(settings),
        metrics=_metrics(settings, cells, controls, unpatched),
        cells=cells,
        controls=controls,
    )


def _grade(asked: Asked, replies: Replies, losses: Values, generated: Values) -> Trial:
    reply, finished = replies.read(generated.astype(int).tolist())
    verdict = asked.grader.verdict(reply, finished)
    # A reply that ran out of room is right if what it has said is, and otherwise cut off rather than wrong.
    right = verdict if verdict is not None else asked.grader.verdict(reply, True)
    return Trial(
        expected=list(asked.grader.answers),
        answer=reply,
        outcome="right" if right else "cut off" if verdict is None else "wrong",
        answer_loss=round(float(losses.sum(dtype=float)), 5),
        ruler_score=asked.grader.score(reply) if isinstance(asked.grader, RulerGrader) else None,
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


def effective_length(accuracy_by_ctx: dict[int, float], baseline: float | None) -> int | None:
    if baseline is None or baseline < _LOWEST_BASELINE:
        return None
    kept = takewhile(lambda ctx: accuracy_by_ctx[ctx] >= _KEPT_SHARE * baseline - 1e-9, sorted(accuracy_by_ctx))
    return max(kept, default=0)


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
        effective_ctx=effective_length(by_ctx, baseline),
        cut_off=sum(trial.outcome == "cut off" for trial in trials),
        ruler_score=100 * fmean(scores) if scores else None,
    )
