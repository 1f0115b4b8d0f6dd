"""Users' own functions, named as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from evalkit.errors import EvalkitError, first_line


def names_function(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def without_folders(reference: str) -> str:
    file, _, function = reference.rpartition(":")
    return f"{Path(file).name}:{function}"


def load_function(reference: str) -> Callable[..., Any]:
    file, _, function = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    name = f"evalkit_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise EvalkitError(f"There is no file {file}. Give a Python file and a function: file.py:function.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, its neighbours can be imported.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise EvalkitError(f"{file} failed to run: {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.remove(str(path.parent))
    found = getattr(module, function, None)
    if not callable(found):
        raise EvalkitError(f"{file} has no function {function!r}.")
    return found
