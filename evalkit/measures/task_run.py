"""One model's run of `tasks`: each haystack that the sampler wants comes from an earlier record or the model."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from evalkit.backends.requests import GenerateRequest, Reply
from evalkit.errors import EvalkitError
from evalkit.measures.asking import Question
from evalkit.measures.sampling import Sampler, Tally
from evalkit.measures.task_cells import HAYSTACKS_AT_ONCE, TaskAtLength
from evalkit.records.schema import Haystack, TaskFacts, TasksSettings
from evalkit.records.task_scores import marks_of
from evalkit.run import budget
from evalkit.run.ranks import Ranks
from evalkit.run.runner import Runner
from evalkit.task.interface import Cell, ReadyTask

# What earlier records hold, by the task, the length and the haystack's number.
Pool = dict[tuple[TaskFacts, int, int], Haystack]

# Writing takes a pass for each token, whatever the number of replies. One costs about as much as reading so many.
_TOKENS_A_PASS = 8
_QUESTION_TOKENS = 24


@dataclass(eq=False)
class Sampled:
    """One task at one length, as far as it has been asked."""

    source: TaskAtLength
    tally: Tally
    haystacks: dict[int, Haystack] = field(default_factory=dict)  # By their place.
    places: int = 0  # These two count what still waits for its replies, too.
    samples: int = 0

    @cached_property
    def cell(self) -> Cell:
        return self.source.new_cell()

    @property
    def takes_more(self) -> bool:
        """False once it has the samples that `--samples` asks for, or the task has run out of haystacks."""
        return bool(self.source.most_samples(self.samples)) and self.tally.count != self.places


class Waiting(NamedTuple):
    """A haystack that is yet to be asked."""

    sampled: Sampled
    place: int
    size: int
    questions: list[Question]
    controls: list[Question]

    def requests(self) -> list[list[GenerateRequest]]:
        return [self.sampled.source.asker.requests(question) for question in (*self.questions, *self.controls)]


class TaskRun:
    def __init__(self, sources: list[TaskAtLength], settings: TasksSettings, pool: Pool) -> None:
        tallies = [Tally(source.ctx, source.task.haystack_count()) for source in sources]
        self._sampled = {tally: Sampled(source, tally) for source, tally in zip(sources, tallies, strict=True)}
        within = (settings.within or 0) / 100 if settings.within or settings.seconds else None
        self.sampler, self._pool = Sampler(tallies, settings.samples, within), pool
        self.reused = 0  # Samples that came from the pool.
        self.ran_out_of_time = False
        self._share = 0.0  # Of the whole run, as its progress has been told.
        self._seconds: dict[int, list[float]] = defaultdict(list)  # Of each haystack, by its length.

    @property
    def cells(self) -> list[Sampled]:
        return [self._sampled[tally] for tally in self.sampler.tallies]

    def run(self, runner: Callable[[], Runner], ranks: Ranks, deadline: float | None) -> None:
        """Calling `runner` loads the model, which is put off until a haystack needs it."""
        self._runner, self._ranks, self._deadline = runner, ranks, deadline
        for wanted in self.sampler.rounds():
            ctx, is_first = wanted[0].ctx, not wanted[0].marks
            # A length's mean needs every task. So a length is begun only if there is time for one haystack of each.
            is_new = is_first and not any(self._stored(self._sampled[tally]) for tally in wanted)
            if is_new and ctx > self.sampler.tallies[0].ctx and not self._has_time(ctx, len(wanted)):
                self.sampler.tallies = [tally for tally in self.sampler.tallies if tally.ctx < ctx]
                self.ran_out_of_time = True
            elif not self._add(wanted, may_stop=not is_first):
                self.ran_out_of_time = True
                return

    def _add(self, wanted: list[Tally], may_stop: bool) -> bool:
        """Add a haystack to each tally, for each time that it is listed. Gives False if the time ran out."""
        waiting, tokens, has_time = list[Waiting](), 0, True
        for sampled in map(self._sampled.__getitem__, wanted):
            if not sampled.takes_more or self._reuse(sampled):
                continue
            if may_stop and not (has_time := self._has_time(sampled.tally.ctx, len(waiting) + 1)):
                break
            if new := self.next_haystack(sampled):
                waiting.append(new)
                tokens += sum(len(question.ids) for question in new.questions)
            is_full = max(len(waiting) / HAYSTACKS_AT_ONCE, tokens / budget.ROUND_TOKENS) >= self._ranks.size
            if is_full or (self._deadline and not self._seconds):  # Until one has been timed, none can be foreseen.
                self._ask(waiting)
                waiting, tokens = [], 0
        self._ask(waiting)
        for tally in dict.fromkeys(wanted):
            added = [self._sampled[tally].haystacks[at] for at in range(len(tally.marks), self._sampled[tally].places)]
            tally.marks += map(marks_of, added)
            tally.costs += [haystack.cost for haystack in added]
        return has_time

    def _stored(self, sampled: Sampled) -> Haystack | None:
        """Its next haystack, if the pool has all that is wanted of that."""
        source, most = sampled.source, sampled.source.most_samples(sampled.samples)
        ctx = 0 if isinstance(source.task, ReadyTask) else source.ctx
        stored = self._pool.get((source.facts, ctx, source.number(sampled.places)))
        wants_controls = sampled.places < source.controlled
        if not stored or len(stored.trials) < (count := int(min(most, stored.size))):
            return None
        if wants_controls and stored.controls is None:
            return None
        controls = (stored.controls or [])[:count] if wants_controls else None
        return stored.model_copy(update={"trials": stored.trials[:count], "controls": controls})

    def _reuse(self, sampled: Sampled) -> bool:
        if stored := self._stored(sampled):
            sampled.haystacks[sampled.places] = stored
            sampled.places, sampled.samples = sampled.places + 1, sampled.samples + len(stored.trials)
            self.reused += len(stored.trials)
        return stored is not None

    def next_haystack(self, sampled: Sampled) -> Waiting | None:
        """None if the task has run out."""
        source, place = sampled.source, sampled.places
        if not (samples := source.samples(sampled.cell, place)):
            if not place:
                raise EvalkitError(f"{source.facts.name} has no samples at {source.ctx} tokens.")
            sampled.tally.count = place
            return None
        taken = samples[: int(min(len(samples), source.most_samples(sampled.samples)))]
        sampled.places, sampled.samples = place + 1, sampled.samples + len(taken)
        return Waiting(sampled, place, len(samples), *source.questions(sampled.cell, taken, place))

    def expected_requests(self) -> Iterator[tuple[list[GenerateRequest], float]]:
        """Those of a run that takes as many haystacks as expected, a haystack at a time and with its share."""
        counts = {sampled: round(self.sampler.expected_haystacks(sampled.tally)) for sampled in self.cells}
        whole = sum(count * sampled.tally.ctx for sampled, count in counts.items())
        for place in range(max(counts.values())):
            for sampled in (sampled for sampled, count in counts.items() if place < count):
                new = self.next_haystack(sampled) if sampled.takes_more and not self._reuse(sampled) else None
                yield [each for asked in (new.requests() if new else []) for each in asked], sampled.tally.ctx / whole

    def _has_time(self, ctx: int, haystacks: int) -> bool:
        if not self._deadline:
            return True
        return self._ranks.from_leader(time.monotonic() + haystacks * self._seconds_each(ctx) <= self._deadline)

    def _seconds_each(self, ctx: int) -> float:
        """For a length that has not been timed, from the nearest. Attention makes it grow faster than the length."""
        if not self._seconds:
            return 0
        nearest = min(self._seconds, key=lambda timed: abs(timed - ctx))
        return sum(self._seconds[nearest]) / len(self._seconds[nearest]) * (ctx / nearest) ** 1.3

    def _ask(self, waiting: list[Waiting]) -> None:
        if not waiting:
            return
        runner, requests = self._runner(), [haystack.requests() for haystack in waiting]
        start, flat = time.monotonic(), [each for own in requests for aliases in own for each in aliases]
        done = runner.generate(flat, self._share_of(waiting))
        # Resumed work takes no time now. The time that it took at first is the better guide to the next haystacks'.
        seconds = max(
            time.monotonic() - start, sum({r.id: d.seconds for r, d in zip(flat, done, strict=True)}.values())
        )
        self._seconds[waiting[0].sampled.tally.ctx] += [seconds / len(waiting)] * len(waiting)
        results = (each.result for each in done)
        for haystack, own in zip(waiting, requests, strict=True):
            replies = [[next(results) for _ in aliases] for aliases in own]
            haystack.sampled.haystacks[haystack.place] = _graded(haystack, replies)

    def _share_of(self, waiting: list[Waiting]) -> float:
        """For the progress bar: these haystacks' share of the whole run, whose end is estimated afresh each time."""
        unrecorded = (max(0, len(each.haystacks) - len(each.tally.marks)) * each.tally.cost for each in self.cells)
        cost, left = sum(each.sampled.tally.cost for each in waiting), self.sampler.cost_left() - sum(unrecorded)
        part = cost / max(cost, left) if self.sampler.within != 0 else 0
        if self._deadline:
            seconds = len(waiting) * self._seconds_each(waiting[0].sampled.tally.ctx)
            part = max(part, seconds / max(seconds, self._deadline - time.monotonic(), 1e-9))
        share = min(part, 0.98 if self.sampler.within is not None else 1) * (1 - self._share)
        self._share += share
        return share


def _graded(haystack: Waiting, replies: list[list[Reply]]) -> Haystack:
    source, count, first = haystack.sampled.source, len(haystack.questions), haystack.questions[0]
    trials = list(map(source.asker.trial, (*haystack.questions, *haystack.controls), replies, strict=True))
    # The cost comes from the first sample alone, so that it is the same however many of the questions were taken.
    written = len(replies[0][0].ids) + len(replies[0][0].thought)
    sample, asked = first.sample, haystack.size * (_QUESTION_TOKENS + len(first.answer_ids[0]))
    parts = (
        len(first.answer_ids[0]) if sample.is_teacher_forced else 1 if sample.are_aliases else len(sample.references)
    )
    return Haystack(
        number=source.number(haystack.place),
        size=haystack.size,
        parts=parts,
        cost=len(first.ids) + asked + _TOKENS_A_PASS * written,
        trials=trials[:count],
        controls=trials[count:] if haystack.place < source.controlled else None,
    )
