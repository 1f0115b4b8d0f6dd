"""A saved model by name: a checkpoint, an adapter on one, or a GGUF file. No torch."""

import glob
import json
import re
from dataclasses import dataclass
from pathlib import Path

from evalkit.corpus.folders import natural_order
from evalkit.errors import EvalkitError
from evalkit.models.location import Location, hash_file, locate
from evalkit.records.schema import digest
from evalkit.units import parse_path

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Saved:
    checkpoint: Location
    adapter: Location | None = None
    gguf: str | None = None

    @property
    def named(self) -> Location:
        return self.adapter or self.checkpoint

    @property
    def public_name(self) -> str:
        if self.gguf:
            return f"{self.named.path}/{self.gguf}" if self.named.commit else self.gguf
        return self.named.public_name

    @property
    def tokenizer(self) -> Location:
        """An adapter may bring a tokenizer of its own."""
        return self.adapter if self.adapter and self.adapter.file("tokenizer_config.json") else self.checkpoint

    def borrows_code(self) -> bool:
        """Whether its `auto_map` names code in another repository, which transformers fetches at no fixed revision."""
        config = None if self.gguf else self.checkpoint.file("config.json")
        return bool(config and re.search(r'"[\w.-]+/[\w.-]+--\w+\.\w+"', config.read_text("utf-8", "replace")))

    def fingerprint(self) -> str:
        if self.gguf:
            return digest(self.checkpoint.commit or hash_file(Path(self.checkpoint.path, self.gguf)), self.gguf)
        own = self.checkpoint.fingerprint()
        return digest(own, self.adapter.fingerprint()) if self.adapter else own


def find_saved(name: str, revision: str | None) -> Saved:
    if name.lower().endswith(".gguf"):
        path = Path(name)
        if parse_path(name).exists():
            folder, file = parse_path(path.parent).resolve(), path.name
        else:
            folder, file = Path(*path.parts[:2]), "/".join(path.parts[2:])
        if not file:
            raise EvalkitError(f"There is no file {name}. Give a path, or owner/name/file.gguf on the Hub.")
        return Saved(locate(str(folder), revision, (file,)), gguf=file)
    location = locate(name, revision, ("config.json", ADAPTER_CONFIG))
    # A Hub repository with a config.json is taken for a full model, which saves a request for the adapter's config.
    adapter_config = None if location.commit and location.file("config.json") else location.file(ADAPTER_CONFIG)
    if adapter_config is None:
        return Saved(location)
    try:
        described = json.loads(adapter_config.read_bytes())
        base = locate(described["base_model_name_or_path"], described.get("revision"))
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error) if isinstance(error, EvalkitError) else "Set base_model_name_or_path there."
        raise EvalkitError(f"The base model that {name}'s {ADAPTER_CONFIG} names cannot be found. {cause}") from error
    return Saved(base, adapter=location)


def base_named_in(adapter_config: Path) -> str | None:
    """The name of an adapter's base model. None if its config gives none: loading the adapter reports that."""
    try:
        return str(json.loads(adapter_config.read_bytes())["base_model_name_or_path"])
    except ValueError, KeyError, TypeError:
        return None


def expand_glob(name: str) -> list[str] | None:
    """A run's checkpoints in the order of their steps; None if the name is no glob."""
    if not re.search(r"[*?\[]", name) or parse_path(name).exists():
        return None
    matches = (Path(match) for match in glob.glob(str(parse_path(name))))
    found = [
        str(path) if len(path.parts) > 1 else f"./{path}"  # Or it could be taken for a short name.
        for path in matches
        if path.suffix == ".gguf" or any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG))
    ]
    if not found:
        raise EvalkitError(f"{name} matches no checkpoint: a folder with a config.json.")
    return sorted(found, key=natural_order)


def step_of(name: str) -> int | None:
    """The last number in a checkpoint's name, as in `checkpoint-1500`."""
    numbers = re.findall(r"[0-9]+", name.rpartition("/")[2])
    return int(numbers[-1]) if numbers else None


def name_of_folder(given: str) -> str:
    """What tables call a model's folder.

    Every run has a `checkpoint-500`, so such a name needs its run's. But the folders above a model may be private.
    The run is named only if it was given as RUN/checkpoint-500, and otherwise a hash stands for it.
    """
    folder, typed = parse_path(given).resolve(), Path(given).parts
    if not re.fullmatch(r"((checkpoint|ckpt|(global_)?step|epoch|iter)[-_]?)?[0-9]+|final|best|last", folder.name):
        return folder.name
    is_given = typed == (folder.parent.name, folder.name)
    return f"{folder.parent.name if is_given else 'run-' + digest(folder.parent.name)[:4]}/{folder.name}"
