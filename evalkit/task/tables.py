"""Tables of ready samples, as RULER, kvpress and LongBench keep them, and chats."""

import ast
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
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def rows_of(path: Path, encoding: str, columns: Sequence[str] = HEADER_COLUMNS) -> Iterator[Row]:
    """Each with its columns' names in small letters. Rows without any value are left out."""
    for row in read_rows(path, columns, encoding):
        if any(value not in (None, "") for value in row.values()):
            yield {str(name).strip().lower(): value for name, value in row.items()}


def answers_in(row: Row, columns: Sequence[str] = ANSWER_COLUMNS) -> list[str]:
    value = parsed(next((row[name] for name in columns if row.get(name) not in (None, "")), None))
    # In a CSV file, pandas writes a list in Python's notation, and an array in NumPy's, which has no commas.
    if isinstance(value, str) and re.fullmatch(rf"\[(?:\s*(?:{_QUOTED.pattern})\s*,?)+\s*\]", value.strip()):
        value = [ast.literal_eval(item) for item in _QUOTED.findall(value)]
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(item, str | int | float) and str(item).strip() for item in listed):
        raise RowError(f"has no answer in a column named {' or '.join(map(repr, columns[:3]))}, or an empty one")
    return [tidied(str(item)).strip() for item in listed]


def text_in(row: Row, column: str) -> str:
    if not isinstance(value := row.get(column), str | int | float | None):
        raise RowError(f"has {type(value).__name__} data in {column!r}, not text")
    return "" if value is None else tidied(str(value))


def tasks_of_table(path: Path, name: str, known: dict[str, Any], encoding: str, spool: Spool) -> list[Rows]:
    """One for each value of the column `task` or `dataset`; without one, the table is the task `name`.

    `known` has the `TaskFacts` that do not come from the rows.
    """
    collectors: dict[str, Collector] = {}
    for number, row in enumerate(rows_of(path, encoding), 1):
        try:
            task = (text_in(row, "task") or text_in(row, "dataset")).strip() or name
            sample = _sample(row, task)
            if task not in collectors:
                kind, suite = _kind(row, task, sample)
                scoring = {"family": kind.family, "grader": kind.grader, "max_new_tokens": kind.max_new_tokens}
                facts = TaskFacts(name=task, suite=suite, chat=True, **known, **scoring)
                collectors[task] = Collector(spool, facts, kind.stop)
            if _own_limit(row) not in (None, collectors[task].facts.max_new_tokens):
                raise RowError("has another max_new_tokens than the first row of its task. Give them all one value")
        except RowError as error:
            raise EvalkitError(f"{path.name}, row {number} {error}.") from error
        collectors[task].add(sample)
    if not collectors:
        raise EvalkitError(f"{path.name} has no rows.")
    return [collector.task() for collector in collectors.values()]


def _own_limit(row: Row) -> int | None:
    if not (given := text_in(row, "max_new_tokens").strip()):
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,5}(\.0)?", given):
        raise RowError(f"has {given[:20]!r} for max_new_tokens, which is no number of tokens")
    return int(float(given))


def _kind(row: Row, task: str, sample: Sample) -> tuple[Kind, str | None]:
    """How the task is scored, and the suite that it is from."""
    plain, suite = re.sub(r"[-_]e$", "", task.lower()), None
    if (ruler := RULER_TASK.fullmatch(task.lower())) or "outputs" in row:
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


def _sample(row: Row, task: str) -> Sample:
    if column := next((name for name in (*CHAT_COLUMNS, "prompt") if holds_messages(row.get(name))), None):
        return _chat(row, column)
    context, opening, answers = text_in(row, "context"), text_in(row, "answer_prefix"), answers_in(row)
    question = next(filter(None, (text_in(row, name) for name in ("question", "input", "prompt"))), "")
    if not (context or question).strip():
        raise RowError("has no prompt. Give a `context` and a `question`, an `input`, or `messages`")
    if not context:  # As RULER keeps them: the last line is the question, unless a template follows it.
        earlier, _, last = question.rpartition("\n")
        control = Sample(last, answers, opening) if earlier and last.rstrip().endswith(("?", ".")) else None
        return Sample(question, answers, opening, control=control)
    if "answer_prefix" not in row and "max_new_tokens" not in row:  # kvpress's rows hold their whole prompt.
        wording = _OWN_WORDS.get(
            re.sub(r"[-_]e$", "", task.lower()), "Answer in as few words as you can.\nQuestion: {}"
        )
        question, opening = "\n\n" + wording.replace("{}", question.removesuffix("Answer:").strip()) + "\n", "Answer:"
    return Sample(context + question, answers, opening, context=context)


def _chat(row: Row, column: str) -> Sample:
    """Without a column of answers, the answer is the assistant's last message."""
    chat, has_answers = chat_of(column, tidied, row), any(row.get(name) not in (None, "") for name in ANSWER_COLUMNS)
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
