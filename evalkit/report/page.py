"""What the page's script is given. Every number is worked out and formatted here; the script only lays them out."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from evalkit.records.paired import grade_of
from evalkit.records.privacy import is_withheld
from evalkit.records.schema import NeedleRecord, TasksRecord
from evalkit.report import cards, describe, rankings
from evalkit.report.contents import Contents
from evalkit.report.grids import CONTROL, GridCell, grid_of
from evalkit.report.scales import COLOURS, about_zero, compression
from evalkit.report.table import LengthTable, Table, companions
from evalkit.units import format_length

_MOST_REPLIES, _MOST_CHARACTERS, _MOST_NAMES = 5, 160, 10
_COST_NOTE = (
    "Each value is the set-up's less the unchanged model's, on the same {}, with its 95% margin. "
    "An arrow marks a difference that is larger than its margin. {} is better."
)


def page_data(contents: Contents, not_run: list[dict[str, str]]) -> dict[str, Any]:
    tables = [*contents.rankings, *contents.by_length, *contents.others]
    records = {record.key + record.model.name: record for table in tables for row in table.records for record in row}
    numbers = {name: number for number, name in enumerate(records)}

    def laid_out(table: Table, view: str, charts: list[dict[str, Any]]) -> dict[str, Any]:
        behind = [[numbers[record.key + record.model.name] for record in row] for row in table.records]
        return _table(table, behind or [[] for _ in table.rows]) | {"view": view, "charts": charts}

    choices = _choices(contents.rankings)
    shown = [laid_out(_alone(table), "best", _by_size(table)) | choices[table.name] for table in contents.rankings]
    shown += [laid_out(table, "reach", _by_length(table)) for table in contents.by_length]
    for table in contents.by_length:
        if (costs := _costs(table)).rows:
            shown.append(laid_out(costs, "cost", _by_length(costs, is_difference=True) + _against_cache(costs)))
    shown += [laid_out(table, "cost" if table.name == "comparisons" else "repeat", []) for table in contents.others]
    models = {contents.names.get(describe.identity(record.model)): record for record in records.values()}
    return {
        "tables": shown,
        "records": [_record(record, contents) for record in records.values()],
        "models": [[name, [[*row.values()] for row in cards.facts(r).rows]] for name, r in models.items() if name],
        "notRun": [f"{row['Model']}: {row['Run']}" for row in not_run],
        "colours": COLOURS,
    }


def _table(table: Table, behind: list[list[int]]) -> dict[str, Any]:
    columns, rows = table.shown_columns, []
    for row, records in zip(table.rows, behind, strict=True):
        found = {"texts": [table.shown(row, column) for column in columns], "records": records}
        found["values"] = [_sort_value(row.get(column)) if column in table.formats else None for column in columns]
        if isinstance(table, LengthTable):
            sign = -1 if table.is_loss else 1
            found["gains"] = [sign * table.direction(row, column) for column in columns]
        rows.append(found)
    lengths = table.lengths if isinstance(table, LengthTable) else {}
    described = [{"name": name, "isNumber": name in table.formats, "isLength": name in lengths} for name in columns]
    return {"id": table.name, "title": table.title, "note": table.note, "columns": described, "rows": rows}


def _sort_value(value: Any) -> float | None:
    """A verdict in words sorts by the length that it shows to hold."""
    if isinstance(value, str):
        return float(value.split()[2].rstrip(";")) if value.startswith("at least") else None
    return value


def _alone(ranking: Table) -> Table:
    """Without the columns about lengths, since the page has a switch for those."""
    rows = [{k: v for k, v in row.items() if not k.startswith(("Loss at", "Context"))} for row in ranking.rows]
    return replace(ranking, rows=rows, note=f"{ranking.note} {rankings.NOTE}".strip())


def _choices(tables: list[Table]) -> dict[str, dict[str, Any]]:
    """For each ranking: the text and the length by which a visitor picks it, and what it shows in a sentence."""
    families: dict[Any, list[tuple[Any, Table]]] = defaultdict(list)
    for table in tables:
        first: Any = table.records[0][0]
        families[rankings.family_of(first)].append((first, table))
    choices, texts = {}, Counter[str]()
    for family, members in families.items():
        text = f"{members[0][0].text_label}, {family.protocol}" + ", outdated" * (family.outdated_version is not None)
        texts[text] += 1
        text += f" (text {family.sha256[:8]})" * (texts[text] > 1)
        members.sort(key=lambda member: (rankings.length_of(member[0]), member[0].settings.stride))
        models = {table.name: dict.fromkeys(row["Model"] for row in table.rows) for _, table in members}
        everyone, most = {name: None for own in models.values() for name in own}, max(map(len, models.values()))
        # The longest length at which enough of the models were measured.
        default = [name for name, own in models.items() if 2 * len(own) >= most][-1]
        for order, (first, table) in enumerate(members):
            window = first.settings.window
            length = format_length(window) if window else "whole documents"
            length += f", stride {first.settings.stride}" * (sum(r.settings.window == window for r, _ in members) > 1)
            absent = [name for name in everyone if name not in models[table.name]]
            answer = _leaders(table) + f" Measured only at other lengths: {_listed(absent)}." * bool(absent)
            choices[table.name] = {"text": text, "length": length, "order": order, "answer": answer.strip()}
            choices[table.name]["isDefault"] = table.name == default
    return choices


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)


def _leaders(ranking: Table) -> str:
    ranked = [row for row in ranking.rows if row["Rank"]]
    leaders = list(dict.fromkeys(row["Model"] for row in ranked if row["Rank"] == 1))
    if len({row["Model"] for row in ranked}) < 2:
        return ""
    if len(leaders) == 1:
        return f"At this length, {leaders[0]} predicts the text best."
    return f"At this length, no model is shown to beat {_listed(leaders)}."


def _chart(
    x: str, y: str, points: list[list[Any]], is_loss: bool, is_difference: bool = False, ticks: Any = None
) -> list[dict[str, Any]]:
    """`points` has a list for each row of the table, of (x, y, margin). A single point makes no chart."""
    values, in_view = [point[1] for own in points for point in own], [0.0] * is_difference
    scale_of = about_zero if is_difference else compression
    scale = scale_of(values) if is_loss else None
    y = f"Difference in {y.lower()}" if is_difference else y
    return [{"x": x, "y": y, "points": points, "compression": scale, "ticks": ticks, "inView": in_view}] * (
        len(values) > 1
    )


def _by_size(ranking: Table) -> list[dict[str, Any]]:
    points = [[(row["Parameters"], row["Bits per byte"], 0)] * bool(row["Parameters"]) for row in ranking.rows]
    return _chart("Parameters", "Bits per byte (lower is better)", points, True)


def _by_length(table: LengthTable, is_difference: bool = False) -> list[dict[str, Any]]:
    lengths = table.lengths.items()
    points = [[(ctx, *table.point(row, name)) for name, ctx in lengths if row[name] is not None] for row in table.rows]
    ticks = [[ctx, name] for name, ctx in lengths]
    return _chart("Length in tokens", table.quantity, points, table.is_loss, is_difference, ticks) * (len(lengths) > 1)


def _against_cache(costs: LengthTable) -> list[dict[str, Any]]:
    records: list[Any] = [record for (record,) in costs.records]
    if not any(record.settings.cache for record in records) or not (found := costs.against_cache(records)):
        return []
    by_record = {id(record): [point] for record, point in found.values}
    points = [by_record.get(id(record), []) for record in records]
    return _chart(describe.CACHE_COLUMN, found.label, points, costs.is_loss, is_difference=True)


def _costs(table: LengthTable) -> LengthTable:
    """The rows that are paired, with their differences in the place of their values."""
    rows, records = [], []
    for row, behind in zip(table.rows, table.records, strict=True):
        differences = dict[str, Any]()
        for column in table.lengths:
            margin, gap, gap_margin = companions(column)
            differences |= {column: row[gap], margin: row[gap_margin]}
        if any(value is not None for value in differences.values()):
            rows.append({k: v for k, v in (row | differences).items() if k not in ("Fails first", "Samples", "Trials")})
            records.append(behind)
    formats = table.formats | {column: f"+{table.formats[column]}" for column in table.lengths}
    note = _COST_NOTE.format(*(("tokens", "Lower") if table.is_loss else ("samples", "Higher")))
    changes: dict[str, Any] = {"rows": rows, "records": records, "formats": formats, "note": note}
    return replace(table, name=f"{table.name}-costs", shows_margins=True, **changes)


def _record(record: Any, contents: Contents) -> dict[str, Any]:
    found = {
        "key": record.key,
        "model": contents.names.get(describe.identity(record.model), record.model.name),
        "command": describe.command(record),
        "conditions": {} if record.kind == "compare" else describe.conditions(record),
        "caveat": describe.caveat(record),
        "ran": describe.how_it_ran(record),
    }
    return found | ({"grid": _grid(record)} if isinstance(record, NeedleRecord | TasksRecord) else {})


def _grid(record: NeedleRecord | TasksRecord) -> dict[str, Any]:
    cells, is_private = grid_of(record), is_withheld(record)
    rows, lengths = list(dict.fromkeys(cell.row for cell in cells)), sorted({cell.ctx for cell in cells})
    placed = {(cell.row, cell.ctx): cell for cell in cells}
    is_needle = isinstance(record, NeedleRecord)
    return {
        "corner": "Depth" if is_needle else "Task",
        "rows": rows,
        "control": rows.index(CONTROL) if is_needle and CONTROL in rows else None,
        "columns": list(map(format_length, lengths)),
        "cells": [[(cell := placed.get((row, ctx))) and _cell(cell, is_private) for ctx in lengths] for row in rows],
        "isPrivate": is_private,
    }


def _cell(cell: GridCell, is_private: bool) -> list[Any]:
    """A list, which keeps a page of many records small: points, trials, failures, answer's loss, and some failures."""
    failures = cell.failures
    replies = [
        [number, _short(", ".join(trial.expected)), _short(trial.answer), _outcome(trial)]
        for number, trial in ([] if is_private else failures[:_MOST_REPLIES])
    ]
    loss = None if cell.answer_loss is None else f"{cell.answer_loss:.1f}"
    return [round(100 * cell.score), len(cell.trials), len(failures), loss, replies]


def _outcome(trial: Any) -> str:
    return "partly right" if grade_of(trial) else trial.outcome


def _short(text: str) -> str:
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)
