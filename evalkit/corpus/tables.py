"""Rows from JSON, JSON Lines, CSV, TSV and Parquet files, a few at a time."""

import csv
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy import pyarrow.ipc
lazy from pyarrow.parquet import ParquetFile

from evalkit.corpus.json_files import json_lines, json_values
from evalkit.corpus.messages import Row
from evalkit.corpus.opening import format_suffix, open_bytes, open_text, wrong_encoding
from evalkit.errors import EvalkitError, first_line
from evalkit.units import MIB

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_SEPARATORS = "\t;,|"
_HEADER_WITHIN_LINES = 30


def read_rows(
    path: Path, columns: Sequence[str], encoding: str, remedy: str, suffix: str | None = None
) -> Iterator[Row]:
    """A CSV file's header is the first line that names one of `columns`. Lines above it are skipped.

    `remedy` is what a user can do if no line is plainly the header.
    """
    suffix = suffix or format_suffix(path)
    if suffix == ".parquet":
        return parquet_rows(path)
    if suffix == ".arrow":
        return _arrow_rows(path)
    if suffix in (".jsonl", ".ndjson"):
        return starmap(_as_row, json_lines(path, encoding))
    if suffix == ".json":
        return starmap(_as_row, json_values(path, columns, encoding))
    if suffix in (".csv", ".tsv"):
        return _separated_rows(path, columns, encoding, remedy)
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
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(open_bytes(path))
            if path.suffix.lower() != ".parquet":  # Parquet is read from its end, which a compressed stream hides.
                shutil.copyfileobj(raw, raw := stack.enter_context(tempfile.TemporaryFile()))
            file = ParquetFile(raw, buffer_size=MIB, pre_buffer=False)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = max(1, min(256, MIB * group.num_rows // max(1, group.total_byte_size)))
                for batch in file.iter_batches(rows, [number], use_threads=False):
                    yield from map(without_absent_fields, batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise EvalkitError(f"{path.name} cannot be read as Parquet: {first_line(error)}.") from error
    finally:
        pyarrow.default_memory_pool().release_unused()


def _arrow_rows(path: Path) -> Iterator[Row]:
    """`datasets` writes Arrow's stream format, and pandas its file format, which is the stream after 8 bytes."""
    try:
        with open_bytes(path) as file:
            if file.read(8) != b"ARROW1\0\0":
                file.seek(0)
            for batch in pyarrow.ipc.open_stream(file):
                for start in range(0, len(batch), 16):
                    yield from map(without_absent_fields, batch.slice(start, 16).to_pylist())
    except pyarrow.ArrowException as error:
        raise EvalkitError(f"{path.name} cannot be read as Arrow: {first_line(error)}.") from error


def without_absent_fields(row: Row) -> Row:
    """Drop the nulls that Arrow adds for fields that only other rows have, or a tool call would gain arguments."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pruned(item) for name, item in value.items() if item is not None}
        return list(map(pruned, value)) if isinstance(value, list) and value and isinstance(value[0], dict) else value

    return {name: pruned(value) for name, value in row.items()}


def _as_row(value: Any, place: str) -> Row:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    if not isinstance(value, dict):
        raise EvalkitError(f"{place} holds {type(value).__name__} data. Each row must be an object or a string.")
    return value


def _separator_of(line: str, columns: Sequence[str]) -> str | None:
    """The separator under which the line is a header with one of the columns."""
    wanted = {name.casefold() for name in columns}
    splits = {mark: _cells(line, mark) for mark in _SEPARATORS}
    headers = [mark for mark, cells in splits.items() if wanted & {cell.strip(' "').casefold() for cell in cells}]
    best = max(headers, key=lambda mark: len(splits[mark]), default=None)
    # A file of one column may leave its commas unquoted, so it gets a separator that text does not contain.
    return "\x1f" if best and len(splits[best]) == 1 else best


def _rival_header(lines: list[str], separator: str) -> str | None:
    """An earlier line with as many cells as the last, or more. It may be the real header, and the last one data."""
    above, header = lines[:-1], [cell for cell in _cells(lines[-1], separator) if cell]
    for line in above:
        # A row of one cell may stand below a header of any separator.
        for candidate in separator if len(header) > 1 else _SEPARATORS:
            cells = [cell for cell in _cells(line, candidate) if cell]
            if max(2, len(header)) <= len(cells) and not any(cell[0] == " " for cell in cells):
                return candidate.join(cells)[:120]
    return None


def _inside_quotes(lines: list[str]) -> set[int]:
    """The indices of the lines that continue a quoted cell. They are that cell's text, and never a header."""
    inside: set[int] = set()
    for separator in _SEPARATORS:
        # Only quotes and separators matter here. The rest shrinks to "x", to stay under csv's limit for a cell.
        reader = csv.reader((re.sub(rf'[^"{separator}\n]+', "x", line)[:4000] for line in lines), delimiter=separator)
        inside |= set(range(1, len(lines))) - {reader.line_num for _ in reader}
    return inside


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")[:10_000]], delimiter=separator), [])


def _separated_rows(path: Path, columns: Sequence[str], encoding: str, remedy: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        lines = [line.lstrip("\ufeff") for line in islice(file, _HEADER_WITHIN_LINES)]
        if any("\0" in line for line in lines):
            raise wrong_encoding(path, encoding)
        quoted = _inside_quotes(lines)
        marks = [None if at in quoted else _separator_of(line.rstrip("\n"), columns) for at, line in enumerate(lines)]
        header_at = next((number for number, mark in enumerate(marks) if mark), None)
        if header_at is None:
            first = next((line.strip()[:120] for line in lines if line.strip()), "")
            raise EvalkitError(
                f"{path.name} has no header with a column named {columns[0]!r}: it begins {first!r}. {remedy}"
            )
        mark = marks[header_at] or ""
        if len(columns) > 1 and (rival := _rival_header(lines[: header_at + 1], mark)):
            raise EvalkitError(
                f"{path.name} has no plain header: it may be {rival!r}, or line {header_at + 1}. {remedy}"
            )
        # Spaces after separators are padding only if the header has them too.
        padded = mark + " " in lines[header_at]
        reader = csv.reader(chain(lines[header_at:], file), delimiter=mark, strict=True, skipinitialspace=padded)
        header: list[str] = []
        while (cells := _next_cells(reader, path, header_at)) is not None:
            trimmed = [cell.strip().lstrip("\ufeff") for cell in cells]
            if not header:
                header = trimmed
                if len(named := [name.casefold() for name in header if name]) > len(set(named)):
                    raise EvalkitError(f"{path.name} has two columns of the same name. Rename one.")
            elif any(trimmed) and trimmed != header:
                if any(header[len(cells) :]) or any(trimmed[len(header) :]):
                    raise EvalkitError(
                        f"{path.name}, line {header_at + reader.line_num} has {len(cells)} cells, but the header has "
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
