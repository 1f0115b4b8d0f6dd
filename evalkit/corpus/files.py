"""Users' own texts: a text file is one document, and a table has one in each row."""

import glob
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from evalkit.corpus.documents import LARGEST_DOCUMENT, too_large
from evalkit.corpus.opening import format_suffix, open_text, wrong_encoding
from evalkit.corpus.tables import TABLE_SUFFIXES, Row, read_rows, table_suffix_of
from evalkit.errors import EvalkitError

log = logging.getLogger(__name__)

TEXT_FIELDS = ("text", "content", "document", "body", "article", "page")
PROSE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_OTHER_PROGRAMS = (
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".rtf",
    ".epub",
    ".xls",
    ".xlsx",
    ".ods",
    ".zip",
    ".tar",
    ".arrow",
)


def natural_order(path: Path | str) -> list[str]:
    """Sorts `part2` before `part10`."""
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]


def find_files(pattern: str) -> list[Path]:
    """A file, the files that a glob matches, or the texts in a folder. Empty if it names nothing."""
    path = Path(pattern).expanduser()
    if not path.is_dir():
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        return sorted((match for match in matches if not match.is_dir()), key=natural_order)
    visible = [f for f in path.rglob("*") if f.is_file() and not any(p[0] == "." for p in f.relative_to(path).parts)]
    prose, tables = ([f for f in visible if format_suffix(f) in kind] for kind in (PROSE_SUFFIXES, TABLE_SUFFIXES))
    if prose and tables:
        raise EvalkitError(
            f"{pattern} holds both texts ({prose[0].name}) and tables ({tables[0].name}). "
            f"Choose with a glob, as in --data '{path / '**' / ('*' + ''.join(tables[0].suffixes[-2:]))}'."
        )
    if not prose and not tables:
        raise EvalkitError(f"{pattern} holds no text files or tables. For other files give a glob: '{path / '*.py'}'.")
    if skipped := len(visible) - len(prose + tables):
        log.info(
            "%d files in %s are neither text nor tables, and are left out. A glob takes any file.",
            skipped,
            pattern,
        )
    return sorted(prose + tables, key=natural_order)


def read_file(path: Path, field: str | None, encoding: str) -> Iterator[str]:
    columns, suffix = (field,) if field else TEXT_FIELDS, format_suffix(path)
    if suffix in _OTHER_PROGRAMS:
        raise EvalkitError(f"{path.name} is a {suffix} file. Save its text as .txt, .csv or .jsonl first.")
    if suffix not in TABLE_SUFFIXES:
        with open_text(path, encoding) as file:
            text = file.read(2**12)
            suffix = (suffix not in (".md", ".markdown", ".rst") and table_suffix_of(text, columns)) or (
                ".csv" if field else ""
            )
            text += "" if suffix else file.read(LARGEST_DOCUMENT)
        if not suffix:
            if len(text) > LARGEST_DOCUMENT:
                raise too_large(path.name)
            if "\0" in text:
                raise wrong_encoding(path, encoding)
            yield text.lstrip("\ufeff")
            return
    yield from texts_of(read_rows(path, columns, encoding, suffix), field, path.name)


def texts_of(rows: Iterable[Row], field: str | None, place: str) -> Iterator[str]:
    """The text column of each row. Which it is, the first row decides."""
    column = None
    for number, row in enumerate(rows, 1):
        if not row:
            continue
        folded = {str(name).strip().casefold(): value for name, value in row.items()}
        column = column or _text_column(folded, field, place)
        value = row[field] if field in row else folded.get(column, ...)
        if value is not None and not isinstance(value, str):
            fault = f"has no {column!r}" if value is ... else f"has {type(value).__name__} data in {column!r}, not text"
            raise EvalkitError(f"{place}, row {number} {fault}. Mend the row, or name another column with --field.")
        yield re.sub("\r\n?", "\n", (value or "").lstrip("\ufeff"))


def _text_column(row: Row, field: str | None, place: str) -> str:
    if field:
        choices = [name for name in row if name == field.strip().casefold()]
    elif "text" in row:
        choices = ["text"]
    else:
        strings = [name for name, value in row.items() if isinstance(value, str)]
        others_hold_text = any(isinstance(value, list | dict | None) for value in row.values())
        choices = [name for name in row if name in TEXT_FIELDS] or ([] if others_hold_text else strings)
    if len(choices) != 1:
        fault = f"has no column {field!r}" if field else "does not make plain which column is the text"
        raise EvalkitError(f"{place} {fault}. Give --field one of: {', '.join(list(row)[:20])}.")
    return choices[0]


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


def spool(texts: Iterable[str]) -> Path:
    """A JSON Lines copy of texts that can be read only once."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", dir=_scratch().name, delete=False) as file:
        file.writelines(json.dumps(text) + "\n" for text in texts)
    return Path(file.name)
