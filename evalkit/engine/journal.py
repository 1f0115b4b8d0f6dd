"""Finished jobs, kept until their record is written, so that an interrupted run can go on."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from evalkit.engine.jobs import Done
from evalkit.errors import EvalkitError

_COMMIT_SECONDS = 1.0


class Journal:
    """`scope` names the run. SQLite makes each write whole or nothing, and lets runs share the file."""

    def __init__(self, path: Path | None, scope: str) -> None:
        self._path, self._scope = path, scope
        self._waiting: list[tuple[str, bytes, bytes, float]] = []
        self._committed = time.monotonic()

    def find(self, ids: Iterable[bytes]) -> dict[bytes, Done]:
        query = "SELECT job, result, seconds FROM jobs WHERE scope = ? AND job = ?"
        with self._open() as database:
            rows = [row for id in ids for row in database.execute(query, (self._scope, id))]
        return {id: Done(np.frombuffer(result, "<f4"), seconds) for id, result, seconds in rows}

    def add(self, id: bytes, done: Done) -> None:
        self._waiting.append((self._scope, id, done.values.astype("<f4").tobytes(), done.seconds))

    def commit(self, if_due: bool = False) -> None:
        if not self._waiting or (if_due and time.monotonic() - self._committed < _COMMIT_SECONDS):
            return
        rows, self._waiting, self._committed = self._waiting, [], time.monotonic()
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", rows)

    def clear(self) -> None:
        if self._path and self._path.exists():
            with self._open() as database:
                database.execute("DELETE FROM jobs WHERE scope = ?", (self._scope,))

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path or ":memory:", timeout=60)) as database, database:
                database.execute("PRAGMA auto_vacuum = FULL")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS jobs (scope, job, result, seconds, PRIMARY KEY (scope, job))"
                )
                yield database
        except sqlite3.OperationalError as error:
            raise EvalkitError(
                f"{self._path} cannot be written: {error}. Make room there, and the same command goes on."
            ) from error
        except sqlite3.DatabaseError as error:
            raise EvalkitError(f"{self._path} is damaged. Delete it: it holds unfinished runs only.") from error
