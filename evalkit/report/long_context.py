"""The tables of `curve` and `needle`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evalkit.records.curves import TOLERANCE, loss_verdict
from evalkit.records.paired import haystack_text
from evalkit.records.retrieval import retrieval_verdict
from evalkit.records.schema import CurveRecord, Estimate, NeedleRecord
from evalkit.records.statistics import ENOUGH_DOCUMENTS, interval_scope
from evalkit.report import describe
from evalkit.report.grids import CONTROL, grid_of
from evalkit.report.length_tables import Measure, length_tables
from evalkit.report.rankings import Names
from evalkit.report.table import LengthTable
from evalkit.units import counted

_LOSS_NOTE = (
    "The loss of the same tokens with more and more text before them, in nats a token: lower is better. It holds while "
    f"it is shown to be within {TOLERANCE} nats of the unchanged model's best within its trained length. "
    '"At least" and "cannot tell" mean that there were too few spans.'
)
_NEEDLE_NOTE = (
    "How well the model finds a fact that is hidden in the prompt, in points from 0 to 100, over all depths. A depth "
    "is the fact's place: 0% is the prompt's start, and 100% its end. The effective length is the longest up to which "
    "accuracy is shown to stay at 85% of the unchanged model's at the shortest. "
    '"At least" and "cannot tell" mean that there were too few trials.'
)
_READY_NOTE = "The score on these samples, in points from 0 to 100. RULER's samples are graded by its own rule."


def effective_length(record: NeedleRecord) -> int | str:
    verdict = retrieval_verdict(record)
    return verdict.summary if verdict else "undefined"


def _narrow_scope(curve: CurveRecord) -> list[str]:
    if curve.metrics.documents >= ENOUGH_DOCUMENTS:
        return []
    return [f"its intervals are over {interval_scope(curve.metrics.spans, curve.metrics.documents, 'span')}"]


def _needle_scores(record: NeedleRecord) -> dict[int, Estimate]:
    cells = [cell for cell in grid_of(record) if cell.row != CONTROL]
    scores = {ctx: fmean(cell.score for cell in cells if cell.ctx == ctx) for ctx in record.settings.ctx}
    return {ctx: Estimate(value=score, margin=None) for ctx, score in scores.items()}


def _spans(curve: CurveRecord) -> tuple[Any, ...]:
    """Losses compare only on the same tokens."""
    starts = curve.span_starts or (curve.model.fingerprint, curve.settings.ctx[-1])  # Old records have none.
    return curve.text.sha256, curve.settings.targets, *curve.span_documents, *starts


def _prompts(needle: NeedleRecord) -> tuple[Any, ...]:
    settings = needle.settings
    return settings.task_sha256 or settings.task, haystack_text(needle), settings.depths, settings.ruler_match


def _needle_title(needle: NeedleRecord) -> str:
    depths = needle.settings.depths
    haystack = f" in {needle.text.label}, at {counted(len(depths), 'depth')}" if depths else ""
    return f"Needles: {needle.settings.task_title}{haystack}"


_LOSSES = Measure(
    belongs_with=_spans,
    title=lambda record: f"Loss by length, on the same {record.metrics.tokens_scored:,} tokens of {record.text.label}",
    note=lambda _: _LOSS_NOTE,
    values=lambda record: {point.ctx: point.loss for point in record.points},
    other_columns=lambda record: {"Loss holds to": loss_verdict(record).summary},
    notes=_narrow_scope,
    is_loss=True,
)
_NEEDLES = Measure(
    belongs_with=_prompts,
    title=_needle_title,
    note=lambda record: _NEEDLE_NOTE if record.settings.depths else _READY_NOTE,
    values=_needle_scores,
    other_columns=lambda record: {
        "Effective length": effective_length(record) if record.settings.depths else None,
        "Trials": record.settings.trials,
    },
    notes=lambda record: describe.prompting(record.settings.chat, record.settings),
    is_loss=False,
    has_lengths=lambda record: record.settings.depths,
)


def loss_tables(curves: Sequence[CurveRecord], names: Names) -> list[LengthTable]:
    return length_tables("long-context-loss", curves, names, _LOSSES)


def needle_tables(needles: Sequence[NeedleRecord], names: Names) -> list[LengthTable]:
    return length_tables("long-context-needles", needles, names, _NEEDLES)
