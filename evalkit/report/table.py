"""A table, written as plain text, Markdown, LaTeX or CSV. Users' text is escaped for each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from tabulate import tabulate

from evalkit.records.schema import BaseRecord

MISSING = "–"  # noqa: RUF001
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
        return self._tabulate("latex_raw", lambda text: "".join(_LATEX.get(mark, mark) for mark in text)) + "\n"

    def _tabulate(self, form: str, escape: Callable[[str], str]) -> str:
        columns = self.columns
        cells = [[escape(self.shown(row, column)) for column in columns] for row in self.rows]
        sides = ["right" if column in self.formats else "left" for column in columns]
        return tabulate(cells, list(map(escape, columns)), form, disable_numparse=True, colalign=sides)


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
