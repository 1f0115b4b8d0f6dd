"""Scores of tasks and their means, with 95% intervals whose unit is the haystack."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Self

from evalkit.records.schema import Estimate, Haystack
from evalkit.records.statistics import t_quantile

# Two or three haystacks say little of how much a task's haystacks differ. So their variance is pooled with that of this
# many supposed ones, which follows from the correlation between the samples of one haystack, estimated over all tasks.
_SUPPOSED_HAYSTACKS = 3
# That correlation starts from this guess, which weighs as much as so many haystacks of a task with even chances.
_GUESSED_CORRELATION, _GUESSED_HAYSTACKS = 0.3, 2
# Samples that all agree would give no margin at all. So a cell is taken to have two more, each with one part of its
# answer the other way, as in Agresti and Coull's interval. In a mean, the cells share them (after Price and Bonett).
CONTRARY_SAMPLES, _FEWEST_CONTRARY = 2.0, 0.55


class Marks(NamedTuple):
    """What the samples of one haystack got."""

    samples: int
    total: float
    squares: float
    parts: int = 1  # Of an answer that earns partial credit.

    @classmethod
    def of(cls, grades: Sequence[float], parts: int = 1) -> Self:
        return cls(len(grades), math.fsum(grades), math.fsum(grade**2 for grade in grades), parts)


def marks_of(haystack: Haystack) -> Marks:
    return Marks.of([trial.score or 0 for trial in haystack.trials], haystack.parts)


def score_of(haystacks: Sequence[Marks]) -> float:
    return math.fsum(marks.total for marks in haystacks) / sum(marks.samples for marks in haystacks)


def _sums_of_squares(haystacks: Sequence[Marks]) -> tuple[float, float]:
    """Of the samples round the cell's score: in all, and the part that lies between haystacks."""
    explained = sum(marks.samples for marks in haystacks) * score_of(haystacks) ** 2
    between = math.fsum(marks.total**2 / marks.samples for marks in haystacks) - explained
    return max(0, math.fsum(marks.squares for marks in haystacks) - explained), max(0, between)


def correlation_in(cells: Sequence[Sequence[Marks]]) -> float:
    """Between two samples of one haystack: the analysis of variance's estimate, pooled over the cells."""
    whole = _GUESSED_HAYSTACKS / 4
    shared = _GUESSED_CORRELATION * whole
    for cell in cells:
        if 1 < (count := len(cell)) < (samples := sum(marks.samples for marks in cell)):
            total, between = _sums_of_squares(cell)
            own = (total - between) / (samples - count) * (count - 1)
            common = (between - own) * count / samples
            shared, whole = shared + common, whole + common + own
    return min(1, max(0, shared / whole))


def variance_of(haystacks: Sequence[Marks], contrary: float, correlation: float) -> float:
    """Of a cell's score. It is never less than if all its samples were independent."""
    count, samples, score = len(haystacks), sum(marks.samples for marks in haystacks), score_of(haystacks)
    parts, each = min(marks.parts for marks in haystacks), samples / count
    inflation = 1 + (each - 1) * correlation
    # What goes the other way may be a whole answer or haystack, as far as their parts go together.
    added = contrary * inflation * (1 + (parts - 1) * correlation) / parts
    independent = (_sums_of_squares(haystacks)[0] + added) / (samples - 1 + contrary * inflation) / samples
    seen = count * math.fsum((marks.total - score * marks.samples) ** 2 for marks in haystacks) / samples**2
    supposed = _SUPPOSED_HAYSTACKS * independent * inflation
    return max(independent, (seen + supposed) / (count - 1 + _SUPPOSED_HAYSTACKS))


def mean_of(cells: Sequence[Sequence[Marks]], correlation: float | None = None) -> Estimate:
    """The plain mean of the cells' scores. Its margin takes Student's t, with Satterthwaite's degrees of freedom.

    `correlation` may come from more cells than these.
    """
    correlation = correlation_in(cells) if correlation is None else correlation
    variances = [variance_of(cell, max(CONTRARY_SAMPLES / len(cells), _FEWEST_CONTRARY), correlation) for cell in cells]
    shares = (each**2 / (len(cell) - 1 + _SUPPOSED_HAYSTACKS) for each, cell in zip(variances, cells, strict=True))
    # The supposed haystacks of all the cells rest on one estimate of the correlation, and so count only once.
    dof = min(sum(variances) ** 2 / sum(shares), sum(len(cell) - 1 for cell in cells) + _SUPPOSED_HAYSTACKS)
    margin = t_quantile(dof) * math.sqrt(sum(variances)) / len(cells)
    return Estimate(value=fmean(map(score_of, cells)), margin=min(1.0, margin))
