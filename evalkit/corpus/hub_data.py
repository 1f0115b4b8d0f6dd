"""Texts on the Hugging Face Hub: PG-19 by its files, and any other data set through `datasets`."""

from collections.abc import Collection, Iterator
from typing import Any

lazy from datasets import load_dataset

from evalkit import hub
from evalkit.corpus.documents import Named
from evalkit.corpus.messages import Row
from evalkit.corpus.rows import documents_of
from evalkit.corpus.tables import parquet_rows, without_absent_fields
from evalkit.errors import EvalkitError, first_line

PG19_REPO = "emozilla/pg19"
PG19_REVISION = "c021754c8e01c5b1cc83a1f549c1f97fbbb756b8"
PG19_FILES = {
    "validation": "data/validation-00000-of-00001-0f92e2337f79aeac.parquet",
    "test": "data/test-00000-of-00001-29a571947c0b5ccc.parquet",
}


def pg19(split: str) -> Iterator[Named]:
    if split not in PG19_FILES:
        raise EvalkitError(f"pg19 has no split {split!r} here. Choose validation or test.")
    try:
        path = hub.fetch(PG19_REPO, PG19_FILES[split], PG19_REVISION, "dataset")
    except hub.HubError as error:
        raise EvalkitError(f"PG-19 cannot be had: {error}. Connect to the Hub, or give --data a book.") from error
    return documents_of(parquet_rows(path), "text", "pg19")


def stream_data_set(name: str, split: str | None, default_split: str) -> tuple[str, Iterator[Row]]:
    """The split that was chosen, and its rows. `name` is `owner/name` or `owner/name:configuration`."""
    repo, _, configuration = name.partition(":")
    try:
        hub.fetch(repo, "README.md", repo_type="dataset")
    except hub.HubError as error:
        if not error.lacks_file:
            raise EvalkitError(f"{name} is no file here, and no data set: {error}. Check the name.") from error
    try:
        splits = load_dataset(repo, configuration or None, streaming=True)
    except Exception as error:
        raise EvalkitError(
            f"{name} cannot be loaded: {first_line(error)}. A configuration goes after a colon: {repo}:NAME."
        ) from error
    split = choose_split(name, list(map(str, splits)), split, default_split)
    return split, _rows(splits[split], name)


def choose_split(name: str, splits: Collection[str], asked: str | None, default: str) -> str:
    preferred = (default, *(splits if len(splits) == 1 else ["validation"]))
    split = asked or next((candidate for candidate in preferred if candidate in splits), default)
    if split not in splits:
        raise EvalkitError(f"{name} has no split {split!r}. Give --split one of: {', '.join(splits)}.")
    return split


def _rows(data_set: Any, name: str) -> Iterator[dict[str, Any]]:
    try:
        yield from map(without_absent_fields, data_set)
    except Exception as error:
        raise EvalkitError(f"{name} broke off while it was read: {first_line(error)}. Try again.") from error
