"""Which plots a set of records makes, and their files. A plot is drawn only when its records have changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.outdated import why_outdated
from evalkit.records.schema import SCORING_VERSION, CurveRecord, NeedleRecord, ScoreRecord, digest
from evalkit.records.store import slug, write_atomically
from evalkit.report.describe import set_up_order

FOLDER = "plots"
_STAMP = "evalkit plot "  # Goes into a PNG's metadata, with a hash of the records that it shows.


@dataclass(frozen=True)
class Picture:
    file_name: str
    caption: str
    records: Sequence[Any]
    plot_function: str  # Its name in `plots`, which is imported only to draw, because matplotlib loads slowly.
    arguments: tuple[Any, ...] = ()

    def save(self, out: Path) -> Path:
        path = out / FOLDER / self.file_name
        drawn = [(r.key, r.model.name, r.run.finished, why_outdated(r)) for r in self.records]
        stamp = _STAMP + digest(SCORING_VERSION, drawn, self.arguments)
        if not path.is_file() or stamp.encode() not in path.read_bytes():
            from evalkit.report import plots

            figure = getattr(plots, self.plot_function)(self.records, *self.arguments)
            write_atomically(path, plots.as_png(figure, stamp))
        return path


def orphans(out: Path, wanted: Sequence[Picture]) -> list[Path]:
    """Curves and heat maps that evalkit wrote but no record calls for, as after a model is renamed."""
    files = {path for kind in ("curve", "needle") for path in (out / FOLDER).glob(f"*-{kind}-????????.png")}
    others = files - {out / FOLDER / picture.file_name for picture in wanted}
    return [path for path in sorted(others) if _STAMP.encode() in path.read_bytes()]


def of_long_context(records: Sequence[CurveRecord | NeedleRecord]) -> list[Picture]:
    """One picture for each set of records that differ only in what was done to the model."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda r: set_up_order(r.settings)):
        if isinstance(record, CurveRecord) or record.settings.depths:
            # A picture keeps its name when an option is added, so that links to it stay good.
            unset = {name for name in ("seed", "think", "task_label") if getattr(record.settings, name, None) is None}
            settings = record.settings.model_dump(exclude={"extension", "cache", "weights", *unset})
            shared = digest(record.model.fingerprint, record.text.sha256, settings)
            groups[f"{slug(record.model.name)}-{record.kind}-{shared[:8]}.png"].append(record)
    return [
        Picture(name, f"Context curves of {first.model.name}", group, "context_curves")
        if isinstance(first, CurveRecord)
        else Picture(name, f"Needle retrieval of {first.model.name}: {first.settings.task_title}", group, "heat_maps")
        for name, group in sorted(groups.items())
        for first in group[:1]
    ]


def of_sizes(records: Sequence[ScoreRecord], title: str) -> Picture:
    """One point for each model: its F32 run, if it has one."""
    preferred = sorted(records, key=lambda r: (r.settings.dtype == "f32", r.settings.is_unchanged))
    by_model = {
        (record.model.name, record.model.fingerprint): record for record in preferred if record.model.parameters
    }
    return Picture("loss-by-size.png", "Bits per byte against size", list(by_model.values()), "loss_by_size", (title,))


def of_steps(records: Sequence[ScoreRecord], steps: Sequence[int | None]) -> Picture:
    run, keys = records[0].model.name.rpartition("/")[0], [record.key for record in records]
    name = f"{slug(run)}-steps-{digest(keys)[:8]}.png"
    return Picture(name, "Loss against training step", records, "loss_by_step", (list(steps),))
