"""A table, written as plain text, Markdown, LaTeX or CSV. Users' text is escaped for each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tabulate import tabulate
lazy import pandas as pd

from evalkit.records.schema import BaseRecord
from evalkit.report.describe import CACHE_COLUMN

MISSING = "–"  # noqa: RUF001
HIGHER, LOWER = "↑", "↓"
_SETTINGS = ("Model", "Context", "Precision", "Trained to", CACHE_COLUMN, "Notes")
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
    MISSING: "--",
    HIGHER: r"\rlap{$^\uparrow$}",  # It takes no width, so that the digits stay in line.
    LOWER: r"\rlap{$^\downarrow$}",
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def markdown_text(text: str) -> str:
    """Escape with HTML entities, because not every renderer honours a backslash inside a table."""
    marks = r"[\\`*\[\]<>|&$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", one_line(text))


@dataclass
class Table:
    """`rows` hold raw values; `formats` say how numeric columns are shown."""

    name: str
    title: str
    note: str
    rows: list[dict[str, Any]]
    formats: dict[str, str | Callable[[Any], str]] = field(default_factory=dict)
    records: list[list[BaseRecord]] = field(default_factory=list)  # For each row, the records that it was made from.

    @property
    def columns(self) -> list[str]:
        """The columns that have a value in some row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) not in (None, "") for row in self.rows)]

    @property
    def shown_columns(self) -> list[str]:
        return self.columns

    def shown(self, row: dict[str, Any], column: str) -> str:
        value, form = row.get(column), self.formats.get(column, "")
        if value is None:
            return MISSING
        return one_line(value) if isinstance(value, str) else form(value) if callable(form) else format(value, form)

    def to_text(self) -> str:
        return self._tabulate("simple", str)

    def to_markdown(self) -> str:
        return self._tabulate("pipe", markdown_text)

    def to_latex(self) -> str:
        """A setting that all rows share would take room on the page, so it goes into the comment above."""
        values = {column: {self.shown(row, column) for row in self.rows} for column in self.shown_columns}
        same = {name: values[name].pop() for name in _SETTINGS if len(values.get(name, ())) == 1 < len(self.rows)}
        comment = " ".join([f"{self.title}.", *(f"{column}: {text}." for column, text in same.items()), self.note])
        columns = [column for column in values if column not in same]
        body = self._tabulate("latex_raw", lambda text: "".join(_LATEX.get(mark, mark) for mark in text), columns)
        return f"% {one_line(comment).strip()}\n{body}\n"

    def _tabulate(self, form: str, escape: Callable[[str], str], columns: list[str] | None = None) -> str:
        columns = columns or self.shown_columns
        cells = [[escape(self.shown(row, column)) for column in columns] for row in self.rows]
        sides = ["right" if column in self.formats else "left" for column in columns]
        return tabulate(cells, list(map(escape, columns)), form, disable_numparse=True, colalign=sides)


def companions(length: str) -> tuple[str, str, str]:
    """The columns of a length's margin, of its difference from the unchanged model, and of that one's margin."""
    return f"± {length}", f"Δ {length}", f"± Δ {length}"


class CachePoints(NamedTuple):
    label: str
    values: list[tuple[Any, tuple[int, float, float]]]  # A record, with its cache's bytes a token, value and margin.


@dataclass
class LengthTable(Table):
    """A length's `companions` are shown in its own cell. In CSV and JSON they are columns."""

    lengths: dict[str, int] = field(default_factory=dict)  # By column, in rising order.
    is_loss: bool = False
    shows_margins: bool = False  # A loss's own margin is mostly that of the text, and says nothing of the rows' order.

    @property
    def quantity(self) -> str:
        return "Loss in nats (lower is better)" if self.is_loss else "Score in points (higher is better)"

    @property
    def shown_columns(self) -> list[str]:
        folded = {column for length in self.lengths for column in companions(length)}
        return [column for column in self.columns if column not in folded]

    def direction(self, row: dict[str, Any], column: str) -> int:
        """1 where the value is shown to be higher than the unchanged model's, -1 where lower, and otherwise 0."""
        _, gap, margin = map(row.get, companions(column))
        return 0 if gap is None or margin is None or abs(gap) <= margin else 1 if gap > 0 else -1

    def point(self, row: dict[str, Any], column: str) -> tuple[float, float]:
        """The value, and the margin to draw."""
        return row[column], (self.shows_margins and row[companions(column)[0]]) or 0

    def shown(self, row: dict[str, Any], column: str) -> str:
        text = super().shown(row, column)
        if column not in self.lengths or row[column] is None:
            return text
        if self.shows_margins and (margin := row[companions(column)[0]]) is not None:
            text += f" ± {margin:{str(self.formats[column]).lstrip('+')}}"
        return text + ("", HIGHER, LOWER)[self.direction(row, column)]

    def against_cache(self, records: list[Any]) -> CachePoints | None:
        """At the longest length that all these have. None unless two of them have a cache of known size there."""
        wanted = set(map(id, records))
        own: list[Any] = [(r, row) for row, (r,) in zip(self.rows, self.records, strict=True) if id(r) in wanted]
        shared = [column for column in self.lengths if all(row[column] is not None for _, row in own)]
        sizes = [record.run.cache_bytes_per_token(self.lengths[shared[-1]]) for record, _ in own] if shared else []
        values = [
            (r, (round(size), *self.point(row, shared[-1]))) for (r, row), size in zip(own, sizes, strict=False) if size
        ]
        return CachePoints(self.quantity.replace(" (", f" at {shared[-1]} ("), values) if len(values) > 1 else None


def to_csv(tables: list[Table]) -> str:
    def safe_cell(value: Any) -> Any:
        """Round a float, and put an apostrophe before text that a spreadsheet would run as a formula."""
        if isinstance(value, float):
            return float(f"{value:.8g}")
        return "'" + value if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    rows = [
        {"Table": safe_cell(table.title)} | {name: safe_cell(row.get(name)) for name in columns}
        for table in tables
        for columns in [table.columns]
        for row in table.rows
    ]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")
