"""Resolves `--data` to a corpus: a built-in text, local files, standard input or a Hub data set."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import dropwhile, tee
from pathlib import Path
from typing import Any, Literal, NamedTuple
lazy from pydoc_data.topics import topics

import numpy as np

from evalkit.corpus import files, folders, hub_data, wikitext
from evalkit.corpus.documents import LARGEST_DOCUMENT, Corpus, Document, Named, Origin, as_bytes
from evalkit.corpus.messages import Row
from evalkit.corpus.opening import format_suffix
from evalkit.corpus.rows import documents_of
from evalkit.corpus.token_files import TOKEN_SUFFIXES, read_token_file
from evalkit.errors import EvalkitError
from evalkit.options import TextOptions
from evalkit.units import MIB, parse_path

BUILT_IN = ("wikitext-103", "pg19", "python-docs")
# The form in which a protocol wants its text. "pages" is WikiText as lm-eval cuts it. "rows" and "raw" join the whole
# text into one document, as the Hugging Face guide and llama.cpp do.
View = Literal["documents", "pages", "rows", "raw"]
Reader = Callable[[], Iterable[Document | Named]]


class _Source(NamedTuple):
    name: str
    origin: Origin
    read: Reader
    split: str | None = None
    takes: tuple[str, ...] = ()  # Those of --split, --field and --encoding that mean something for it.


def open_corpus(options: TextOptions, view: View = "documents", default_split: str = "validation") -> Corpus:
    one_document = view in ("rows", "raw")
    source = _find(options, view, default_split)
    options.refuse({"split", "field", "encoding"}.difference(source.takes), f"for {source.name}")
    is_joined = one_document and options.data != "wikitext-103"
    read = partial(_joined, source.read, view, source.name, bool(options.limit)) if is_joined else source.read
    corpus = Corpus.survey(source.name, source.split, None if one_document else options.limit, read)
    encoding = None if options.encoding == "utf-8-sig" else options.encoding
    return replace(corpus, origin=source.origin, field=options.field, encoding=encoding)


def _find(options: TextOptions, view: View, default_split: str) -> _Source:
    data, split = options.data, options.split or default_split
    if not isinstance(data, str):
        return _Source("texts", "unnamed", lambda: data)
    if data == "python-docs":
        return _Source(data, "built in", _python_docs)
    if data in ("wikitext-103", "pg19"):
        read = hub_data.pg19 if data == "pg19" else partial(_titled, wikitext.VIEWS[view])
        return _Source(data, "built in", partial(read, split), split, ("split",))
    if splits := folders.saved_splits(data):
        split = hub_data.choose_split(data, splits, options.split, default_split)
        found = _local(data, folders.find_files(str(Path(data, split))), options, view)
        return found._replace(split=split, takes=("split", "field"))
    if paths := [files.standard_input()] if data == "-" else folders.find_files(data) if data else []:
        return _local(data, paths, options, view)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", data) or Path(data).parent.is_dir():
        close = get_close_matches(data, BUILT_IN, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Give a path, {', '.join(BUILT_IN)} or a Hub data set."
        raise EvalkitError(f"There is no file {data}. {hint}")
    split, rows = hub_data.stream_data_set(data, options.split, default_split)
    bounds = (None, LARGEST_DOCUMENT) if view in ("rows", "raw") else (options.limit, math.inf)
    copy = files.spool(_rows_within(rows, options.field, data, *bounds))
    read_copy = partial(files.read_file, copy, options.field, "utf-8", view == "documents")
    return _Source(data, "hub", read_copy, split, ("split", "field"))


def _local(data: str, paths: list[Path], options: TextOptions, view: View) -> _Source:
    if not all(path.is_file() for path in paths):
        raise EvalkitError(f"{data} is a pipe or a broken link. Pipe text to standard input with --data -.")

    top = os.path.commonpath([path.parent for path in paths])

    def read() -> Iterator[Named]:
        for path in paths:
            if path.suffix.lower() in TOKEN_SUFFIXES:
                documents = read_token_file(path)
            else:  # To match other evaluators, their protocols leave rows untidied, and llama.cpp's whole files too.
                documents = files.read_file(path, options.field, options.encoding, view == "documents", view != "raw")
            file = Path(os.path.relpath(path, top or ".")).as_posix()
            for part, document in documents:
                yield Named(f"{file}: {part}" if part and len(paths) > 1 else part or file, document)

    suffixes = {format_suffix(path) for path in paths}.difference(TOKEN_SUFFIXES)
    takes = ("field", "encoding") if suffixes - {".parquet", ".arrow"} else ("field",) if suffixes else ()
    return _Source(*((paths[0].name, "unnamed") if data == "-" else _public_name(data)), read, None, takes)


def _public_name(data: str) -> tuple[str, Origin]:
    """A path's last name, or a glob from its first wildcard on. The folders before these may be private."""
    path = parse_path(data)
    if path.exists():
        return Path(os.path.abspath(path)).name, "path"
    parts = list(dropwhile(lambda part: not glob.has_magic(part), path.parts))
    if all(re.fullmatch(r"[*?]+", folder) for folder in parts[:-1]):
        return "/".join(parts), "path"
    return f".../{parts[-1]}", "unnamed"


def _rows_within(rows: Iterable[Row], field: str | None, name: str, limit: int | None, size: float) -> Iterator[Row]:
    """The rows up to just past `limit` documents or `size`. Blank rows stay, because other tools join them too."""
    kept, read = tee(row for row in rows if row)
    documents = 0
    for row, (_, document) in zip(kept, documents_of(read, field, name), strict=True):
        yield row
        documents += bool(document.strip() if isinstance(document, str) else len(document))
        size -= len(document)
        if (limit and documents > limit) or size < 0:
            return


def _joined(read: Reader, view: View, name: str, first_windows_only: bool) -> list[Document]:
    """The text as one document. With `first_windows_only`, a text that is too large is cut short, not refused."""
    documents: list[Any] = []
    size = 0
    for item in read():
        document = item.document if isinstance(item, Named) else item
        size += len(document) if isinstance(document, str) else len(as_bytes(document))
        if size > LARGEST_DOCUMENT and not (first_windows_only and documents):
            raise EvalkitError(
                f"This protocol joins {name} into one document, which may have {LARGEST_DOCUMENT // MIB} MiB or "
                f"{LARGEST_DOCUMENT // 4:,} ready ids. Give --limit to score its first windows, or use `sliding`."
            )
        documents += [document] if size <= LARGEST_DOCUMENT else []
        if first_windows_only and size > (LARGEST_DOCUMENT // 4 if isinstance(document, str) else LARGEST_DOCUMENT):
            break
    if all(isinstance(document, str) for document in documents):
        return ["\n\n".join(documents).removesuffix("\n" if view == "raw" else "")]
    if all(isinstance(document, np.ndarray) for document in documents):
        return [np.concatenate(documents)]
    raise EvalkitError(f"This protocol reads one stream of text or of tokens, which {name} is not. Use `sliding`.")


def _python_docs() -> list[Named]:
    """The language reference that ships with Python. It differs between versions, and so does its hash."""
    return [Named(name, topics[name]) for name in sorted(topics)]


def _titled(articles: Callable[[str], Iterable[str]], split: str) -> Iterator[Named]:
    return (Named(article[:200].strip().partition("\n")[0].strip(" ="), article) for article in articles(split))
