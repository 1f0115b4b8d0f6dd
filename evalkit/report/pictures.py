"""Which plots a set of records makes, and their files. A plot is drawn only when its records have changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

from evalkit.outdated import why_outdated
from evalkit.records.schema import SCORING_VERSION, CurveRecord, NeedleRecord, ScoreRecord, digest
from evalkit.records.store import slug, write_atomically
from evalkit.report.describe import identity, set_up_order
lazy from evalkit.report import figures, plots
lazy from evalkit.report.table import LengthTable

FOLDER = "plots"
FORMS = ("png", "svg", "pdf")
MOST_LINES = 16
_STAMP = "evalkit plot "  # Goes into a file's metadata, with a hash of the records that it shows.
_LOOK = 5  # Raise this when plots are drawn otherwise, so that stored ones are drawn again.


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    records: Sequence[Any]
    plot_function: str  # Its name in `plots`, which is imported only to draw, because matplotlib loads slowly.
    arguments: tuple[Any, ...] = ()

    def draw(self) -> Figure:
        return getattr(plots, self.plot_function)(self.records, *self.arguments)

    def path(self, out: Path, form: str = "png") -> Path:
        return out / FOLDER / f"{self.name}.{form}"

    @property
    def _stamp(self) -> str:
        drawn = [(r.key, r.model.name, r.run.finished, why_outdated(r)) for r in self.records]
        return _STAMP + digest(SCORING_VERSION, _LOOK, drawn, self.arguments)

    def is_drawn(self, out: Path, form: str) -> bool:
        return (path := self.path(out, form)).is_file() and self._stamp.encode() in path.read_bytes()

    def save(self, out: Path, form: str = "png") -> Path:
        if not self.is_drawn(out, form):
            write_atomically(self.path(out, form), figures.as_bytes(self.draw(), form, self._stamp))
        return self.path(out, form)


def is_stamped(path: Path) -> bool:
    return path.is_file() and _STAMP.encode() in path.read_bytes()


def written(out: Path) -> list[Path]:
    """The files that evalkit drew for the tables. A plot of training steps is in none."""
    patterns = [f"*{kind}-????????" for kind in ("-curve", "-needle", "tasks", "-cache")] + ["loss-by-size"]
    files = {path for pattern in patterns for form in FORMS for path in (out / FOLDER).glob(f"{pattern}.{form}")}
    return sorted(filter(is_stamped, files))


def of_long_context(records: Sequence[CurveRecord | NeedleRecord]) -> list[Picture]:
    """One picture for each set of records that differ only in what was done to the model."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda r: set_up_order(r.settings)):
        if isinstance(record, CurveRecord) or record.settings.depths:
            # A picture keeps its name when an option is added, so that links to it stay good.
            unset = {name for name in ("seed", "think", "task_label") if getattr(record.settings, name, None) is None}
            settings = record.settings.model_dump(exclude={"extension", "cache", "weights", *unset})
            shared = digest(record.model.fingerprint, record.text.sha256, settings)
            groups[f"{slug(record.model.name)}-{record.kind}-{shared[:8]}"].append(record)
    return [
        Picture(name, f"Context curves of {first.model.name}", group, "context_curves")
        if isinstance(first, CurveRecord)
        else Picture(name, f"Needle retrieval of {first.model.name}: {first.settings.task_title}", group, "heat_maps")
        for name, group in sorted(groups.items())
        for first in group[:1]
    ]


def of_table(table: LengthTable) -> list[Picture]:
    """Task scores by length, for the unchanged models and for each that has set-ups; and quality against the cache."""
    records: list[Any] = [record for (record,) in table.records]
    by_model, pictures = defaultdict(list), []
    for record in records:
        by_model[identity(record.model)].append(record)
    has_lines, unchanged = (
        records[0].kind == "tasks" and len(table.lengths) > 1,
        [r for r in records if r.settings.is_unchanged],
    )
    if has_lines and (len({identity(record.model) for record in unchanged}) > 1 or len(records) == len(unchanged)):
        best = sorted(unchanged, key=lambda record: -record.lengths[0].score)[:MOST_LINES]
        title = f"{best[0].model.name}. {table.title}" if len(by_model) == 1 else table.title
        title += f" (the best {MOST_LINES})" if len(unchanged) > MOST_LINES else ""
        pictures.append(Picture(f"tasks-{digest(table.title)[:8]}", title, best, "scores_by_length", (title,)))
    for model, own in by_model.items():
        stem, tag, title = slug(model[0]), digest(model, table.title)[:8], f"{model[0]}. {table.title}"
        if has_lines and not all(record.settings.is_unchanged for record in own):
            pictures.append(Picture(f"{stem}-tasks-{tag}", title, own, "scores_by_length", (title,)))
        if any(record.settings.cache for record in own) and (points := table.against_cache(own)):
            caption = f"Quality against the cache's size for {title}"
            shown, values = [record for record, _ in points.values], [point for _, point in points.values]
            pictures.append(
                Picture(f"{stem}-cache-{tag}", caption, shown, "against_cache", (values, points.label, title))
            )
    return pictures


def of_sizes(records: Sequence[ScoreRecord], title: str) -> list[Picture]:
    """One point for each model: unchanged and in F32, as far as it was run so. A server may not tell its size."""
    preferred = sorted(records, key=lambda r: (r.settings.is_unchanged, r.settings.dtype == "f32"))
    sized = list({identity(record.model): record for record in preferred if record.model.parameters}.values())
    return [Picture("loss-by-size", "Bits per byte against size", sized, "loss_by_size", (title,))] if sized else []


def of_steps(records: Sequence[ScoreRecord], steps: Sequence[int | None]) -> Picture:
    run, keys = records[0].model.name.rpartition("/")[0], [record.key for record in records]
    name = f"{slug(run)}-steps-{digest(keys)[:8]}"
    return Picture(name, "Loss against training step", records, "loss_by_step", (list(steps),))
