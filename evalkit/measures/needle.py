"""`evalkit needle`: asks a grid's questions, and reduces the replies to a record."""

from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import Any

from evalkit.backends.interface import SetUp, Work, Workload
from evalkit.backends.requests import GenerateRequest, Reply
from evalkit.corpus.documents import Corpus
from evalkit.measures.asking import needs_of, reply_tokens
from evalkit.measures.grid import Asked, Grid
from evalkit.methods.treatments import Treatments
from evalkit.options import NeedleOptions
from evalkit.records.retrieval import found_at, with_effective_length
from evalkit.records.schema import Cell, NeedleMetrics, NeedleRecord, NeedleSettings, Trial, mean_answer_loss
from evalkit.records.statistics import wilson_interval
from evalkit.run.lifecycle import Job, Measure, Round
from evalkit.run.session import Session

_QUESTION_TOKENS, _ANSWER_TOKENS = 40, 6  # Roughly, in the built-in tasks.


class Needle(Measure[NeedleSettings, NeedleRecord]):
    """One record for each method."""

    kind = "needle"

    def __init__(self, model: Any, tokenizer: Any, options: NeedleOptions, corpus: Corpus | None = None) -> None:
        treatments = Treatments(options)
        self.grid = Grid(model, tokenizer, options, corpus)
        self.session = self.grid.session
        self.wanted, self.left_out = treatments.each(lambda each, _: self.grid.set_up(each)), treatments.left_out

    def prerequisites(self) -> list[SetUp[NeedleSettings]]:
        """The effective length is measured against the unpatched model at the shortest length."""
        first = self.wanted[0].settings
        if not first.depths or any(set_up.settings.is_unchanged for set_up in self.wanted):
            return []
        return [SetUp(first.unchanged(ctx=first.ctx[:1]))]

    def workloads(self, run: list[SetUp[NeedleSettings]]) -> list[tuple[Session, Workload]]:
        settings = run[0].settings
        longest = settings.ctx[-1] + reply_tokens(settings.max_new_tokens, settings.think)
        needs = needs_of([self.grid.task], settings.think)
        return [(self.session, self.session.workload(run[0], longest, self.grid.host_bytes(), *needs))]

    def jobs_of(self, run: list[SetUp[NeedleSettings]], scope: list[str], is_first: bool) -> list[Job]:
        ((session, workload),), settings = self.workloads(run), run[0].settings

        def rounds() -> list[Round]:
            return [([request for asked in self._asked(settings) for request in self._requests(asked)], 1)]

        return [Job(session, workload, scope, _rough_work(settings), rounds)]

    def _asked(self, settings: NeedleSettings) -> list[Asked]:
        return [question for question in self.questions if question.ctx in settings.ctx]

    @cached_property
    def questions(self) -> list[Asked]:
        return list(self.grid.questions())

    def measure(self, run: list[SetUp[NeedleSettings]], scope: list[str]) -> list[NeedleRecord]:
        ((session, workload),), settings = self.workloads(run), run[0].settings
        questions = self._asked(settings)
        requests = [self._requests(question) for question in questions]
        with session.running(workload, scope) as runner:
            done = iter(runner.generate([request for aliases in requests for request in aliases]))
            how_it_ran = runner.describe_run()
        replies = iter([[next(done).result for _ in aliases] for aliases in requests])

        cells: list[Cell] = []
        controls: list[Cell] = []
        for (ctx, depth), asked in groupby(questions, lambda question: (question.ctx, question.depth)):
            cell = _cell(ctx, depth, [self._trial(question, next(replies), settings) for question in asked])
            (controls if settings.depths and depth is None else cells).append(cell)
        unpatched = next((record for record in self.records.values() if record.settings.is_unchanged), None)
        metrics, header = _metrics(settings, cells, controls, unpatched), self.header(run[0], how_it_ran)
        record = NeedleRecord(**header, settings=settings, metrics=metrics, cells=cells, controls=controls)
        return [with_effective_length(record, found_at(unpatched or record, settings.ctx[0])) if controls else record]

    def _requests(self, asked: Asked) -> list[GenerateRequest]:
        return self.grid.asker.requests(asked.question)

    def _trial(self, asked: Asked, replies: list[Reply], settings: NeedleSettings) -> Trial:
        trial = self.grid.asker.trial(asked.question, replies)
        return trial.model_copy(update={"ruler_score": trial.score}) if settings.ruler_match else trial


def _rough_work(settings: NeedleSettings) -> Work:
    """The longest haystack is read once. After that, a prompt is read from its needle on, and a control's question."""
    reply, shares = settings.max_new_tokens + (settings.think or 0), [depth / 100 for depth in settings.depths]
    prompts = (
        Work.of(ctx + _ANSWER_TOKENS, _ANSWER_TOKENS, known=share * max(0, ctx - _QUESTION_TOKENS), reply=reply)
        for ctx in settings.ctx
        for share in ([*shares, 1] if shares else [0])
    )
    return sum(prompts, Work()) * settings.trials + Work.of(settings.ctx[-1], 0) * bool(shares)


def _cell(ctx: int, depth: float | None, trials: list[Trial]) -> Cell:
    right, loss = sum(trial.outcome == "right" for trial in trials), mean_answer_loss(trials)
    interval = wilson_interval(right, len(trials))
    return Cell(ctx=ctx, depth=depth, accuracy=right / len(trials), interval=interval, answer_loss=loss, trials=trials)


def _metrics(
    settings: NeedleSettings, cells: list[Cell], controls: list[Cell], unpatched: NeedleRecord | None
) -> NeedleMetrics:
    by_ctx = {ctx: fmean(cell.accuracy for cell in cells if cell.ctx == ctx) for ctx in settings.ctx}
    baseline = (unpatched.metrics.accuracy_by_ctx if unpatched else by_ctx)[settings.ctx[0]] if controls else None
    trials = [trial for cell in cells for trial in cell.trials]
    score = fmean(trial.score or 0 for trial in trials)
    return NeedleMetrics(
        accuracy=fmean(cell.accuracy for cell in cells),
        accuracy_by_ctx=by_ctx,
        control_accuracy=fmean(cell.accuracy for cell in controls) if controls else None,
        baseline_accuracy=baseline,
        effective_ctx=None,
        cut_off=sum(trial.outcome == "cut off" for trial in trials),
        score=score,
        ruler_score=100 * score if settings.ruler_match else None,
    )
