"""Where a named model is, and what identifies its content. No torch."""

from dataclasses import dataclass
from pathlib import Path

import xxhash

from evalkit import hub
from evalkit.errors import EvalkitError
from evalkit.models import names
from evalkit.records.schema import digest

_WEIGHT_SUFFIXES = {".safetensors", ".bin"}
_TRAINER_STATE = {"trainer_state.json", "training_args.bin", "optimizer.bin"}
_DESCRIPTION_SUFFIXES = {".json", ".txt", ".model", ".tiktoken", ".jinja", ".py"}


@dataclass(frozen=True)
class Location:
    """A folder, or a Hub repository at a commit."""

    path: str
    commit: str | None = None

    @property
    def public_name(self) -> str:
        """What a record may say of it: never a path of this machine."""
        return self.path if self.commit else Path(self.path).name

    def fingerprint(self, weights: bool = True) -> str:
        if self.commit:
            return digest(self.commit)
        suffixes = _DESCRIPTION_SUFFIXES | (_WEIGHT_SUFFIXES if weights else set())
        files = (
            file
            for file in sorted(Path(self.path).iterdir())
            if file.suffix in suffixes and file.name not in _TRAINER_STATE and file.is_file()
        )
        return digest([(file.name, hash_file(file)) for file in files])

    def file(self, name: str) -> Path | None:
        """A file of the model, fetched if need be; None if it has no such file."""
        if not self.commit:
            return path if (path := Path(self.path, name)).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        known = try_to_load_from_cache(self.path, name, revision=self.commit)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            return hub.fetch(self.path, name, self.commit)
        except hub.HubError as error:
            if error.absent:
                return None
            raise EvalkitError(f"{name} of {self.path} cannot be had: {error}.") from error


def locate(name: str, revision: str | None = None, needs_one_of: tuple[str, ...] = ("config.json",)) -> Location:
    """Resolve a short name, a folder or a Hub id. A short name wins: write `./gpt2` for such a folder."""
    repo, folder = names.hub_id(name), Path(name).expanduser()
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
            return Location(repo, hub.fetch(repo, file, revision).parents[file.count("/")].name)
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
