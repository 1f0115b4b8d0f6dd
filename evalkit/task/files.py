"""Tasks from a file: a user's own needles, or ready-made samples in RULER's format."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from evalkit.corpus.documents import Corpus
from evalkit.corpus.messages import RowError
from evalkit.corpus.sources import BUILT_IN
from evalkit.errors import EvalkitError
from evalkit.options import NeedleOptions
from evalkit.records.schema import TaskFacts
from evalkit.task.draws import Draws
from evalkit.task.grading import NUMBER, canonical, names_whole_words, whole_words
from evalkit.task.interface import Cell, Layout, ReadyTask, Sample, Task
from evalkit.task.needles import NeedleTask, Puzzle
from evalkit.task.rules import RULES, Asked
from evalkit.task.tables import RULER_KINDS, RULER_TASK, require_whole_characters, rows_of

_PLACEHOLDER = "{answer}"
_DEFAULT_ENCODING = NeedleOptions.model_fields["encoding"].default
_ANSWER_TOKENS, _SPARE_TOKENS = 48, 16


def task_from_file(path: Path, options: NeedleOptions) -> Task:
    if (first := next(_rows(path, options.encoding), None)) is None:
        raise EvalkitError(f"{path.name} has no rows. Each needs a needle, a question and an answer.")
    if {"input", "outputs"} <= first.keys():
        return RulerSamples(path=path, encoding=options.encoding, asked_rule=options.ruler_match)
    return OwnNeedles(path=path, encoding=options.encoding)


def _rows(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    """Read afresh each time: RULER's samples for long contexts fill hundreds of megabytes."""
    return rows_of(path, encoding, ("needle", "input"))


def _are_answers(items: list[Any]) -> bool:
    """A blank one would be found in nearly any reply, and a nested list in none."""
    return bool(items) and all(item and str(item).strip() and not isinstance(item, list | dict) for item in items)


class _FileTask(Task):
    path: Path
    encoding: str

    @property
    def is_public(self) -> bool:
        return False

    def identity(self) -> dict[str, Any]:
        return {"task": self.path.name, "task_sha256": self._sha256}

    @cached_property
    def _sha256(self) -> str:
        """The `digest` of all rows as one JSON string, taken a row at a time."""
        hasher = hashlib.sha256(b'["[')
        for number, row in enumerate(_rows(self.path, self.encoding)):
            text = (", " if number else "") + json.dumps(row, sort_keys=True, default=str)
            hasher.update(json.dumps(text)[1:-1].encode())
        hasher.update(b']"]')
        return hasher.hexdigest()[:16]

    def _require_whole(self, number: int, *texts: str) -> None:
        try:
            require_whole_characters(*texts)
        except RowError as error:
            raise EvalkitError(f"{self.path.name}, row {number} {error}.") from error

    def open_text(self, options: NeedleOptions) -> Corpus:
        """`--encoding` is this file's, and also that of any haystack which is read from the user's files."""
        has_no_other_file = not options.data or options.data in BUILT_IN
        changes = {"encoding": _DEFAULT_ENCODING} if has_no_other_file else {}
        corpus = super().open_text(options.model_copy(update=changes))
        return replace(corpus, encoding=None if self.encoding == _DEFAULT_ENCODING else self.encoding)


class RulerSamples(_FileTask, ReadyTask):
    """RULER's rule looks for each output anywhere in the reply. The accuracy is stricter: it wants whole words."""

    uses_template = False  # RULER's generators can put a template in themselves.
    asked_rule: str | None

    @cached_property
    def _family(self) -> str:
        words = re.split(r"[^a-z]+", f"{self.path.resolve().parent.name} {self.path.name}".lower())
        return next((family for family in RULER_KINDS if family in words), "niah")

    @property
    def _rule(self) -> str:
        return self.asked_rule or ("part" if self._family == "qa" else "all")

    def identity(self) -> dict[str, Any]:
        """RULER names every file alike, and its folder after the task. Any other folder's name may be private."""
        folder = self.path.resolve().parent.name
        return super().identity() | ({"task": f"{folder}/{self.path.name}"} if RULER_TASK.fullmatch(folder) else {})

    def layout(self, options: NeedleOptions, corpus: Corpus, cell: Callable[[], Cell]) -> Layout:
        new_tokens = options.max_new_tokens or RULER_KINDS[self._family].max_new_tokens
        return super().layout(options, corpus, cell)._replace(max_new_tokens=new_tokens, ruler_match=self._rule)

    def read(self) -> Iterator[Sample]:
        for number, row in enumerate(_rows(self.path, self.encoding), 1):
            answers = row.get("outputs")
            if not isinstance(row.get("input"), str) or not isinstance(answers, list) or not _are_answers(answers):
                raise EvalkitError(f"{self.path.name}, row {number} needs an input and a list of outputs.")
            opening = str(row.get("answer_prefix") or "")
            self._require_whole(number, row["input"], opening, *map(str, answers))
            yield Sample(row["input"], tuple(map(str, answers)), opening, are_aliases=self._rule == "part")

    def samples(self, cell: Cell) -> Iterator[Sample]:
        framer = cell.builder.framer
        marks = [mark for mark in framer.tokenizer.special_tokens().values() if mark in framer.before]
        for sample in self.read():
            if mark := next((mark for mark in marks if mark in sample.prompt), None):
                raise EvalkitError(f"The samples hold a chat template already: they have {mark}. Leave out --chat.")
            yield sample

    def grade(self, sample: Sample, reply: str) -> float:
        return RULES["any" if sample.are_aliases else "all"].grade(reply, Asked(sample.references))

    def is_right(self, sample: Sample, reply: str) -> bool:
        return (any if sample.are_aliases else all)(names_whole_words(reply, sample.references, finished=True))

    def is_settled(self, sample: Sample, reply: str) -> bool:
        return (any if sample.are_aliases else all)(names_whole_words(reply, sample.references, finished=False))


class OwnNeedles(_FileTask, NeedleTask):
    """A row for each trial. Rows whose answers are all drawn take turns, for any number of trials."""

    @cached_property
    def _table(self) -> list[dict[str, str]]:
        return [self._checked(number, row) for number, row in enumerate(_rows(self.path, self.encoding), 1)]

    @cached_property
    def _fixed_answers(self) -> list[str]:
        return [row["answer"] for row in self._table if _PLACEHOLDER not in row["needle"]]

    def open_text(self, options: NeedleOptions) -> Corpus:
        _ = self._table  # Now, so that a bad row is named before a model is looked for.
        return super().open_text(options)

    def layout(self, options: NeedleOptions, corpus: Corpus, cell: Callable[[], Cell]) -> Layout:
        layout, rows = super().layout(options, corpus, cell), len(self._table)
        if self._fixed_answers and (options.trials or 0) > rows:
            raise EvalkitError(
                f"The file has {rows} needles, too few for {options.trials} different trials. "
                "Add rows, or write {answer} in the needles to have answers drawn."
            )
        trials = options.trials or (rows if self._fixed_answers else layout.trials)
        return layout._replace(trials=trials, max_new_tokens=options.max_new_tokens or self._reply_tokens)

    @property
    def _reply_tokens(self) -> int:
        """In a script that the tokenizer hardly knows, each byte is a token."""
        longest = max((len(answer.encode()) for answer in self._fixed_answers if not answer.isascii()), default=0)
        return max(_ANSWER_TOKENS, longest + _SPARE_TOKENS)

    def facts(self) -> TaskFacts:
        return super().facts().model_copy(update={"max_new_tokens": self._reply_tokens})

    def haystack_count(self) -> int | None:
        return len(self._table) if self._fixed_answers else None

    def puzzle(self, draws: Draws) -> Puzzle:
        row, fixed = self._table[draws.trial % len(self._table)], self._fixed_answers
        answer = draws.number() if _PLACEHOLDER in row["needle"] else row["answer"]
        # The other rows' answers are the wrong candidates.
        candidates = whole_words(fixed) + f"|{NUMBER}" * answer.isdigit() if answer in fixed else NUMBER
        needle = row["needle"].replace(_PLACEHOLDER, answer)
        given = "\n".join([needle, row["question"], row["opening"]])
        return Puzzle((needle,), row["question"], row["opening"] or "Answer:", (answer,), candidates, given=given)

    def _checked(self, number: int, given: dict[str, Any]) -> dict[str, str]:
        fields = ("needle", "question", "answer", "opening")
        filled = {name: value for name, value in given.items() if value is not None and value == value}  # Not NaN.
        row = {name: str(filled.get(name, "")).strip() for name in fields}
        self._require_whole(number, *row.values())
        place = f"{self.path.name}, row {number}"
        drawn = _PLACEHOLDER in row["needle"]
        if lacking := [name for name in fields[: 2 if drawn else 3] if not row[name]]:
            raise EvalkitError(f"{place} has no {lacking[0]}. Each row needs a needle, a question and an answer.")
        if not drawn and not re.search(whole_words([row["answer"]]), canonical(row["needle"])):
            raise EvalkitError(f"{place}: the answer {row['answer']!r} is not in the needle. Put it there.")
        return row
