"""The commands. Each imports its work when it is called, so that `--help` answers at once."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from evalkit import __version__
from evalkit.cli import process
from evalkit.cli.flags import Json, Model, with_options
from evalkit.engine.ranks import is_follower
from evalkit.errors import EvalkitError
from evalkit.options import PlanOptions, ScoreOptions

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evalkit {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """How well a language model predicts text, and how much context it can really use."""
    process.prepare(quiet=is_follower())


def _print(records: Iterable[Any], as_json: bool, as_text: Callable[[Any], str]) -> None:
    for record in records:
        if not is_follower():
            print(record.model_dump_json() if as_json else as_text(record), flush=True)


@app.command()
@with_options(ScoreOptions)
def score(model: Model, json: Json = False, **given: Any) -> None:
    """Measure a model's loss, perplexity and bits per byte on a text."""
    from evalkit.cli import show
    from evalkit.measures.score import score_all

    _print(score_all(model, None, ScoreOptions.parse(given)), json, show.score)


@app.command()
@with_options(PlanOptions)
def plan(model: Model, json: Json = False, **given: Any) -> None:
    """Show how a model would run within a memory budget, without its weights."""
    from evalkit.cli import show
    from evalkit.measures.plan import plan

    _print([plan(model, **given)], json, show.plan)


def main() -> None:
    try:
        app(prog_name="evalkit")
    except EvalkitError as error:
        print(f"evalkit: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        print(
            f"evalkit: {error.strerror or error}{place}. Mend that, and the same command goes on.",
            file=sys.stderr,
        )
        sys.exit(2)
