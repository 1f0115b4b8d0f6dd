"""Which task gets the next haystack, and when there are enough.

It goes by grades and counts of tokens alone, and never by the clock or the goal. So a command always takes the same
samples, and a tighter goal takes those of a looser one first.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from evalkit.records.task_scores import CONTRARY_SAMPLES, Marks, correlation_in, mean_of, variance_of

_FIRST_HAYSTACKS = 2  # Of every task, before any is preferred.
# Of a length, before its margin can end the sampling. A few that happen to agree would otherwise pass for certainty.
_FEWEST_HAYSTACKS = 20
_GROWTH = 0.08  # A round adds this share to a length's cost, so a run overshoots by about half of it.
# A task whose first haystacks happen to agree would get no more, and so keep its luck. To prevent that, this multiple
# of the tasks' mean variance is added to each one's own.
_EVENNESS = 1.5
_MOST_IN_A_ROUND = 64
# With a fixed number of samples, an endless task gives so many from each haystack. Then even 10 have an interval.
SAMPLES_A_HAYSTACK = 5
# Of the built-in suite, for plans and the time left: one haystack's variance and its cost over its length.
_USUAL_VARIANCE, _USUAL_COST = 0.018, 1.3


@dataclass(eq=False)
class Tally:
    """What one task has shown at one length."""

    ctx: int
    count: int | None = None  # The haystacks that it has, if they can run out.
    marks: list[Marks] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # Of each haystack, in tokens.

    @property
    def samples(self) -> int:
        return sum(marks.samples for marks in self.marks)

    @property
    def left(self) -> float:
        return math.inf if self.count is None else self.count - len(self.marks)

    @property
    def cost(self) -> float:
        return fmean(self.costs) if self.costs else _USUAL_COST * self.ctx


@dataclass
class Sampler:
    """The goal is a number of `samples` for each task, or each length's mean `within` a margin. With neither, all."""

    tallies: list[Tally]  # Taking a length's out ends its sampling.
    samples: int | None = None
    within: float | None = None  # 0 goes on for ever.

    def rounds(self) -> Iterator[list[Tally]]:
        """Each is of one length, and names a tally once for each haystack that the caller is to add before the next."""
        for _ in range(1 if self.within is None else _FIRST_HAYSTACKS):
            for ctx in self._lengths():
                yield from filter(None, [[tally for tally in self._at(ctx) if self._lacks(tally) > 0]])
        if self.within is None:
            for ctx in self._lengths():
                while wanted := [t for t in self._at(ctx) for _ in range(int(min(self._lacks(t), _MOST_IN_A_ROUND)))]:
                    yield wanted
            return
        while margins := {ctx: self._margin(ctx) for ctx in self._lengths() if self._goes_on(ctx)}:
            yield _most_telling(self._at(max(margins, key=margins.__getitem__)))

    def expected_haystacks(self, tally: Tally) -> float:
        """About how many it will have in the end. For a goal of 0, how many it has had or is sure to get."""
        if self.within is None:
            return len(tally.marks) + self._lacks(tally)
        alike = self._at(tally.ctx)
        least = max(_FIRST_HAYSTACKS, _FEWEST_HAYSTACKS / len(alike), len(tally.marks))
        if not self.within:
            expected = 0.0
        elif all(len(other.marks) >= _FIRST_HAYSTACKS for other in alike):
            # The first haystacks overstate it, since the variances that are only supposed still weigh much.
            expected = len(tally.marks) * (self._margin(tally.ctx) / self.within) ** 1.5
        else:
            expected = _USUAL_VARIANCE * (2 / self.within) ** 2 / len(alike)
        return min(max(least, expected), len(tally.marks) + tally.left)

    def cost_left(self) -> float:
        return sum((self.expected_haystacks(tally) - len(tally.marks)) * tally.cost for tally in self.tallies)

    def _lengths(self) -> list[int]:
        return sorted({tally.ctx for tally in self.tallies})

    def _at(self, ctx: int) -> list[Tally]:
        return [tally for tally in self.tallies if tally.ctx == ctx]

    def _margin(self, ctx: int) -> float:
        return mean_of([tally.marks for tally in self._at(ctx)]).margin or 0

    def _goes_on(self, ctx: int) -> bool:
        tallies = self._at(ctx)
        has_few = sum(len(tally.marks) for tally in tallies) < _FEWEST_HAYSTACKS
        return any(tally.left for tally in tallies) and (has_few or self._margin(ctx) > (self.within or 0))

    def _lacks(self, tally: Tally) -> float:
        """How many more haystacks it can use at least."""
        if self.samples is None:
            return tally.left
        each = max((marks.samples for marks in tally.marks), default=1)
        return min(tally.left, math.ceil((self.samples - tally.samples) / each))


def _most_telling(tallies: Sequence[Tally]) -> list[Tally]:
    """One haystack after another goes where it takes most from the mean's variance for its cost."""
    correlation = correlation_in([tally.marks for tally in tallies])
    seen = {tally: variance_of(tally.marks, CONTRARY_SAMPLES, correlation) * len(tally.marks) for tally in tallies}
    each = {tally: (seen[tally] + _EVENNESS * fmean(seen.values())) / tally.cost for tally in tallies}
    added, room = dict.fromkeys(tallies, 0), _GROWTH * sum(sum(tally.costs) for tally in tallies)

    def gain(tally: Tally) -> float:
        haystacks = len(tally.marks) + added[tally]
        return each[tally] / (haystacks * (haystacks + 1))

    while room > 0 and (
        open_tallies := [tally for tally in tallies if added[tally] < min(tally.left, _MOST_IN_A_ROUND)]
    ):
        added[best := max(open_tallies, key=gain)] += 1
        room -= best.cost
    return [tally for tally, count in added.items() for _ in range(count)]
