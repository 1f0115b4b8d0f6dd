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
# What a corpus's name is good for: it is the whole `--data`, of a text that anyone can have or of a Hub data set;
# it is the end of a path or glob; or no command can name the text by it.
Origin = Literal["built in", "hub", "path", "unnamed"]
LARGEST_DOCUMENT = 32 * MIB
_BYTES_A_DOCUMENT = 128  # Counted towards a chunk's size, because even the shortest document takes memory.


class Page(str):
    """A text that was tidied for the model, and remembers what it was."""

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

        def filled() -> Iterator[Named]:
            named = (one if isinstance(one, Named) else Named(str(number), one) for number, one in enumerate(read(), 1))
            return (one for one in named if len(its := one.document) and not (isinstance(its, str) and its.isspace()))

        documents, digest, memory = filled(), hashlib.sha256(), PassingMemory()
        names, kinds, total, longest = [], set(), 0, 0
        for its_name, document in islice(documents, limit):
            memory.sample()
            size = _absorb(digest, document, name)
            names.append(its_name.encode(errors="replace").decode())
            kinds.add(_KINDS.get(type(document), "text"))
            total, longest = total + size, max(longest, size)
        if not names:
            raise EvalkitError(f"{name} holds no text. Give --data something that does.")

        def unchanged() -> Iterator[Document]:
            again = hashlib.sha256()
            for _, one in islice(filled(), len(names)):
                _absorb(again, one, name)
                yield one
            if again.digest() != digest.digest():
                raise EvalkitError(f"{name} changed while it was being read. Run the command again.")

        cut = limit if _has_more(documents) else None
        del documents, document
        sizes = len(names), total, longest
        return cls(name, split, cut, digest.hexdigest(), *sizes, unchanged, names, frozenset(kinds), memory.read())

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


def _absorb(digest: "hashlib._Hash", document: Document, name: str) -> int:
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
