"""Everything that a folder of records makes: tables, plots, the page, the cards and the README's block."""

import base64
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from evalkit.errors import EvalkitError
from evalkit.records import schema
from evalkit.records.schema import BaseRecord
from evalkit.records.store import slug, write_atomically
from evalkit.report import cards, describe, pictures, rankings
from evalkit.report.comparisons import comparisons
from evalkit.report.concepts import concept_tables
from evalkit.report.long_context import long_context
from evalkit.report.published import published
from evalkit.report.table import Table, markdown_text, one_line, to_csv
from evalkit.report.task_tables import task_tables

log = logging.getLogger(__name__)

_GENERATED = "<!-- Written by `evalkit leaderboard`, which overwrites changes. -->"
PUBLIC_REASON = "It failed on the machine that made these tables."
_OTHER_CSVS = ("tasks", "long-context", "comparisons", "published", "concepts", "not-run")
# How each kind of table file that evalkit wrote begins.
_OPENINGS = {".csv": "Table,", ".tex": "% Written by `evalkit leaderboard`", ".json": '[\n {\n  "title"'}
_README_BLOCK = re.compile(r"(?<=<!-- leaderboard -->\n).*?(?=<!-- /leaderboard -->)", re.DOTALL)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evalkit.report"),
        autoescape=lambda name: ".html" in (name or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(md=markdown_text, one_line=one_line)
    environment.filters.update(command=describe.command, caveat=describe.caveat, how_it_ran=describe.how_it_ran)
    environment.globals.update(generated=_GENERATED, ranking_note=rankings.NOTE, plots=pictures.FOLDER)
    return environment


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.jinja").render(**values)


@dataclass
class Site:
    out: Path
    title: str
    records: Sequence[BaseRecord]
    not_run: list[dict[str, str]]  # Their reasons may quote private text, so files get `PUBLIC_REASON` instead.
    failed: Sequence[dict[str, str]] = ()  # The entries that failed in this run and are not optional.

    def __post_init__(self) -> None:
        scores, curves, needles = map(self._of_kind, (schema.ScoreRecord, schema.CurveRecord, schema.NeedleRecord))
        self._names = describe.display_names(
            [*scores, *curves, *needles, *(tasks := self._of_kind(schema.TasksRecord))]
        )
        self.rankings = rankings.rankings(scores, self._names)
        rows = [row | {"Reason": PUBLIC_REASON} for row in self.not_run]
        others = (
            *task_tables(tasks, self._names),
            long_context(needles, curves, self._names),
            comparisons(self._of_kind(schema.CompareRecord)),
            published(scores),
            *concept_tables(self._of_kind(schema.ConceptRecord)),
            Table("not-run", "Not run", "", rows) if rows else None,
        )
        self.others = [table for table in others if table]
        self.tables = [*self.rankings[:1], *self.others, *self.rankings[1:]]
        self._long_pictures = pictures.of_long_context([*curves, *needles])
        headline: Any = self.rankings[0] if self.rankings else None
        self._size_picture = headline and pictures.of_sizes([row[0] for row in headline.records], headline.title)
        if headline and not self._size_picture.records:  # A server may not say how large its model is.
            self._size_picture = None
        self.pictures = [picture for picture in (self._size_picture, *self._long_pictures) if picture]
        # The README and the model cards go beside a folder named `results`, and inside a folder of any other name.
        self._home = self.out.parent if self.out.resolve().name == "results" else self.out
        self._cards_folder = self._home / "model_cards"

    def _of_kind(self, kind: type) -> list[Any]:
        return [record for record in self.records if isinstance(record, kind)]

    def files(self, formats: Sequence[str] = ()) -> dict[Path, str]:
        """The content of every text file except `index.html`, which embeds the plots and so needs them drawn."""
        markdown = _render(
            "leaderboard.md", title=self.title, tables=self.tables, rankings=self.rankings, pictures=self.pictures
        )
        csvs = {name: [table for table in self.others if table.name.startswith(name)] for name in _OTHER_CSVS}
        files = {self.out / "leaderboard.md": markdown}
        for name, tables in {"leaderboard": self.rankings, **csvs}.items():
            if tables:
                files[self.out / f"{name}.csv"] = to_csv(tables)
        latex, as_json = self.out / "leaderboard.tex", self.out / "leaderboard.json"
        if "latex" in formats or _is_generated(latex):
            parts = (f"% {one_line(table.title)}\n{table.to_latex()}" for table in self.tables)
            files[latex] = "\n".join([_OPENINGS[".tex"], *parts])
        if "json" in formats or _is_generated(as_json):
            listed = [{"title": table.title, "rows": table.rows} for table in self.tables]
            files[as_json] = json.dumps(listed, indent=1) + "\n"
        return files | self._cards() | self._readme()

    def stale(self, formats: Sequence[str] = ()) -> list[Path]:
        """The files that are out of step with the records."""
        changed = [path for path, content in self.files(formats).items() if _read(path) != content]
        return changed + self._orphaned_cards()

    def write(self, formats: Sequence[str] = ()) -> None:
        files = self.files(formats)
        for path in (self.out / "index.html", self.out / "leaderboard.md", *(p for p in files if p.suffix == ".csv")):
            if _read(path) and not _is_generated(path):
                raise EvalkitError(
                    f"{path} was not written by evalkit, and would be lost. Move it, or give another --out."
                )
        images = [base64.b64encode(picture.save(self.out).read_bytes()).decode() for picture in self.pictures]
        shown = list(zip(self.pictures, images, strict=True))
        page = _render("page.html", title=self.title, tables=self.tables, rankings=self.rankings, pictures=shown)
        files[self.out / "index.html"] = page
        for path, content in files.items():
            before = _read(path)
            if before != content:
                line_end = "\r\n" if before and b"\r\n" in path.read_bytes() else "\n"
                write_atomically(path, content.replace("\n", line_end).encode(errors="surrogateescape"))
        for path in self._orphaned_cards() + pictures.orphans(self.out, self.pictures):
            path.unlink()
        for path in {self.out / f"{name}.csv" for name in _OTHER_CSVS} - files.keys():
            if _is_generated(path):
                path.unlink()

    def _card_paths(self) -> dict[tuple[str, str], Path]:
        stems = {name: slug(name) for name in self._names.values()}
        uses = Counter(map(slug, self._names.values()))
        stems |= {name: f"{stem}-{schema.digest(name)[:6]}" for name, stem in stems.items() if uses[stem] > 1}
        return {model: self._cards_folder / f"{stems[name]}.md" for model, name in self._names.items()}

    def _cards(self) -> dict[Path, str]:
        pictures_of = defaultdict(list)
        for picture in self._long_pictures:
            pictures_of[describe.identity(picture.records[0].model)].append(picture)
        files, paths = {}, self._card_paths()
        to_results = quote(Path(os.path.relpath(self.out, self._cards_folder)).as_posix())
        for model, tables in cards.by_model(self.tables).items():
            if _read(paths[model]) and not _is_generated(paths[model]):
                log.warning("%s was not written by evalkit, so it is left as it is.", paths[model])
                continue
            records = list({id(record): record for table in tables for row in table.records for record in row}.values())
            files[paths[model]] = _render(
                "card.md",
                name=self._names[model],
                front_matter=cards.front_matter(self._names[model], records),
                facts=cards.facts(records[0]),
                tables=tables,
                records=records,
                pictures=pictures_of[model],
                results=to_results,
            )
        return files

    def _orphaned_cards(self) -> list[Path]:
        others = set(self._cards_folder.glob("*.md")) - set(self._card_paths().values())
        return [path for path in sorted(others) if _is_generated(path)]

    def _readme(self) -> dict[Path, str]:
        path = self._home / "README.md"
        text = _read(path) or ""
        if not self.rankings or not _README_BLOCK.search(text):
            return {}
        folder = quote(Path(os.path.relpath(self.out, self._home)).as_posix())
        block = _render("readme.md", table=self.rankings[0], picture=self._size_picture, results=folder)
        return {path: _README_BLOCK.sub(lambda _: block, text)}


def _read(path: Path) -> str | None:
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else None


def _is_generated(path: Path) -> bool:
    content = _read(path) or ""
    if path.suffix in _OPENINGS:
        return content.removeprefix("\ufeff").startswith(_OPENINGS[path.suffix])
    return _GENERATED in content
