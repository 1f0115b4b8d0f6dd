"""`make keywords`: writes `evalkit/keywords.py` from the option classes, so that each option is declared once.

Type checkers and editors read only source text. They cannot see into a class that makes keywords at run time.
"""

import inspect
import subprocess
import sys
import textwrap
import types
import typing
from collections import abc
from pathlib import Path

from pydantic import BaseModel, BeforeValidator

from evalkit import options

TARGET = Path(options.__file__).with_name("keywords.py")
_HEADER = '''"""The calls' keywords, for editors and type checkers. `make keywords` writes this from `options.py`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Required, TypedDict

lazy from evalkit.task.interface import Task
'''
# The calls spell these out in their own signatures: they are positional, or decide whether a list comes back.
_IN_SIGNATURES = {
    "ModelOptions": ["extend", "cache", "weights"],
    "MeasureOptions": ["tokenizer"],
    "ScoreOptions": ["ctx"],
    "ShowOptions": ["tokenizer", "extend", "cache"],
    "EngineOptions": ["tokenizer"],
}
_ALIASES = {"memory": ["memory", "vram"]}


def accepted(annotation: typing.Any) -> list[str]:
    """The types that a caller may give: for an option with a parser, those that the parser takes."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        parsers = [item.func for item in arguments[1:] if isinstance(item, BeforeValidator)]
        return accepted(next(iter(inspect.get_annotations(parsers[0]).values())) if parsers else arguments[0])
    if origin in (typing.Union, types.UnionType):
        return list(dict.fromkeys(name for argument in arguments for name in accepted(argument)))
    if origin is typing.Literal:
        return [f"Literal[{', '.join(map(repr, arguments))}]"]
    if origin is dict:
        return ["dict[str, Any]"]
    if origin in (tuple, abc.Sequence, abc.Iterable):
        return [f"{'Iterable' if origin is abc.Iterable else 'Sequence'}[{' | '.join(accepted(arguments[0]))}]"]
    special = {Path: ["str", "Path"], BaseModel: ["Task"], types.NoneType: ["None"]}
    return special.get(annotation) or [annotation.__name__]


def class_text(kind: type[options.Options]) -> str:
    parents = [parent for parent in kind.__bases__ if parent is not options.Options]
    inherited = {name for parent in parents for name in getattr(parent, "model_fields", ())}
    bases = ", ".join(parent.__name__.replace("Options", "Keywords") for parent in parents) or "TypedDict"
    lines = [f"class {kind.__name__.replace('Options', 'Keywords')}({bases}, total=False):"]
    for name, annotation in inspect.get_annotations(kind).items():
        if name not in inherited and name not in _IN_SIGNATURES.get(kind.__name__, ()):
            field, hint = kind.model_fields[name], " | ".join(accepted(annotation))
            hint = f"Required[{hint}]" if field.is_required() else hint
            for key in _ALIASES.get(name, [name]):
                lines += [f"    {key}: {hint}", *textwrap.wrap(f'"""{field.description}"""', 116, **_INDENT)]
    return "\n".join(lines)


_INDENT: dict[str, typing.Any] = {"initial_indent": "    ", "subsequent_indent": "    "}


def module_text() -> str:
    kinds = [kind for kind in vars(options).values() if isinstance(kind, type) and issubclass(kind, options.Options)]
    text = "\n\n".join([_HEADER, *map(class_text, kinds[1:])])
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.run(formatter, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    TARGET.write_text(module_text())
