"""`suite.lock`: which records answered each entry, so that a finished suite needs no network, model or data."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from evalkit.errors import EvalkitError
from evalkit.records.store import LOCAL, Store, write_atomically
from evalkit.report.site import PUBLIC_REASON

log = logging.getLogger(__name__)
_FILE = "suite.lock"


class Outcome(BaseModel):
    model: str
    command: str
    records: list[str] = []  # Their keys.
    local_hashes: dict[str, str] = {}
    failure: str | None = None

    def row(self) -> dict[str, str]:
        return {"Model": self.model, "Run": self.command, "Reason": self.failure or ""}


class Lock(BaseModel):
    """Saved twice: in full in `.local/`, and without private paths and failure messages in the file to commit."""

    title: str = "evalkit leaderboard"
    suites: dict[str, dict[str, Outcome]] = {}  # By the suite's file name, then the entry's signature.
    places: dict[str, str] = {}  # Where each suite is, seen from this folder.
    superseded: list[str] = []  # Records of a text or weights that have since changed. They stay out of the tables.

    @classmethod
    def read(cls, out: Path) -> Self:
        """If the two copies disagree the committed one wins, because it may have come from another machine."""
        lock, whole = cls._read(out / _FILE), cls._read(out / LOCAL / _FILE)
        return whole if whole._public() == lock else lock.model_copy(update={"places": lock.places | whole.places})

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            log.warning("%s is damaged, so each entry is looked up again.", path)
            return cls()

    @classmethod
    @contextmanager
    def held(cls, out: Path) -> Iterator[Self]:
        """Read the lock, and save the caller's changes. Other processes wait, so that none undoes another's change."""
        store = Store(out)
        with FileLock(store.local("suite.turn")):
            yield (lock := cls.read(out))
            for path, content in ((store.local(_FILE), lock), (out / _FILE, lock._public())):
                if content != cls._read(path):
                    write_atomically(path, content.model_dump_json(indent=1, exclude_defaults=True) + "\n")

    def _public(self) -> Self:
        public = self.model_copy(update={"places": {}}, deep=True)
        for outcome in (outcome for suite in public.suites.values() for outcome in suite.values()):
            outcome.failure = outcome.failure and PUBLIC_REASON
        return public

    def claim(self, suite: Path, out: Path) -> None:
        """Note the suite's path. A second suite of the same file name is refused: each would supersede the other."""
        here, before = out.resolve(), self.places.get(suite.name)
        other = Path(os.path.normpath(here / before)) if before else suite
        if other.is_file() and not other.samefile(suite):
            raise EvalkitError(f"{out} already serves {other}. Give this suite another file name, or another --out.")
        self.places[suite.name] = Path(os.path.relpath(suite, here)).as_posix()

    def supersede(self, keys: list[str]) -> None:
        """Keep these records out of the tables, except those that some entry still uses."""
        current = {key for suite in self.suites.values() for outcome in suite.values() for key in outcome.records}
        self.superseded = sorted({*self.superseded, *keys} - current)

    def not_run(self) -> list[dict[str, str]]:
        outcomes = (outcome for _, suite in sorted(self.suites.items()) for outcome in suite.values())
        return [outcome.row() for outcome in outcomes if outcome.failure]
