"""The blocks of a README that follow the records. Their tables are cut down to fit a page of prose."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from evalkit.errors import EvalkitError
from evalkit.report import describe, pictures
from evalkit.report.contents import Contents
from evalkit.report.length_tables import MARKS
from evalkit.report.rendering import render
from evalkit.report.table import LengthTable, Table

log = logging.getLogger(__name__)

_BLOCK = re.compile(r"(<!-- leaderboard(?: ([\w-]+))? -->\n).*?(?=<!-- /leaderboard -->)", re.DOTALL)
_UNITS = {"Loss": "Losses are in nats a token: lower is better.", "Score": "Scores are of 100, with 95% margins."}
_Rows = list[tuple[dict[str, Any], Any]]  # A table's rows, each with its record.


class Block(NamedTuple):
    table: Table | None = None
    pictures: Sequence[pictures.Picture] = ()


def filled(text: str, contents: Contents, results: str) -> str:
    """`results` is the link to the folder of records. A block that they cannot fill is left empty."""

    def fill(found: re.Match[str]) -> str:
        if found[2] not in _BLOCKS:
            known = ", ".join(filter(None, _BLOCKS))
            raise EvalkitError(f"README.md has a leaderboard block named {found[2]}. The names are {known}, or none.")
        block = _BLOCKS[found[2]](contents)
        if not any(block):
            log.warning("README.md's block %s is empty: no records are of its kind.", found[1].strip())
            return found[1]
        return found[1] + render("readme.md", **block._asdict(), results=results, plots=pictures.FOLDER)

    return _BLOCK.sub(fill, text)


def _narrow(title: str, note: str, rows: list[dict[str, Any]], numbers: Sequence[str]) -> Table:
    """A precision or a note that all rows share is said once, in the title."""
    notes = [dict.fromkeys([row["Precision"], *filter(None, (row["Notes"] or "").split("; "))]) for row in rows]
    shared = [each for each in notes[0] if all(each in own for own in notes)]
    rows = [
        row | {"Precision": None, "Notes": "; ".join(each for each in own if each not in shared)}
        for row, own in zip(rows, notes, strict=True)
    ]
    return Table("readme", "; ".join([title, *shared]), note, rows, dict.fromkeys(numbers, ""))


def _cells(table: Table, row: dict[str, Any], columns: Sequence[str]) -> dict[str, str | None]:
    return {column: None if row.get(column) is None else table.shown(row, column) for column in columns}


def _fullest(contents: Contents, kind: str, is_wanted: Callable[[Any], bool]) -> tuple[LengthTable, _Rows] | None:
    """The table that has the most such records, and their rows."""
    found = [
        (table, own)
        for table in contents.by_length
        if (own := [(row, r) for row, (r,) in zip(table.rows, table.records, strict=True) if is_wanted(r)])
        and own[0][1].kind == kind
    ]
    return max(found, key=lambda pair: len(pair[1]), default=None)


def _ranking(contents: Contents) -> Block:
    if not contents.rankings:
        return Block()
    table = contents.rankings[0]
    columns = ["Rank", "Model", "Bits per byte", "± 95%", "Perplexity", "Parameters", "Precision", "Notes"]
    rows = [_cells(table, row, columns) for row in table.rows]
    return Block(_narrow(table.title, table.note, rows, list(table.formats)), contents.of_sizes)


def _tasks(contents: Contents) -> Block:
    """The unchanged models, from the table of tasks that has the most of them."""
    if not (found := _fullest(contents, "tasks", lambda record: record.settings.is_unchanged)):
        return Block()
    table, own = found
    first = next(iter(table.lengths))
    columns = ["Model", "Trained to", *table.lengths, "Effective length", "Precision", "Notes"]
    rows = [_cells(table, row, columns) for row, _ in sorted(own, key=lambda pair: -(pair[0][first] or 0))]
    narrow = _narrow(table.title, _UNITS["Score"], rows, columns[1:-2])
    return Block(narrow, [each for each in pictures.of_table(table) if each.name.startswith("tasks-")][:1])


def _methods(contents: Contents) -> Block:
    """Loss and task score side by side, for the model that has the most values of `--extend`."""
    of_model = {model: _methods_of(model, contents) for model in contents.names}
    model = max(of_model, key=lambda model: sum(len(own) for _, own in of_model[model].values()), default=None)
    if model is None or not (sides := of_model[model]):
        return Block()
    lines: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)
    columns = [f"{side} at {length}" for side, (table, _) in sides.items() for length in table.lengths]
    for side, (table, own) in sides.items():
        # Of runs that differ only in their seed or way of prompting, one is shown, with its notes.
        for set_up, row in {(row["Extension"], row["Precision"], r.settings.bos): row for row, r in own}.items():
            line = lines[set_up]
            line |= {f"{side} at {length}": text for length, text in _cells(table, row, list(table.lengths)).items()}
            line["Notes"] = "; ".join(filter(None, [line.get("Notes"), row["Notes"]]))
    rows = [
        {"Extension": extension, **dict.fromkeys(columns), "Precision": precision} | line
        for (extension, precision, _), line in lines.items()
    ]
    title = ". ".join([contents.names[model], *(table.title for table, _ in sides.values())])
    return Block(_narrow(title, " ".join([*map(_UNITS.__getitem__, sides), MARKS]), rows, columns))


def _methods_of(model: tuple[str, str], contents: Contents) -> dict[str, tuple[LengthTable, _Rows]]:
    """Its fullest table of losses and its fullest of tasks, as far as they set methods side by side."""

    def is_wanted(record: Any) -> bool:
        return describe.identity(record.model) == model and not (record.settings.cache or record.settings.weights)

    sides = {"Loss": _fullest(contents, "curve", is_wanted), "Score": _fullest(contents, "tasks", is_wanted)}
    return {side: found for side, found in sides.items() if found and len(found[1]) > 1}


def _cache(contents: Contents) -> Block:
    drawn = [picture for picture in contents.pictures if picture.plot_function == "against_cache"]
    return Block(pictures=sorted(drawn, key=lambda picture: -len(picture.records))[:1])


_BLOCKS: dict[str | None, Callable[[Contents], Block]] = {
    None: _ranking,
    "tasks": _tasks,
    "methods": _methods,
    "cache": _cache,
}
