"""Tasks from a file: a user's own needles, or ready-made samples in RULER's format."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from evalkit.corpus.tables import read_rows
from evalkit.errors import EvalkitError
from evalkit.measures.needle.grading import canonical, whole_words
from evalkit.measures.needle.tasks import NUMBER, TASKS, Draws, Puzzle, Task

PLACEHOLDER = "{answer}"
_INSTRUCTION = "Read the text below. A question about it follows."
# How many tokens RULER lets each family of tasks generate.
_RULER_TOKENS = {"vt": 30, "cwe": 120, "fwe": 50, "qa": 32, "niah": 128}
_RULER_FOLDER = re.compile(rf"({'|'.join(_RULER_TOKENS)})(_single|_multi(key|value|query))?(_[0-9]+)?")
_ANSWER_TOKENS, _SPARE_TOKENS = 48, 16


@dataclass(frozen=True)
class Sample:
    message: str
    opening: str
    answers: tuple[str, ...]


@dataclass(frozen=True)
class TaskFile:
    path: Path
    encoding: str

    def rows(self) -> Iterator[dict[str, Any]]:
        """Read afresh each time: RULER's samples for long contexts fill hundreds of megabytes."""
        for row in read_rows(self.path, ("needle", "input"), self.encoding):
            yield {str(name).strip().lower(): value for name, value in row.items()}

    @cached_property
    def sha256(self) -> str:
        """The `digest` of all rows as one JSON string, taken a row at a time."""
        hasher = hashlib.sha256(b'["[')
        for number, row in enumerate(self.rows()):
            text = (", " if number else "") + json.dumps(row, sort_keys=True, default=str)
            hasher.update(json.dumps(text)[1:-1].encode())
        hasher.update(b']"]')
        return hasher.hexdigest()[:16]

    @cached_property
    def is_ruler(self) -> bool:
        return {"input", "outputs"} <= next(self.rows()).keys()

    @property
    def name(self) -> str:
        """RULER names every file alike, and its folder after the task. Any other folder's name may be private."""
        folder = self.path.resolve().parent.name
        return f"{folder}/{self.path.name}" if self.is_ruler and _RULER_FOLDER.fullmatch(folder) else self.path.name

    @property
    def ruler_family(self) -> str:
        words = re.split(r"[^a-z]+", f"{self.path.resolve().parent.name} {self.path.name}".lower())
        return next((family for family in _RULER_TOKENS if family in words), "niah")

    @property
    def ruler_tokens(self) -> int:
        return _RULER_TOKENS[self.ruler_family]

    @cached_property
    def distinct_trials(self) -> int | None:
        """How many trials have different answers. None means any number."""
        drawn = [PLACEHOLDER in str(row.get("needle")) for row in self.rows()]
        return None if all(drawn) else len(drawn)

    def samples(self) -> Iterator[Sample]:
        for number, row in enumerate(self.rows(), 1):
            answers = row.get("outputs")
            if not isinstance(row.get("input"), str) or not isinstance(answers, list) or not all(answers or [""]):
                raise EvalkitError(f"{self.path.name}, row {number} needs an input and a list of outputs.")
            yield Sample(row["input"], str(row.get("answer_prefix") or ""), tuple(map(str, answers)))

    def task(self) -> Task:
        rows = [self._own_row(number, row) for number, row in enumerate(self.rows(), 1)]
        fixed = [row["answer"] for row in rows if PLACEHOLDER not in row["needle"]]
        turns = cycle(rows)

        def puzzle(draws: Draws) -> Puzzle:
            row = next(turns)
            answer = draws.number() if PLACEHOLDER in row["needle"] else row["answer"]
            # The other rows' answers are the wrong candidates.
            candidates = whole_words(fixed) if answer in fixed else NUMBER
            candidates += f"|{NUMBER}" if answer in fixed and answer.isdigit() else ""
            needle = row["needle"].replace(PLACEHOLDER, answer)
            given = "\n".join([needle, row["question"], row["opening"]])
            return Puzzle((needle,), row["question"], row["opening"] or "Answer:", (answer,), candidates, given=given)

        # In a script that the tokenizer hardly knows, each byte is a token.
        longest = max((len(answer.encode()) for answer in fixed if not answer.isascii()), default=0)
        return Task(_INSTRUCTION, puzzle, max_new_tokens=max(_ANSWER_TOKENS, longest + _SPARE_TOKENS))

    def _own_row(self, number: int, given: dict[str, Any]) -> dict[str, str]:
        fields = ("needle", "question", "answer", "opening")
        row = {name: "" if given.get(name) is None else str(given[name]).strip() for name in fields}
        place = f"{self.path.name}, row {number}"
        drawn = PLACEHOLDER in row["needle"]
        if lacking := [name for name in fields[: 2 if drawn else 3] if not row[name]]:
            raise EvalkitError(f"{place} has no {lacking[0]}. Each row needs a needle, a question and an answer.")
        if not drawn and not re.search(whole_words([row["answer"]]), canonical(row["needle"])):
            raise EvalkitError(f"{place}: the answer {row['answer']!r} is not in the needle. Put it there.")
        return row


def open_task_file(task: str, encoding: str) -> TaskFile:
    path = Path(task).expanduser()
    if not path.is_file():
        close = get_close_matches(task, TASKS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose {', '.join(TASKS)} or a file."
        raise EvalkitError(f"Unknown task {task!r}. {hint}")
    file = TaskFile(path, encoding)
    if next(file.rows(), None) is None:
        raise EvalkitError(f"{path.name} has no rows. Each needs a needle, a question and an answer.")
    return file
