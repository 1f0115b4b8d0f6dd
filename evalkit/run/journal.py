"""Finished requests, kept until their record is written, so that an interrupted run can go on."""

import logging
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from evalkit.errors import EvalkitError
from evalkit.units import counted

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 1.0
_CHECKSUM_BYTES = 8
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS jobs (scope, job, result, seconds, PRIMARY KEY (scope, job))"


class Journal:
    """`scope` names the run. SQLite makes each write whole or nothing, and lets runs share the file.

    It does not notice a damaged disk, so each result is stored after a checksum.
    """

    def __init__(self, path: Path | None, scope: str) -> None:
        self._path, self._scope, self.is_kept = path, scope, path is not None
        self._waiting: list[tuple[str, bytes, bytes, float]] = []
        self._committed = time.monotonic()
        # Asked once, now. Otherwise a text that repeats a window would seem to resume what this run itself added.
        self._has_earlier_work = self._has_work()

    def find(self, ids: Iterable[bytes]) -> dict[bytes, tuple[bytes, float]]:
        """Each stored result, and the seconds that it took."""
        if not self._has_earlier_work:
            return {}
        query = "SELECT result, seconds FROM jobs WHERE scope = ? AND job = ?"
        with self._open() as database:
            rows: list[Any] = [(id, *row) for id in ids for row in database.execute(query, (self._scope, id))]
        found = {
            id: (result[_CHECKSUM_BYTES:], seconds)
            for id, result, seconds in rows
            if isinstance(result, bytes) and result == self._sealed(id, result[_CHECKSUM_BYTES:], seconds)
        }
        if damaged := len(rows) - len(found):
            log.warning("%s is damaged in %s, which will be measured again.", self._path, counted(damaged, "window"))
        return found

    def count(self) -> int:
        """How many requests an earlier run finished."""
        if not self._has_earlier_work:
            return 0
        with self._open() as database:
            return database.execute("SELECT count(*) FROM jobs WHERE scope = ?", (self._scope,)).fetchone()[0]

    def add(self, id: bytes, result: bytes, seconds: float) -> None:
        self._waiting.append((self._scope, id, self._sealed(id, result, seconds), seconds))

    def _sealed(self, id: bytes, values: bytes, seconds: float) -> bytes:
        return xxhash.xxh3_64_digest(f"{self._scope} {seconds!r}".encode() + id + values) + values

    def _has_work(self) -> bool:
        if not (self._path and self._path.exists()):
            return False
        with self._open() as database:
            return bool(database.execute("SELECT 1 FROM jobs WHERE scope = ? LIMIT 1", (self._scope,)).fetchone())

    def commit(self, if_due: bool = False) -> None:
        if not self._waiting or (if_due and time.monotonic() - self._committed < _COMMIT_SECONDS):
            return
        rows, self._waiting, self._committed = self._waiting, [], time.monotonic()
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", rows)

    def clear(self) -> None:
        if self._has_work():
            with self._open() as database:
                database.execute("DELETE FROM jobs WHERE scope = ?", (self._scope,))

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(str(self._path), timeout=60)) as database, database:
                database.text_factory = bytes  # Damage can turn any cell into text that is not UTF-8.
                database.execute("PRAGMA auto_vacuum = FULL")
                database.execute(_CREATE_TABLE)
                yield database
        except sqlite3.OperationalError as error:
            raise EvalkitError(
                f"{self._path} cannot be written: {error}. Make room there, and the same command goes on."
            ) from error
        except sqlite3.DatabaseError as error:
            raise EvalkitError(f"{self._path} is damaged. Delete it: it holds unfinished runs only.") from error
