"""Which columns of a table hold its documents, and each row as one: a text, a chat or ready token ids."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from evalkit.corpus.documents import Chat, Document, MaskedIds, Message, Named
from evalkit.errors import EvalkitError

log = logging.getLogger(__name__)

Row = dict[str, Any]
TEXT_COLUMNS = ("text", "content", "document", "body", "article", "page")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
# A table's header has one of these, unless --field names another.
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, "input_ids", "prompt", "instruction")
_NAME_COLUMNS = ("id", "doc_id", "prompt_id", "conversation_id", "name", "title", "short_book_title", "path", "url")
_LONGEST_NAME = 80
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class _RowError(Exception):
    """What is wrong with a row, to follow its number in a message."""


def tidied(text: str) -> str:
    """Without a byte-order mark, and with newlines for line ends."""
    return re.sub("\r\n?", "\n", text.lstrip("\ufeff"))


def documents_of(rows: Iterable[Row], field: str | None, place: str, tidy: bool = True) -> Iterator[Named]:
    """Each row's document, named by its id or else its number. Which columns make it, the first row decides."""
    read = None
    for number, row in enumerate(rows, 1):
        if not row:
            continue
        folded = {str(name).strip().casefold(): value for name, value in row.items()}
        if field in row:  # Columns may differ in letter case alone.
            folded[field.strip().casefold()] = row[field]
        read = read or _reader(folded, field, place, tidied if tidy else str)
        try:
            document = read(folded)
        except _RowError as fault:
            raise EvalkitError(
                f"{place}, row {number} {fault}. Mend the row, or name another column with --field."
            ) from None
        ids = (folded.get(column) for column in _NAME_COLUMNS)
        name = next((id for id in ids if isinstance(id, str | int) and id != ""), f"row {number}")
        yield Named(str(name)[:_LONGEST_NAME], document)


def _reader(row: Row, field: str | None, place: str, tidy: Callable[[str], str]) -> Callable[[Row], Document]:
    if field:
        if (column := field.strip().casefold()) not in row:
            raise EvalkitError(f"{place} has no column {field!r}. Give --field one of: {', '.join(list(row)[:20])}.")
        return _reader_of_column(column, row[column], tidy)
    texts = ["text"] if "text" in row else [name for name in row if name in TEXT_COLUMNS]
    chats = [name for name in CHAT_COLUMNS if isinstance(_parsed(row.get(name)), list)]
    if len(texts) == 1:
        if chats:
            _note(
                f"{place} is scored as plain text, by its column {texts[0]!r}. For its chats, give --field {chats[0]}."
            )
        return partial(_text, texts[0], tidy)
    if chats:
        return partial(_chat, chats[0], tidy)
    if pair := next((pair for pair in _PAIRS if set(pair) <= row.keys()), None):
        return partial(_pair, *pair, tidy)
    if "input_ids" in row:
        return partial(_ids, "input_ids")
    strings = [name for name, value in row.items() if isinstance(value, str)]
    if len(strings) == 1 and not texts and not any(isinstance(value, list | dict | None) for value in row.values()):
        return partial(_text, strings[0], tidy)
    usable = [name for name, value in row.items() if isinstance(value, str | None) or _is_list_of(value, int, dict)]
    remedy = f"Give --field one of: {', '.join(usable[:20])}." if usable else "None holds text, messages or token ids."
    raise EvalkitError(f"{place} does not make plain which column is the text. {remedy}")


def _reader_of_column(column: str, value: Any, tidy: Callable[[str], str]) -> Callable[[Row], Document]:
    value = _parsed(value) if column in (*CHAT_COLUMNS, "input_ids") else value
    if _is_list_of(value, int):
        return partial(_ids, column)
    return partial(_chat if isinstance(value, list) else _text, column, tidy)


@cache
def _note(text: str) -> None:
    """Once, though a table is read several times."""
    log.warning(text)


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) in kinds


def _parsed(value: Any) -> Any:
    """A CSV file can hold a list only as JSON in a cell."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    except (ValueError, RecursionError):
        return value


def _cell(row: Row, column: str) -> Any:
    if column not in row:
        raise _RowError(f"has no {column!r}")
    return row[column]


def _text(column: str, tidy: Callable[[str], str], row: Row) -> str:
    if not isinstance(value := _cell(row, column), str | None):
        raise _RowError(f"has {type(value).__name__} data in {column!r}, not text")
    return tidy(value or "")


def _chat(column: str, tidy: Callable[[str], str], row: Row) -> Chat:
    return _with_extras(_messages(row, column, tidy), row, tidy)


def _pair(prompt: str, completion: str, tidy: Callable[[str], str], row: Row) -> Chat:
    """Each of the two is a text or a list of messages. Only the completion is scored."""
    asked, answered = (
        _messages(row, column, tidy)
        if isinstance(_cell(row, column), list)
        else [{"role": role, "content": _text(column, tidy, row)}]
        for column, role in ((prompt, "user"), (completion, "assistant"))
    )
    is_text = not isinstance(row[prompt], list) and not isinstance(row[completion], list)
    if prompt == "instruction" and is_text:  # Alpaca's and Dolly's rows give what it is about in a third column.
        about = (_text(column, tidy, row) for column in ("input", "context") if row.get(column))
        asked[0]["content"] = "\n\n".join([asked[0]["content"], *about])
    unscored = [message | {"weight": 0} if message["role"] == "assistant" else message for message in asked]
    return replace(_with_extras(unscored + answered, row, tidy), is_text_pair=is_text)


def _with_extras(messages: list[Message], row: Row, tidy: Callable[[str], str]) -> Chat:
    if messages and messages[0]["role"] != "system" and isinstance(system := row.get("system"), str) and system:
        messages = [{"role": "system", "content": tidy(system)}, *messages]
    tools = _parsed(row.get("tools"))
    return Chat(messages, tools if _is_list_of(tools, dict) else None)


def _messages(row: Row, column: str, tidy: Callable[[str], str]) -> list[Message]:
    given = _parsed(_cell(row, column)) or []
    if not isinstance(given, list) or not all(isinstance(one, dict) for one in given):
        raise _RowError(f"has no list of messages in {column!r}")
    return [
        _message({name.casefold(): value for name, value in one.items() if value is not None}, tidy) for one in given
    ]


def _message(given: dict[str, Any], tidy: Callable[[str], str]) -> Message:
    """In OpenAI's form, which templates take. ShareGPT's has `from` and `value`."""
    role, content = str(given.pop("role", None) or given.pop("from", "")), given.pop("content", given.pop("value", ""))
    role = _ROLES.get(role.strip().casefold(), role.strip().casefold())
    if role not in _KNOWN_ROLES:  # A template would drop the turn, or it would go unscored.
        raise _RowError(f"has a message whose role is {role[:40]!r}, and not user, assistant, system or tool")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise _RowError("has a message with more than text in it, such as a picture")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise _RowError(f"has a message with {type(content).__name__} data for its text")
    return {"role": role, "content": tidy(content), **given}


def _ids(column: str, row: Row) -> Document:
    """Padding is dropped, and where the row says which tokens are trained on, only those are scored."""
    columns = {
        name: _parsed(_cell(row, name)) or []
        for name in (column, "attention_mask", "labels", "completion_mask", "assistant_masks")
        if name == column or isinstance(_parsed(row.get(name)), list)
    }
    if not all(isinstance(its, list) and all(type(one) in (int, bool) for one in its) for its in columns.values()):
        raise _RowError(f"has something other than whole numbers in {' or '.join(map(repr, columns))}")
    if not all(0 <= id < 2**31 for id in columns[column]):
        raise _RowError("holds a number that is no token id")
    if len({len(its) for its in columns.values()}) > 1:
        raise _RowError(f"has lists of different lengths in {' and '.join(map(repr, columns))}")
    ids = np.array(columns.pop(column), np.int32)
    real = np.array(columns.pop("attention_mask", [1] * len(ids)), bool)
    masks = [[one >= 0 for one in its] if name == "labels" else its for name, its in columns.items()]
    return MaskedIds(ids[real], np.logical_and.reduce(np.array(masks, bool))[real]) if masks else ids[real]
