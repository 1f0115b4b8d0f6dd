"""The commands. Their work is imported lazily, so that `--help` answers at once."""

import logging
import os
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import evalkit
from evalkit import options
from evalkit.cli import flags
from evalkit.cli.flags import only, with_options
from evalkit.errors import FAILURE_FILE, EvalkitError
from evalkit.run.ranks import is_follower
lazy from evalkit import api
lazy from evalkit.cli import show
lazy from evalkit.host import ran_out
lazy from evalkit.integrations import lm_eval_run
lazy from evalkit.records.gate import gate, require_same_windows

log = logging.getLogger(__name__)


class _Commands(TyperGroup):
    """`plan` has the options of the command that `--for` names, so there is a hidden command for each of those."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--for=") else [word])]
        if args[0] == "plan" and (command := only("for", [name for flag, name in pairwise(words) if flag == "--for"])):
            options.options_to_plan(command)  # Refuses an unknown one, before its options are found unknown too.
            args = [f"plan --for {command}", *args[1:]]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evalkit {evalkit.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """How well a language model predicts text, and how much context it can really use."""


def _print(records: Iterable[Any], as_json: bool, form: str) -> list[Any]:
    """Each as soon as it is there. `form` names the function of `show.py` that turns one into text."""
    printed = []
    for record in records:
        printed.append(record)
        if not is_follower() and (text := record.model_dump_json() if as_json else getattr(show, form)(record)):
            print(text, flush=True)
    return printed


def _print_paired(records: Iterable[Any], as_json: bool, form: str) -> list[Any]:
    """And after them, how each set-up differs from the unchanged model."""
    printed = _print(records, as_json, form)
    if len(printed) > 1 and not as_json:
        _print([printed], False, "paired")
    return printed


@app.command()
@with_options(options.ScoreOptions)
def score(model: flags.Models, json: flags.Json = False, **given: Any) -> None:
    """Measure a model's loss, perplexity and bits per byte on a text."""
    records = _print_paired(api.score_records(model, None, options.ScoreOptions.parse(given)), json, "score")
    if len(model) > 1 and not json:
        _print([records], False, "ranked")


@app.command()
@with_options(options.CurveOptions)
def curve(model: flags.Models, json: flags.Json = False, **given: Any) -> None:
    """Score the same tokens with more and more context, to see how much of it helps."""
    _print_paired(api.plotted_records(api.Curve, model, None, options.CurveOptions.parse(given)), json, "curve")


@app.command()
@with_options(options.NeedleOptions)
def needle(model: flags.Models, json: flags.Json = False, show_prompt: flags.ShowPrompt = None, **given: Any) -> None:
    """Hide a fact in a long prompt and ask for it, at each length and depth."""
    if show_prompt is not None:
        print(api.needle_prompt(str(only("model", model)), at=flags.parse_trial(show_prompt), **given), end="")
    else:
        _print_paired(api.plotted_records(api.Needle, model, None, options.NeedleOptions.parse(given)), json, "needle")


@app.command()
@with_options(options.TasksOptions)
def tasks(model: flags.Models, json: flags.Json = False, show_prompt: flags.ShowSample = None, **given: Any) -> None:
    """Say how much context a model can really use, by a suite of tasks or by other people's."""
    if show_prompt is not None:
        print(api.task_prompt(str(only("model", model)), at=flags.parse_sample(show_prompt), **given), end="")
        return
    _print_paired(api.task_records(model, None, options.TasksOptions.parse(given)), json, "tasks")


@app.command()
@with_options(options.CompareOptions)
def compare(
    records: flags.Records = None,
    model: flags.OptionalModel = None,
    fail_above: flags.FailAbove = None,
    json: flags.Json = False,
    **given: Any,
) -> None:
    """Compare two records, or one set-up --against another, with a paired interval."""
    subjects = [*(records or []), *(model or [])]
    if len(subjects) != (1 if model else 2):
        raise EvalkitError(
            "Give two records, or one --model with --against, as in --against model=gpt2. "
            "To rank more, repeat --model in `evalkit score`."
        )
    limit = flags.parse_limit(str(only("fail_above", fail_above))) if fail_above else None
    (found,) = _print([evalkit.compare(*subjects, **given)], json, "comparison")
    if limit is not None:
        if records:
            require_same_windows(found)
        fails, message = gate(found, limit)
        if not is_follower():
            print(message, file=sys.stderr)
        raise typer.Exit(int(fails))


@app.command("show")
@with_options(options.ShowOptions)
def show_worst(records: flags.Shown, model: flags.LostModel = None, json: flags.Json = False, **given: Any) -> None:
    """Show where a model goes wrong: its hardest documents, worst tokens or failed replies."""
    if len(records) > 2:
        raise EvalkitError(f"Give one record, or two to see their difference; not {len(records)}.")
    _print([evalkit.show(*records, model=model, **given)], json, "findings")


@app.command()
@with_options(options.LmEvalOptions)
def lm_eval(model: flags.Model, json: flags.Json = False, **given: Any) -> None:
    """Run lm-eval's tasks on evalkit's engine, with its budget and methods."""
    results = lm_eval_run.lm_eval(only("model", model), **given)
    if not is_follower():
        print(lm_eval_run.as_text(results, json))


@app.command()
@with_options(options.LeaderboardOptions)
def leaderboard(suite: flags.SuiteFile = None, **given: Any) -> None:
    """Run what a suite lacks, then write the tables, plots, page and model cards."""
    site = evalkit.leaderboard(suite, **given)
    if given.get("check"):
        print("The tables are in step with the records.")
    else:
        _print([site], False, "leaderboard")
    for entry in site.failed:
        print(f"evalkit: {entry['Model']}, {entry['Run']} failed: {entry['Reason']}", file=sys.stderr)
    if site.failed:
        raise typer.Exit(1)


def plan(model: flags.Models, for_: flags.For = None, json: flags.Json = False, **given: Any) -> None:
    """Show a command's memory, tokens and time, without reading the weights."""
    command: Any = only("for", for_) or "score"
    _print([evalkit.plan(model, for_=command, **given)], json, "plan")


app.command()(with_options(options.ScoreOptions)(plan))
for _name, _options in options.PLANNED.items():
    app.command(f"plan --for {_name}", hidden=True)(with_options(_options)(plan))


@app.command()
@with_options(options.TrainOptions)
def train(model: flags.OptionalModel = None, json: flags.Json = False, **given: Any) -> None:
    """Train a baseline or a concept model, and score it."""
    trained = evalkit.train(only("model", model), **given)
    _print([trained.record], json, "concepts" if given.get("concepts") else "score")
    print(f"Checkpoint: {trained.folder}\nPlot: {trained.folder.parent / 'training.png'}", file=sys.stderr)


@app.command()
@with_options(options.ConceptOptions)
def concepts(model: flags.Model, json: flags.Json = False, **given: Any) -> None:
    """Score a model that predicts the next sentence's embedding, beside baselines."""
    _print([evalkit.concepts(only("model", model), **given)], json, "concepts")


def main() -> None:
    try:
        app(prog_name="evalkit")
    except EvalkitError as error:
        _fail(str(error))
    except MemoryError:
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
