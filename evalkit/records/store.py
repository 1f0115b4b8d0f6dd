"""A folder of records, one JSON file each."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from pydantic_core import to_json

from evalkit.errors import EvalkitError
from evalkit.records.privacy import published
from evalkit.records.retrieval import migrated
from evalkit.records.schema import FORMAT, SCORING_VERSION, BaseRecord, ModelFacts, Record, ScoreRecord, digest

log = logging.getLogger(__name__)
LOCAL = ".local"
UNFINISHED = ".part"
_PARSER: TypeAdapter[Record] = TypeAdapter(Record, config={"defer_build": True})


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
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


def slug(name: str, otherwise: str = "model") -> str:
    """A name made safe for a file."""
    return re.sub(r"[^a-z0-9._]+", "-", name.lower()).strip("-.")[:60] or otherwise


def read_record(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if version <= FORMAT:
            # A file name that is not UTF-8 leaves half surrogates, which no table can hold.
            return migrated(_PARSER.validate_json(json.dumps(content, ensure_ascii=False).encode(errors="replace")))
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
        """A place for journals, per-token arrays and whatever is private, which git ignores."""
        ignore = self.folder / LOCAL / ".gitignore"
        if not ignore.exists():
            write_atomically(ignore, "*\n")
        return ignore.parent / name

    def save(self, record: BaseRecord, quotes_text: bool = False) -> None:
        """Write the record's publishable form, and the full one to `.local/` if they differ. See `published`."""
        path, public = self.path(record), published(record, quotes_text)
        if public is not record:
            _write(self.local(f"{record.key}.json"), record)
        _write(path, public)
        for other in self._read(found for found in self.folder.glob(f"*-{record.key}.json") if found != path):
            if other.model.source == record.model.source and self.path(other) != path:
                self.path(other).unlink(missing_ok=True)  # The same run, since given another --name.

    def has(self, record: BaseRecord, quotes_text: bool) -> bool:
        """Whether its file is already as `save` would write it."""
        path = self.path(record)
        return any(stored == published(record, quotes_text) for stored in self._read([path] * path.is_file()))

    def find(self, key: str) -> Record | None:
        found = (record for record in self._read(self.folder.glob(f"*-{key}.json")) if record.key == key)
        latest = max(found, key=lambda record: record.run.finished, default=None)
        return latest and self.whole(latest)

    def whole(self, public: Record) -> Record:
        """The record with its private parts, if they are here."""
        path = self.folder / LOCAL / f"{slug(public.key)}.json"
        return next((record for record in self._read([path] * path.is_file()) if record.run == public.run), public)

    def losses(self, record: ScoreRecord) -> NDArray[np.float32] | None:
        """Each scored token's, in the order of the text. None if they are not here, or are of another run."""
        try:
            losses = np.load(self.folder / LOCAL / f"{slug(record.key)}.npy")
        except OSError, ValueError, EOFError:
            return None
        return losses if np.isclose(losses.mean(dtype=np.float64), record.metrics.loss, rtol=1e-9, atol=0) else None

    def note_paths(self, record: BaseRecord, paths: dict[str, str]) -> None:
        """Where its model, tokenizer and text lie on this machine, by the option that named each."""
        write_atomically(self.local(f"{record.key}.paths"), json.dumps(paths))

    def paths(self, record: BaseRecord) -> dict[str, str]:
        try:
            noted = json.loads((self.folder / LOCAL / f"{slug(record.key)}.paths").read_bytes())
            return {name: str(noted[name]) for name in ("model", "tokenizer", "data") if name in noted}
        except OSError, ValueError, TypeError:
            return {}

    def beside_earlier[AnyRecord: BaseRecord](self, record: AnyRecord) -> AnyRecord:
        """The record under a key that overwrites no different result of the same request.

        Users' own code can change in ways that no hash shows: a hook, an import, a global.
        """
        for variant in count(1):
            key = record.key if variant == 1 else digest(record.key, variant)
            if (earlier := self.find(key)) is None or _agree(earlier, record):
                break
        return record.model_copy(update={"key": key, "variant": variant})

    def facts(self, fingerprint: str) -> ModelFacts | None:
        for record in self._read(self.folder.glob(f"*-{fingerprint[:8]}-*.json")):
            if record.model.fingerprint == fingerprint and record.scoring_version == SCORING_VERSION:
                return ModelFacts(**record.model.model_dump())
        return None

    def of_model(self, fingerprint: str, kind: str) -> list[Record]:
        """Whole, and the latest last."""
        found = self._read(sorted(self.folder.glob(f"*-{kind}-{fingerprint[:8]}-*.json")))
        own = (self.whole(record) for record in found if record.model.fingerprint == fingerprint)
        return sorted(own, key=lambda record: record.run.finished)

    def records(self) -> list[Record]:
        return list(self._read(sorted(path for path in self.folder.glob("*.json") if path.stem != "leaderboard")))

    def _read(self, paths: Iterable[Path]) -> Iterator[Record]:
        for path in paths:
            try:
                yield read_record(path)
            except EvalkitError as error:
                log.warning("Skipped: %s", error)


def _write(path: Path, record: BaseRecord) -> None:
    """Write a field on each line. They are serialised one at a time, because a large corpus makes some very long."""
    with atomic_file(path) as file:
        for number, (name, value) in enumerate(record):
            # Only the standard library can spell the half surrogates of a file name that is not UTF-8.
            is_sums = name in ("documents", "document_names", "blocks")
            text = to_json(value) if is_sums else json.dumps(record.model_dump(mode="json", include={name})[name])
            file.write(f'{"," if number else "{"}\n  "{name}": '.encode())
            file.write(text if isinstance(text, bytes) else text.encode())
        file.write(b"\n}\n")


def _agree(first: BaseRecord, second: BaseRecord) -> bool:
    """Whether their results differ by rounding only."""
    ignored = {"run", "documents", "document_names", "blocks"}
    floats, other_floats = (list(_floats(record.model_dump(exclude=ignored))) for record in (first, second))
    return len(floats) == len(other_floats) and np.allclose(floats, other_floats, rtol=1e-5, atol=1e-5)


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list | tuple):
        # Records from before version 0.4 have no `score`. A task's code is hashed, so it need not be compared.
        for item in [value[name] for name in value if name != "score"] if isinstance(value, dict) else value:
            yield from _floats(item)
