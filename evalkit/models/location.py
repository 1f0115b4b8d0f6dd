"""Where a named model is, and what identifies its content. No torch."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash
lazy from huggingface_hub import try_to_load_from_cache

from evalkit import hub
from evalkit.errors import EvalkitError
from evalkit.models import names
from evalkit.records.schema import digest
from evalkit.units import parse_path

log = logging.getLogger(__name__)

_WEIGHT_SUFFIXES = {".safetensors", ".bin"}
_TRAINER_STATE = {"trainer_state.json", "training_args.bin", "optimizer.bin"}
_DESCRIPTION_SUFFIXES = {".json", ".txt", ".model", ".tiktoken", ".jinja", ".py"}
# What loading reads. A training job may write logs and results into the same folder at any time.
_LOADED = re.compile(r".*(config|index|token|vocab|merges).*|.*\.(safetensors|py|jinja|model)|.*model.*\.bin")


@dataclass(frozen=True)
class Location:
    """A folder, or a Hub repository at a commit."""

    path: str
    commit: str | None = None
    snapshot: str | None = None  # That commit's folder in the cache.

    @property
    def public_name(self) -> str:
        """What a record may say of it: never a path of this machine."""
        return self.path if self.commit else Path(self.path).name

    def fingerprint(self, weights: bool = True) -> str:
        if self.commit:
            return digest(self.commit)
        suffixes = _DESCRIPTION_SUFFIXES | (_WEIGHT_SUFFIXES if weights else set())
        files = [file for file in sorted(Path(self.path).iterdir()) if file.suffix in suffixes and file.is_file()]
        return digest([(file.name, hash_file(file)) for file in files if file.name not in _TRAINER_STATE])

    def stamps(self, also: str | None = None) -> dict[str, tuple[int, ...]]:
        """The inode, size and times of each file that loading reads, and of `also`, to notice when one changes."""
        folder = Path(self.path)
        found: dict[str, tuple[int, ...]] = {}
        for file in () if self.commit or not folder.is_dir() else folder.iterdir():
            if file.name == also or _LOADED.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    found[file.name] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return found

    @cached_property
    def is_offline(self) -> bool:
        """Whether it is a Hub model of which only the cache can be had: there is no network, or no token for it."""
        error = hub.look_up(self.path, "config.json", self.commit) if self.commit else None
        if error is None or error.lacks_file:
            return False
        log.info("The Hub does not serve %s now, so it is read from the cache.", self.path)
        return True

    @property
    def load_path(self) -> str:
        """The path for `from_pretrained`. Offline it is the cached snapshot, so that no missing file is requested."""
        return self.snapshot if self.snapshot and self.is_offline else self.path

    def has(self, name: str) -> bool:
        """Whether the model has this file, found out without downloading it."""
        if self._on_disk(name) or not self.commit or self.is_offline:
            return bool(self._on_disk(name))
        error = hub.look_up(self.path, name, self.commit)
        return not (error and error.absent)

    def file(self, name: str) -> Path | None:
        """A file of the model, fetched if need be; None if it has no such file."""
        if (path := self._on_disk(name)) or not self.commit:
            return path
        if try_to_load_from_cache(self.path, name, revision=self.commit) is not None or self.is_offline:
            return None  # The cache knows it to be absent, or is all there is.
        try:
            return hub.fetch(self.path, name, self.commit)
        except hub.HubError as error:
            if error.absent:
                return None
            raise EvalkitError(f"{name} of {self.path} cannot be had: {error}.") from error

    def _on_disk(self, name: str) -> Path | None:
        return path if (path := Path(self.snapshot or self.path, name)).is_file() else None


def locate(name: str, revision: str | None = None, needs_one_of: tuple[str, ...] = ("config.json",)) -> Location:
    """Resolve a short name, a folder or a Hub id. A short name wins: write `./gpt2` for such a folder."""
    repo, folder = names.hub_id(name), parse_path(name)
    if repo == name and name and folder.is_dir():
        if revision:
            raise EvalkitError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        if not any((folder / file).is_file() for file in needs_one_of):
            raise EvalkitError(f"{name} has no {needs_one_of[0]}. Give a folder that `save_pretrained` wrote.")
        return Location(str(folder.resolve()))
    close = names.suggestion(name)
    hint = f"Did you mean {close}?" if close else "Give a short name, a Hub id (owner/name) or a folder."
    if repo.count("/") != 1 or repo.startswith((".", "/", "~")) or folder.is_file():
        raise EvalkitError(f"Unknown model {name!r}: it is not a short name, a Hub id or a folder. {hint}")
    failures = []
    for file in needs_one_of:
        try:
            snapshot = hub.fetch(repo, file, revision).parents[file.count("/")]
            return Location(repo, snapshot.name, str(snapshot))
        except hub.HubError as error:
            failures.append(error)
    remedy = hint if close or failures[0].absent else "Check the name and the network, or give a folder."
    raise EvalkitError(f"Model {name!r} cannot be had: {failures[0]}. {remedy}") from failures[0]


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()
