"""Which columns of a table hold its documents, and each row as one: a text, a chat or ready token ids."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from evalkit.corpus.documents import Document, MaskedIds, Named
from evalkit.corpus.messages import Row, RowError, Tidy, cell, chat_of, holds_messages, pair_of, parsed, text_of
from evalkit.errors import EvalkitError

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)  # A table is read several times in one run.

TEXT_COLUMNS = ("text", "content", "document", "body", "article", "page")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
# A table's header has one of these, unless --field names another.
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, "input_ids", "prompt", "instruction")
_NAME_COLUMNS = ("id", "doc_id", "prompt_id", "conversation_id", "name", "title", "short_book_title", "path", "url")
_LONGEST_NAME = 80


def tidied(text: str) -> str:
    """Without a byte-order mark, and with newlines for line ends."""
    return re.sub("\r\n?", "\n", text.lstrip("\ufeff"))


def documents_of(rows: Iterable[Row], field: str | None, place: str, tidy: bool = True) -> Iterator[Named]:
    """Each row's document, named by its id or else its number. The first row decides which columns are read."""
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
        except RowError as error:
            raise EvalkitError(
                f"{place}, row {number} {error}. Mend the row, or name another column with --field."
            ) from None
        ids = (folded.get(column) for column in _NAME_COLUMNS)
        name = next((id for id in ids if isinstance(id, str | int) and id != ""), f"row {number}")
        yield Named(str(name)[:_LONGEST_NAME], document)


def columns_named(field: str) -> tuple[str, ...]:
    """`--field` is one column's name, or those of a prompt and a completion with a comma between."""
    prompt, comma, _ = field.partition(",")
    return (field, prompt.strip()) if comma else (field,)


def _reader(row: Row, field: str | None, place: str, tidy: Tidy) -> Callable[[Row], Document]:
    if field:
        column = field.strip().casefold()
        columns = [column] if column in row else [name.strip() for name in column.split(",", 1)]
        if not row.keys() >= set(columns):
            raise EvalkitError(f"{place} has no column {field!r}. Give --field one of: {', '.join(list(row)[:20])}.")
        return _reader_of(columns, row, tidy)
    texts = ["text"] if "text" in row else [name for name in row if name in TEXT_COLUMNS]
    chats = [[name] for name in CHAT_COLUMNS if holds_messages(row.get(name))]
    structured = [*chats, *(list(columns) for columns in (*_PAIRS, ["input_ids"]) if row.keys() >= set(columns))]
    if len(texts) == 1:
        if structured:
            better = ",".join(structured[0])
            _warn_once(f"{place} is scored as plain text, by its column {texts[0]!r}. It also has --field {better}.")
        return partial(text_of, texts[0], tidy)
    if structured:
        return _reader_of(structured[0], row, tidy)
    strings = [name for name, value in row.items() if isinstance(value, str)]
    if len(strings) == 1 and not texts and not any(isinstance(value, list | dict | None) for value in row.values()):
        return _reader_of(strings, row, tidy)
    usable = [name for name, value in row.items() if isinstance(value, str | None) or _is_list_of(value, int, dict)]
    remedy = f"Give --field one of: {', '.join(usable[:20])}." if usable else "None holds text, messages or token ids."
    raise EvalkitError(f"{place} does not make plain which column is the text. {remedy}")


def _reader_of(columns: list[str], first: Row, tidy: Tidy) -> Callable[[Row], Document]:
    if len(columns) == 2:
        return partial(pair_of, columns[0], columns[1], tidy)
    column, value = columns[0], first[columns[0]]
    if column == "input_ids" or _is_list_of(value, int):
        return partial(_ids, column)
    is_chat = holds_messages(value) or (column in CHAT_COLUMNS and not value)
    return partial(chat_of if is_chat else text_of, column, tidy)


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) in kinds


def _ids(column: str, row: Row) -> Document:
    """Padding is dropped, and where the row says which tokens are trained on, only those are scored."""
    columns = {
        name: parsed(cell(row, name)) or []
        for name in (column, "attention_mask", "labels", "completion_mask", "assistant_masks", "loss_mask")
        if name == column or isinstance(parsed(row.get(name)), list)
    }
    if not all(isinstance(values, list) and set(map(type, values)) <= {int, bool} for values in columns.values()):
        raise RowError(f"has something other than whole numbers in {' or '.join(map(repr, columns))}")
    if not all(0 <= id < 2**31 for id in columns[column]):
        raise RowError("holds a number that is no token id")
    if len({len(values) for values in columns.values()}) > 1:
        raise RowError(f"has lists of different lengths in {' and '.join(map(repr, columns))}")
    ids = np.array(columns.pop(column), np.int32)
    attended = np.array(columns.pop("attention_mask", [1] * len(ids)), bool)
    masks = [[label >= 0 for label in values] if name == "labels" else values for name, values in columns.items()]
    return MaskedIds(ids[attended], np.logical_and.reduce(np.array(masks, bool))[attended]) if masks else ids[attended]
