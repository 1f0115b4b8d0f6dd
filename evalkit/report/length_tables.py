"""The table that papers print: set-ups down, lengths across, and each set-up paired with the unchanged model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from evalkit.errors import EvalkitError
from evalkit.records.paired import LengthRecord, compare_lengths
from evalkit.records.schema import Estimate
from evalkit.report import describe
from evalkit.report.rankings import Names
from evalkit.report.table import HIGHER, LOWER, LengthTable, companions
from evalkit.units import format_length

MARKS = (
    f"{HIGHER} and {LOWER} mark a value that is higher or lower than the unchanged model's, by a paired test at 95%."
)
# A mark must show what the change did, and nothing else. So these are the same for both.
_CONDITIONS = {"dtype", "bos", "chat", "think", "max_new_tokens", "seed"}
_ONE_LENGTH = "Score"


class Measure(NamedTuple):
    """How one kind of record fills the table."""

    belongs_with: Callable[[Any], Any]  # Equal for the records of one table.
    title: Callable[[Any], str]
    note: Callable[[Any], str]
    values: Callable[[Any], dict[int, Estimate]]  # By length.
    other_columns: Callable[[Any], dict[str, Any]]
    notes: Callable[[Any], list[str]]
    is_loss: bool  # In nats. Otherwise it is a share, which is shown in points.
    # Ready samples without a nominal length have one for each tokenizer, and still belong in one column.
    has_lengths: Callable[[Any], object] = lambda _: True
    # Whether its effective length is judged by the model's own score at the record's shortest length.
    is_relative: Callable[[Any], object] = lambda _: True


def length_tables(name: str, records: Sequence[LengthRecord], names: Names, measure: Measure) -> list[LengthTable]:
    """The fullest comes first."""
    groups, seen, tables = defaultdict(list), Counter[str](), []
    for record in sorted(records, key=lambda record: (record.model.name, record.key)):
        groups[measure.belongs_with(record)].append(record)
    for number, group in enumerate(sorted(groups.values(), key=lambda own: (-len(own), measure.title(own[0]))), 1):
        seen[title := measure.title(group[0])] += 1
        title += f" ({seen[title]})" * (seen[title] > 1)
        tables.append(_table(f"{name}-{number}", title, group, names, measure))
    return tables


def _table(name: str, title: str, records: Sequence[LengthRecord], names: Names, measure: Measure) -> LengthTable:
    records = sorted(
        _without_parts(records, measure), key=lambda r: (r.model.name, describe.set_up_order(r.settings), r.key)
    )
    unchanged = defaultdict(list)
    for record in (record for record in records if record.settings.is_unchanged):
        unchanged[_conditions(record)].append(record)
    lengths = {_column(record, ctx, measure): ctx for record in records for ctx in measure.values(record)}
    lengths = dict(sorted(lengths.items(), key=lambda pair: pair[1]))
    rows = [_row(record, _gaps(record, unchanged[_conditions(record)]), lengths, names, measure) for record in records]
    for row, record, own in zip(rows, records, describe.differing_conditions(records), strict=True):
        row["Notes"] = "; ".join(filter(None, [own.get("bos"), own.get("limits"), row["Notes"]]))
        _qualify_effective_length(row, record, next(iter(lengths)), measure)
    formats: dict[str, Any] = dict.fromkeys(("Trained to", "Effective length", "Loss holds to"), "d")
    formats |= dict.fromkeys((describe.CACHE_COLUMN, "Samples", "Trials"), ",d")
    formats |= dict.fromkeys(lengths, ".3f" if measure.is_loss else ".1f")
    note = measure.note(records[0]) + f" {MARKS}" * any(not record.settings.is_unchanged for record in records)
    behind: list[list[Any]] = [[record] for record in records]
    return LengthTable(name, title, note, rows, formats, behind, lengths, measure.is_loss, not measure.is_loss)


def _qualify_effective_length(row: dict[str, Any], record: LengthRecord, first_column: str, measure: Measure) -> None:
    """A model that is poor at its own shortest length has little to lose, and would seem to reach further."""
    shortest, verdict = _column(record, min(measure.values(record)), measure), row.get("Effective length")
    if shortest != first_column and verdict not in (None, "undefined", "cannot tell") and measure.is_relative(record):
        row["Effective length"] = f"{verdict} (against its own {shortest})"


def _without_parts(records: Sequence[LengthRecord], measure: Measure) -> list[LengthRecord]:
    """Leaves out a record that only repeats some lengths of another, as the baseline of a method's run does."""
    alike = defaultdict(list)
    for record in records:
        alike[_conditions(record), record.settings.changes(repr)].append((record, measure.values(record)))

    def is_part(own: dict[int, Estimate], other: dict[int, Estimate]) -> bool:
        return own.keys() < other.keys() and all(abs(own[ctx].value - other[ctx].value) < 1e-4 for ctx in own)

    return [r for group in alike.values() for r, own in group if not any(is_part(own, other) for _, other in group)]


def _conditions(record: LengthRecord) -> tuple[Any, ...]:
    return describe.identity(record.model), record.settings.model_dump_json(include=_CONDITIONS)


def _column(record: LengthRecord, ctx: int, measure: Measure) -> str:
    return format_length(ctx) if measure.has_lengths(record) else _ONE_LENGTH


def _gaps(record: LengthRecord, unchanged: list[LengthRecord]) -> dict[int, Estimate]:
    """At each length, against the unchanged run that has the most samples in common with it."""
    gaps = []
    for other in [] if record.settings.is_unchanged else unchanged:
        with suppress(EvalkitError):
            gaps += compare_lengths(other, record).lengths
    return {gap.ctx: gap.difference for gap in sorted(gaps, key=lambda gap: gap.samples)}


def _row(
    record: LengthRecord, gaps: dict[int, Estimate], lengths: dict[str, int], names: Names, measure: Measure
) -> dict[str, Any]:
    factor, digits = (1, 6) if measure.is_loss else (100, 2)

    def parts(estimate: Estimate | None) -> list[float | None]:
        pair = (estimate.value, estimate.margin) if estimate else (None, None)
        return [None if part is None else round(factor * part, digits) for part in pair]

    row: dict[str, Any] = {
        "Model": names[describe.identity(record.model)],
        "Extension": describe.extension(record.settings, record.model),
        "Precision": describe.precision(record.model, record.settings),
        "Trained to": record.settings.trained_ctx,
    }
    own = {_column(record, ctx, measure): (value, gaps.get(ctx)) for ctx, value in measure.values(record).items()}
    for column in lengths:
        value, gap = own.get(column, (None, None))
        row |= zip((column, *companions(column)), parts(value) + parts(gap), strict=True)
    unpaired = ["no unchanged run to pair with"] * (not gaps and not record.settings.is_unchanged)
    notes = "; ".join([*measure.notes(record), *describe.trained_length(record), *unpaired, *describe.marks(record)])
    return row | measure.other_columns(record) | {describe.CACHE_COLUMN: describe.cache_bytes(record), "Notes": notes}
