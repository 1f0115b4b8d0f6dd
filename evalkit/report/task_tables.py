"""The tables of `tasks`."""

from collections.abc import Sequence
from typing import Any

from evalkit.records import abilities
from evalkit.records.paired import asks_the_same
from evalkit.records.schema import Estimate, TasksRecord
from evalkit.report import describe
from evalkit.report.length_tables import Measure, length_tables
from evalkit.report.rankings import Names
from evalkit.report.table import LengthTable
from evalkit.units import counted, format_length

_RULER_TASKS = 13
_NOTE = (
    "Each score is the mean of the tasks at that length, in points from 0 to 100, with its 95% margin. The effective "
    "length is the longest up to which the mean is shown to keep 85% of the unchanged model's lead over guessing "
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


def lacks_of_ruler(record: TasksRecord) -> list[str]:
    """A note, if its mean is not the one that RULER publishes."""
    tasks = len(record.cells) // len(record.lengths)
    is_partial = abilities.follows_ruler(record) and tasks != _RULER_TASKS
    return [f"RULER's own mean has {_RULER_TASKS} tasks, not {tasks}"] * is_partial


def _other_columns(record: TasksRecord) -> dict[str, Any]:
    first, families = abilities.first_to_fail(record)
    fails_first = f"{', '.join(families)}, at {format_length(first)}" if first else None
    return {"Effective length": effective_length(record), "Fails first": fails_first, "Samples": record.samples}


def _notes(record: TasksRecord) -> list[str]:
    notes = describe.prompting(any(task.chat for task in record.settings.tasks), record.settings)
    if abilities.follows_ruler(record) and (found := abilities.reach(record)) and found.verdict.unclear_at:
        notes.append(f"at {format_length(found.verdict.unclear_at)} the margin reaches across 85.6")
    return (
        notes + lacks_of_ruler(record) + ["its lengths have different tasks"] * (not abilities.has_same_tasks(record))
    )


_SCORES = Measure(
    belongs_with=asks_the_same,
    title=lambda record: f"Tasks: {tasks_title(record)}",
    note=lambda _: _NOTE,
    values=lambda record: {each.ctx: Estimate(value=each.score, margin=each.margin) for each in record.lengths},
    other_columns=_other_columns,
    notes=_notes,
    is_loss=False,
    has_lengths=lambda record: record.metrics.baseline,
    is_relative=lambda record: not abilities.follows_ruler(record),
)


def task_tables(records: Sequence[TasksRecord], names: Names) -> list[LengthTable]:
    """One for each set of tasks. Of a set-up's records that differ only in their goal, the fullest is shown."""
    fullest = {}
    for record in sorted(records, key=lambda record: (record.samples, record.key)):
        set_up = record.settings.model_dump_json(exclude={"samples", "within", "seconds"})
        fullest[asks_the_same(record), describe.identity(record.model), set_up, record.variant] = record
    return length_tables("tasks", list(fullest.values()), names, _SCORES)
