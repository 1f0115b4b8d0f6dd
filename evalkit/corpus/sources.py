"""What `--data` names."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from evalkit import hub
from evalkit.corpus import wikitext
from evalkit.corpus.documents import Corpus
from evalkit.corpus.files import read_file
from evalkit.corpus.parquet import read_column
from evalkit.errors import EvalkitError
from evalkit.options import MeasureOptions

PG19_REPO = "emozilla/pg19"
PG19_REVISION = "c021754c8e01c5b1cc83a1f549c1f97fbbb756b8"
PG19_FILES = {
    "validation": "data/validation-00000-of-00001-0f92e2337f79aeac.parquet",
    "test": "data/test-00000-of-00001-29a571947c0b5ccc.parquet",
}


def open_corpus(options: MeasureOptions) -> Corpus:
    data, split, limit = options.data, options.split, options.limit
    if isinstance(data, str) and data in _WITH_SPLITS:
        split = split or "validation"
        return Corpus.survey(data, split, limit, partial(_WITH_SPLITS[data], split))
    if split:
        raise EvalkitError("This text has no splits. Leave out --split.")
    if not isinstance(data, str):
        return Corpus.survey("texts", None, limit, lambda: data)
    if data == "python-docs":
        return Corpus.survey(data, None, limit, _python_docs)
    path = Path(data).expanduser()
    if not path.is_file():
        close = get_close_matches(data, [*_WITH_SPLITS, "python-docs"], n=1)
        hint = f"Did you mean {close[0]}?" if close else "Give wikitext-103, pg19, python-docs or a file."
        raise EvalkitError(f"There is no file {data}. {hint}")
    return Corpus.survey(path.name, None, limit, partial(read_file, path))


def _python_docs() -> list[str]:
    """The language reference that ships with Python. It differs between versions, and so does its hash."""
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _pg19(split: str) -> Iterator[str]:
    if split not in PG19_FILES:
        raise EvalkitError(f"pg19 has no split {split!r} here. Choose validation or test.")
    try:
        path = hub.fetch(PG19_REPO, PG19_FILES[split], PG19_REVISION, "dataset")
    except hub.HubError as error:
        raise EvalkitError(
            f"PG-19 cannot be had: {error}. Connect to the Hub, or give --data a book."
        ) from error
    return read_column(path, "text")


_WITH_SPLITS = {"wikitext-103": wikitext.articles, "pg19": _pg19}
