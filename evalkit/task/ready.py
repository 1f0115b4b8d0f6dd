"""Other people's samples as tasks: what holds them, and how they are graded and named."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import InstanceOf

from evalkit.corpus.messages import RowError
from evalkit.errors import EvalkitError
from evalkit.records.schema import TaskFacts
from evalkit.task.interface import Cell, ReadyTask, Sample, Task
from evalkit.task.rules import RULES, Asked
from evalkit.task.shelf import Shelf, Spool

# What opens a turn in the common chat templates.
_TURN_MARK = re.compile(
    r"<\|(?:im_start|start_header_id|start_of_role|start|user|User)\|>|\[INST\]|<start_of_turn>|<\uff5cUser\uff5c>"
)
_NARROW_GRADERS = ("choice", "exact", "number")  # They read one letter, line or number.


class NamedRule(Task):
    """A task that was described as data. Its replies run to their end, as in the suites that such tasks come from."""

    described: TaskFacts  # `chat` says whether it is meant for a chat template.
    stop: tuple[str, ...] = ()  # A reply is graded up to the first of these.
    labels: tuple[str, ...] = ()

    @property
    def is_public(self) -> bool:
        return False

    def facts(self) -> TaskFacts:
        return self.described

    def wants_template(self, template_start: str) -> bool:
        return self.described.chat

    def grade(self, sample: Sample, reply: str) -> float:
        for stop in self.stop:
            reply = reply.lstrip().partition(stop)[0]
        return RULES[self.described.grader or ""].grade(
            reply, Asked(sample.references, sample.details or "", self.labels)
        )

    def is_settled(self, sample: Sample, reply: str) -> bool:
        return any(stop in reply.lstrip() for stop in self.stop)


class Rows(NamedRule, ReadyTask):
    rows: InstanceOf[Shelf]

    @property
    def shelf(self) -> Shelf[Sample]:
        return self.rows

    def read(self) -> Iterator[Sample]:
        return (sample for number in range(len(self.rows)) for sample in self.rows.haystack(number))

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        if cell.builder.framer.template and (mark := self._turn_mark()):
            raise EvalkitError(f"{self.described.name} holds a chat template already: it has {mark}. Use --chat no.")
        return self.rows.haystack(number)

    def wants_template(self, template_start: str) -> bool:
        """Samples that hold this model's template are used as they are."""
        mark = self._turn_mark()
        return self.described.chat and not (mark and mark in template_start)

    def _turn_mark(self) -> str | None:
        prompt = self.rows.haystack(0)[0].prompt
        found = _TURN_MARK.search(prompt[:1000]) if isinstance(prompt, str) else None
        return found[0] if found else None


def can_be_matched(grader: str, references: Sequence[str]) -> bool:
    """False where every reply would score 0, as with an answer in words under the grader `number`."""
    return grader not in _NARROW_GRADERS or any(
        RULES[grader].grade(each, Asked(references)) == 1 for each in references
    )


class Collector:
    """Gathers one task's samples, and their hash. That is the same whatever the format of the file was."""

    def __init__(self, spool: Spool, facts: TaskFacts, stop: tuple[str, ...] = ()) -> None:
        self.facts, self._stop, self._shelf = facts, stop, Shelf[Sample](spool)
        self._hash, self._labels = hashlib.sha256(), set[str]()

    def add(self, sample: Sample, haystack: str | None = None) -> None:
        rule = RULES[grader := self.facts.grader or ""]
        references = list(sample.references)
        if rule.takes_aliases:  # pandas writes 42 as 42.0 if its column has a fraction or a gap.
            references += [each[:-2] for each in sample.references if re.fullmatch(r"-?[0-9]+\.0", each)]
        if not can_be_matched(grader, references):
            raise RowError(f"has an answer that no reply could match under the grader `{grader}`")
        changes: dict[str, Any] = {"are_aliases": rule.takes_aliases, "references": references}
        sample = replace(sample, control=sample.control and replace(sample.control, **changes), **changes)
        content: list[Any] = [sample.prompt, sample.references, sample.opening, sample.details, len(sample.context)]
        self._hash.update(json.dumps(content, default=str).encode())
        self._shelf.add(sample, sample.context if haystack is None else haystack)
        if self.facts.grader == "babilong":
            self._labels.update(sample.references[0].split(","))

    def task(self) -> Rows:
        self._hash.update(json.dumps(self._stop).encode())
        facts = self.facts.model_copy(update={"sha256": self._hash.hexdigest()[:16]})
        return Rows(described=facts, rows=self._shelf, stop=self._stop, labels=tuple(sorted(self._labels)))
