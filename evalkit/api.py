"""The verbs. Each takes its command's options as keywords, and does all that the command does but print.

`docs/python.md` says what each returns.
"""

# A string is also a sequence, which makes the overloads for one record and for a list seem to overlap.
# mypy: disable-error-code="overload-overlap"

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, Unpack, overload

lazy import pandas as pd
lazy from torch import nn

from evalkit import options as opts
from evalkit.backends.interface import Backend
from evalkit.backends.local.memory.preview import PlanReport, preview
from evalkit.backends.local.memory.rehearsal import open_rehearsal
from evalkit.errors import EvalkitError
from evalkit.keywords import CompareKeywords, CurveKeywords, NeedleKeywords, ScoreKeywords, TasksKeywords
from evalkit.measures.compare import compare_set_ups
from evalkit.measures.curve import Curve
from evalkit.measures.grid import Grid
from evalkit.measures.needle import Needle
from evalkit.measures.score import Score
from evalkit.measures.task_cells import TaskCells
from evalkit.measures.tasks import Tasks
from evalkit.methods import Cache, Method
from evalkit.methods.treatments import is_sweep
from evalkit.models.names import NumberedAddress, is_address
from evalkit.models.saved import expand_glob, step_of
from evalkit.outdated import why_outdated
from evalkit.records.comparison import compare_records
from evalkit.records.paired import LengthComparison, LengthRecord, compare_lengths
from evalkit.records.schema import Comparison, CurveRecord, NeedleRecord, ScoreRecord, TasksRecord
from evalkit.records.store import Store, read_record
from evalkit.report import pictures
from evalkit.run.command import Command
from evalkit.run.lifecycle import Measure
from evalkit.run.ranks import is_follower
from evalkit.units import parse_path
lazy from evalkit.measures.token_losses import token_table

log = logging.getLogger(__name__)

# A short name, a Hub id, a folder, `file.py:factory`, a server's address, a live model or a back end.
type Model = str | Path | nn.Module | Backend
type Models = Model | Sequence[Model]
type Extend = str | Method
type Extends = Extend | Sequence[Extend]
type Caching = str | Cache
type Cachings = Caching | Sequence[Caching]
type Ctx = int | str | None
type Ctxs = Ctx | Sequence[int | str]


@overload
def score(
    model: Model,
    tokenizer: Any = None,
    *,
    ctx: Ctx = ...,
    extend: Extend = ...,
    cache: Caching = ...,
    weights: str = ...,
    **options: Unpack[ScoreKeywords],
) -> ScoreRecord: ...
@overload
def score(
    model: Models,
    tokenizer: Any = None,
    *,
    ctx: Ctxs = ...,
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[ScoreKeywords],
) -> list[ScoreRecord]: ...
def score(model: Models, tokenizer: Any = None, **options: Any) -> ScoreRecord | list[ScoreRecord]:
    """Score a text. Returns one record, or a list for several contexts, methods or models, or for a glob of them."""
    asked = opts.ScoreOptions.parse(options)
    return _one_or_list(list(score_records(model, tokenizer, asked)), asked)


@overload
def curve(
    model: Model,
    tokenizer: Any = None,
    *,
    extend: Extend = ...,
    cache: Caching = ...,
    weights: str = ...,
    **options: Unpack[CurveKeywords],
) -> CurveRecord: ...
@overload
def curve(
    model: Models,
    tokenizer: Any = None,
    *,
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[CurveKeywords],
) -> list[CurveRecord]: ...
def curve(model: Models, tokenizer: Any = None, **options: Any) -> CurveRecord | list[CurveRecord]:
    """Score the same tokens with each context. Returns one record, or a list for several methods or models."""
    asked = opts.CurveOptions.parse(options)
    return _one_or_list(list(plotted_records(Curve, model, tokenizer, asked)), asked)


@overload
def needle(
    model: Model,
    tokenizer: Any = None,
    *,
    extend: Extend = ...,
    cache: Caching = ...,
    weights: str = ...,
    **options: Unpack[NeedleKeywords],
) -> NeedleRecord: ...
@overload
def needle(
    model: Models,
    tokenizer: Any = None,
    *,
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[NeedleKeywords],
) -> list[NeedleRecord]: ...
def needle(model: Models, tokenizer: Any = None, **options: Any) -> NeedleRecord | list[NeedleRecord]:
    """Probe retrieval. Returns one record, or a list for several methods or models."""
    asked = opts.NeedleOptions.parse(options)
    return _one_or_list(list(plotted_records(Needle, model, tokenizer, asked)), asked)


def needle_prompt(
    model: Model,
    tokenizer: Any = None,
    *,
    at: tuple[int, float | None, int],
    extend: Extends = "none",
    cache: Cachings = "full",
    weights: Sequence[str] = "saved",
    **options: Unpack[NeedleKeywords],
) -> str:
    """The prompt at (length, depth, trial) of the `needle` run with these options. Depth None is the control."""
    return Grid(
        model, tokenizer, opts.NeedleOptions.parse({**options, "extend": extend, "cache": cache, "weights": weights})
    ).prompt_text(*at)


@overload
def tasks(
    model: Model,
    tokenizer: Any = None,
    *,
    extend: Extend = ...,
    cache: Caching = ...,
    weights: str = ...,
    **options: Unpack[TasksKeywords],
) -> TasksRecord: ...
@overload
def tasks(
    model: Models,
    tokenizer: Any = None,
    *,
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[TasksKeywords],
) -> list[TasksRecord]: ...
def tasks(model: Models, tokenizer: Any = None, **options: Any) -> TasksRecord | list[TasksRecord]:
    """Run tasks at each length. Returns one record, or a list for several methods or models."""
    asked = opts.TasksOptions.parse(options)
    return _one_or_list(list(task_records(model, tokenizer, asked)), asked)


def task_prompt(
    model: Model,
    tokenizer: Any = None,
    *,
    at: tuple[str, int, int],
    extend: Extends = "none",
    cache: Cachings = "full",
    weights: Sequence[str] = "saved",
    **options: Unpack[TasksKeywords],
) -> str:
    """The prompt at (task, length, sample) of the `tasks` run with these options. Samples are counted from 1."""
    return TaskCells(
        model, tokenizer, opts.TasksOptions.parse({**options, "extend": extend, "cache": cache, "weights": weights})
    ).prompt_text(*at)


@overload
def compare(first: ScoreRecord, second: ScoreRecord | str | Path) -> Comparison: ...
@overload
def compare(first: LengthRecord, second: LengthRecord | str | Path) -> LengthComparison: ...
@overload
def compare(first: str | Path, second: ScoreRecord | LengthRecord | str | Path) -> Any: ...
@overload
def compare(
    first: Model,
    *,
    tokenizer: Any = None,
    ctx: Ctx = ...,
    extend: Extend = ...,
    cache: Caching = ...,
    weights: str = ...,
    **options: Unpack[CompareKeywords],
) -> Comparison: ...
def compare(first: Any, second: Any = None, *, tokenizer: Any = None, **options: Any) -> Any:
    """Compare two records of one command, or their files; or a model with itself `against={"dtype": "bf16-native"}`."""
    if second is None:
        return compare_set_ups(first, tokenizer, opts.CompareOptions.parse(options))
    if given := [*options, *([] if tokenizer is None else ["tokenizer"])]:
        raise EvalkitError(f"Two records are compared as they are. Leave out {opts.flag_of(min(given))}.")
    return _compare_stored(first, second)


def token_losses(
    model: Model,
    tokenizer: Any = None,
    *,
    ctx: Ctx = None,
    extend: Extend = "none",
    cache: Caching = "full",
    weights: str = "saved",
    **options: Unpack[ScoreKeywords],
) -> pd.DataFrame:
    """A row for each token that `score` scores with these options. If that score is stored, nothing is run."""
    asked = opts.ScoreOptions.parse({**options, "ctx": ctx, "extend": extend, "cache": cache, "weights": weights})
    if len(models := _models(model, asked)) > 1:
        raise EvalkitError("Token losses are those of one model. Call `token_losses` for each.")
    return token_table(models[0][0], tokenizer, models[0][1])


@overload
def plan(
    model: Models,
    tokenizer: Any = None,
    *,
    for_: Literal["score"] = ...,
    ctx: Ctxs = ...,
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[ScoreKeywords],
) -> PlanReport: ...
@overload
def plan(
    model: Models,
    tokenizer: Any = None,
    *,
    for_: Literal["curve"],
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[CurveKeywords],
) -> PlanReport: ...
@overload
def plan(
    model: Models,
    tokenizer: Any = None,
    *,
    for_: Literal["needle"],
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[NeedleKeywords],
) -> PlanReport: ...
@overload
def plan(
    model: Models,
    tokenizer: Any = None,
    *,
    for_: Literal["tasks"],
    extend: Extends = ...,
    cache: Cachings = ...,
    weights: Sequence[str] = ...,
    **options: Unpack[TasksKeywords],
) -> PlanReport: ...
def plan(model: Models, tokenizer: Any = None, *, for_: str = "score", **options: Any) -> PlanReport:
    """What the call that `for_` names would do with these options: its plans, peak, tokens and time, or its refusal."""
    asked = opts.options_to_plan(for_).parse(options)
    measure = next(kind for kind in Measure.__subclasses__() if kind.kind == for_)
    return preview(for_, _command(measure, model, tokenizer, asked, only_rehearsed=True).rehearse)


def score_records(model: Any, tokenizer: Any, options: opts.ScoreOptions) -> Iterator[ScoreRecord]:
    records, command = [], _command(Score, model, tokenizer, options)
    for found in command.run():
        records += found
        yield from found
    steps = [step_of(record.model.source) for record in records]
    if len(command.models) > 1 and not _is_list(model) and None not in steps:  # One run's checkpoints.
        _save_plots(options, [pictures.of_steps(records, steps)])


def task_records(model: Any, tokenizer: Any, options: opts.TasksOptions) -> Iterator[TasksRecord]:
    return chain.from_iterable(_command(Tasks, model, tokenizer, options).run())


def plotted_records(measure: Any, model: Any, tokenizer: Any, options: Any) -> Iterator[Any]:
    records: list[Any]
    for records in _command(measure, model, tokenizer, options).run():
        yield from records
        _save_plots(options, pictures.of_long_context(records))


def _command(measure: Any, model: Any, tokenizer: Any, options: Any, only_rehearsed: bool = False) -> Command:
    command = Command(measure, _models(model, options), tokenizer, open_rehearsal)
    if measure is Score and _is_list(model) and options.ctx is None:  # One context, so that they rank together.
        make = command.rehearsed if only_rehearsed else command.measure
        shared = min(make(number).wanted[0].settings.ctx for number in range(len(command.models)))
        command.models = _models(model, options.model_copy(update={"ctx": (shared,)}))
    if measure is Tasks and options.time:  # It is the whole command's.
        command.models = _models(model, options.model_copy(update={"time": options.time / len(command.models)}))
    return command


def _is_list(model: Any) -> bool:
    return isinstance(model, list | tuple) and len(model) > 1


def _models[AnyOptions: opts.MeasureOptions](model: Any, options: AnyOptions) -> list[tuple[Any, AnyOptions]]:
    """Each model that a list or a glob names, with its options."""
    if isinstance(model, list | tuple):
        if not model:
            raise EvalkitError("The list of models is empty. Give at least one.")
        if len(model) > 1 and (given := [name for name in opts.OF_ONE_MODEL if getattr(options, name)]):
            flag = opts.flag_of(given[0])
            raise EvalkitError(f"{flag} is for one model. Run each by itself, or list them in a suite.")
        servers = sum(map(is_address, model))
        if servers > 1 and options.key_env:
            raise EvalkitError("--key-env is for one server, so that no other gets its key. Run each by itself.")
        numbers = count(1)
        model = [NumberedAddress.of(one, next(numbers)) if servers > 1 and is_address(one) else one for one in model]
        # Beside each other, a server and a local model each take the options that are for its kind.
        own = {True: options.without(opts.OF_THIS_MACHINE), False: options.without(opts.OF_A_SERVER)}
        is_mixed = 0 < servers < len(model)
        return [pair for each in model for pair in _models(each, own[is_address(each)] if is_mixed else options)]
    checkpoints = expand_glob(str(model)) if isinstance(model, str | Path) and not is_address(model) else None
    if checkpoints is None:
        return [(model, options)]
    return [
        (folder, options.model_copy(update={"name": options.name and f"{options.name}/{Path(folder).name}"}))
        for folder in checkpoints
    ]


def _save_plots(options: opts.MeasureOptions, wanted: list[pictures.Picture]) -> None:
    if options.out and not is_follower():
        for picture in wanted:
            try:
                log.info("Plot: %s", picture.save(parse_path(options.out)))
            except OSError as error:  # The results stand, as from a folder that is read-only.
                log.warning("No plot: %s (%s).", error.strerror, error.filename)


def _compare_stored(*given: Any) -> Comparison | LengthComparison:
    first, second = map(_record, given)
    if isinstance(first, ScoreRecord) and isinstance(second, ScoreRecord):
        return compare_records(first, second)
    return compare_lengths(first, second)


def _record(given: Any) -> Any:
    record = given
    if isinstance(given, str | Path):
        path = parse_path(given)
        record = Store(path.parent).whole(read_record(path))
    if not isinstance(record, ScoreRecord | LengthRecord):
        raise EvalkitError(
            "Only records of `score`, `curve`, `needle` and `tasks` can be compared. "
            "For two models, use --model and --against."
        )
    if reason := why_outdated(record):
        log.warning("The record of %s is outdated (%s). Run its command again.", record.model.name, reason)
    return record


def _one_or_list[AnyRecord](records: list[AnyRecord], options: opts.ModelOptions) -> AnyRecord | list[AnyRecord]:
    """A sweep gives a list, however many of its values could run."""
    return records[0] if len(records) == 1 and not is_sweep(options) else records
