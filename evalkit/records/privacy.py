"""The form of a record that is fit to publish. The whole one stays in `.local/`."""

import re
from typing import Any

from evalkit.records.schema import (
    BaseRecord,
    Cell,
    CompareRecord,
    Comparison,
    NeedleRecord,
    ScoreRecord,
    TaskCell,
    TasksRecord,
    Trial,
)

WITHHELD = "..."
# A size, a rate or a switch. Any other value may be a token or a path, and so may a long run of digits.
_HARMLESS_VALUE = re.compile(r"-?[0-9]{1,7}(\.[0-9]*)?(e-?[0-9]+)?|true|false|none", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(^|_)(token|key|secret|password|pin)$", re.IGNORECASE)


def public_argument(argument: str) -> str:
    """A model factory's NAME=VALUE argument, with the value withheld unless it is plainly harmless."""
    name, _, value = argument.partition("=")
    return argument if _HARMLESS_VALUE.fullmatch(value) and not _SECRET_NAME.search(name) else f"{name}={WITHHELD}"


def published[AnyRecord: BaseRecord](record: AnyRecord, quotes_text: bool) -> AnyRecord:
    """The record without what is private, or the same object if nothing is. `quotes_text` keeps quoted text."""
    changes: dict[str, Any] = {}
    arguments = tuple(map(public_argument, record.model.arguments))
    if arguments != record.model.arguments:
        changes["model"] = record.model.model_copy(update={"arguments": arguments})
    if isinstance(record, NeedleRecord) and not quotes_text:
        changes |= {name: list(map(_without_replies, getattr(record, name))) for name in ("cells", "controls")}
    if isinstance(record, TasksRecord) and not quotes_text:
        changes["cells"] = list(map(_without_haystacks_replies, record.cells))
    if isinstance(record, ScoreRecord) and not quotes_text and record.document_names:
        changes["document_names"] = []
    if isinstance(record, CompareRecord) and not quotes_text:
        changes["comparison"] = _without_excerpts(record.comparison)
    return record.model_copy(update=changes) if changes else record


def is_withheld(record: BaseRecord) -> bool:
    """Whether it is a published form, which has no excerpts or replies."""
    if isinstance(record, NeedleRecord):
        return record.cells[0].trials[0].expected == [WITHHELD]
    if isinstance(record, TasksRecord):
        return record.cells[0].haystacks[0].trials[0].expected == [WITHHELD]
    divergence = record.comparison.divergence if isinstance(record, CompareRecord) else None
    return divergence is not None and any(gap.context == gap.token == WITHHELD for gap in divergence.worst_tokens)


def _without_excerpts(comparison: Comparison) -> Comparison:
    documents = [gap.model_copy(update={"name": None}) for gap in comparison.documents]
    if divergence := comparison.divergence:
        withheld = {"context": WITHHELD, "token": WITHHELD, "document_name": None}
        gaps = [gap.model_copy(update=withheld) for gap in divergence.worst_tokens]
        divergence = divergence.model_copy(update={"worst_tokens": gaps})
    return comparison.model_copy(update={"documents": documents, "divergence": divergence})


def _withheld(trials: list[Trial]) -> list[Trial]:
    """Replies may quote private text: a model that misses the needle often continues the haystack instead."""
    withheld = {"expected": [WITHHELD], "answer": WITHHELD}
    return [trial.model_copy(update=withheld | {"thought": trial.thought and WITHHELD}) for trial in trials]


def _without_replies(cell: Cell) -> Cell:
    return cell.model_copy(update={"trials": _withheld(cell.trials)})


def _without_haystacks_replies(cell: TaskCell) -> TaskCell:
    haystacks = [
        each.model_copy(
            update={"trials": _withheld(each.trials), "controls": each.controls and _withheld(each.controls)}
        )
        for each in cell.haystacks
    ]
    return cell.model_copy(update={"haystacks": haystacks})
