"""Tables of ready samples, as RULER, kvpress and LongBench keep them, and chats."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.corpus.messages import Row, RowError, chat_of, holds_messages, parsed
from evalkit.corpus.rows import CHAT_COLUMNS, tidied
from evalkit.corpus.tables import read_rows
from evalkit.errors import EvalkitError
from evalkit.records.schema import RULER, TaskFacts
from evalkit.task.interface import Sample
from evalkit.task.ready import Collector, Rows
from evalkit.task.shelf import Spool

ANSWER_COLUMNS = ("answers", "answer", "outputs", "target")
HEADER_COLUMNS = (*ANSWER_COLUMNS, "needle", "input", "question", "context", *CHAT_COLUMNS)
DEFAULT_TOKENS = 64


class Kind(NamedTuple):
    """How a published task is scored."""

    family: str
    grader: str
    max_new_tokens: int
    stop: tuple[str, ...] = ()


RULER_KINDS = {
    "niah": Kind("retrieval", "all", 128),
    "vt": Kind("tracing", "all", 30),
    "cwe": Kind("aggregation", "all", 120),
    "fwe": Kind("aggregation", "all", 50),
    "qa": Kind("questions", "any", 32),
}
RULER_TASK = re.compile(rf"({'|'.join(RULER_KINDS)})(_single|_multi(key|value|query))?(_[0-9]+)?")
_LONGBENCH_KINDS = {
    **dict.fromkeys(("narrativeqa", "qasper"), Kind("questions", "f1", 128)),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), Kind("questions", "f1", 32)),
    **dict.fromkeys(("passage_retrieval_en", "passage_retrieval_zh"), Kind("retrieval", "number", 32)),
    "multifieldqa_en": Kind("questions", "f1", 64),
    "triviaqa": Kind("learning", "f1", 32, ("\n",)),
    "passage_count": Kind("aggregation", "number", 32),
}
_LONGBENCH_OTHERS = [
    "multifieldqa_zh",
    "dureader",
    "gov_report",
    "qmsum",
    "multi_news",
    "vcsum",
    "samsum",
    "trec",
    "lsht",
    "lcc",
    "repobench-p",
]
# LongBench's rows hold no prompt, and its questions make sense only with one.
_OWN_WORDS = {
    "passage_count": "How many different paragraphs are there, if each repeated one counts once? Give the number.",
    "passage_retrieval_en": "Which paragraph does this sum up? Give its number.\n{}",
    "passage_retrieval_zh": "Which paragraph does this sum up? Give its number.\n{}",
    "triviaqa": "{}",
}
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9]+(?:\.[0-9]+)?""")
# Spaces are never given back (`*+`). Otherwise each item would double the time that it takes to reject a cell.
_LIST = rf"\[(?:\s*+(?:{_ITEM.pattern})(?=[\s,\]])\s*+,?)+\s*\]"
_CHOICES = re.compile(r"(choices?|options?|endings)(_?[a-j0-9])?")
_LONGEST_LABEL = 40  # An unread cell of up to so many characters is taken for an id or a tag.
_DESCRIBE = "or describe the prompt in a .toml"
_GIVE_A_HEADER = "Make its first line a header with the columns that the task reads."
# Columns that change how a task is asked, each with other names that people give it, in letters alone.
_OTHER_NAMES = {"max_new_tokens": "max(imum)?(new|gen|output|completion)?tok(en)?s?", "answer_prefix": "answerprefix"}


def rows_of(path: Path, encoding: str, columns: Sequence[str] = HEADER_COLUMNS) -> Iterator[Row]:
    """Each with its columns' names in small letters. Rows without any value are left out."""
    for row in read_rows(path, columns, encoding, _GIVE_A_HEADER):
        if any(value not in (None, "") for value in row.values()):
            yield {str(name).strip().lower(): value for name, value in row.items()}


def answers_in(row: Row, columns: Sequence[str] = ANSWER_COLUMNS) -> list[str]:
    value = parsed(next((row[name] for name in columns if row.get(name) not in (None, "")), None))
    # In a CSV file, pandas writes a list in Python's notation, and an array in NumPy's, which has no commas.
    if isinstance(value, str) and re.fullmatch(_LIST, value.strip()):
        try:
            value = [ast.literal_eval(item) if item[0] in "'\"" else item for item in _ITEM.findall(value)]
        except (SyntaxError, ValueError) as error:
            raise RowError("has a list of answers with a stray backslash. Write each backslash twice") from error
    listed = value if isinstance(value, list) else [value]
    is_plain = (isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item)) for item in listed)
    if not (listed and all(is_plain) and all(tidied(str(item)).strip() for item in listed)):
        raise RowError(f"has no answer in a column named {' or '.join(map(repr, columns[:3]))}, or an empty one")
    return [_whole(str(item)).strip() for item in listed]


def text_in(row: Row, column: str) -> str:
    if not isinstance(value := row.get(column), str | int | float | None):
        raise RowError(f"has {type(value).__name__} data in {column!r}, not text")
    return "" if value is None or value != value else _whole(str(value))  # pandas writes a gap as NaN.


def require_whole_characters(*texts: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    if any(re.search("[\ud800-\udfff]", text) for text in texts):
        raise RowError("has half of a character, as when a text is cut inside an emoji")


def _whole(text: str) -> str:
    require_whole_characters(text)
    return tidied(text)


def tasks_of_table(path: Path, name: str, known: dict[str, Any], encoding: str, spool: Spool) -> list[Rows]:
    """A task for each value of the column `task` or `dataset`. Without such a column, the table is the task `name`.

    `known` has the `TaskFacts` that do not come from the rows.
    """
    collectors: dict[str, Collector] = {}
    first_columns: dict[str, list[str]] = {}
    for number, given in enumerate(rows_of(path, encoding), 1):
        try:
            row = _with_known_names(given)
            task = _own_name(row) or name
            sample, columns = _sample(row, task)
            kind, suite = _kind(row, task, sample)
            if task not in collectors:
                scoring = {"family": kind.family, "grader": kind.grader, "max_new_tokens": kind.max_new_tokens}
                facts = TaskFacts(name=task, suite=suite, chat=True, **known, **scoring)
                collectors[task], first_columns[task] = Collector(spool, facts, kind.stop), columns
            collector = collectors[task]
            if len(columns) != len(first := first_columns[task]):
                raise RowError(
                    f"has {_listed(columns)}, but its task's first row has {_listed(first)}. Fill them alike"
                )
            if _own_limit(row) not in (None, collector.facts.max_new_tokens):
                raise RowError("has another max_new_tokens than the first row of its task. Give them all one value")
            if collector.facts.grader == "choice" and kind.grader != "choice":
                # Not all answers are letters after all, so the earlier rows' letters were no choices either.
                collector.facts = collector.facts.model_copy(update={"grader": kind.grader})
            collector.add(sample)
        except RowError as error:
            raise EvalkitError(f"{path.name}, row {number} {error}.") from error
    if not collectors:
        raise EvalkitError(f"{path.name} has no rows.")
    return [collector.task() for collector in collectors.values()]


def _with_known_names(row: Row) -> Row:
    """`Max New Tokens` is `max_new_tokens`. A column that only resembles a setting is refused, not left unread."""
    named: Row = {}
    for name, value in row.items():
        letters = re.sub(r"[\W_]", "", name)
        if (known := "max_new_tokens" if letters == "maxnewtokens" else name) in named:
            raise RowError(f"has two columns for {known}. Remove one")
        named[known] = value
        for setting, others in _OTHER_NAMES.items():
            if known != setting and setting not in row and re.fullmatch(others, letters):
                raise RowError(f"has a column {name!r}, which would be ignored. Name it `{setting}`, or remove it")
    return named


def _listed(columns: list[str]) -> str:
    return "only " * (len(columns) == 1) + " and ".join(map(repr, columns))


def _own_name(row: Row) -> str:
    """It is published in records and tables, so it must not be an instruction or a sentence."""
    column = "task" if text_in(row, "task").strip() else "dataset"
    if (name := text_in(row, column).strip()) and (len(name) > 64 or len(name.split()) > 3):
        raise RowError(f"has a sentence in {column!r}, where a task's name belongs. Rename the column, {_DESCRIBE}")
    return name


def _own_limit(row: Row) -> int | None:
    if not (given := text_in(row, "max_new_tokens").strip()):
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,5}(\.0)?", given):
        raise RowError(f"has {given[:20]!r} for max_new_tokens, which is no number of tokens")
    return int(float(given))


def _kind(row: Row, task: str, sample: Sample) -> tuple[Kind, str | None]:
    """How the task is scored, and the suite that it is from."""
    # A user's own file may well be named `qa`, so a name alone does not make it a suite's.
    plain, suite = re.sub(r"[-_]e$", "", task.lower()) if _own_name(row) or "answers" in row else "", None
    ruler = RULER_TASK.fullmatch(task.lower())
    if "outputs" in row or (ruler and task.lower() != "qa" and (_own_name(row) or "answer_prefix" in row)):
        words = [ruler[1]] if ruler else re.split(r"[^a-z]+", task.lower())
        kind, suite = next((RULER_KINDS[word] for word in RULER_KINDS if word in words), RULER_KINDS["niah"]), RULER
    elif plain in _LONGBENCH_KINDS:
        kind, suite = _LONGBENCH_KINDS[plain], "LongBench"
    elif plain in _LONGBENCH_OTHERS:
        raise RowError(
            f"is of LongBench's {plain}, whose metric evalkit lacks. Leave that task out, or name a grader in a .toml"
        )
    elif "random_string_to_prepend" in row:
        raise RowError("is of MRCR, whose check of a prefix evalkit lacks. Give a class of your own with that grader")
    else:
        is_choice = all(re.fullmatch("[A-J]", answer) for answer in sample.references)
        kind = Kind("other", "choice" if is_choice else "f1" if "answers" in row else "words", DEFAULT_TOKENS)
    return kind._replace(max_new_tokens=_own_limit(row) or kind.max_new_tokens), suite


def _sample(row: Row, task: str) -> tuple[Sample, list[str]]:
    """Also gives the columns that its prompt is made of."""
    if column := next((name for name in (*CHAT_COLUMNS, "prompt") if holds_messages(row.get(name))), None):
        sample, columns = _chat(row, column), [column]
    else:
        filled = [name for name in ("context", "input", "prompt", "question") if text_in(row, name).strip()]
        if not filled:
            raise RowError("has no prompt. Give a `context` and a `question`, an `input`, or `messages`")
        columns = list(dict.fromkeys([filled[0], filled[-1]]))
        sample = _from_texts(row, task, columns)
    # A prompt that lacks its document or its choices would still get a score.
    length = max(_LONGEST_LABEL, sum(len(str(row[name])) for name in columns))
    for name in sorted(row.keys() - {*columns, *ANSWER_COLUMNS, "answer_prefix", "all_classes"}):
        is_prompts = name in ("context", "question") or _CHOICES.fullmatch(name)
        if row[name] not in (None, "", []) and (is_prompts or len(str(row[name])) > length):
            raise RowError(f"has a column {name!r}, which its prompt would lack. Remove that, {_DESCRIBE}")
    return sample, columns


def _from_texts(row: Row, task: str, columns: list[str]) -> Sample:
    opening, answers, texts = text_in(row, "answer_prefix"), answers_in(row), [text_in(row, name) for name in columns]
    context, question = texts if len(texts) == 2 else (texts[0], "") if columns == ["context"] else ("", texts[0])
    if not context:  # As RULER keeps them: the last line is the question, unless a template follows it.
        earlier, _, last = question.rpartition("\n")
        control = Sample(last, answers, opening) if earlier and last.rstrip().endswith(("?", ".")) else None
        return Sample(question, answers, opening, control=control)
    if "answer_prefix" not in row:  # kvpress's rows hold their whole prompt.
        wording = _OWN_WORDS.get(
            re.sub(r"[-_]e$", "", task.lower()), "Answer in as few words as you can.\nQuestion: {}"
        )
        if not question and "{}" in wording and task.lower().removesuffix("_e") not in _LONGBENCH_OTHERS:
            raise RowError(f"has a `context`, but no `question` or `input`. Give it one, {_DESCRIBE}")
        question, opening = "\n\n" + wording.replace("{}", question.removesuffix("Answer:").strip()) + "\n", "Answer:"
    return Sample(context + question, answers, opening, context=context)


def _chat(row: Row, column: str) -> Sample:
    """Without a column of answers, the answer is the assistant's last message."""
    chat, has_answers = chat_of(column, _whole, row), any(row.get(name) not in (None, "") for name in ANSWER_COLUMNS)
    messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in chat.messages]
    last = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
    if chat.tools:
        raise RowError("has tools, which a task's prompt cannot hold")
    if not messages or messages[-1]["role"] != "user":
        raise RowError("has a chat whose last turn before the answer is not the user's")
    answers, opening = answers_in(row if has_answers else {"answer": [last]}), text_in(row, "answer_prefix")
    alone = [*(turn for turn in messages[:1] if turn["role"] == "system"), messages[-1]]
    control = Sample(alone, answers, opening) if len(alone) < len(messages) else None
    return Sample(messages, answers, opening, control=control)
