"""A suite file: TOML lists of runs, each taking the options of its command."""

import glob
import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.corpus.folders import natural_order
from evalkit.corpus.sources import BUILT_IN
from evalkit.errors import EvalkitError, first_line
from evalkit.models.location import hash_file
from evalkit.models.names import hub_id, is_address
from evalkit.models.saved import ADAPTER_CONFIG, base_named_in
from evalkit.options import OF_A_SERVER, OF_THIS_MACHINE, PLANNED, PromptOptions, flag_of, yes_or_no
from evalkit.records.schema import FIRST_VERSION, digest
from evalkit.task.described import sources_of
from evalkit.usercode import names_function

_MAY_BE_PATHS = ("model", "tokenizer", "key_model", "data", "task")
_NO_EFFECT_ON_RESULTS = ("memory", "vram", "device", "progress")


@dataclass(frozen=True)
class Entry:
    command: str
    options: dict[str, Any]
    folder: Path  # Its paths are relative to this.
    optional: bool = False  # The suite succeeds without it.
    place: int = 0  # Among its command's entries.

    @property
    def signature(self) -> str:
        asked = {name: str(value) for name, value in self.options.items() if name not in _NO_EFFECT_ON_RESULTS}
        # The signature is published, and an address is easily guessed from its hash.
        asked |= {"model": str(self.place)} if self.is_served else {}
        return digest(FIRST_VERSION, self.command, asked)

    @property
    def label(self) -> str:
        """The model's name for tables. A path's folders are left out, because they may be private."""
        return self.options.get("name") or ("a server" if self.is_served else Path(self.options["model"]).name)

    @property
    def is_served(self) -> bool:
        return is_address(self.options["model"])

    @property
    def runs_users_code(self) -> bool:
        return any(
            names_function(str(self.options.get(name))) for name in ("model", "key_model", "extend", "cache", "task")
        )

    def arguments(self) -> list[str]:
        words = [self.command]
        for name, value in self.options.items():
            flag = flag_of(name)
            if isinstance(value, bool) and name not in ("bos", "chat"):
                words += [flag] if value else ["--no-progress"] if name == "progress" else []
            else:
                items = [str(yes_or_no(item)) for item in _as_list(value)]
                is_repeated = PLANNED[self.command].is_repeated(name)
                words += [f"{flag}={item}" for item in (items if is_repeated else [",".join(items)])]
        return words

    def local_hashes(self) -> dict[str, str]:
        """For each option that names files on this disk, a hash of them. Files that are absent are left out."""
        given = {name: _as_list(self.options.get(name)) for name in _MAY_BE_PATHS}
        found = {name: [file for value in values for file in self._files(value)] for name, values in given.items()}
        found["task"] += [
            source for file in found["task"] if file.suffix.lower() == ".toml" for source in sources_of(file)
        ]
        adapters = [file for name in ("model", "key_model") for file in found[name] if file.name == ADAPTER_CONFIG]
        bases = dict.fromkeys(map(base_named_in, adapters))
        found["base"] = [file for base in bases for file in self._files(base)]
        return {name: digest([hash_file(file) for file in files]) for name, files in found.items() if files}

    def _files(self, value: Any) -> Iterator[Path]:
        if isinstance(value, str) and value not in BUILT_IN and hub_id(value) == value:
            path = os.path.expanduser(value)
            literal = (self.folder / path).exists()
            pattern = os.path.join(glob.escape(str(self.folder)), glob.escape(path) if literal else path)
            for inside in ("", "/**/*"):
                matches = map(Path, glob.glob(pattern + inside, recursive=True))
                yield from sorted((match for match in matches if match.is_file()), key=natural_order)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Suite:
    path: Path
    title: str | None
    entries: list[Entry]


def read_suite(path: Path) -> Suite:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise EvalkitError(f"The suite {path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise EvalkitError(f"{path.name} is not TOML in UTF-8: {first_line(error)}.") from error
    title, defaults = content.pop("title", None), content.pop("defaults", {})
    if unknown := content.keys() - PLANNED.keys():
        raise EvalkitError(f"{path.name} has {min(unknown)!r}. A suite takes title, defaults, {', '.join(PLANNED)}.")
    if not isinstance(title, str | None) or not isinstance(defaults, dict):
        raise EvalkitError(f"In {path.name}, title must be a string and defaults a table.")
    defaults = _with_underscores(defaults)
    entries = [
        _entry(command, given, defaults, path, number)
        for command, listed in content.items()
        for number, given in enumerate(_as_list(listed), 1)
    ]
    if entries and (unused := defaults.keys() - {"optional"}.union(*(entry.options for entry in entries))):
        raise EvalkitError(f"In {path.name}, no entry takes the default {min(unused)!r}. Remove it.")
    keyed = {entry.options["model"] for entry in entries if entry.options.get("key_env") == defaults.get("key_env", 0)}
    if len(keyed) > 1:
        raise EvalkitError(f"In {path.name}, the default key_env would go to several servers. Give it in each entry.")
    return Suite(path.resolve(), title, entries)


def _with_underscores(options: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in options.items()}


def _entry(command: str, given: Any, defaults: dict[str, Any], path: Path, number: int) -> Entry:
    kind, place = PLANNED[command], f"{path.name}, {command} entry {number}"
    inapplicable = {name for other in PLANNED.values() for name in other.model_fields} - kind.model_fields.keys()
    own = {"model": given} if isinstance(given, str) else _with_underscores(given) if isinstance(given, dict) else {}
    if (
        issubclass(kind, PromptOptions) and "data" not in defaults | own
    ):  # The haystack is generated, so it has no rows.
        inapplicable |= {"split", "limit", "field"}
    inapplicable |= set(OF_THIS_MACHINE if is_address((defaults | own).get("model")) else OF_A_SERVER)
    options = {name: value for name, value in defaults.items() if name not in inapplicable} | own
    if not isinstance(optional := options.pop("optional", False), bool):
        raise EvalkitError(f"{place}: optional must be true or false.")
    if not isinstance(options.get("model"), str):
        raise EvalkitError(f'{place} names no model. Write it as {{ model = "gpt2", ctx = 1024 }}.')
    if "out" in options or not isinstance(options.get("data", ""), str):
        raise EvalkitError(f"{place}: data takes one name, path or glob, and out is set by --out for all entries.")
    try:
        kind.parse({name: value for name, value in options.items() if name != "model"})
    except EvalkitError as error:
        raise EvalkitError(f"{place}: {error}") from error
    entry = Entry(command, options, path.resolve().parent, optional, number)
    if any("\0" in word for word in entry.arguments()):
        raise EvalkitError(f"{place} holds a NUL character. Remove it.")
    return entry
