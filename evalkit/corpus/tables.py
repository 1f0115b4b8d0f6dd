"""Rows from JSON, JSON Lines, CSV, TSV and Parquet files, a few at a time."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalkit.corpus.opening import format_suffix, open_bytes, open_text, wrong_encoding
from evalkit.errors import EvalkitError, first_line

Row = dict[str, Any]
TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_SEPARATORS = "\t;,|"
_HEADER_WITHIN_LINES = 30


def read_rows(
    path: Path, columns: Sequence[str], encoding: str = "utf-8-sig", suffix: str | None = None
) -> Iterator[Row]:
    """`columns` are names of which a CSV file's header has one; whatever stands above the header is skipped."""
    suffix = suffix or format_suffix(path)
    if suffix == ".parquet":
        return parquet_rows(path)
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(path, encoding)
    if suffix == ".json":
        return _json_rows(path, columns, encoding)
    if suffix in (".csv", ".tsv"):
        return _separated_rows(path, columns, encoding)
    raise EvalkitError(f"{path.name} is not a table. Give a {', '.join(TABLE_SUFFIXES)} file.")


def table_suffix_of(start: str, columns: Sequence[str]) -> str | None:
    """The format of a table whose name does not say, by its first line. None for prose."""
    line = start.lstrip("\ufeff \n").partition("\n")[0].rstrip(" ")
    if re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:', start.lstrip("\ufeff \n")):
        return ".json" if line.startswith("[") or not line.endswith("}") else ".jsonl"
    name = r'(?:[\w"][\w "#:.-]{0,39})?'  # Prose puts a space after its commas.
    header = re.fullmatch(rf"{name}(?:[{_SEPARATORS}]{name})+", line) and _separator_of(line, columns)
    return ".csv" if header else None


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with open_bytes(path) as raw:
            file = ParquetFile(raw if path.suffix.lower() == ".parquet" else io.BytesIO(raw.read()))
            for batch in file.iter_batches(batch_size=64):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise EvalkitError(f"{path.name} cannot be read as Parquet: {first_line(error)}.") from error


def _as_row(value: Any, place: str) -> Row:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise EvalkitError(f"{place} holds {type(value).__name__} data. Each row must be an object or a string.")
    return value


def _json_lines(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff").strip():
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    if "\0" in line:
                        raise wrong_encoding(path, encoding) from error
                    raise EvalkitError(
                        f"{path.name}, line {number} is not JSON: {getattr(error, 'msg', 'too deep')}. "
                        "JSON Lines has one whole object on each line."
                    ) from error
                yield _as_row(value, f"{path.name}, line {number}")


def _json_rows(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        start = list(islice((line for line in file if line.strip()), 2))
        # `datasets` and pandas write JSON Lines under this suffix too.
        if len(start) == 2 and all(re.fullmatch(r"\ufeff?\{.*\}\s*", line) for line in start):
            yield from _json_lines(path, encoding)
            return
        content = "".join(start) + file.read()
    try:
        value = json.loads(content.lstrip("\ufeff") or "[]")
    except (ValueError, RecursionError) as error:
        if "\0" in content:
            raise wrong_encoding(path, encoding) from error
        raise EvalkitError(f"{path.name} is not JSON: {first_line(error)}.") from error
    yield from (_as_row(item, path.name) for item in _listed(value, columns))


def _listed(value: Any, wanted: Sequence[str]) -> list[Any]:
    """The rows of a list, of an object of columns, or of an object that wraps one list of objects."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and name.casefold() in map(str.casefold, wanted) for name, item in value.items()):
        return [value]
    lists = [item for item in value.values() if isinstance(item, list) and item]
    wrapped = [item for item in lists if isinstance(item[0], dict)]
    if len(wrapped) == 1:
        return wrapped[0]
    columns = [list(item.values()) if isinstance(item, dict) else item for item in value.values()]
    if columns and all(isinstance(item, list) and len(item) == len(columns[0]) for item in columns):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def _separator_of(line: str, columns: Sequence[str]) -> str | None:
    """The separator under which the line is a header with one of the columns."""
    wanted = {name.casefold() for name in columns}
    splits = {mark: _cells(line, mark) for mark in _SEPARATORS}
    headers = [mark for mark, cells in splits.items() if wanted & {cell.strip(' "').casefold() for cell in cells}]
    best = max(headers, key=lambda mark: len(splits[mark]), default=None)
    # In a file of one column nothing separates, whichever marks its writer thought needed no quotes.
    return "\x1f" if best and len(splits[best]) == 1 else best


def _rival_header(lines: list[str], mark: str) -> str | None:
    """A line above the supposed header that is as wide, and so no title: the header may be a row of data."""
    *above, header = ([cell for cell in _cells(line, mark) if cell] for line in lines)
    rivals = (cells for cells in above if 1 < len(header) <= len(cells) and not any(c[0] == " " for c in cells))
    return next((mark.join(cells)[:120] for cells in rivals), None)


def _cells(line: str, mark: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")[:10_000]], delimiter=mark), [])


def _separated_rows(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        lines = [line.lstrip("\ufeff") for line in islice(file, _HEADER_WITHIN_LINES)]
        if any("\0" in line for line in lines):
            raise wrong_encoding(path, encoding)
        marks = [_separator_of(line.rstrip("\n"), columns) for line in lines]
        top = next((number for number, mark in enumerate(marks) if mark), None)
        if top is None:
            first = next((line.strip()[:120] for line in lines if line.strip()), "")
            raise EvalkitError(
                f"{path.name} has no header with a column named {columns[0]!r}: it begins {first!r}. "
                "Name the column of the text with --field, or add a header if there is none."
            )
        mark = marks[top] or ""
        if len(columns) > 1 and (rival := _rival_header(lines[: top + 1], mark)):
            raise EvalkitError(
                f"{path.name} has no plain header: it may be {rival!r}, or line {top + 1}. "
                "Name the column with --field."
            )
        # Spaces after separators are padding only if the header has them too.
        padded = mark + " " in lines[top]
        reader = csv.reader(chain(lines[top:], file), delimiter=mark, strict=True, skipinitialspace=padded)
        header: list[str] = []
        while (cells := _next_cells(reader, path, top)) is not None:
            trimmed = [cell.strip().lstrip("\ufeff") for cell in cells]
            if not header:
                header = trimmed
                if len(named := [name.casefold() for name in header if name]) > len(set(named)):
                    raise EvalkitError(f"{path.name} has two columns of the same name. Rename one.")
            elif any(trimmed) and trimmed != header:
                if any(header[len(cells) :]) or any(trimmed[len(header) :]):
                    raise EvalkitError(
                        f"{path.name}, line {top + reader.line_num} has {len(cells)} cells, but the header has "
                        f"{len(header)}. Put quotes round text that holds the separator, or remove the line."
                    )
                yield {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _next_cells(reader: Any, path: Path, lines_above: int) -> list[str] | None:
    limit = csv.field_size_limit(2**31 - 1)  # A global, whose default is shorter than a chapter.
    try:
        return next(reader, None)
    except csv.Error as error:
        raise EvalkitError(
            f"{path.name}, line {lines_above + reader.line_num}: {error}. A cell that holds a quotation mark "
            "must be in quotes, with the mark doubled."
        ) from error
    finally:
        csv.field_size_limit(limit)
