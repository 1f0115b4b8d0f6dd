"""Scores of tasks and their means, with 95% intervals whose unit is the haystack."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Self

from evalkit.records.schema import Estimate, Haystack, TaskCell
from evalkit.records.statistics import t_quantile

# Two or three haystacks say little of how much haystacks differ. So to what they show, as much is added as two more
# would show if the questions on one haystack had this correlation.
_USUAL_CORRELATION, _SUPPOSED_HAYSTACKS = 0.15, 2
# Samples that all agree would give no margin at all. So a cell is taken to have two more, each with one part of its
# answer the other way, as in Agresti and Coull's interval. In a mean, the cells share them (after Price and Bonett).
CONTRARY_SAMPLES, _FEWEST_CONTRARY = 2.0, 0.5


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


def variance_of(haystacks: Sequence[Marks], contrary: float) -> float:
    """Of a cell's score. It is never less than if all its samples were independent."""
    count, samples, score = len(haystacks), sum(marks.samples for marks in haystacks), score_of(haystacks)
    squares = max(0, math.fsum(marks.squares for marks in haystacks) - samples * score**2)
    independent = (squares + contrary / min(marks.parts for marks in haystacks)) / (samples - 1 + contrary) / samples
    supposed = independent * (1 + (samples / count - 1) * _USUAL_CORRELATION)
    seen = count * math.fsum((marks.total - score * marks.samples) ** 2 for marks in haystacks) / samples**2
    return max(independent, (seen + _SUPPOSED_HAYSTACKS * supposed) / (count - 1 + _SUPPOSED_HAYSTACKS))


def mean_of(cells: Sequence[Sequence[Marks]]) -> Estimate:
    """The plain mean of the cells' scores. Its margin takes Student's t, with Satterthwaite's degrees of freedom."""
    variances = [variance_of(cell, max(CONTRARY_SAMPLES / len(cells), _FEWEST_CONTRARY)) for cell in cells]
    shares = (
        variance**2 / (len(cell) - 1 + _SUPPOSED_HAYSTACKS) for variance, cell in zip(variances, cells, strict=True)
    )
    margin = t_quantile(sum(variances) ** 2 / sum(shares)) * math.sqrt(sum(variances)) / len(cells)
    return Estimate(value=fmean(map(score_of, cells)), margin=min(1.0, margin))


def paired_difference(first: Sequence[TaskCell], second: Sequence[TaskCell]) -> Estimate | None:
    """The second's mean less the first's, on the samples that both were asked. None if a task has no such sample."""
    cells = []
    for one, other in zip(first, second, strict=True):
        theirs, cell = {haystack.number: haystack for haystack in other.haystacks}, []
        for haystack in one.haystacks:
            pairs = (
                zip(haystack.trials, theirs[haystack.number].trials, strict=False) if haystack.number in theirs else ()
            )
            if gaps := [(b.score or 0) - (a.score or 0) for a, b in pairs if a.expected == b.expected]:
                cell.append(Marks.of(gaps, haystack.parts))
        cells.append(cell)
    return mean_of(cells) if cells and all(cells) else None
