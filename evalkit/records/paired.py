"""The paired difference between two records of `curve`, `needle` or `tasks`, at each length that both have."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal

from evalkit.errors import EvalkitError
from evalkit.records.curves import resample_spans
from evalkit.records.privacy import WITHHELD
from evalkit.records.schema import (
    CurveRecord,
    Estimate,
    NeedleRecord,
    Part,
    Settings,
    TaskCell,
    TasksRecord,
    TextInfo,
    Trial,
)
from evalkit.records.statistics import Resampled
from evalkit.records.task_scores import Marks, mean_of

LengthRecord = CurveRecord | NeedleRecord | TasksRecord
# The trials of two records that asked the same, for each haystack of each task; with the parts of the task's answers.
_Pairs = list[tuple[list[list[tuple[Trial, Trial]]], int]]


class LengthSide(Part):
    name: str
    key: str
    settings: Settings
    asking: list[str]  # How it was asked, where that differs from the other side.
    cache_bytes_per_token: float | None  # At the longest length that both have.


class LengthGap(Part):
    ctx: int
    first: float  # Each on the samples that both have.
    second: float
    difference: Estimate  # The second less the first.
    samples: int
    # For tasks and needles, the same for the right answer's loss. It shows damage before any reply changes.
    answer_loss_difference: Estimate | None = None


class LengthComparison(Part):
    kind: Literal["curve", "needle", "tasks"]
    first: LengthSide
    second: LengthSide
    text: TextInfo
    lengths: list[LengthGap]
    unpaired: list[int]  # The first's lengths that the second lacks, or at which it lacks a depth.

    @property
    def is_of_losses(self) -> bool:
        """Nats a token, where lower is better. Otherwise scores from 0 to 1."""
        return self.kind == "curve"


def compare_lengths(first: LengthRecord, second: LengthRecord) -> LengthComparison:
    if first.kind != second.kind:
        raise EvalkitError(f"One record is of `{first.kind}` and one of `{second.kind}`. Give two of one command.")
    gaps_of: Any = {"curve": _curve_gaps, "needle": _needle_gaps, "tasks": _task_gaps}[first.kind]
    if not (lengths := list(gaps_of(first, second))):
        raise EvalkitError("The records have no length with the same samples. Run both with the same --ctx and tasks.")
    asking = asking_of(first), asking_of(second)
    if asking[0].get("limits") != asking[1].get("limits"):
        # An answer's loss is summed only up to the reply's limit, so under different limits the sums do not compare.
        lengths = [gap.model_copy(update={"answer_loss_difference": None}) for gap in lengths]
    sides = (
        LengthSide(
            name=record.model.name,
            key=record.key,
            settings=Settings(**dict(record.settings)),
            asking=[words for name, words in own.items() if asking[0][name] != asking[1][name]],
            cache_bytes_per_token=record.run.cache_bytes_per_token(lengths[-1].ctx),
        )
        for record, own in zip((first, second), asking, strict=True)
    )
    measured = [each.ctx for each in first.lengths] if isinstance(first, TasksRecord) else first.settings.ctx
    unpaired = {*measured} - {gap.ctx for gap in lengths}
    if isinstance(first, NeedleRecord) and isinstance(second, NeedleRecord):
        unpaired |= {*measured} if {*first.settings.depths} - {*second.settings.depths} else set()
    found: dict[str, Any] = {"text": first.text, "lengths": lengths, "unpaired": sorted(unpaired)}
    return LengthComparison(kind=first.kind, first=next(sides), second=next(sides), **found)


def asking_of(record: LengthRecord) -> dict[str, str]:
    if isinstance(record, CurveRecord):
        return {}
    parts: Any = record.settings.tasks if isinstance(record, TasksRecord) else [record.settings]
    limits = "/".join(map(str, sorted({part.max_new_tokens for part in parts})))
    return {
        "chat": "chat template" if any(part.chat for part in parts) else "no chat template",
        "limits": f"replies of up to {limits} tokens",
        "think": f"thinking for up to {record.settings.think} tokens" if record.settings.think else "no thinking",
    }


def _require_same(first: Any, second: Any, **what: Any) -> None:
    """Each keyword names something that both must share, and takes it from a record."""
    for name, of in what.items():
        if of(first) != of(second):
            raise EvalkitError(f"The records differ in their {name}, so they cannot be paired. Run both alike.")


def _curve_gaps(first: CurveRecord, second: CurveRecord) -> Iterator[LengthGap]:
    """Spans lie where the seed, the longest context and the tokenizer put them."""
    _require_same(first, second, text=lambda record: record.text.sha256)
    _require_same(first, second, spans=lambda r: (r.span_documents, r.span_starts or r.key, r.settings.targets))
    theirs, targets = {point.ctx: point for point in second.points}, first.settings.targets
    for point in (point for point in first.points if point.ctx in theirs):
        resampled = resample_spans([point.span_nats, theirs[point.ctx].span_nats], first.span_documents, targets)
        values = {"first": point.loss.value, "second": theirs[point.ctx].loss.value}
        yield LengthGap(ctx=point.ctx, **values, difference=resampled.difference(1, 0), samples=len(point.span_nats))


def haystack_text(record: LengthRecord) -> str:
    """A generated haystack's hash depends on its length, but a longer one begins with the shorter."""
    return record.text.name if record.text.name == "generated text" else record.text.sha256


def _needle_gaps(first: NeedleRecord, second: NeedleRecord) -> Iterator[LengthGap]:
    """A trial has the same answer at every depth, so its depths together are one unit."""
    _require_same(first, second, task=lambda r: r.settings.task_sha256 or r.settings.task, haystack=haystack_text)
    _require_same(first, second, seed=lambda record: record.settings.seed)
    if not first.settings.depths:  # Ready samples have one length, which depends on the tokenizer.
        columns = {first.settings.ctx[0]: [(first.cells[0], second.cells[0])]}
    else:
        theirs = {(cell.ctx, cell.depth): cell for cell in second.cells}
        shared = [(cell, theirs[cell.ctx, cell.depth]) for cell in first.cells if (cell.ctx, cell.depth) in theirs]
        columns = {ctx: [pair for pair in shared if pair[0].ctx == ctx] for ctx in first.settings.ctx}
    for ctx, cells in columns.items():
        by_depth = [zip(mine.trials, other.trials, strict=False) for mine, other in cells]
        yield from _gap(ctx, [(list(map(list, zip(*by_depth, strict=True))), 1)])


def asks_the_same(record: TasksRecord) -> tuple[Any, ...]:
    """Equal for records whose scores can stand in one table."""
    tasks = frozenset(
        (task.name, task.sha256 if not task.ctx else task.source, task.grader) for task in record.settings.tasks
    )
    return tasks, record.settings.suite_version, record.text.sha256


def _task_gaps(first: TasksRecord, second: TasksRecord) -> Iterator[LengthGap]:
    _require_same(first, second, tasks=asks_the_same, seed=lambda record: record.settings.seed)
    for ctx in (length.ctx for length in first.lengths):
        # Ready samples without a nominal length have one for each tokenizer.
        sides = [
            [cell for cell in each.cells if cell.ctx == ctx or not each.metrics.baseline] for each in (first, second)
        ]
        theirs = {cell.task: cell for cell in sides[1]}
        if theirs.keys() == {cell.task for cell in sides[0]}:
            yield from _gap(ctx, [_shared_trials(cell, theirs[cell.task]) for cell in sides[0]])


def _shared_trials(first: TaskCell, second: TaskCell) -> tuple[list[list[tuple[Trial, Trial]]], int]:
    theirs = {haystack.number: haystack.trials for haystack in second.haystacks}
    pairs = [list(zip(each.trials, theirs.get(each.number, ()), strict=False)) for each in first.haystacks]
    return pairs, min(haystack.parts for haystack in first.haystacks)


def grade_of(trial: Trial) -> float:
    """Older records have no `score`."""
    return next((grade for grade in (trial.score, trial.ruler_score) if grade is not None), trial.outcome == "right")


def _gap(ctx: int, tasks: _Pairs) -> Iterator[LengthGap]:
    """Nothing if some task has no sample that both records have."""

    def same_questions(haystack: list[tuple[Trial, Trial]]) -> list[tuple[Trial, Trial]]:
        return [(a, b) for a, b in haystack if a.expected == b.expected or WITHHELD in (*a.expected, *b.expected)]

    tasks = [(list(filter(None, map(same_questions, haystacks))), parts) for haystacks, parts in tasks]
    if not all(haystacks for haystacks, _ in tasks):
        return
    pairs = [[pair for haystack in haystacks for pair in haystack] for haystacks, _ in tasks]
    first, second = (fmean(fmean(grade_of(pair[side]) for pair in own) for own in pairs) for side in (0, 1))
    marks = [[Marks.of([grade_of(b) - grade_of(a) for a, b in each], parts) for each in own] for own, parts in tasks]
    # Each task weighs the same, as in the score.
    units = [(each, 1 / len(own)) for (haystacks, _), own in zip(tasks, pairs, strict=True) for each in haystacks]
    losses = None
    if all(trial.answer_loss is not None for own in pairs for pair in own for trial in pair):
        nats = [
            [weight * sum(pair[side].answer_loss or 0 for pair in each) for each, weight in units] for side in (0, 1)
        ]
        losses = Resampled(nats, [weight * len(each) for each, weight in units]).difference(1, 0)
    found = {"difference": mean_of(marks), "answer_loss_difference": losses, "samples": sum(map(len, pairs))}
    yield LengthGap(ctx=ctx, first=first, second=second, **found)
