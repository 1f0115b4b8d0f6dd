"""Tasks that a `.toml` file describes: a template, a source and a named grader. `docs/task-files.md` lists the keys."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from evalkit.corpus.folders import find_files
from evalkit.corpus.messages import RowError
from evalkit.corpus.opening import open_text
from evalkit.errors import EvalkitError, first_line
from evalkit.records.schema import TaskFacts, digest
from evalkit.task.interface import Cell, Sample, Task
from evalkit.task.ready import Collector, NamedRule, can_be_matched
from evalkit.task.rules import RULES
from evalkit.task.scenes import filled, prose
from evalkit.task.shelf import Spool
from evalkit.task.tables import ANSWER_COLUMNS, DEFAULT_TOKENS, HEADER_COLUMNS, answers_in, rows_of, text_in
from evalkit.units import parse_path

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_BABI_LINE = re.compile(r"([0-9]+) +([^\t]+)(?:\t+( *[^\t ][^\t]*)(?:\t.*)?)?")
_Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_QUESTIONS_A_HAYSTACK = 20
_FOR_ONE_SOURCE = {"answer": "rows", **dict.fromkeys(("example", "questions", "text", "label"), "labels")}


class Description(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    source: Annotated[Literal["babi", "labels", "rows"], _Folded]
    path: str
    template: str
    grader: Annotated[str, _Folded]
    name: Annotated[str, Field(min_length=1)] | None = None
    family: Annotated[str, Field(min_length=1)] = "other"
    opening: str = ""
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000)] = DEFAULT_TOKENS
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    chat: bool = True
    strip: bool = True
    answer: Annotated[str, _Folded] | None = None
    example: str = "{text}\nlabel: {label}\n\n"
    questions: str | None = None
    text: Annotated[str, _Folded] = "text"
    label: Annotated[str, _Folded] = "label"

    @field_validator("grader")
    @classmethod
    def _is_known(cls, grader: str) -> str:
        if grader not in RULES:
            raise ValueError(f"there is none named {grader!r}. Choose {', '.join(RULES)}")
        return grader

    def sample(self, values: Mapping[str, str], answers: Sequence[str]) -> Sample:
        prompt, context = _fill(self.template, values), values.get("context", "")
        prompt = prompt.strip() if self.strip else prompt
        question = values.get("question") or values.get("input", "")
        context = next((part for part in (context, context.strip()) if part in prompt), "")
        return Sample(prompt, answers, _fill(self.opening, values), details=question, context=context)


def _fill(template: str, values: Mapping[str, str]) -> str:
    """As in Python's format strings, `{{` stands for a brace. Braces in the values stay as they are."""
    return _PLACEHOLDER.sub(lambda found: values[found[1].lower()] if found[1] else found[0][0], template)


def _names_in(*templates: str) -> set[str]:
    return {name.lower() for template in templates for name in _PLACEHOLDER.findall(template) if name}


def _keys_in(path: Path) -> dict[str, Any]:
    with open_text(path, "utf-8-sig") as file:
        text = file.read()
    try:
        written = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise EvalkitError(f"{path.name} is not TOML: {first_line(error)}.") from error
    names = [name.lower().replace("-", "_") for name in written]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise EvalkitError(f"{path.name} has {repeated[0]} twice, in two spellings. Remove one.")
    return dict(zip(names, written.values(), strict=True))


def read_description(path: Path) -> Description:
    given = _keys_in(path)
    try:
        described = Description(**given)
    except ValidationError as error:
        keys = ", ".join(Description.model_fields)
        raise EvalkitError(f"In {path.name}, {first_line(error)}. A task's keys are {keys}.") from error
    for name, source in _FOR_ONE_SOURCE.items():
        if name in given and described.source != source:
            raise EvalkitError(f'In {path.name}, {name} does nothing unless the source is "{source}". Leave it out.')
    if described.source == "labels" and (grader := described.grader) in ("babilong", "choice"):
        raise EvalkitError(f"In {path.name}, labels become numbers, which `{grader}` cannot grade. Use `exact`.")
    wanted = {"template": {"context", "question"}, "example": {"text", "label"}}
    for key in {"rows": [], "babi": ["template"], "labels": ["template", "example"]}[described.source]:
        templates = [getattr(described, key), described.opening * (key == "template")]
        if _names_in(*templates) != wanted[key] or "context" in _names_in(described.opening):
            listed = " and ".join(f"{{{name}}}" for name in sorted(wanted[key]))
            raise EvalkitError(f"In {path.name}, the {key} must hold {listed}, and no other name in braces.")
    return described


def files_named(path: Path, pattern: str) -> list[Path]:
    """The files that a description names. Its paths are relative to itself."""
    place = parse_path(pattern)
    if not (files := find_files(str(path.parent / place))):
        raise EvalkitError(f"{path.name} names {pattern}, but there is no such file beside it.")
    return files


def sources_of(path: Path) -> list[Path]:
    """The files that its tasks are made from. Empty if it cannot be read, which running it will report."""
    try:
        described = read_description(path)
        return [file for name in (described.path, described.questions) if name for file in files_named(path, name)]
    except EvalkitError:
        return []


def tasks_of_description(path: Path, encoding: str, has_lengths: bool, spool: Spool) -> list[Task]:
    """One for each of its source's files. `has_lengths` says whether --ctx was given."""
    described, tasks = read_description(path), list[Task]()
    files = files_named(path, described.path)
    for file in files:
        name = described.name or path.stem
        name = f"{name}/{file.name.partition('.')[0]}" if len(files) > 1 else name
        scoring = described.model_dump(include={"family", "grader", "max_new_tokens", "chat"})
        facts = TaskFacts(name=name, source=path.name, **scoring)
        if described.source == "labels":
            tasks.append(_labelled(path, file, described, facts, encoding))
        elif described.source == "babi" and has_lengths:
            tasks.append(_stories_in_prose(file, described, facts, encoding))
        else:
            collector, read = Collector(spool, facts, described.stop), _rows if described.source == "rows" else _stories
            for number, (sample, haystack) in enumerate(read(file, described, encoding), 1):
                try:
                    collector.add(sample, haystack)
                except RowError as error:
                    raise EvalkitError(f"{file.name}, sample {number} {error}.") from error
            tasks.append(task := collector.task())
            if not task.haystack_count():
                raise EvalkitError(f"{file.name} has no rows.")
    return tasks


def _rows(file: Path, described: Description, encoding: str) -> Iterator[tuple[Sample, None]]:
    names, columns = _names_in(described.template, described.opening), [described.answer] if described.answer else []
    literal = _PLACEHOLDER.sub(" ", f"{described.template} {described.opening}").lower()  # What is not filled in.
    for number, row in enumerate(rows_of(file, encoding, (*columns, *sorted(names), *HEADER_COLUMNS)), 1):
        try:
            if lacking := names - row.keys():
                raise RowError(f"has no {min(lacking)!r}, which the template needs")
            if unfilled := [name for name in row if f"{{{name}}}" in literal]:
                raise RowError(f"has a column {unfilled[0]!r}, which a template cannot name. Rename it to one word")
            values = {name: text_in(row, name) for name in names}
            yield described.sample(values, answers_in(row, columns or ANSWER_COLUMNS)), None
        except RowError as error:
            raise EvalkitError(f"{file.name}, row {number} {error}.") from error


# The story's facts up to a question, the question, and its answer.
_Asked = tuple[tuple[str, ...], str, str]


def _read_stories(file: Path, encoding: str) -> list[list[_Asked]]:
    """Each line has a number, and 1 starts a story. After a question come a tab and its answer."""
    stories, facts = list[list[_Asked]](), list[str]()
    with open_text(file, encoding) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            found = _BABI_LINE.fullmatch(line.strip())
            if not found or not (stories or found[1] == "1") or ("?" in found[2] and not found[3]):
                raise EvalkitError(
                    f"{file.name}, line {number} is not in bAbI's form: a number and a sentence, "
                    "or a number, a question, a tab and the answer."
                )
            if found[1] == "1":
                stories.append([])
                facts = []
            if found[3]:
                stories[-1].append((tuple(facts), found[2], found[3].strip()))
            else:
                facts.append(found[2].strip())
    if not any(stories):
        raise EvalkitError(f"{file.name} has no questions.")
    return list(filter(None, stories))


def _stories(file: Path, described: Description, encoding: str) -> Iterator[tuple[Sample, str]]:
    for number, story in enumerate(_read_stories(file, encoding), 1):
        for facts, question, answer in story:
            yield described.sample({"context": " ".join(facts), "question": question}, [answer]), str(number)


class _Generated(NamedRule):
    """Its prompts are made to the length of each --ctx."""

    description: Description

    def samples(self, cell: Cell) -> Iterator[Sample]:
        return (sample for number in islice(count(), self.haystack_count()) for sample in self.haystack(cell, number))


class StoriesInProse(_Generated):
    """As in BABILong, a story's facts lie in order at random gaps between the haystack's sentences."""

    stories: list[list[_Asked]]

    def haystack_count(self) -> int:
        return len(self.stories)

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        def make(place: int, pieces: int) -> list[Sample]:
            (facts, question, answer), random = self.stories[number][place], Random(f"{cell.seed} {number} {place}")
            context = prose(cell, f"{number} {place}", pieces)
            gaps = len(context) + 1
            for fact, depth in zip(facts[::-1], sorted((random.random() for _ in facts), reverse=True), strict=True):
                context.insert(int(depth * gaps), f"{fact} ")
            return [self.description.sample({"context": "".join(context).strip(), "question": question}, [answer])]

        name = f"A story of {self.described.name}"
        return [filled(partial(make, place), cell, name, 0, True)[0] for place in range(len(self.stories[number]))]


def _stories_in_prose(file: Path, described: Description, facts: TaskFacts, encoding: str) -> StoriesInProse:
    stories = _read_stories(file, encoding)
    answers = {answer for story in stories for *_, answer in story}
    if unmatched := [answer for answer in answers if not can_be_matched(described.grader, [answer])]:
        raise EvalkitError(
            f"In {file.name}, no reply could match {min(unmatched)!r} under the grader `{described.grader}`."
        )
    labels = sorted({label for answer in answers for label in answer.split(",")})
    return StoriesInProse(**_fields(described, facts, stories), stories=stories, labels=labels)


class Labelled(_Generated):
    """As in HELMET, labels become shuffled numbers, and examples come in rounds that hold each label once."""

    has_prose = False
    examples: dict[str, list[str]]  # By their label.
    questions: list[tuple[str, str]]  # Each with its label, in an order that is shuffled once.

    def haystack_count(self) -> int:
        return -(-len(self.questions) // _QUESTIONS_A_HAYSTACK)

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        asked, seed = self.questions[number * _QUESTIONS_A_HAYSTACK :][:_QUESTIONS_A_HAYSTACK], f"{cell.seed} {number}"
        labels, texts = list(self.examples), {text for text, _ in asked}
        numbers = dict(zip(labels, map(str, Random(seed).sample(range(len(labels)), len(labels))), strict=True))
        unasked = {label: [text for text in self.examples[label] if text not in texts] for label in labels}

        def rounds(random: Random) -> Iterator[str]:
            """A label whose examples have run out starts them again."""
            orders = {label: random.sample(own, len(own)) for label, own in unasked.items()}
            for turn in count():
                for label in random.sample(list(orders), len(orders)):
                    text = orders[label][turn % len(orders[label])]
                    yield _fill(self.description.example, {"text": text, "label": numbers[label]})

        def make(pieces: int) -> list[Sample]:
            context = "".join(islice(rounds(Random(f"rounds {seed}")), pieces))
            return [
                self.description.sample({"context": context, "question": q}, [numbers[label]]) for q, label in asked
            ]

        # The numbers are shuffled, so a label without an example could only be guessed.
        return filled(make, cell, f"{self.described.name}, with an example of each label,", len(labels), False)


def _labelled(path: Path, file: Path, described: Description, facts: TaskFacts, encoding: str) -> Labelled:
    def pairs(table: Path) -> Iterator[tuple[str, str]]:
        for number, row in enumerate(rows_of(table, encoding, (described.text, described.label)), 1):
            try:
                text, label = (text_in(row, name).strip() for name in (described.text, described.label))
                if not (text and label):
                    lacking = "label" if text else "text"
                    raise RowError(
                        f"has no {getattr(described, lacking)!r}. Name its column in {path.name}'s `{lacking}`"
                    )
            except RowError as error:
                raise EvalkitError(f"{table.name}, row {number} {error}.") from error
            yield text, label

    examples = defaultdict(list)
    for text, label in pairs(file):
        examples[label].append(text)
    tables = files_named(path, described.questions) if described.questions else [file]
    questions = [pair for table in tables for pair in pairs(table)]
    # A question is never among its own examples. So that each label keeps one, that one is not asked.
    asked = {text for text, _ in questions}
    reserved = {own[0] for own in examples.values() if asked.issuperset(own)}
    questions = [pair for pair in questions if pair[0] not in reserved]
    if len(examples) < 2 or not questions:
        raise EvalkitError(f"{path.name} needs examples of at least two labels, and a question besides.")
    if unknown := {label for _, label in questions} - examples.keys():
        raise EvalkitError(f"{file.name} has no example of the label {min(unknown)!r}, which a question has.")
    Random(0).shuffle(questions)  # Such tables are often sorted by their labels.
    return Labelled(**_fields(described, facts, examples, questions), examples=examples, questions=questions)


def _fields(described: Description, facts: TaskFacts, *content: Any) -> dict[str, Any]:
    sha256 = digest(described.model_dump(include={"template", "opening", "strip", "example", "stop"}), *content)
    return {"described": facts.model_copy(update={"sha256": sha256}), "description": described, "stop": described.stop}
