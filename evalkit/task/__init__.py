"""Tasks make samples and grade replies. To add one, subclass `Task` or `NeedleTask`, and list it here."""

from pathlib import Path

from evalkit.options import NeedleOptions
from evalkit.plugins import choose
from evalkit.task.files import task_from_file
from evalkit.task.interface import Task
from evalkit.task.retrieval import Catalogue, MultiKey, MultiQuery, MultiValue, Passkey
from evalkit.task.tracing import Chain

_BUILT_IN: list[type[Task]] = [Passkey, Catalogue, MultiKey, MultiValue, MultiQuery, Chain]
TASKS = {kind.name: kind for kind in _BUILT_IN}


def parse_task(options: NeedleOptions) -> Task:
    given = options.task
    if isinstance(given, str) and given not in TASKS and (path := Path(given).expanduser()).is_file():
        return task_from_file(path, options)
    return choose(given, "--task", Task, TASKS)  # type: ignore[type-abstract]
