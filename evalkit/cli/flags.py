"""Makes a command's flags from its options class, so that each option is declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from evalkit.errors import EvalkitError
from evalkit.units import parse_length

_SPELLINGS = {"memory": ["--memory", "--vram"], "progress": ["--progress/--no-progress"]}
_REPEATED = {"extend", "model_arg", "against"}

_MODEL = typer.Option(
    "--model",
    metavar="MODEL",
    help="A short name (pythia-160m, gpt2), a Hub id, a folder, a glob of folders or file.py:factory.",
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Json = Annotated[bool, typer.Option("--json", help="Print records as JSON, one a line.")]
Records = Annotated[list[str] | None, typer.Argument(metavar="[RECORD RECORD]", help="Two records of `score`.")]
SuiteFile = Annotated[str | None, typer.Argument(metavar="[SUITE.toml]", help="Without one, nothing is run.")]
ShowPrompt = Annotated[
    str | None,
    typer.Option(
        metavar="CTX,DEPTH,TRIAL",
        help="Print that trial's prompt instead of running. Depth none is the control.",
    ),
]


def parse_trial(text: str) -> tuple[int, float | None, int]:
    try:
        ctx, depth, trial = text.lower().split(",")
        return parse_length(ctx), None if depth == "none" else float(depth.removesuffix("%")), int(trial)
    except ValueError as error:
        raise EvalkitError(
            f"--show-prompt takes a length, a depth and a trial, as in 2k,50,1; not {text!r}."
        ) from error


def with_options(options: type[BaseModel]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's `**given` receives the options that the user gave, as text for the class to validate."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value is not None})

        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        # A command's own options, declared last, are listed first.
        names = [name for kind in options.__mro__ for name in inspect.get_annotations(kind)]
        fields = {name: options.model_fields[name] for name in names if name in options.model_fields}
        parameters = [*own, *(_flag(name, field) for name, field in fields.items())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kind = bool if field.annotation is bool else list[str] if name in _REPEATED else str
    spellings = _SPELLINGS.get(name, ["--" + name.replace("_", "-")])
    flag = typer.Option(*spellings, help=field.description, metavar=field.title, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )
