"""How much context a model can use, from a record of `tasks`: over all, and for each family of abilities."""

import math
from itertools import takewhile
from typing import NamedTuple

from evalkit.records.retrieval import KEPT_SHARE
from evalkit.records.schema import RULER, Mean, TaskLength, TasksRecord
from evalkit.records.verdicts import Verdict

RULER_THRESHOLD = 0.856  # What Llama 2 7B scores at 4k.


class Reach(NamedTuple):
    verdict: Verdict  # What the intervals show.
    by_means: int  # The length that the means alone would give. 0 if the shortest falls short.
    margin_to_tell: float | None  # About the margin that would settle the first unclear length.


def follows_ruler(record: TasksRecord) -> bool:
    return all(task.suite == RULER and task.ctx for task in record.settings.tasks)


def has_same_tasks(record: TasksRecord) -> bool:
    """Whether every length has the same tasks, so that their means can be compared."""
    return len({frozenset(cell.task for cell in record.cells if cell.ctx == each.ctx) for each in record.lengths}) == 1


def _mean(length: TaskLength, family: str | None) -> Mean:
    return length if family is None else length.families[family]


def reach(record: TasksRecord, family: str | None = None) -> Reach | None:
    """None where it is undefined: there is no baseline, or that is not shown to beat its control."""
    if not has_same_tasks(record):
        return None
    # For each length: by how much it is above the bar, and the margin of that.
    if follows_ruler(record) and family is None:
        leads = {length.ctx: (length.score - RULER_THRESHOLD, length.margin) for length in record.lengths}
    elif (baseline := record.metrics.baseline) is None:
        return None
    else:
        best = _mean(baseline, family)
        if best.score - best.margin <= (floor := best.control or 0):
            return None
        bar, means = (
            floor + KEPT_SHARE * (best.score - floor),
            {each.ctx: _mean(each, family) for each in record.lengths},
        )
        leads = {
            ctx: (mean.score - bar, math.hypot(mean.margin, KEPT_SHARE * best.margin)) for ctx, mean in means.items()
        }
        if record.settings.is_unchanged:  # Its shortest length is the baseline itself.
            leads[baseline.ctx] = best.score - bar, 0
    verdict = Verdict.of({ctx: None if abs(lead) <= margin else lead > 0 for ctx, (lead, margin) in leads.items()})
    is_over = {ctx: lead > 0 for ctx, (lead, _) in leads.items()}.get
    # RULER takes the longest length that passes, whatever the shorter ones did.
    held = filter(is_over, leads) if follows_ruler(record) and family is None else takewhile(is_over, leads)
    return Reach(verdict, max(held, default=0), abs(leads[verdict.unclear_at][0]) / 2 if verdict.unclear_at else None)


def effective_length(record: TasksRecord) -> int | None:
    """By RULER's rule for RULER's samples. Otherwise what the intervals show, as in `Verdict.length`."""
    found = reach(record)
    return found and (found.by_means if follows_ruler(record) else found.verdict.length)


def first_to_fail(record: TasksRecord) -> tuple[int | None, list[str]]:
    """The shortest length at which a family is shown to fall short, and the families that do so there."""
    found = {family: reach(record, family) for family in record.lengths[0].families}
    failing = {family: each.verdict.fails_at for family, each in found.items() if each and each.verdict.fails_at}
    first = min(failing.values(), default=None)
    return first, [family for family, ctx in failing.items() if ctx == first]
