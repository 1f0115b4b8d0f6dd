"""A model from a user's own code: `--model file.py:factory`."""

from typing import Any

from evalkit.errors import EvalkitError
from evalkit.usercode import explained, load_function, python_value


def call_factory(reference: str, arguments: tuple[str, ...]) -> tuple[Any, Any]:
    """The model, and its tokenizer if the factory returns the two."""
    function, keywords = load_function(reference), {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals or not name.isidentifier():
            raise EvalkitError(f"--model-arg takes NAME=VALUE, not {argument!r}.")
        keywords[name] = python_value(value)
    with explained(reference):
        made = function(**keywords)
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)
