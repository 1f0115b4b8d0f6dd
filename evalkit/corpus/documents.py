"""A corpus: documents that can be read any number of times without all being in memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from evalkit.errors import EvalkitError

Reader = Callable[[], Iterable[str]]


@dataclass(frozen=True)
class Corpus:
    name: str
    split: str | None
    limit: int | None  # None unless documents were left out.
    sha256: str
    documents: int
    bytes: int
    longest_bytes: int
    read: Reader

    @classmethod
    def survey(cls, name: str, split: str | None, limit: int | None, read: Reader) -> Self:
        """Read the text once, to learn its hash and size. Blank documents are dropped."""

        def filled() -> Iterator[str]:
            return (text for text in read() if text and not text.isspace())

        texts, digest = filled(), hashlib.sha256()
        sizes = [_absorb(digest, text) for text in islice(texts, limit)]
        if not sizes:
            raise EvalkitError(f"{name} holds no text. Give --data something that does.")

        def unchanged() -> Iterator[str]:
            again = hashlib.sha256()
            for text in islice(filled(), len(sizes)):
                _absorb(again, text)
                yield text
            if again.digest() != digest.digest():
                raise EvalkitError(f"{name} changed while it was being read. Run the command again.")

        cut = limit if next(texts, None) is not None else None
        return cls(name, split, cut, digest.hexdigest(), len(sizes), sum(sizes), max(sizes), unchanged)

    def chunks(self, size: int) -> Iterator[list[str]]:
        """The documents in order, in lists of about `size` characters."""
        chunk: list[str] = []
        filled = 0
        for text in self.read():
            chunk.append(text)
            filled += len(text)
            if filled >= size:
                yield chunk
                chunk, filled = [], 0
        if chunk:
            yield chunk


def _absorb(digest: "hashlib._Hash", text: str) -> int:
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 20) : error.end + 20]
        raise EvalkitError(f"The text holds half a surrogate pair, in {around!a}. Remove it.") from error
    digest.update(len(data).to_bytes(8, "little"))
    digest.update(data)
    return len(data)
