"""Users' own functions and classes, named as `file.py:name`."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from evalkit.errors import EvalkitError, first_line
from evalkit.units import parse_path

_LIBRARIES = ("torch", "transformers", "kernels", "accelerate", "peft", "functools", "contextlib")
PACKAGES_IN_A_FORWARD = {*_LIBRARIES, *sys.stdlib_module_names, "evalkit", "huggingface_hub", "numpy", "packaging"}


def names_function(text: str) -> bool:
    return ".py:" in text


def without_folders(reference: str) -> str:
    file, _, function = reference.rpartition(":")
    return f"{Path(file).name}:{function}"


def is_from_library(function: Any) -> bool:
    """Whether torch or a Hugging Face library wrote it. A wrapper may borrow a name, so its globals decide."""
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    inner = getattr(function, "func" if isinstance(function, partial) else "__wrapped__", None)
    is_known = home.partition(".")[0] in _LIBRARIES
    return (is_known or inspect.isbuiltin(function)) and (inner is None or is_from_library(inner))


def code_hash(reference: str) -> str | None:
    """Of the file that holds the function; None if there is no such file."""
    path = parse_path(reference.rpartition(":")[0])
    return xxhash.xxh3_64_hexdigest(path.read_bytes()) if path.is_file() else None


def class_hash(kind: type) -> str:
    """Of its methods' bytecode, for a class that may have no file, as in a notebook."""
    codes = [value.__code__ for value in vars(kind).values() if inspect.isfunction(value)]
    parts = [
        (code.co_code, [value for value in code.co_consts if isinstance(value, int | float | str)]) for code in codes
    ]
    return xxhash.xxh3_64_hexdigest(repr([kind.__name__, parts]).encode())


def python_value(text: str) -> Any:
    """Numbers, booleans and other Python literals are read as such. Anything else stays a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return text


@contextmanager
def explained(culprit: str) -> Iterator[None]:
    """Users' code can raise anything. This makes one message of it, and `--debug` shows the traceback."""
    try:
        yield
    except EvalkitError, MemoryError:
        raise
    except Exception as error:
        raise EvalkitError(f"{culprit} failed: {type(error).__name__}: {first_line(error)}.") from error


def load_function(reference: str) -> Callable[..., Any]:
    file, _, function = reference.rpartition(":")
    path = parse_path(file).resolve()
    name = f"evalkit_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise EvalkitError(f"There is no file {file}. Give a Python file and a function: file.py:function.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script, its neighbours can be imported.
    try:
        # Not through the loader: its cache of compiled code misses an edit of the same size within a second.
        with explained(file):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    found = getattr(module, function, None)
    if not callable(found):
        raise EvalkitError(f"{file} has no function or class {function!r}.")
    return found
