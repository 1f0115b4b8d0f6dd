"""The results of `tasks` as text for a terminal."""

import math

from evalkit.cli.layout import block, grid, loss, past_trained, set_up
from evalkit.records import abilities
from evalkit.records.retrieval import KEPT_SHARE
from evalkit.records.schema import Mean, TaskCell, TasksRecord
from evalkit.report.table import one_line
from evalkit.report.task_tables import effective_length, lacks_of_ruler, tasks_title
from evalkit.units import counted, format_duration, format_length

_LEGEND = "Scores are from 0 to 100, with 95% margins. n counts the samples"


def _score(mean: Mean | None) -> str:
    return f"{100 * mean.score:5.1f} ± {100 * mean.margin:4.1f}" if mean else ""


def _cell(cell: TaskCell | None) -> str:
    return f"{_score(cell)} {cell.samples:4}{loss(cell.answer_loss)}" if cell else ""


def _control(mean: Mean | None) -> str:
    if mean is None or mean.control is None:
        return ""
    return f"{100 * mean.control:5.1f}" + (loss(mean.control_loss) if isinstance(mean, TaskCell) else "")


def _table(record: TasksRecord) -> list[str]:
    """The control is that of the shortest length. The others' are in the record."""
    lengths, cells, rows = record.lengths, {(cell.task, cell.ctx): cell for cell in record.cells}, []
    families = dict.fromkeys(cell.family for cell in record.cells)
    for family in families:
        tasks = dict.fromkeys(cell.task for cell in record.cells if cell.family == family)
        if len(families) > 1:
            means = [length.families.get(family) for length in lengths]
            rows.append([one_line(family), *map(_score, means), _control(next(filter(None, means)))])
        for task in tasks:
            own = [cells.get((task, length.ctx)) for length in lengths]
            rows.append(
                ["  " * (len(families) > 1) + one_line(task), *map(_cell, own), _control(next(filter(None, own)))]
            )
    rows.append(["mean", *map(_score, lengths), _control(lengths[0])])
    headers = [format_length(length.ctx) if record.metrics.baseline else f"up to {length.ctx}" for length in lengths]
    over_losses = "" if record.model.server else f" {'loss':>6}"
    return grid(rows, ["", *(f"{header:12} {'n':>4}{over_losses}" for header in headers), "no context"], "left")


def _effective_length(record: TasksRecord) -> str:
    found, shortest = abilities.reach(record), format_length(record.lengths[0].ctx)
    if not record.metrics.baseline:
        return ""
    if not abilities.has_same_tasks(record):
        return "Effective length: undefined, as the lengths have different tasks."
    if found is None:
        return f"Effective length: undefined, as the unpatched model is not shown to beat its control at {shortest}."
    verdict = found.verdict
    if abilities.follows_ruler(record):
        line = f"Effective length by RULER's rule, the longest over 85.6: {effective_length(record)}."
        line += f" At {verdict.unclear_at} the margin reaches across 85.6." if verdict.unclear_at else ""
        return line + "".join(f" {note}." for note in lacks_of_ruler(record))
    if len(record.lengths) == 1 and record.settings.is_unchanged:
        return "For an effective length, give several lengths, of which the model handles the shortest well."
    line = f"Effective length: {verdict.summary}"
    if not verdict.unclear_at:
        ending = f"; it falls short at {verdict.fails_at}" if verdict.fails_at else ", the longest tested"
        return f"{line}{ending if verdict.holds_to else ''}."
    points = 100 * (found.margin_to_tell or 0)
    remedy = f"about --within {math.floor(2 * points) / 2:g} would tell" if points >= 0.5 else "it is too close to tell"
    return f"{line}. The means suggest {found.by_means or 'less'}; at {verdict.unclear_at} {remedy}."


def _abilities(record: TasksRecord) -> list[str]:
    families, is_extended = record.lengths[0].families, not record.settings.is_unchanged
    if len(families) < 2 or not (record.metrics.baseline and abilities.has_same_tasks(record)):
        return []
    (first, failing), shortest = abilities.first_to_fail(record), format_length(record.lengths[0].ctx)
    lacking = [family for family in families if not abilities.reach(record, family)]
    lines = []
    if first:
        lines.append(f"First to fail: {', '.join(failing)}, shown under {KEPT_SHARE:.0%} of its best at {first}.")
    elif len(lacking) < len(families) and (len(record.lengths) > 1 or is_extended):
        lines.append("No family is shown to fail with length.")
    if lacking:
        lines.append(
            f"Not shown to beat the control even at {shortest}{', unpatched' * is_extended}: {', '.join(lacking)}."
        )
    return list(map(one_line, lines))


def _shortfalls(record: TasksRecord) -> list[str]:
    settings, lines = record.settings, []
    if missing := [format_length(ctx) for ctx in settings.ctx[len(record.lengths) :]]:
        lines.append(f"There was no time for {', '.join(missing)}. A longer --time goes on from these samples.")
    wide = [
        format_length(each.ctx) for each in record.lengths if settings.within and 100 * each.margin > settings.within
    ]
    if wide:
        cause = (
            "The time ran out; the same command goes on" if record.metrics.ran_out_of_time else "The samples ran out"
        )
        lines.append(f"At {', '.join(wide)} the mean is not yet within {settings.within:g} points. {cause}.")
    if short := dict.fromkeys(cell.task for cell in record.cells if cell.samples < (settings.samples or 0)):
        lines.append(one_line(f"Fewer than {settings.samples} samples exist of {', '.join(short)}."))
    if alone := dict.fromkeys(task.name for task in settings.tasks if task.has_few_haystacks):
        lines.append(one_line(f"The margins of {', '.join(alone)} are over the questions on one or two contexts only."))
    trials = [trial for cell in record.cells for haystack in cell.haystacks for trial in haystack.trials]
    if unfinished := sum(trial.thought_was_cut for trial in trials):
        lines.append(f"{counted(unfinished, 'thought')} ran to {settings.think} tokens, and had to be ended.")
    return lines


def tasks(record: TasksRecord) -> str:
    settings = record.settings
    plain = dict.fromkeys(task.name for task in settings.tasks if not task.chat)
    style = "completion" if not any(task.chat for task in settings.tasks) else "chat template"
    style += f" (not for {', '.join(plain)})" if plain and style != "completion" else ""
    style += f", thinking for up to {settings.think} tokens" if settings.think else ""
    graders = dict.fromkeys(task.grader for task in settings.tasks if task.grader)
    style += f", graded by {' and '.join(map(repr, graders))}" if graders else ""
    haystacks = counted(sum(len(cell.haystacks) for cell in record.cells), "haystack")
    lines = [
        one_line(f"{counted(record.samples, 'sample')} on {haystacks}, {style}, {set_up(settings, record.model)}"),
        *_table(record),
        _LEGEND + ("." if record.model.server else ", and the loss is the right answer's, in nats."),
        _effective_length(record),
        *_abilities(record),
        *_shortfalls(record),
        past_trained(settings, record.lengths[-1].ctx),
    ]
    return block(one_line(f"{record.model.name}: {tasks_title(record)} ({format_duration(record.run.seconds)})"), lines)
