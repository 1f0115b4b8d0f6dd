"""What `--data` names."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Literal

from evalkit.corpus import files, hub_data, wikitext
from evalkit.corpus.documents import LARGEST_DOCUMENT, Corpus, Document, too_large
from evalkit.corpus.token_files import TOKEN_SUFFIXES, read_token_file
from evalkit.errors import EvalkitError
from evalkit.options import TextOptions

BUILT_IN = ("wikitext-103", "pg19", "python-docs")
# How a protocol wants its text. Only WikiText has pages of its own; `rows` and `raw` are one document.
View = Literal["documents", "pages", "rows", "raw"]
Reader = Callable[[], Iterable[Document]]


def open_corpus(options: TextOptions, view: View = "documents", default_split: str = "validation") -> Corpus:
    one_document = view in ("rows", "raw")
    limit = None if one_document else options.limit
    if options.data == "wikitext-103":
        split = options.split or default_split
        return Corpus.survey("wikitext-103", split, limit, partial(wikitext.VIEWS[view], split))
    name, its_split, read = _find(options, default_split, limit, one_document)
    corpus = Corpus.survey(
        name, its_split, limit, partial(_joined, read, view, name, bool(options.limit)) if one_document else read
    )
    return replace(corpus, field=options.field, encoding=None if options.encoding == "utf-8-sig" else options.encoding)


def _find(
    options: TextOptions, default_split: str, limit: int | None, one_document: bool
) -> tuple[str, str | None, Reader]:
    data, split = options.data, options.split
    if data == "pg19":
        return "pg19", split or default_split, partial(hub_data.pg19, split or default_split)
    found = _find_local(options)
    if found is None:
        assert isinstance(data, str)
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", data) or Path(data).parent.is_dir():
            close = get_close_matches(data, BUILT_IN, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Give a path, {', '.join(BUILT_IN)} or a Hub data set."
            raise EvalkitError(f"There is no file {data}. {hint}")
        split, texts = hub_data.stream_data_set(data, split, default_split, options.field)
        copy = files.spool(_enough(texts, limit, LARGEST_DOCUMENT if one_document else math.inf))
        return data, split, partial(files.read_file, copy, None, "utf-8")
    if split:
        raise EvalkitError(f"{found[0]} has no splits. Leave out --split.")
    return found[0], None, found[1]


def _find_local(options: TextOptions) -> tuple[str, Reader] | None:
    data = options.data
    if not isinstance(data, str):
        return "texts", lambda: data
    if data == "python-docs":
        return data, _python_docs
    paths = [files.standard_input()] if data == "-" else files.find_files(data) if data else []
    if not paths:
        return None
    if not all(path.is_file() for path in paths):
        raise EvalkitError(f"{data} is a pipe or a broken link. Pipe text to standard input with --data -.")

    def read() -> Iterator[Document]:
        for path in paths:
            is_ids = path.suffix.lower() in TOKEN_SUFFIXES
            yield from (read_token_file(path) if is_ids else files.read_file(path, options.field, options.encoding))

    return paths[0].name if data == "-" else Path(data).expanduser().absolute().name, read


def _enough(texts: Iterable[str], limit: int | None, characters: float) -> Iterator[str]:
    """A stream up to just past either bound. Blank rows stay, because the peers join them too."""
    documents = 0
    for text in texts:
        yield text
        documents, characters = documents + bool(text.strip()), characters - len(text)
        if (limit and documents > limit) or characters < 0:
            return


def _joined(read: Reader, view: View, name: str, first_windows_only: bool) -> list[Document]:
    documents, size = [], 0
    for document in read():
        documents.append(document)
        if (size := size + len(document)) > LARGEST_DOCUMENT:
            raise too_large(f"{name}, joined as this protocol asks,")
        if first_windows_only and size > LARGEST_DOCUMENT // 4:
            break
    texts = [document for document in documents if isinstance(document, str)]
    if len(texts) < len(documents):
        if len(documents) > 1:
            raise EvalkitError(f"This protocol reads one stream of tokens, and {name} has {len(documents)}.")
        return documents
    return ["\n\n".join(texts).removesuffix("\n" if view == "raw" else "")]


def _python_docs() -> list[str]:
    """The language reference that ships with Python. It differs between versions, and so does its hash."""
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]
