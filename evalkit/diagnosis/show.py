"""Picks what is worst in a record, or in one record against another."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from evalkit.diagnosis.findings import Failure, Findings, HardDocument, HardSpan, HardToken
from evalkit.errors import EvalkitError
from evalkit.keywords import ShowKeywords
from evalkit.models.names import is_address
from evalkit.options import ShowOptions
from evalkit.outdated import why_outdated
from evalkit.records.comparison import compare_records
from evalkit.records.privacy import is_withheld
from evalkit.records.schema import (
    PRECISION_LABELS,
    BaseRecord,
    CompareRecord,
    CurveRecord,
    NeedleRecord,
    Record,
    ScoreRecord,
    TasksRecord,
)
from evalkit.records.store import Store, read_record
from evalkit.report import describe
from evalkit.report.grids import CONTROL, grid_of
from evalkit.report.task_tables import tasks_title
from evalkit.units import parse_path
lazy from evalkit.diagnosis import coloured, sources
lazy from evalkit.diagnosis.pieces import Pieces, pieces_of
lazy from evalkit.diagnosis.tokens import likeliest_after, worst_tokens
lazy from evalkit.measures.token_losses import scored_documents

_OF_THE_TOKENS = set(ShowOptions.model_fields) - {"top", "out", "progress"}
_WITHHELD = "The record's quotations are private, and its `.local` folder is not here. Show it where it was made."


def show(
    record: Record | str | Path,
    other: Record | str | Path | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    extend: Any = None,
    cache: Any = None,
    **options: Unpack[ShowKeywords],
) -> Findings:
    """Where a record's model does worst, or where the `other` record's does worse than that.

    `model` is needed only where the record's cannot be found again. For two records, it may be a list of two.
    """
    is_named = isinstance(tokenizer, str | Path)
    own = {"tokenizer": tokenizer if is_named else None, "extend": extend, "cache": cache}
    asked = ShowOptions.parse({**options, **{name: value for name, value in own.items() if value is not None}})
    records, stores = zip(*(_opened(each, asked) for each in (record, other) if each is not None), strict=True)
    first, notes = records[0], [f"It is outdated: {reason}." for each in records if (reason := why_outdated(each))]
    if all(isinstance(each, ScoreRecord) for each in records):
        found = _of_scores(records, stores, model, None if is_named else tokenizer, asked, notes)
    elif other is not None:
        raise EvalkitError("Only two records of `score` can be shown together. For others, use `evalkit compare`.")
    elif model is not None or (tokenizer is not None and not is_named):
        raise EvalkitError(f"A record of `{first.kind}` is shown without its model. Leave out --model and --tokenizer.")
    else:
        asked.refuse(_OF_THE_TOKENS - ({"data"} if first.kind == "curve" else set()), f"for a record of `{first.kind}`")
        if first.kind not in _FINDERS:
            raise EvalkitError(f"A record of `{first.kind}` has only means, so there is nothing to show of it.")
        found = _FINDERS[first.kind](first, stores[0], asked, notes)
    return Findings(title=_title(records), notes=notes + [_WITHHELD] * is_withheld(first), **found)


def _opened(given: Any, asked: ShowOptions) -> tuple[Any, Store]:
    if isinstance(given, str | Path):
        asked.refuse(["out"], "for a record's file, whose own folder counts")
        path = parse_path(given)
        return (store := Store(path.parent)).whole(read_record(path)), store
    if not isinstance(given, BaseRecord):
        raise EvalkitError("`show` takes one or two records, or their files.")
    return given, Store(parse_path(asked.out))


def _title(records: tuple[Any, ...]) -> str:
    first = records[0]
    if isinstance(first, CompareRecord):
        sides = first.comparison.first, first.comparison.second
        names = [f"{s.name}, {PRECISION_LABELS[s.settings.dtype]}, {describe.extension(s.settings)}" for s in sides]
    else:
        always = ["model", "precision", "context", *["changes"] * (not first.settings.is_unchanged)]
        names = [", ".join(own.values()) for own in describe.differing_conditions(records, always)]
    subject = tasks_title(first) if first.kind == "tasks" else first.text.label
    return (f"B ({names[1]}) against A ({names[0]})" if names[1:] else names[0]) + f", on {subject}"


def _of_scores(
    records: Any, stores: Any, model: Any, tokenizer: Any, asked: ShowOptions, notes: list[str]
) -> dict[str, Any]:
    if len(records) == 2:
        compare_records(*records)  # Refuses those that cannot be paired.
    for name, field in (("extend", "extension"), ("cache", "cache")):
        methods = (getattr(record.settings, field) for record in records)
        asked.refuse([] if any(each and each.is_custom for each in methods) else [name], "unless your own code ran")
    sums = [record.documents for record in records]
    rates = np.array([np.divide(each.nats, np.maximum(each.bytes, 1)) for each in sums]) / math.log(2)
    is_scored = np.min([each.tokens for each in sums], axis=0) > 0
    order = np.argsort(rates[0] - rates[1] if len(records) == 2 else -rates[0], kind="stable")
    worst_first, names = order[is_scored[order]].tolist(), records[0].document_names
    documents = [
        HardDocument(
            number=at + 1,
            name=names[at] if names else None,
            bytes=sums[0].bytes[at],
            bits_per_byte=rates[:, at].tolist(),
        )
        for at in worst_first[: asked.top]
    ]
    try:
        tokens, names = _tokens(records, stores, model, tokenizer, asked, worst_first, notes)
    except EvalkitError as error:
        if model is not None or tokenizer is not None or asked.model_fields_set & _OF_THE_TOKENS:
            raise
        notes.append(f"The tokens cannot be shown. {error}")
        return {"documents": documents}
    named = [each.model_copy(update={"name": names[each.number - 1]}) for each in documents]
    return {"documents": named, "tokens": tokens}


def _tokens(
    records: Any, stores: Any, model: Any, tokenizer: Any, asked: ShowOptions, order: list[int], notes: list[str]
) -> tuple[list[HardToken], list[str]]:
    """Also gives the documents' names, and writes the page."""
    models = list(model) if isinstance(model, list | tuple) else [model]
    if len(models) not in (1, len(records)):
        raise EvalkitError("Give --model once, or once for each record.")
    if asked.key_env and len(set(filter(is_address, models))) > 1:
        raise EvalkitError("--key-env is for one server, so that no other gets its key. Show each record by itself.")
    if asked.html:
        coloured.require_private(parse_path(asked.html), [store.folder for store in stores])
    losses = [store.losses(record) for record, store in zip(records, stores, strict=True)]
    if any(each is None for each in losses):
        raise EvalkitError("Each token's loss is kept only where it was scored. Run the command again with --force.")
    # Beside each other, a server and a local model each take the options that are for its kind.
    of_kind = {True: asked.without(["memory", "device", "model_arg"]), False: asked.without(["key_env"])}
    is_mixed = len({bool(record.model.server) for record in records}) > 1
    scores = [
        sources.reopened(record, own, tokenizer, store, of_kind[bool(record.model.server)] if is_mixed else asked)
        for record, own, store in zip(records, models * len(records), stores, strict=False)
    ]

    def documents() -> Iterator[Pieces]:
        return map(pieces_of, zip(*map(scored_documents, scores, losses, strict=True), strict=True))

    worst = worst_tokens(documents(), asked.top)
    if asked.html:
        left_out = coloured.write_coloured(
            parse_path(asked.html), _title(records), documents(), order, records[0].documents.tokens
        )
        notes.append(f"The text is in {asked.html}. {left_out}".strip())
    tokens = [each.token for each in worst]
    try:
        by_side = zip(scores, zip(*(each.contexts for each in worst), strict=True), strict=False)
        expected = zip(*(likeliest_after(*side) for side in by_side), strict=True)
        tokens = [token.model_copy(update={"expected": list(own)}) for token, own in zip(tokens, expected, strict=True)]
    except EvalkitError as error:
        notes.append(f"What the model expected cannot be shown. {error}")
    return tokens, scores[0].session.corpus.names


def _of_curve(record: CurveRecord, store: Store, asked: ShowOptions, notes: list[str]) -> dict[str, Any]:
    """The spans that lose most at the longest context, against their own best."""
    try:
        names = sources.document_names(record, store, asked)
    except EvalkitError as error:
        if asked.data:
            raise
        names = []
        notes.append(f"The documents' names cannot be shown. {error}")
    losses = np.array([point.span_nats for point in record.points]) / record.settings.targets
    spans = [
        HardSpan(
            document=(document := record.span_documents[at]) + 1,
            document_name=names[document] if names else None,
            start=record.span_starts[at] if record.span_starts else None,
            losses=dict(zip(record.settings.ctx, losses[:, at].tolist(), strict=True)),
        )
        for at in np.lexsort((-losses[-1], losses.min(axis=0) - losses[-1]))[: asked.top].tolist()
    ]
    return {"spans": spans}


def _of_trials(record: NeedleRecord | TasksRecord, _: Store, asked: ShowOptions, __: list[str]) -> dict[str, Any]:
    """One failure from each cell in turn, the worst cell first, so that no cell fills the list."""
    cells = [cell for cell in grid_of(record) if record.kind == "tasks" or cell.row != CONTROL]
    by_cell = [
        [
            Failure(row=cell.row, ctx=cell.ctx, score=cell.score, prompt=f"{cell.place},{number}", trial=trial)
            for number, trial in cell.failures
        ]
        for cell in sorted(cells, key=lambda cell: (cell.score, cell.ctx))
    ]
    failures = list(islice(filter(None, chain.from_iterable(zip_longest(*by_cell))), asked.top))
    return {"failures": failures, "failed": sum(map(len, by_cell)), "trials": sum(len(cell.trials) for cell in cells)}


def _of_comparison(record: CompareRecord, _: Store, asked: ShowOptions, notes: list[str]) -> dict[str, Any]:
    divergence = record.comparison.divergence
    notes.append("For the documents and the whole text, score each set-up, and show the two records together.")
    return {"diverging": divergence.worst_tokens[: asked.top] if divergence else []}


_FINDERS: dict[str, Callable[..., dict[str, Any]]] = {
    "curve": _of_curve,
    "needle": _of_trials,
    "tasks": _of_trials,
    "compare": _of_comparison,
}
