"""A folder of records, one JSON file each."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from evalkit.errors import EvalkitError
from evalkit.records.schema import FORMAT, SCORING_VERSION, BaseRecord, ModelFacts, Record

log = logging.getLogger(__name__)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def slug(name: str) -> str:
    """A name made safe for a file."""
    return re.sub(r"[^a-z0-9._]+", "-", name.lower()).strip("-.")[:60] or "model"


@cache
def _parser() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def read_record(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if version <= FORMAT:
            # A file name that is not UTF-8 leaves half surrogates, which no table can hold.
            return _parser().validate_json(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
    except OSError as error:
        raise EvalkitError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise EvalkitError(f"{path.name} is damaged or is not a record. Delete it or measure again.") from error
    raise EvalkitError(f"{path.name} has record format {version}, newer than {FORMAT}. Upgrade evalkit.")


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, record: BaseRecord) -> Path:
        model = record.model
        return self.folder / f"{slug(model.name)}-{record.kind}-{model.fingerprint[:8]}-{record.key}.json"

    def local(self, name: str) -> Path:
        """A place for journals and per-token arrays, which git ignores."""
        ignore = self.folder / ".local" / ".gitignore"
        if not ignore.exists():
            write_atomically(ignore, "*\n")
        return ignore.parent / name

    def save(self, record: BaseRecord) -> None:
        fields = record.model_dump(mode="json")
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        write_atomically(self.path(record), "{\n" + ",\n".join(lines) + "\n}\n")
        for other in self._read(self.folder.glob(f"*-{record.key}.json")):
            if other.model.source == record.model.source and self.path(other) != self.path(record):
                self.path(other).unlink(missing_ok=True)  # The same run, since given another --name.

    def find(self, key: str) -> Record | None:
        found = (record for record in self._read(self.folder.glob(f"*-{key}.json")) if record.key == key)
        return max(found, key=lambda record: record.run.finished, default=None)

    def facts(self, fingerprint: str) -> ModelFacts | None:
        for record in self._read(self.folder.glob(f"*-{fingerprint[:8]}-*.json")):
            if record.model.fingerprint == fingerprint and record.scoring_version == SCORING_VERSION:
                return ModelFacts(**record.model.model_dump())
        return None

    def records(self) -> list[Record]:
        return list(self._read(sorted(path for path in self.folder.glob("*.json") if path.stem != "leaderboard")))

    def _read(self, paths: Iterable[Path]) -> Iterator[Record]:
        for path in paths:
            try:
                yield read_record(path)
            except EvalkitError as error:
                log.warning("Skipped: %s", error)
