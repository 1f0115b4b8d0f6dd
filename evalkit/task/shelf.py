"""Ready samples, sorted by their haystacks, so that any one haystack can be had without reading a file again."""

import pickle
import tempfile
from typing import Any

import xxhash

from evalkit.records.statistics import ENOUGH_DOCUMENTS


class Spool:
    """A list of objects in a temporary file. RULER's samples for long contexts fill gigabytes."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = [0]

    def __del__(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._ends[index])
        return pickle.load(self._file)

    def append(self, item: Any) -> None:
        self._file.seek(self._ends[-1])
        pickle.dump(item, self._file)
        self._ends.append(self._file.tell())


class Shelf[T]:
    """Haystacks are numbered in the order in which they first occur. Several shelves can share one spool."""

    def __init__(self, spool: Spool | None = None) -> None:
        self._store: Any = [] if spool is None else spool
        self._numbers: dict[bytes | int, int] = {}
        self._haystacks: list[list[int]] = []
        self._places: list[int] = []

    def add(self, sample: T, haystack: str) -> None:
        """Samples with the same `haystack` belong together. One without any stands alone."""
        key = xxhash.xxh3_128_digest(haystack.encode(errors="replace")) if haystack else len(self._store)
        if self._numbers.setdefault(key, len(self._haystacks)) == len(self._haystacks):
            self._haystacks.append([])
        self._haystacks[self._numbers[key]].append(len(self._store))
        self._places.append(len(self._store))
        self._store.append(sample)

    @property
    def has_few_haystacks(self) -> bool:
        """Too few for an interval over haystacks. Each sample then counts as a haystack of its own."""
        return len(self._haystacks) < min(ENOUGH_DOCUMENTS, len(self._places))

    def __len__(self) -> int:
        return len(self._places if self.has_few_haystacks else self._haystacks)

    def haystack(self, number: int) -> list[T]:
        places = [self._places[number]] if self.has_few_haystacks else self._haystacks[number]
        return [self._store[place] for place in places]
