"""Users' own texts: a text file is one document, and a table has one in each row."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from evalkit.corpus.documents import LARGEST_DOCUMENT, Named, too_large
from evalkit.corpus.folders import CODE_SUFFIXES
from evalkit.corpus.opening import format_suffix, open_text, wrong_encoding
from evalkit.corpus.rows import KNOWN_COLUMNS, columns_named, documents_of, tidied
from evalkit.corpus.tables import TABLE_SUFFIXES, Row, read_rows, table_suffix_of
from evalkit.errors import EvalkitError

_OTHER_PROGRAMS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".xls", ".xlsx", ".ods", ".zip", ".tar")
_NEVER_TABLES = (".md", ".markdown", ".rst", *CODE_SUFFIXES)
_NAME_THE_COLUMN = "Name the column of the text with --field, or add a header if there is none."


def read_file(
    path: Path, field: str | None, encoding: str, tidy_cells: bool = True, tidy_prose: bool = True
) -> Iterator[Named]:
    """The documents in a file. A text file is one document, with an empty name for the caller to fill in.

    Tidying drops a byte-order mark and makes every line end a newline, in a table's cells or in a text file.
    """
    columns, suffix = columns_named(field) if field else KNOWN_COLUMNS, format_suffix(path)
    if suffix in _OTHER_PROGRAMS:
        raise EvalkitError(f"{path.name} is a {suffix} file. Save its text as .txt, .csv or .jsonl first.")
    if suffix not in TABLE_SUFFIXES:
        with open_text(path, encoding, verbatim=not tidy_prose) as file:
            text = file.read(2**12)
            detected = None if suffix in _NEVER_TABLES else table_suffix_of(tidied(text), columns)
            suffix = detected or (".csv" if field else "")
            text += "" if suffix else file.read(LARGEST_DOCUMENT)
        if not suffix:
            if len(text) > LARGEST_DOCUMENT:
                raise too_large(path.name)
            if "\0" in text:
                raise wrong_encoding(path, encoding)
            yield Named("", text.lstrip("\ufeff") if tidy_prose else text)
            return
    yield from documents_of(read_rows(path, columns, encoding, _NAME_THE_COLUMN, suffix), field, path.name, tidy_cells)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="evalkit-")


@cache
def standard_input() -> Path:
    """A copy on disk, because a text is read more than once."""
    path = Path(_scratch().name, "standard input")
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return path


def spool(rows: Iterable[Row]) -> Path:
    """Copy a stream of rows to a file that can be read again. Values that JSON cannot hold become `false`."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", dir=_scratch().name, delete=False) as file:
        file.writelines(json.dumps(row, default=lambda _: False) + "\n" for row in rows)
    return Path(file.name)
