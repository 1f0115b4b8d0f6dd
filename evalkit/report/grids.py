"""A record of `needle` or `tasks` as one kind of grid: depths or tasks down, and lengths across."""

from statistics import fmean
from typing import NamedTuple

from evalkit.records.paired import grade_of
from evalkit.records.schema import NeedleRecord, TasksRecord, Trial

CONTROL = "no needle"


class GridCell(NamedTuple):
    row: str
    ctx: int
    score: float  # From 0 to 1.
    answer_loss: float | None
    trials: list[Trial]
    place: str  # As `--show-prompt` takes it, without the trial's number.

    @property
    def failures(self) -> list[tuple[int, Trial]]:
        """Those without full marks, each with its number."""
        return [(number, trial) for number, trial in enumerate(self.trials, 1) if grade_of(trial) < 1]


def grid_of(record: NeedleRecord | TasksRecord) -> list[GridCell]:
    if isinstance(record, TasksRecord):
        return [
            GridCell(cell.task, cell.ctx, cell.score, cell.answer_loss, trials, f"{cell.task},{cell.ctx}")
            for cell in record.cells
            for trials in [[trial for haystack in cell.haystacks for trial in haystack.trials]]
        ]
    without_depth = CONTROL if record.controls else "all samples"
    return [
        GridCell(row, cell.ctx, fmean(map(grade_of, cell.trials)), cell.answer_loss, cell.trials, f"{cell.ctx},{depth}")
        for cell in (*record.cells, *record.controls)
        for row, depth in [(without_depth, "none") if cell.depth is None else (f"{cell.depth:g}%", f"{cell.depth:g}")]
    ]
