"""The tables of `tasks`: set-ups down, and lengths across."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from evalkit.records import abilities
from evalkit.records.paired import asks_the_same
from evalkit.records.schema import TasksRecord
from evalkit.report import describe
from evalkit.report.rankings import Names
from evalkit.report.table import Table
from evalkit.units import counted, format_length

_NOTE = (
    "Each score is the mean of the tasks at that length, in points from 0 to 100, with its 95% margin. The effective "
    "length is the longest up to which the mean is shown to keep 85% of what the unpatched model has over its control "
    "at the shortest; for RULER's samples, it is the longest over 85.6."
)


def tasks_title(record: TasksRecord) -> str:
    tasks, version = record.settings.tasks, record.settings.suite_version
    names, suites = list(dict.fromkeys(task.name for task in tasks)), {task.suite for task in tasks}
    suite = suites.pop() if len(suites) == 1 else None
    title = ", ".join(names) if len(names) <= 3 else counted(len(names), "task")
    title += f" of {suite}" + (f", version {version}" if version else "") if suite else ""
    return title + ("" if record.text.name == "generated text" else f", in {record.text.label}")


def effective_length(record: TasksRecord) -> int | str | None:
    if not (found := abilities.reach(record)):
        return "undefined" if record.metrics.baseline else None
    if abilities.follows_ruler(record):
        return found.by_means or f"under {record.lengths[0].ctx}"
    return found.verdict.summary


def task_tables(records: Sequence[TasksRecord], names: Names) -> list[Table]:
    """One for each set of tasks. Of a set-up's records that differ only in their goal, the fullest is shown."""
    groups: dict[Any, dict[Any, TasksRecord]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: (record.samples, record.key)):
        set_up = record.settings.model_dump_json(exclude={"samples", "within", "seconds"})
        groups[asks_the_same(record)][describe.identity(record.model), set_up, record.variant] = record
    ordered = sorted(groups.values(), key=lambda group: (-len(group), tasks_title(next(iter(group.values())))))
    return [_table(f"tasks-{number}", list(group.values()), names) for number, group in enumerate(ordered, 1)]


def _table(name: str, records: list[TasksRecord], names: Names) -> Table:
    records.sort(key=lambda r: (r.model.name, describe.set_up_order(r.settings), r.key))
    columns = list(
        dict.fromkeys(
            _column(r, ctx)
            for ctx, r in sorted(((n.ctx, r) for r in records for n in r.lengths), key=lambda pair: pair[0])
        )
    )
    formats: dict[str, Any] = {"Effective length": "d", describe.CACHE_COLUMN: ",d", "Samples": ",d"}
    formats |= dict.fromkeys((name for column in columns for name in (column, f"± {column}")), ".1f")
    rows = [_row(record, columns, names) for record in records]
    return Table(name, f"Tasks: {tasks_title(records[0])}", _NOTE, rows, formats, [[record] for record in records])


def _column(record: TasksRecord, ctx: int) -> str:
    """Ready samples without a nominal length have one for each tokenizer, and still belong in one column."""
    return format_length(ctx) if record.metrics.baseline else "Score"


def _row(record: TasksRecord, columns: list[str], names: Names) -> dict[str, Any]:
    settings, lengths = record.settings, {_column(record, length.ctx): length for length in record.lengths}
    row: dict[str, Any] = {
        "Model": names[describe.identity(record.model)],
        "Extension": describe.extension(settings),
        "Precision": describe.precision(record.model, settings),
    }
    for column in columns:
        mean = lengths.get(column)
        row |= {column: mean and round(100 * mean.score, 2), f"± {column}": mean and round(100 * mean.margin, 2)}
    first, families = abilities.first_to_fail(record)
    notes = ["chat template"] * any(task.chat for task in settings.tasks) + [f"seed {settings.seed}"] * bool(
        settings.seed
    )
    notes += [f"thinks for up to {settings.think} tokens"] * bool(settings.think)
    notes += [] if abilities.has_same_tasks(record) else ["its lengths have different tasks"]
    return row | {
        "Effective length": effective_length(record),
        "Fails first": f"{', '.join(families)}, at {format_length(first)}" if first else None,
        describe.CACHE_COLUMN: describe.cache_bytes(record),
        "Samples": record.samples,
        "Notes": "; ".join([*notes, *describe.marks(record)]),
    }
