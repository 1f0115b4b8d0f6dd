"""A corpus: documents that can be read any number of times without all being in memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evalkit.errors import EvalkitError
from evalkit.units import MIB

Ids = NDArray[np.int32]
Document = str | Ids
LARGEST_DOCUMENT = 32 * MIB


class Page(str):
    """A text that was tidied for the model, and remembers what it was."""

    raw: str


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
    field: str | None = None
    encoding: str | None = None

    @classmethod
    def survey(cls, name: str, split: str | None, limit: int | None, read: Callable[[], Iterable[Document]]) -> Self:
        """Read the text once, to learn its hash and size. Blank documents are dropped."""

        def filled() -> Iterator[Document]:
            return (one for one in read() if len(one) and not (isinstance(one, str) and one.isspace()))

        documents, digest = filled(), hashlib.sha256()
        sizes = np.fromiter((_absorb(digest, one, name) for one in islice(documents, limit)), np.int64)
        if not len(sizes):
            raise EvalkitError(f"{name} holds no text. Give --data something that does.")
        count = len(sizes)

        def unchanged() -> Iterator[Document]:
            again = hashlib.sha256()
            for one in islice(filled(), count):
                _absorb(again, one, name)
                yield one
            if again.digest() != digest.digest():
                raise EvalkitError(f"{name} changed while it was being read. Run the command again.")

        cut = limit if _has_more(documents) else None
        return cls(name, split, cut, digest.hexdigest(), count, int(sizes.sum()), int(sizes.max()), unchanged)

    def texts(self) -> Iterator[str]:
        for document in self.read():
            if not isinstance(document, str):
                raise EvalkitError(f"{self.name} holds token ids, and this needs text. Give --data the text.")
            yield document

    def chunks(self, size: int) -> Iterator[list[Document]]:
        """The documents in order, in lists of about `size` bytes."""
        chunk: list[Document] = []
        filled = 0
        for document in self.read():
            chunk.append(document)
            filled += len(as_bytes(document))
            if filled >= size:
                yield chunk
                chunk, filled = [], 0
        if chunk:
            yield chunk


def as_bytes(document: Document) -> bytes:
    return document.encode() if isinstance(document, str) else document.astype("<i4").tobytes()


def _has_more(documents: Iterator[Document]) -> bool:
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
