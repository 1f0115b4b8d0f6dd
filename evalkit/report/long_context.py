"""The long-context table: each needle grid, beside the context curve of the same model and method."""

from typing import Any

from evalkit.outdated import why_outdated
from evalkit.records.curves import TOLERANCE, loss_verdict
from evalkit.records.retrieval import retrieval_verdict
from evalkit.records.schema import CurveRecord, NeedleRecord
from evalkit.records.statistics import ENOUGH_DOCUMENTS, interval_scope
from evalkit.report import describe
from evalkit.report.rankings import Names
from evalkit.report.table import Table
from evalkit.units import format_length

_NOTE = (
    "The effective length is the longest tested length up to which accuracy is shown to stay at 85% of the unpatched "
    f"model's at the shortest. The loss holds while it is shown to be within {TOLERANCE} nats of the unpatched model's "
    'best within its trained length. "At least" and "cannot tell" mean that there were too few trials or spans. '
    "Context gain is the loss saved on the same tokens by the longest context over the shortest, "
    "in nats, with its 95% interval. Rows differ in task and length, so they are not ranked."
)
_FORMATS = {
    **dict.fromkeys(("Trained length", "Trials", "Effective length", "Loss holds to"), "d"),
    describe.CACHE_COLUMN: ",d",
    "Needle accuracy": ".0%",
    "RULER score": ".1f",
    "Context gain": "+.3f",
    "± 95%": ".3f",
}


def _method(record: CurveRecord | NeedleRecord) -> tuple[Any, ...]:
    extension, alone = record.settings.extension, record.variant > 1 and record.key
    method = extension.method, extension.code, extension.label
    rounded = record.settings.cache, record.settings.weights
    return describe.identity(record.model), record.settings.dtype, method, rounded, alone


def effective_length(record: NeedleRecord) -> int | str:
    verdict = retrieval_verdict(record)
    return verdict.summary if verdict else "undefined"


def long_context(needles: list[NeedleRecord], curves: list[CurveRecord], names: Names) -> Table | None:
    widest_last = sorted(curves, key=lambda curve: (not why_outdated(curve), curve.settings.ctx[-1]))
    # A curve with the very same settings goes before one with others of that method, as in a sweep.
    widest = {_method(curve): curve for curve in widest_last}
    same = {(_method(curve), curve.settings.extension): curve for curve in widest_last}
    pairs: list[tuple[NeedleRecord | None, CurveRecord | None]]
    pairs = [(each, same.get((_method(each), each.settings.extension), widest.get(_method(each)))) for each in needles]
    used = {id(curve) for _, curve in pairs}
    pairs += [(None, curve) for curve in curves if id(curve) not in used]
    entries = [(_row(needle, curve, names), list(filter(None, (needle, curve)))) for needle, curve in pairs]
    entries.sort(key=lambda entry: [str(entry[0][column]) for column in ("Model", "Task", "Lengths", "Extension")])
    rows, records = [row for row, _ in entries], [records for _, records in entries]
    return Table("long-context", "Long context", _NOTE, rows, dict(_FORMATS), records) if rows else None


def _row(needle: NeedleRecord | None, curve: CurveRecord | None, names: Names) -> dict[str, Any]:
    record = needle or curve
    assert record is not None
    gain, extension = curve.points[-1].gain if curve else None, record.settings.extension
    differs = f" ({curve.settings.extension.title})" if curve and curve.settings.extension != extension else ""
    span = f"{curve.settings.ctx[0]} to {curve.settings.ctx[-1]}" if curve else ""
    return {
        "Model": names[describe.identity(record.model)],
        "Trained length": record.settings.trained_ctx,
        "Extension": describe.extension(record.settings),
        "Precision": describe.precision(record.model, record.settings),
        describe.CACHE_COLUMN: describe.cache_bytes(record),
        "Task": needle.settings.task_title if needle else None,
        "Lengths": ", ".join(map(format_length, needle.settings.ctx)) if needle else None,
        "Trials": needle.settings.trials if needle else None,
        "Effective length": effective_length(needle) if needle else None,
        "Needle accuracy": needle.metrics.accuracy if needle and not needle.settings.ruler_match else None,
        "RULER score": needle.metrics.ruler_score if needle else None,
        "Loss holds to": loss_verdict(curve).summary if curve else None,
        "Context gain": gain and round(gain.value, 6),
        "± 95%": gain and gain.margin and round(gain.margin, 6),
        "Gain measured on": f"{curve.text.name}, {span}{differs}" if curve else None,
        "Notes": "; ".join([*describe.marks(*filter(None, (needle, curve))), *_narrow_scope(curve)]),
    }


def _narrow_scope(curve: CurveRecord | None) -> list[str]:
    if curve is None or curve.metrics.documents >= ENOUGH_DOCUMENTS:
        return []
    return [f"the loss's intervals are over {interval_scope(curve.metrics.spans, curve.metrics.documents, 'span')}"]
