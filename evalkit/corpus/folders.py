"""Which files a path, a glob or a folder names."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from evalkit.corpus.opening import format_suffix
from evalkit.corpus.tables import TABLE_SUFFIXES
from evalkit.corpus.token_files import TOKEN_SUFFIXES
from evalkit.errors import EvalkitError
from evalkit.units import counted, parse_path

log = logging.getLogger(__name__)

PROSE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
CODE_SUFFIXES = tuple(
    f".{name}"
    for name in (  # noqa: SIM905
        "asm bash c cc cjs clj cmake cpp cs css cu cuh cxx dart el elm erl ex exs f90 go groovy h hh hpp hs html java "
        "jl js jsx kt kts lean lisp lua m mjs ml mli mm nim php pl proto ps1 py pyi pyx r rb rs scala scss sh sol sql "
        "sv svelte swift tex tf ts tsx v vhd vue zig zsh"
    ).split()
)
# A script or two beside a set of texts, such as the one that fetched them, is not part of it.
_STRAY_CODE_SHARE = 0.1
_SPLITS, _SHARDS = "dataset_dict.json", "state.json"


def natural_order(path: Path | str) -> list[str]:
    """Sorts `part2` before `part10`."""
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]


def find_files(pattern: str) -> list[Path]:
    """A file, the files that a glob matches, or those that make up a folder's text. Empty if it names nothing."""
    path = parse_path(pattern)
    if not path.is_dir():
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        return sorted((match for match in matches if not match.is_dir()), key=natural_order)
    if shards := _json_list(path / _SHARDS, "_data_files"):  # One split, as `save_to_disk` writes it.
        return [path / shard["filename"] for shard in shards]
    visible = list(_visible_files(path, set()))
    chosen = _choose(path, visible)
    if left_out := len(visible) - len(chosen):
        kinds = ", ".join(sorted({file.suffix or file.name for file in set(visible) - set(chosen)})[:8])
        log.info("Left out of %s: %s (%s). A glob takes any file.", pattern, counted(left_out, "file"), kinds)
    return sorted(chosen, key=natural_order)


def saved_splits(pattern: str) -> list[str]:
    """The splits in a folder that `DatasetDict.save_to_disk` wrote, each a subfolder. Empty for any other path."""
    return _json_list(parse_path(pattern) / _SPLITS, "splits")


def _json_list(file: Path, name: str) -> list:
    try:
        return list(json.loads(file.read_bytes())[name])
    except OSError, ValueError, KeyError, TypeError:  # It is not the file that `datasets` writes under this name.
        return []


def _choose(folder: Path, files: list[Path]) -> list[Path]:
    """The files that are a folder's text: its prose, code, tables or token ids, judged by their sizes."""
    prose, code, tables, ids = (
        [file for file in files if format_suffix(file) in suffixes]
        for suffixes in (PROSE_SUFFIXES, CODE_SUFFIXES, TABLE_SUFFIXES, TOKEN_SUFFIXES)
    )
    if saved := next((file for file in files if file.name == _SHARDS and _json_list(file, "_data_files")), None):
        raise EvalkitError(f"{saved.parent} is a data set from `save_to_disk`. Give --data that folder itself.")
    prose_bytes, code_bytes, table_bytes = (
        sum(file.stat().st_size for file in group) for group in (prose, code, tables)
    )
    has_code = code_bytes > _STRAY_CODE_SHARE * (prose_bytes + table_bytes)
    if has_code and code_bytes >= table_bytes:  # A repository, whose tables are settings and fixtures.
        return code + prose
    texts = code if has_code else prose
    if texts and tables:
        globs = [f"'{folder / '**' / ('*' + ''.join(group[0].suffixes[-2:]))}'" for group in (texts, tables)]
        raise EvalkitError(
            f"{folder} holds both texts ({texts[0].name}) and tables ({tables[0].name}). "
            f"Choose with a glob: --data {' or '.join(globs)}."
        )
    if not (texts or tables or ids):
        example = folder / "**" / f"*{files[0].suffix if files else '.txt'}"
        raise EvalkitError(
            f"{folder} holds no texts, code, tables or token ids. For other files give a glob: '{example}'."
        )
    return texts or tables or ids


def _visible_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links to folders are followed. A folder that is reached twice, as in a loop, is read once."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(folder), key=lambda name: ((folder / name).is_symlink(), name)):
        path = folder / name
        if name.startswith(".") or name == "__pycache__":
            continue
        if not path.exists():
            raise EvalkitError(f"{path} is a broken link, which may stand for part of the text. Mend or remove it.")
        if not path.is_dir():
            yield path
        elif name == "node_modules" or (path / "pyvenv.cfg").exists():
            log.info("Left out: %s, which holds installed packages.", path)
        else:
            yield from _visible_files(path, seen)
