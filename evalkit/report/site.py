"""Everything that a folder of records makes: tables, plots, the page, the cards and the README's block."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from evalkit.errors import EvalkitError
from evalkit.records import schema
from evalkit.records.schema import BaseRecord
from evalkit.records.store import slug, write_atomically
from evalkit.report import cards, describe, pictures, rankings, readme
from evalkit.report.contents import Contents
from evalkit.report.page import page_data
from evalkit.report.rendering import render
from evalkit.report.table import Table, to_csv

log = logging.getLogger(__name__)

_GENERATED = "<!-- Written by `evalkit leaderboard`, which overwrites changes. -->"
PUBLIC_REASON = "It failed on the machine that made these tables."
_OTHER_CSVS = ("tasks", "long-context", "comparisons", "published", "concepts", "not-run")
# How each kind of table file that evalkit wrote begins.
_OPENINGS = {".csv": "Table,", ".tex": "% Written by `evalkit leaderboard`", ".json": '[\n {\n  "title"'}


def _render(template: str, **values: Any) -> str:
    return render(template, generated=_GENERATED, ranking_note=rankings.NOTE, plots=pictures.FOLDER, **values)


@dataclass
class Site:
    out: Path
    title: str
    records: Sequence[BaseRecord]
    not_run: list[dict[str, str]]  # Their reasons may quote private text, so files get `PUBLIC_REASON` instead.
    failed: Sequence[dict[str, str]] = ()  # The entries that failed in this run and are not optional.

    def __post_init__(self) -> None:
        self._contents = contents = Contents(self.records)
        self._names, self.rankings, self.pictures = contents.names, contents.rankings, contents.pictures
        rows = [row | {"Reason": PUBLIC_REASON} for row in self.not_run]
        self.others = [*contents.by_length, *contents.others, *[Table("not-run", "Not run", "", rows)] * bool(rows)]
        self.tables = [*self.rankings[:1], *self.others, *self.rankings[1:]]
        # The README and the model cards go beside a folder named `results`, and inside a folder of any other name.
        self._home = self.out.parent if self.out.resolve().name == "results" else self.out
        self._cards_folder = self._home / "model_cards"

    def files(self, formats: Sequence[str] = ()) -> dict[Path, str]:
        """The content of every text file."""
        markdown = _render(
            "leaderboard.md", title=self.title, tables=self.tables, rankings=self.rankings, pictures=self.pictures
        )
        csvs = {name: [table for table in self.others if table.name.startswith(name)] for name in _OTHER_CSVS}
        page = _render("page.html", title=self.title, data=page_data(self._contents, self.not_run))
        files = {self.out / "leaderboard.md": markdown, self.out / "index.html": page}
        for name, tables in {"leaderboard": self.rankings, **csvs}.items():
            if tables:
                files[self.out / f"{name}.csv"] = to_csv(tables)
        latex, as_json = self.out / "leaderboard.tex", self.out / "leaderboard.json"
        if "latex" in formats or _is_generated(latex):
            files[latex] = "\n".join([_OPENINGS[".tex"], *(table.to_latex() for table in self.tables)])
        if "json" in formats or _is_generated(as_json):
            listed = [{"title": table.title, "rows": table.rows} for table in self.tables]
            files[as_json] = json.dumps(listed, indent=1) + "\n"
        return files | self._cards() | self._readme()

    def stale(self, formats: Sequence[str] = ()) -> list[Path]:
        """The files that are out of step with the records."""
        files, plots = self.files(formats), self._plots(formats)
        changed = [path for path, content in files.items() if _read(path) != content]
        changed += [path for path, (picture, form) in plots.items() if not picture.is_drawn(self.out, form)]
        return changed + self._orphans({*files, *plots})

    def write(self, formats: Sequence[str] = ()) -> None:
        files, plots = self.files(formats), self._plots(formats)
        tables = [path for path in files if path.parent == self.out and path.name != "README.md"]
        foreign = [path for path in tables if _read(path) and not _is_generated(path)]
        if foreign := foreign + [path for path in plots if path.exists() and not pictures.is_stamped(path)]:
            raise EvalkitError(
                f"{foreign[0]} was not written by evalkit, and would be lost. Move it, or give another --out."
            )
        for picture, form in plots.values():
            picture.save(self.out, form)
        for path, content in files.items():
            before = _read(path)
            if before != content:
                line_end = "\r\n" if before and b"\r\n" in path.read_bytes() else "\n"
                write_atomically(path, content.replace("\n", line_end).encode(errors="surrogateescape"))
        for path in self._orphans({*files, *plots}):
            path.unlink()

    def _plots(self, formats: Sequence[str]) -> dict[Path, tuple[pictures.Picture, str]]:
        """A form that was once asked for is kept in step."""
        wanted = {"png", *formats, *(path.suffix[1:] for path in pictures.written(self.out))}
        forms = [form for form in pictures.FORMS if form in wanted]
        return {picture.path(self.out, form): (picture, form) for picture in self.pictures for form in forms}

    def _orphans(self, wanted: set[Path]) -> list[Path]:
        """What evalkit wrote and no record calls for, as after a model is renamed."""
        texts = {
            *self._cards_folder.glob("*.md"),
            *(self.out / f"{name}.csv" for name in ("leaderboard", *_OTHER_CSVS)),
        }
        return sorted({*filter(_is_generated, texts - wanted), *pictures.written(self.out)} - wanted)

    def _card_paths(self) -> dict[tuple[str, str], Path]:
        stems = {name: slug(name) for name in self._names.values()}
        uses = Counter(map(slug, self._names.values()))
        stems |= {name: f"{stem}-{schema.digest(name)[:6]}" for name, stem in stems.items() if uses[stem] > 1}
        return {model: self._cards_folder / f"{stems[name]}.md" for model, name in self._names.items()}

    def _cards(self) -> dict[Path, str]:
        pictures_of = defaultdict(list)
        for picture in self.pictures[len(self._contents.of_sizes) :]:
            if len(models := {describe.identity(record.model) for record in picture.records}) == 1:
                pictures_of[models.pop()].append(picture)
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

    def _readme(self) -> dict[Path, str]:
        path = self._home / "README.md"
        text, folder = _read(path), quote(Path(os.path.relpath(self.out, self._home)).as_posix())
        return {path: readme.filled(text, self._contents, folder)} if text else {}


def _read(path: Path) -> str | None:
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else None


def _is_generated(path: Path) -> bool:
    content = _read(path) or ""
    if path.suffix in _OPENINGS:
        return content.removeprefix("\ufeff").startswith(_OPENINGS[path.suffix])
    return _GENERATED in content
