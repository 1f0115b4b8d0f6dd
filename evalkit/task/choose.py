"""Which tasks a `--task` names."""

import os
import re
from collections import Counter
from pathlib import Path

from evalkit.corpus.folders import find_files, natural_order
from evalkit.corpus.opening import format_suffix
from evalkit.corpus.tables import TABLE_SUFFIXES
from evalkit.errors import EvalkitError
from evalkit.options import NeedleOptions, TasksOptions
from evalkit.plugins import choose
from evalkit.task import SUITE, TASKS
from evalkit.task.described import tasks_of_description
from evalkit.task.files import OwnNeedles, task_from_file
from evalkit.task.interface import Task
from evalkit.task.shelf import Spool
from evalkit.task.tables import RULER_TASK, rows_of, tasks_of_table
from evalkit.units import LONGEST_CONTEXT, format_length, parse_path
from evalkit.usercode import names_function

_SETS = {"suite": SUITE} | {kind.family: [other for other in SUITE if other.family == kind.family] for kind in SUITE}
# Such a file is named after its split, and its folder after the task.
_SPLIT_NAME = re.compile(r"(validation|valid|val|dev|test|train|data)(-[0-9]+-of-[0-9]+)?", re.IGNORECASE)


def parse_task(options: NeedleOptions) -> Task:
    """The one task of a needle grid."""
    given = options.task
    if isinstance(given, str) and given not in TASKS:
        path = parse_path(given)
        if path.is_dir() or (path.is_file() and format_suffix(path) == ".toml"):
            raise EvalkitError(f"{path.name} has no depths, so it is for `evalkit tasks`.")
        if path.is_file():
            return task_from_file(path, options)
    return choose(given, "--task", Task, TASKS)  # type: ignore[type-abstract]


def parse_tasks(options: TasksOptions) -> list[Task]:
    tasks, spool = list[Task](), Spool()
    for given in options.task:
        if isinstance(given, str) and not given.strip():  # As a path, it would be the whole working folder.
            raise EvalkitError("--task is empty. Give a task's name, a file or a folder.")
        names = [name.strip().lower() for name in given.split(",")] if isinstance(given, str) else []
        if names and all(name in TASKS or name in _SETS for name in names):
            kinds = (kind for name in names for kind in _SETS.get(name) or [TASKS[name]])
            tasks += [kind() for kind in dict.fromkeys(kinds) if not any(type(task) is kind for task in tasks)]
        elif isinstance(given, str) and not names_function(given) and (files := task_files(given)):
            tasks += _from_files(given, files, options, spool)
        elif isinstance(given, str) and not names_function(given) and re.search(r"[/\\*.]", given):
            raise EvalkitError(f"--task {given} names no file, nor a folder that holds a table or a .toml.")
        else:
            unknown = next((name for name in names if name not in TASKS and name not in _SETS), given)
            tasks.append(choose(given if ":" in str(given) else unknown, "--task", Task, TASKS))  # type: ignore[type-abstract]
    places = Counter((facts.name, facts.ctx) for facts in (task.facts() for task in tasks))
    if repeated := [name for (name, _), times in places.items() if times > 1]:
        raise EvalkitError(
            f"Two tasks are named {repeated[0]!r}. Give each once, in one file, under a name of its own."
        )
    return tasks


def task_files(given: str) -> list[Path]:
    """Of a folder: its descriptions if it has any, since the tables beside them are their sources. Else its tables."""
    if not (folder := parse_path(given)).is_dir():
        return find_files(given)
    walk = (Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    files = [file for file in walk if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
    files = [file for file in files if file.name not in ("dataset_info.json", "state.json", "dataset_dict.json")]
    described = [file for file in files if format_suffix(file) == ".toml"]
    return sorted(described or [file for file in files if format_suffix(file) in TABLE_SUFFIXES], key=natural_order)


def _from_files(given: str, files: list[Path], options: TasksOptions, spool: Spool) -> list[Task]:
    tasks, skipped = list[Task](), set[int]()
    for file in files:
        if format_suffix(file) == ".toml":
            tasks += tasks_of_description(file, options.encoding, bool(options.ctx), spool)
            continue
        name, ctx = _name_and_length(file, is_one_of_several=parse_path(given) != file)
        if ctx and options.ctx and ctx not in options.ctx:
            skipped.add(ctx)
        elif "needle" in next(rows_of(file, options.encoding), {}):
            tasks.append(OwnNeedles(path=file, encoding=options.encoding))
        else:
            source = re.sub(r"^[^*?[]*[/\\]", "", given.rstrip("/\\"))  # Folders above it may be private.
            tasks += tasks_of_table(file, name, {"source": source, "ctx": ctx}, options.encoding, spool)
    if not tasks:
        lengths = ", ".join(map(format_length, sorted(skipped)))
        raise EvalkitError(
            f"{Path(given).name} has samples for {lengths} only. Give --ctx one of those, or leave it out."
        )
    return tasks


def _name_and_length(file: Path, is_one_of_several: bool) -> tuple[str, int | None]:
    """RULER keeps LENGTH/TASK/validation.jsonl, and kvpress LENGTH/test.parquet."""
    folders, stem = [folder.name for folder in file.absolute().parents[:3]], file.name.partition(".")[0]
    lengths = {folder: int(folder) for folder in folders if re.fullmatch("[1-9][0-9]{2,7}", folder)}
    # A year is no length. Outside RULER's own layout, only a round number is taken for one.
    of_ruler = folders[1:2] if RULER_TASK.fullmatch(folders[0]) else []
    lengths = {name: n for name, n in lengths.items() if name in of_ruler or n % 512 == 0 or n % 4000 == 0}
    lengths = {name: n for name, n in lengths.items() if n <= LONGEST_CONTEXT}
    names_task = RULER_TASK.fullmatch(folders[0]) or (is_one_of_several and folders[0] not in lengths)
    return folders[0] if names_task and _SPLIT_NAME.fullmatch(stem) else stem, next(iter(lengths.values()), None)
