"""The commands. Each imports its work when it is called, so that `--help` answers at once."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from evalkit import __version__
from evalkit.cli.flags import (
    Json,
    Model,
    Models,
    OptionalModel,
    Records,
    ShowPrompt,
    SuiteFile,
    only,
    parse_trial,
    with_options,
)
from evalkit.errors import FAILURE_FILE, EvalkitError
from evalkit.options import (
    CompareOptions,
    ConceptOptions,
    CurveOptions,
    LeaderboardOptions,
    NeedleOptions,
    PlanOptions,
    ScoreOptions,
    TrainOptions,
)
from evalkit.run.ranks import is_follower

log = logging.getLogger(__name__)
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evalkit {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """How well a language model predicts text, and how much context it can really use."""


def _print(records: Iterable[Any], as_json: bool, as_text: Callable[[Any], str]) -> list[Any]:
    """Each as soon as it is there."""
    printed = []
    for record in records:
        printed.append(record)
        if not is_follower():
            print(record.model_dump_json() if as_json else as_text(record), flush=True)
    return printed


@app.command()
@with_options(ScoreOptions)
def score(model: Models, json: Json = False, **given: Any) -> None:
    """Measure a model's loss, perplexity and bits per byte on a text."""
    from evalkit import api
    from evalkit.cli import show

    records = _print(api.score_records(model, None, ScoreOptions.parse(given)), json, show.score)
    if len(model) > 1 and not json:
        _print([records], False, show.ranked)


@app.command()
@with_options(CurveOptions)
def curve(model: Models, json: Json = False, **given: Any) -> None:
    """Score the same tokens with more and more context, to see how much of it helps."""
    from evalkit import api
    from evalkit.cli import show

    _print(api.plotted_records(api.Curve, model, None, CurveOptions.parse(given)), json, show.curve)


@app.command()
@with_options(NeedleOptions)
def needle(model: Models, json: Json = False, show_prompt: ShowPrompt = None, **given: Any) -> None:
    """Hide a fact in a long prompt and ask for it, at each length and depth."""
    from evalkit import api
    from evalkit.cli import show

    if show_prompt is not None:
        print(api.needle_prompt(str(only("model", model)), at=parse_trial(show_prompt), **given), end="")
    else:
        _print(api.plotted_records(api.Needle, model, None, NeedleOptions.parse(given)), json, show.needle)


@app.command()
@with_options(CompareOptions)
def compare(records: Records = None, model: OptionalModel = None, json: Json = False, **given: Any) -> None:
    """Compare two records, or one set-up --against another, with a paired interval."""
    from evalkit import api
    from evalkit.cli import show

    subjects = [*(records or []), *(model or [])]
    if len(subjects) != (1 if model else 2):
        raise EvalkitError(
            "Give two records, or one --model with --against, as in --against model=gpt2. "
            "To rank more, repeat --model in `evalkit score`."
        )
    _print([api.compare(*subjects, **given)], json, show.comparison)


@app.command()
@with_options(LeaderboardOptions)
def leaderboard(suite: SuiteFile = None, **given: Any) -> None:
    """Run what a suite lacks, then write the tables, plots, page and model cards."""
    from evalkit.cli import show
    from evalkit.suite.leaderboard import leaderboard

    site = leaderboard(suite, **given)
    print("The tables are in step with the records." if given.get("check") else show.leaderboard(site))
    for entry in site.failed:
        print(f"evalkit: {entry['Model']}, {entry['Run']} failed: {entry['Reason']}", file=sys.stderr)
    if site.failed:
        raise typer.Exit(1)


@app.command()
@with_options(PlanOptions)
def plan(model: Model, json: Json = False, **given: Any) -> None:
    """Show how a model would run within a memory budget, without its weights."""
    from evalkit.api import plan
    from evalkit.cli import show

    _print([plan(str(only("model", model)), **given)], json, show.plan)


@app.command()
@with_options(TrainOptions)
def train(model: OptionalModel = None, json: Json = False, **given: Any) -> None:
    """Train a baseline or a concept model, and score it."""
    from evalkit.cli import show
    from evalkit.training.baseline import train

    trained = train(only("model", model), **given)
    _print([trained.record], json, show.concepts if given.get("concepts") else show.score)
    print(f"Checkpoint: {trained.folder}\nPlot: {trained.folder.parent / 'training.png'}", file=sys.stderr)


@app.command()
@with_options(ConceptOptions)
def concepts(model: Model, json: Json = False, **given: Any) -> None:
    """Score a model that predicts the next sentence's embedding, beside baselines."""
    from evalkit.cli import show
    from evalkit.training.concept_models.measure import concepts

    _print([concepts(only("model", model), **given)], json, show.concepts)


def main() -> None:
    try:
        app(prog_name="evalkit")
    except EvalkitError as error:
        _fail(str(error))
    except MemoryError:
        from evalkit.host import ran_out

        _fail(str(ran_out("while the text or the results were handled")))
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        _fail(f"{error.strerror or error}{place}. Mend that, and the same command goes on.")


def _fail(message: str) -> None:
    log.debug("The error's traceback:", exc_info=True)
    print(f"evalkit: {message}", file=sys.stderr)
    if path := os.environ.get(FAILURE_FILE):
        Path(path).write_text(message, "utf-8", "replace")
    sys.exit(2)
