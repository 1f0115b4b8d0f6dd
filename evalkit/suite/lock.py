"""`suite.lock`: which records answered each entry, so that a finished suite needs no network, model or data."""

import logging
import os
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from evalkit.errors import EvalkitError
from evalkit.records.store import write_atomically

log = logging.getLogger(__name__)
_FILE = "suite.lock"


class Outcome(BaseModel):
    model: str
    command: str
    records: list[str] = []  # Their keys.
    local_hashes: dict[str, str] = {}
    failure: str | None = None


class Lock(BaseModel):
    title: str = "evalkit leaderboard"
    suites: dict[str, dict[str, Outcome]] = {}  # By the suite's file name, then the entry's signature.
    places: dict[str, str] = {}  # Where each suite is, seen from this folder.
    superseded: list[str] = []  # Records of a text or weights that have since changed. They stay out of the tables.

    @classmethod
    def read(cls, out: Path) -> Self:
        try:
            return cls.model_validate_json((out / _FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            log.warning("%s is damaged, so each entry is looked up again.", out / _FILE)
            return cls()

    def write(self, out: Path) -> None:
        if self != self.read(out):
            write_atomically(out / _FILE, self.model_dump_json(indent=1, exclude_defaults=True) + "\n")

    def claim(self, suite: Path, out: Path) -> None:
        """Two suites of one name would each take the other's records for outdated."""
        here, before = out.resolve(), self.places.get(suite.name)
        other = Path(os.path.normpath(here / before)) if before else suite
        if other.is_file() and not other.samefile(suite):
            raise EvalkitError(f"{out} already serves {other}. Give this suite another file name, or another --out.")
        self.places[suite.name] = Path(os.path.relpath(suite, here)).as_posix()

    def supersede(self, keys: list[str]) -> None:
        """Except those that still answer some entry."""
        current = {key for suite in self.suites.values() for outcome in suite.values() for key in outcome.records}
        self.superseded = sorted({*self.superseded, *keys} - current)

    def not_run(self) -> list[dict[str, str]]:
        outcomes = (outcome for _, suite in sorted(self.suites.items()) for outcome in suite.values())
        return [{"Model": one.model, "Run": one.command, "Reason": one.failure} for one in outcomes if one.failure]
