"""A model from a user's own code: `--model file.py:factory`."""

import ast
from typing import Any

from evalkit.errors import EvalkitError, first_line
from evalkit.usercode import load_function


def call_factory(reference: str, arguments: tuple[str, ...]) -> tuple[Any, Any]:
    """The model, and its tokenizer if the factory returns the two."""
    function, keywords = load_function(reference), dict(map(_parse_argument, arguments))
    try:
        made = function(**keywords)
    except Exception as error:
        raise EvalkitError(f"{reference} failed: {type(error).__name__}: {first_line(error)}.") from error
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)


def _parse_argument(text: str) -> tuple[str, Any]:
    """Numbers, booleans and other Python literals are read as such; anything else stays a string."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise EvalkitError(f"--model-arg takes NAME=VALUE, not {text!r}.")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return name, value
