"""Users' own texts: a text file is one document, and JSON Lines has one a line."""

import json
from collections.abc import Iterator
from pathlib import Path

from evalkit.errors import EvalkitError

_TABLES = {".csv", ".tsv", ".json", ".parquet", ".arrow", ".xlsx"}


def read_file(path: Path) -> Iterator[str]:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        raise EvalkitError(
            f"{path.name} is a table. Save its texts as JSON Lines (.jsonl) with a text field."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".jsonl", ".ndjson"):
                for number, line in enumerate(file, 1):
                    if line.strip():
                        yield _text_field(line, f"{path.name}, line {number}")
            else:
                yield file.read()
    except UnicodeDecodeError as error:
        raise EvalkitError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from error


def _text_field(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise EvalkitError(f"{place} is not JSON. JSON Lines has one object a line.") from error
    if not isinstance(row, dict) or not isinstance(row.get("text"), str):
        raise EvalkitError(f'{place} has no "text" field that holds a string.')
    return row["text"].replace("\r\n", "\n")
