"""Stored records for a notebook: `evalkit.load`, `evalkit.table` and `evalkit.plot`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, overload

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from evalkit.errors import EvalkitError
from evalkit.models.saved import step_of
from evalkit.outdated import why_outdated
from evalkit.records.comparison import pieces
from evalkit.records.schema import (
    CompareRecord,
    ConceptRecord,
    CurveRecord,
    NeedleRecord,
    Record,
    ScoreRecord,
    TasksRecord,
)
from evalkit.records.statistics import Resampled
from evalkit.records.store import Store, read_record
from evalkit.report import describe, pictures
from evalkit.suite.lock import Lock
from evalkit.units import parse_path
lazy from evalkit.report.contents import Contents
lazy from evalkit.report.rankings import family_of

_CHECKPOINT = re.compile(r"(checkpoint|step)[-_]?[0-9]+$")  # Other names may end in a size or a version.
Kind = Literal["score", "curve", "needle", "tasks", "compare", "concepts"]


@overload
def load(path: str | Path = ..., *, kind: None = ...) -> list[Record]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["score"]) -> list[ScoreRecord]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["curve"]) -> list[CurveRecord]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["needle"]) -> list[NeedleRecord]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["tasks"]) -> list[TasksRecord]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["compare"]) -> list[CompareRecord]: ...
@overload
def load(path: str | Path = ..., *, kind: Literal["concepts"]) -> list[ConceptRecord]: ...
def load(path: str | Path = "results", *, kind: Kind | None = None) -> list[Any]:
    """A list of the records in a folder, or of the one in a file. `kind` keeps those of one command.

    They have their private parts, if those are on this machine. As in the tables, a folder's records of weights or
    texts that its suite has since replaced are left out.
    """
    path = parse_path(path)
    if kind not in (None, *get_args(Kind)):
        raise EvalkitError(f"There are no records of the kind {kind!r}. Choose {', '.join(get_args(Kind))}.")
    if path.is_dir():
        store, superseded = Store(path), Lock.read(path).superseded
        found = [record for record in store.records() if record.key not in superseded]
    else:
        store, found = Store(path.parent), [read_record(path)]
    return [store.whole(record) for record in found if kind in (None, record.kind)]


def table(records: Record | Iterable[Record] | str | Path = "results") -> pd.DataFrame:
    """A tidy DataFrame: a row for each score, point of a curve, cell, side of a comparison or concept model.

    It takes records, or what `load` takes. `docs/python.md` lists the columns.
    """
    given = _records(records, "table")
    names = describe.display_names(given)
    rows = [
        {"kind": record.kind, "model": names[describe.identity(record.model)], "text": record.text.label}
        | row
        | _cache_size(record, row)
        | {"outdated": why_outdated(record), "variant": record.variant, "key": record.key}
        for record in given
        for row in _rows(record)
    ]
    columns = dict.fromkeys(name for row in rows for name in row if name not in ("outdated", "variant", "key"))
    frame = pd.DataFrame(rows, columns=[*(columns or ["kind", "model", "text"]), "outdated", "variant", "key"])
    # Columns of True and False with gaps get pandas' own type for that, so that `~frame.control` works.
    switches = [name for name in frame if pd.api.types.infer_dtype(frame[name]) == "boolean"]
    return frame.astype(dict.fromkeys(switches, "boolean"))


def plot(records: Record | Iterable[Record] | str | Path = "results") -> dict[str, Figure]:
    """The matplotlib figures that these records make, by the names of their files in a leaderboard's `plots/`.

    It takes what `table` takes, and writes nothing.
    """
    given = _records(records, "plot")
    wanted = Contents(given).pictures + _training_curves(given)
    if not wanted:
        raise EvalkitError("These records make no plot. Give some of `score`, `curve`, `needle` or `tasks`.")
    return {picture.name: picture.draw() for picture in wanted}


def _training_curves(records: list[Any]) -> list[pictures.Picture]:
    """Loss against the step, for checkpoints that were scored on the same text in the same way."""
    alike = defaultdict(list)
    for record in records:
        if record.kind == "score" and _CHECKPOINT.search(record.model.source):
            how = record.settings.model_dump_json(include={"dtype", "bos", "ctx", "stride"})
            alike[family_of(record), how].append(record)
    groups = (group for group in alike.values() if len(group) > 1)
    return [pictures.of_steps(group, [step_of(record.model.source) for record in group]) for group in groups]


def _records(records: Any, call: str) -> list[Any]:
    is_one = hasattr(records, "kind") or not isinstance(records, Iterable)
    given = load(records) if isinstance(records, str | Path) else [records] if is_one else [*records]
    if not all(isinstance(record, get_args(get_args(Record)[0])) for record in given):
        raise EvalkitError(f"`{call}` takes records, or a folder of them. For a comparison's, use `evalkit.load`.")
    return given


def _rows(record: Record) -> Iterator[dict[str, Any]]:
    if isinstance(record, ScoreRecord):
        (sums,) = pieces([record])
        margin = Resampled(sums.nats, sums.bytes).estimate().margin if any(sums.bytes) else None
        in_bits = {"bits_per_byte_margin": margin and margin / math.log(2)}
        yield _windows(record.settings) | {"text": record.text_label} | record.metrics.model_dump() | in_bits
    elif isinstance(record, CurveRecord):
        for point in record.points:
            loss = {"loss": point.loss.value, "loss_margin": point.loss.margin}
            gain = {"gain": point.gain.value, "gain_margin": point.gain.margin, "long_ppl": point.long_ppl}
            yield _set_up(record.settings) | {"ctx": point.ctx} | loss | gain
    elif isinstance(record, NeedleRecord):
        for is_control, cell in [*((False, c) for c in record.cells), *((True, c) for c in record.controls)]:
            place = {"ctx": cell.ctx, "task": record.settings.task_title, "depth": cell.depth, "control": is_control}
            grades = [trial.ruler_score if trial.score is None else trial.score for trial in cell.trials]
            score = cell.accuracy if None in grades else sum(grade or 0 for grade in grades) / len(grades)
            found: dict[str, Any] = {"accuracy": cell.accuracy}
            found |= {"accuracy_low": cell.interval[0], "accuracy_high": cell.interval[1]}
            found |= {"score": score, "answer_loss": cell.answer_loss, "trials": len(cell.trials)}
            yield _set_up(record.settings) | place | found
    elif isinstance(record, TasksRecord):
        for each in record.cells:  # `control` is taken: in a needle grid's rows it is True or False.
            values = each.model_dump(include={"ctx", "task", "family", "score", "answer_loss", "samples"})
            controls = {"control_score": each.control, "control_loss": each.control_loss}
            yield _set_up(record.settings) | values | {"score_margin": each.margin} | controls
    elif isinstance(record, CompareRecord):
        for name, side in (("A", record.comparison.first), ("B", record.comparison.second)):
            metrics = {"side": name, "loss": side.loss, "bits_per_byte": side.bits_per_byte}
            yield {"model": side.name} | _windows(side.settings) | metrics
    else:
        yield {"ctx": record.settings.ctx, "stride": record.settings.stride} | record.metrics.model_dump()


def _set_up(settings: Any) -> dict[str, Any]:
    method, cache = (
        each and each.title + (f" ({each.code[:6]})" if each.code else "")
        for each in (settings.extension, settings.cache)
    )
    changes = {"method": method, "cache": cache or "full", "weights": settings.weights or "saved"}
    return changes | {"dtype": settings.dtype, "bos": settings.bos}


def _cache_size(record: Record, row: dict[str, Any]) -> dict[str, Any]:
    if isinstance(record, CompareRecord | ConceptRecord):
        return {}
    ctx = record.longest_context if isinstance(record, ScoreRecord) else row["ctx"]
    return {"cache_bytes_per_token": record.run.cache_bytes_per_token(ctx) or math.nan}


def _windows(settings: Any) -> dict[str, Any]:
    protocol = settings.protocol if settings.window else "whole documents"
    return _set_up(settings) | {"protocol": protocol, "ctx": settings.window, "stride": settings.stride}
