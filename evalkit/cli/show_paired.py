"""Paired differences between set-ups as text for a terminal."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from evalkit.cli.layout import block, grid, set_up
from evalkit.errors import EvalkitError
from evalkit.records.comparison import compare_records
from evalkit.records.paired import LengthComparison, LengthSide, compare_lengths
from evalkit.records.schema import Estimate, ScoreRecord
from evalkit.report import describe
from evalkit.report.table import one_line
from evalkit.units import format_length


def _points(gap: Estimate) -> str:
    return f"{100 * gap.value:+.1f} ± {100 * (gap.margin or 0):.1f}"


def _bytes(per_token: float | None) -> str:
    return "" if per_token is None else f"{per_token:,.0f}"


def _length(ctx: int | str) -> str:
    return ctx if isinstance(ctx, str) else format_length(ctx)


def _gaps(first: Any, second: Any) -> dict[int | str, str]:
    """By length. Empty for records that cannot be paired."""
    with suppress(EvalkitError):
        if isinstance(first, ScoreRecord):
            return {first.settings.ctx: f"{compare_records(first, second).difference:+.4f}"}
        found = compare_lengths(first, second)
        if found.is_of_losses:
            return {gap.ctx: f"{gap.difference:+.4f}" for gap in found.lengths}
        same_model = first.model.fingerprint == second.model.fingerprint
        return {
            gap.ctx: _points(gap.difference)
            + (f" ({gap.answer_loss_difference:+.2f})" if same_model and gap.answer_loss_difference else "")
            for gap in found.lengths
        }
    return {}


def against_unchanged(records: list[Any]) -> str:
    """A table for each model that has several set-ups. With `tasks` or a server, one is of the models too."""
    names, by_model = describe.display_names(records), defaultdict(list)
    for record in records:
        by_model[names[describe.identity(record.model)]].append(record)
    tables = [_table(model, own, _set_up_name) for model, own in by_model.items()]
    if len(by_model) > 1 and (records[0].kind == "tasks" or any(record.model.server for record in records)):
        firsts = [_reference(own) for own in by_model.values()]
        tables.append(_table("", firsts, lambda r: f"{names[describe.identity(r.model)]}, {_set_up_name(r)}"))
    return "\n".join(filter(None, tables))


def _set_up_name(record: Any) -> str:
    return "unchanged" if record.settings.is_unchanged else describe.extension(record.settings, record.model)


def _reference(records: list[Any]) -> Any:
    return next((record for record in records if record.settings.is_unchanged), records[0])


def _table(model: str, records: list[Any], name: Any) -> str:
    """`score` has a record for each context. Where contexts differ in their reference, each has a table of its own."""
    by_context, by_reference = defaultdict(list), defaultdict(list)
    for record in records:
        by_context[record.settings.ctx if isinstance(record, ScoreRecord) else None].append(record)
    for alike in by_context.values():
        by_reference[name(_reference(alike) if model else alike[0])].append(alike)
    return "\n".join(filter(None, (_against_one(model, contexts, name) for contexts in by_reference.values())))


def _against_one(model: str, contexts: list[list[Any]], name: Any) -> str:
    rows: dict[str, dict[Any, str]] = defaultdict(dict)
    sizes = {}
    for alike in contexts:
        reference = _reference(alike) if model else alike[0]
        for record in sorted(alike, key=lambda record: record is not reference):
            rows[name(record)] |= {} if record is reference else _gaps(reference, record)
            sizes[name(record)] = _bytes(describe.cache_bytes(record))
    if not (lengths := list(dict.fromkeys(ctx for row in rows.values() for ctx in row))):
        return ""
    cells = [[one_line(label), *(row.get(ctx, "") for ctx in lengths), sizes[label]] for label, row in rows.items()]
    unit = "loss in nats" if reference.kind in ("score", "curve") else "score in points"
    unit += ", and in brackets the right answer's loss in nats" * bool(model and "score" in unit)
    advice = (
        ""
        if not model or reference.settings.is_unchanged
        else "To set them against the unchanged model, " + ("add --extend none, --cache full or --weights saved.")
    )
    title = one_line(f"{model or 'Models'} against {name(reference)}: the paired difference (95%) of the {unit}")
    return block(title, [*grid(cells, ["", *map(_length, lengths), "cache bytes a token"], "left"), advice])


def _side(label: str, side: LengthSide) -> str:
    size = f", {_bytes(side.cache_bytes_per_token)} cache bytes a token" if side.cache_bytes_per_token else ""
    return one_line(f"{label}: {side.name}, {', '.join([set_up(side.settings), *side.asking])}{size}")


def comparison(found: LengthComparison) -> str:
    rows = []
    for gap in found.lengths:
        is_worse = (gap.difference.value > 0) == found.is_of_losses
        verdict = ("B is worse" if is_worse else "B is better") if gap.difference.is_significant else "cannot tell"
        if found.is_of_losses:
            values = [f"{gap.first:.4f}", f"{gap.second:.4f}", f"{gap.difference:+.4f}"]
        else:
            values = [f"{100 * gap.first:.1f}", f"{100 * gap.second:.1f}", _points(gap.difference)]
            values.append(f"{gap.answer_loss_difference:+.3f}" if gap.answer_loss_difference else "")
        rows.append([format_length(gap.ctx), *values, gap.samples, verdict])
    own = ["spans"] if found.is_of_losses else ["answer's loss, B - A", "samples"]
    unit = "Losses are in nats a token" if found.is_of_losses else "Scores are from 0 to 100"
    lines = [_side("A", found.first), _side("B", found.second), *grid(rows, ["length", "A", "B", "B - A", *own, ""])]
    note = f"{unit}, on what both were asked. Margins are 95%, and paired."
    return block(one_line(f"Comparison of two records of `{found.kind}`, in {found.text.label}"), [*lines, note])
