"""A corpus: documents that can be read any number of times without all being in memory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalkit.errors import EvalkitError
from evalkit.host import PassingMemory
from evalkit.units import MIB

Ids = NDArray[np.int32]
Message = dict[str, Any]
# How a printed command can name the text again. For "built in" and "hub", the corpus's name is the whole `--data`.
# For "path" it is only the end of the path or glob. An "unnamed" text, such as standard input, has no such name.
Origin = Literal["built in", "hub", "path", "unnamed"]
LARGEST_DOCUMENT = 32 * MIB
_BYTES_A_DOCUMENT = 128  # Counted towards a chunk's size, because even the shortest document takes memory.


class Page(str):
    """A WikiText page as lm-eval detokenises it. `raw` is the original, whose words and bytes lm-eval counts."""

    raw: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # An assistant's turn with a `weight` of 0 is read but not scored.
    tools: list[dict[str, Any]] | None = None
    is_text_pair: bool = False  # A prompt and a completion, which a model without a template can read as they are.

    def __len__(self) -> int:
        return len(self.messages)


@dataclass(frozen=True)
class MaskedIds:
    ids: Ids
    is_scored: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)


Document = str | Ids | Chat | MaskedIds
Kind = Literal["text", "token ids", "chats", "labelled token ids"]
_KINDS: dict[type, Kind] = {np.ndarray: "token ids", Chat: "chats", MaskedIds: "labelled token ids"}


class Named(NamedTuple):
    name: str  # Its file, title or row, by which a result can point to it.
    document: Document


def too_large(name: str) -> EvalkitError:
    return EvalkitError(
        f"{name} has a document of over {LARGEST_DOCUMENT // MIB} MiB, which is the limit for one. "
        "Split it into several: a corpus may be of any size."
    )


@dataclass(frozen=True)
class Corpus:
    name: str
    split: str | None
    limit: int | None  # None unless documents were left out.
    sha256: str
    documents: int
    bytes: int
    longest_bytes: int
    read: Callable[[], Iterator[Document]]
    names: list[str]
    kinds: frozenset[Kind]
    reading_bytes: int  # The memory that `read` takes while it runs: buffers, a decompressor, a page of Parquet.
    origin: Origin = "unnamed"
    field: str | None = None
    encoding: str | None = None

    @classmethod
    def survey(
        cls, name: str, split: str | None, limit: int | None, read: Callable[[], Iterable[Document | Named]]
    ) -> Self:
        """Read the text once, to learn its hash and size. Blank documents are dropped."""

        def non_blank() -> Iterator[Named]:
            for number, item in enumerate(read(), 1):
                named = item if isinstance(item, Named) else Named(str(number), item)
                if len(named.document) and not (isinstance(named.document, str) and named.document.isspace()):
                    yield named

        documents, digest, memory = non_blank(), hashlib.sha256(), PassingMemory()
        names, kinds, total, longest = [], set(), 0, 0
        for document_name, document in islice(documents, limit):
            memory.sample()
            size = _hash_document(digest, document, name)
            names.append(document_name.encode(errors="replace").decode())
            kinds.add(_KINDS.get(type(document), "text"))
            total, longest = total + size, max(longest, size)
        if not names:
            raise EvalkitError(f"{name} holds no text. Give --data something that does.")

        def read_again() -> Iterator[Document]:
            second_digest = hashlib.sha256()
            for _, document in islice(non_blank(), len(names)):
                _hash_document(second_digest, document, name)
                yield document
            if second_digest.digest() != digest.digest():
                raise EvalkitError(f"{name} changed while it was being read. Run the command again.")

        cut = limit if _has_more(documents) else None
        del documents, document
        sizes = len(names), total, longest
        return cls(name, split, cut, digest.hexdigest(), *sizes, read_again, names, frozenset(kinds), memory.read())

    @property
    def has_unscored_parts(self) -> bool:
        return bool(self.kinds & {"chats", "labelled token ids"})

    def require(self, *kinds: Kind, purpose: str = "this") -> None:
        if others := self.kinds.difference(kinds):
            raise EvalkitError(
                f"{self.name} holds {min(others)}, and {purpose} needs {' or '.join(kinds)}. "
                "Give another --data, or --field a column of text."
            )

    def texts(self) -> Iterator[str]:
        self.require("text")
        return (document for document in self.read() if isinstance(document, str))

    def chunks(self, size: int) -> Iterator[list[Document]]:
        """The documents in order, in lists of about `size` bytes."""
        chunk: list[Document] = []
        filled = 0
        for document in self.read():
            chunk.append(document)
            filled += len(as_bytes(document)) + _BYTES_A_DOCUMENT
            if filled >= size:
                yield chunk
                chunk, filled = [], 0
        if chunk:
            yield chunk


def as_bytes(document: Document) -> bytes:
    if isinstance(document, Chat):
        return json.dumps(vars(document), ensure_ascii=False, default=str).encode()
    if isinstance(document, MaskedIds):
        return as_bytes(document.ids) + document.is_scored.tobytes()
    return document.encode() if isinstance(document, str) else document.astype("<i4").tobytes()


def _has_more(documents: Iterator[Named]) -> bool:
    try:
        return next(documents, None) is not None
    except EvalkitError:  # What lies past the limit need not be readable.
        return True


def _hash_document(digest: hashlib._Hash, document: Document, name: str) -> int:
    """Add the document to the hash, and return its size in bytes."""
    try:
        data = as_bytes(document)
    except UnicodeEncodeError as error:
        around = error.object[max(0, error.start - 20) : error.end + 20]
        raise EvalkitError(f"{name} holds half a surrogate pair, in {around!a}. Remove it.") from error
    if len(data) > LARGEST_DOCUMENT:
        raise too_large(name)
    digest.update(len(data).to_bytes(8, "little"))
    digest.update(data)
    return len(data)
