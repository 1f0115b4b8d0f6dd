"""Makes a command's flags from its options class, so that each option is declared once."""

import math
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, get_annotations, signature
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from evalkit.cli import process
from evalkit.errors import DEBUG, EvalkitError
from evalkit.options import PLANNED, Options, flag_of
from evalkit.run.ranks import is_follower
from evalkit.units import parse_length

_SPELLINGS = {"memory": ["--memory", "--vram"], "progress": ["--progress/--no-progress"]}
_MODEL = "A short name (pythia-160m, gpt2), a Hub id, a folder, a glob of folders, file.py:factory or a server's URL."
# Every flag with a value is taken as a list, or all but the last of a repeated one would vanish unseen.
Models = Annotated[list[str], typer.Option("--model", metavar="MODEL", help=f"{_MODEL} Repeat it for several.")]
Model = Annotated[list[str], typer.Option("--model", metavar="MODEL", help=_MODEL)]
OptionalModel = Annotated[list[str] | None, typer.Option("--model", metavar="MODEL", help=_MODEL)]
_FOR_HELP = f"The command to plan, whose options follow: {', '.join(PLANNED)}. Default: score."
For = Annotated[list[str] | None, typer.Option("--for", metavar="COMMAND", help=_FOR_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print records as JSON, one a line.")]
_DEBUG_HELP = "Show tracebacks, also of fast paths that fail, and all warnings."
_Debug = Annotated[bool, typer.Option("--debug", envvar=DEBUG, help=_DEBUG_HELP)]
Records = Annotated[list[str] | None, typer.Argument(metavar="[RECORD RECORD]", help="Two records of one command.")]
Shown = Annotated[list[str], typer.Argument(metavar="RECORD [RECORD]", help="A record, or two of `score`.")]
_LOST_MODEL_HELP = "The record's model, if it cannot be found. With two records, give it once or twice."
LostModel = Annotated[list[str] | None, typer.Option("--model", metavar="MODEL", help=_LOST_MODEL_HELP)]
_FAIL_ABOVE_HELP = "Exit with 1 if B is worse by more than this, at any length, in the unit that is printed."
FailAbove = Annotated[list[str] | None, typer.Option("--fail-above", metavar="X", help=_FAIL_ABOVE_HELP)]
SuiteFile = Annotated[str | None, typer.Argument(metavar="[SUITE.toml]", help="Without one, nothing is run.")]
_SHOW_PROMPT_HELP = "Print that trial's prompt instead of running. Depth none is the control."
ShowPrompt = Annotated[str | None, typer.Option(metavar="CTX,DEPTH,TRIAL", help=_SHOW_PROMPT_HELP)]
_SHOW_SAMPLE_HELP = "Print that sample's prompt instead of running."
ShowSample = Annotated[str | None, typer.Option(metavar="TASK,CTX,SAMPLE", help=_SHOW_SAMPLE_HELP)]


def only(name: str, values: list[str] | None) -> str | None:
    if values and len(set(values)) > 1:
        raise EvalkitError(f"{flag_of(name)} takes one value, and has {values[0]!r} and {values[-1]!r}. Give it once.")
    return values[0] if values else None


def _value(options: type[Options], name: str, given: bool | list[str]) -> Any:
    if isinstance(given, bool) or options.is_repeated(name):
        return given
    return ",".join(given) if name in ("ctx", "depths", "format", "tasks") else only(name, given)


def parse_limit(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(limit := float(text)):
            return limit
    raise EvalkitError(f"--fail-above takes a number, as in 0.01 for a loss or 3 for points; not {text!r}.")


def parse_trial(text: str) -> tuple[int, float | None, int]:
    try:
        ctx, depth, trial = text.lower().split(",")
        return parse_length(ctx), None if depth == "none" else float(depth.removesuffix("%")), int(trial)
    except ValueError as error:
        raise EvalkitError(
            f"--show-prompt takes a length, a depth and a trial, as in 2k,50,1; not {text!r}."
        ) from error


def parse_sample(text: str) -> tuple[str, int, int]:
    try:
        task, ctx, sample = text.rsplit(",", 2)
        return task, parse_length(ctx), int(sample)
    except ValueError as error:
        raise EvalkitError(
            f"--show-prompt takes a task, a length and a sample, as in stories,2k,1; not {text!r}."
        ) from error


def with_options(options: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command's `**given` receives the options that the user gave, as text for the class to validate."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(debug: bool, **values: Any) -> None:
            process.prepare(quiet=is_follower(), debug=debug)
            given = {name: value for name, value in values.items() if value is not None}
            command(
                **{name: _value(options, name, value) if name in fields else value for name, value in given.items()}
            )

        own = [p for p in signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        # A command's own options, declared last, are listed first.
        names = [name for kind in options.__mro__ for name in get_annotations(kind)]
        fields = {name: options.model_fields[name] for name in names if name in options.model_fields}
        debug = Parameter("debug", Parameter.KEYWORD_ONLY, default=False, annotation=_Debug)
        parameters = [*own, *(_flag(name, field) for name, field in fields.items()), debug]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _flag(name: str, field: FieldInfo) -> Parameter:
    kind = bool if field.annotation is bool else list[str]
    spellings = _SPELLINGS.get(name, [flag_of(name)])
    flag = typer.Option(*spellings, help=field.description, metavar=field.title, show_default=False)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag])
