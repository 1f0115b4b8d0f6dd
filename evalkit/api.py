"""The verbs. Each takes its command's options as keywords, and does all that the command does but print."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from evalkit.engine.ranks import is_follower
from evalkit.errors import EvalkitError
from evalkit.measures import budget
from evalkit.measures.compare import compare_set_ups
from evalkit.measures.curve import curve_all
from evalkit.measures.needle.measure import needle_all, prompt_text
from evalkit.measures.score import prepare, score_all
from evalkit.models.saved import expand_glob, step_of
from evalkit.options import (
    OF_ONE_MODEL,
    CompareOptions,
    CurveOptions,
    MeasureOptions,
    NeedleOptions,
    ScoreOptions,
    flag_of,
)
from evalkit.records.comparison import compare_records
from evalkit.records.schema import BaseRecord, Comparison, CurveRecord, NeedleRecord, ScoreRecord
from evalkit.records.store import Store, read_record
from evalkit.records.versions import why_outdated
from evalkit.report import pictures

log = logging.getLogger(__name__)
AnyOptions = TypeVar("AnyOptions", bound=MeasureOptions)
AnyRecord = TypeVar("AnyRecord", bound=BaseRecord)


def score(model: Any, tokenizer: Any = None, **options: Any) -> Any:
    """Score a text. Returns a `ScoreRecord`, or a list of them for several contexts, extensions or models.

    `model` is a short name, a Hub id, a folder, a glob of folders, `file.py:factory`, a live model or a list of these.
    """
    return _one_or_list(list(score_records(model, tokenizer, ScoreOptions.parse(options))))


def curve(model: Any, tokenizer: Any = None, **options: Any) -> Any:
    """Score the same tokens with each context. Returns a `CurveRecord`, or a list with one for each extension."""
    return _one_or_list(list(curve_records(model, tokenizer, CurveOptions.parse(options))))


def needle(model: Any, tokenizer: Any = None, **options: Any) -> Any:
    """Probe retrieval. Returns a `NeedleRecord`, or a list with one for each extension."""
    return _one_or_list(list(needle_records(model, tokenizer, NeedleOptions.parse(options))))


def needle_prompt(model: Any, tokenizer: Any = None, *, at: tuple[int, float | None, int], **options: Any) -> str:
    """The prompt at (length, depth, trial) of the `needle` run with these options. Depth None is the control."""
    return prompt_text(model, tokenizer, NeedleOptions.parse(options), *at)


def compare(first: Any, second: Any = None, *, tokenizer: Any = None, **options: Any) -> Comparison:
    """Compare two score records or their files; or a model with itself `against={"dtype": "bf16-native"}`."""
    if second is None:
        return compare_set_ups(first, tokenizer, CompareOptions.parse(options))
    if given := [*options, *([] if tokenizer is None else ["tokenizer"])]:
        raise EvalkitError(f"Two records are compared as they are. Leave out {flag_of(min(given))}.")
    return compare_records(_score_record(first), _score_record(second))


def score_records(model: Any, tokenizer: Any, options: ScoreOptions) -> Iterator[ScoreRecord]:
    models, is_list = _models(model, options), isinstance(model, list | tuple) and len(model) > 1
    if is_list and options.ctx is None:  # So that they rank together.
        shared = min(prepare(one, tokenizer, options)[1][0].ctx for one, _ in models)
        models = _models(model, options.model_copy(update={"ctx": (shared,)}))
    records = []
    for its in _in_turn(score_all, models, tokenizer):
        records += its
        yield from its
    steps = [step_of(record.model.source) for record in records]
    if len(models) > 1 and not is_list and None not in steps:  # One run's checkpoints.
        _save_plots(options, [pictures.of_steps(records, steps)])


def curve_records(model: Any, tokenizer: Any, options: CurveOptions) -> Iterator[CurveRecord]:
    for records in _in_turn(curve_all, _models(model, options), tokenizer):
        yield from records
        _save_plots(options, pictures.of_long_context(records))


def needle_records(model: Any, tokenizer: Any, options: NeedleOptions) -> Iterator[NeedleRecord]:
    for records in _in_turn(needle_all, _models(model, options), tokenizer):
        yield from records
        _save_plots(options, pictures.of_long_context(records))


def _in_turn(
    measure: Callable[[Any, Any, AnyOptions], list[AnyRecord]], models: list[tuple[Any, AnyOptions]], tokenizer: Any
) -> Iterator[list[AnyRecord]]:
    def run(model: Any, options: AnyOptions, changes: dict[str, Any]) -> list[AnyRecord]:
        return measure(model, tokenizer, options.model_copy(update=changes))

    return budget.in_turn([partial(run, *one) for one in models])


def _models(model: Any, options: AnyOptions) -> list[tuple[Any, AnyOptions]]:
    """Each model that a list or a glob names, with its options."""
    if isinstance(model, list | tuple):
        if not model:
            raise EvalkitError("The list of models is empty. Give at least one.")
        if len(model) > 1 and (given := [name for name in OF_ONE_MODEL if getattr(options, name)]):
            raise EvalkitError(f"{flag_of(given[0])} is for one model. Run each by itself, or list them in a suite.")
        return [pair for one in model for pair in _models(one, options)]
    checkpoints = expand_glob(str(model)) if isinstance(model, str | Path) else None
    if checkpoints is None:
        return [(model, options)]
    return [
        (folder, options.model_copy(update={"name": options.name and f"{options.name}/{Path(folder).name}"}))
        for folder in checkpoints
    ]


def _save_plots(options: MeasureOptions, wanted: list[pictures.Picture]) -> None:
    if options.out and not is_follower():
        for picture in wanted:
            try:
                log.info("Plot: %s", picture.save(options.out.expanduser()))
            except OSError as error:  # The results stand, as from a folder that is read-only.
                log.warning("No plot: %s (%s).", error.strerror, error.filename)


def _score_record(given: Any) -> ScoreRecord:
    record = given
    if isinstance(given, str | Path):
        path = Path(given).expanduser()
        record = Store(path.parent).whole(read_record(path))
    if not isinstance(record, ScoreRecord):
        raise EvalkitError("Only records of `score` can be compared. For two models, use --model and --against.")
    if reason := why_outdated(record):
        log.warning("The record of %s is outdated (%s). Run its command again.", record.model.name, reason)
    return record


def _one_or_list(records: list[AnyRecord]) -> AnyRecord | list[AnyRecord]:
    return records[0] if len(records) == 1 else records
