"""The one runner. It alone deals batches to ranks, keeps the journal and shows progress."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evalkit.engine import devices
from evalkit.engine.jobs import Done, Job, Values, Worker
from evalkit.engine.journal import Journal
from evalkit.engine.peak import PeakMeter
from evalkit.engine.progress import Progress
from evalkit.engine.ranks import Ranks
from evalkit.errors import EvalkitError
from evalkit.units import format_size

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        worker: Worker[Any],
        journal: Journal,
        ranks: Ranks,
        progress: Progress,
        peak: PeakMeter,
        require_unchanged: Callable[[], None],
    ) -> None:
        """`require_unchanged` fails if the model's files have changed. No result is kept before it has passed."""
        self.worker, self.peak, self._require_unchanged = worker, peak, require_unchanged
        self._journal, self._ranks, self._progress = journal, ranks, progress
        self._start = time.perf_counter()
        self._resumed_seconds = 0.0
        self._first_plan = worker.engine.plan
        self._peak_seen = peak.read()

    @property
    def seconds(self) -> float:
        """Spent measuring, with the time that resumed work took before."""
        return time.perf_counter() - self._start + self._resumed_seconds

    def run(self, jobs: Sequence[Job], share: float = 1.0) -> list[Done]:
        """Each job's result, on every rank. `share` is these jobs' part of the whole run."""
        distinct = list({job.id: job for job in jobs}.values())
        done = self._ranks.from_leader(self._journal.find(job.id for job in distinct))
        missing = [job for job in distinct if job.id not in done]
        if done:
            share -= self._resume([job for job in distinct if job.id in done], done, share / _size(distinct))
        batches = self._ranks.from_leader(self.worker.batches(missing) if missing and self._ranks.leads else [])
        cost = sum(batch.cost for batch in batches)
        try:
            # Neighbouring batches cost about the same, so no rank waits long for the others.
            for start in range(0, len(batches), self._ranks.size):
                dealt = batches[start : start + self._ranks.size]
                finished = self._run_round([[missing[index] for index in batch.jobs] for batch in dealt])
                for job, result in finished:
                    done[job.id] = result
                    self._journal.add(job.id, result)
                self._journal.commit(if_due=True)
                self._progress.advance(share * sum(batch.cost for batch in dealt) / cost, *_tally(finished))
        finally:
            self._journal.commit()
        return [done[job.id] for job in jobs]

    def _resume(self, jobs: list[Job], done: dict[bytes, Done], share_each_token: float) -> float:
        if not self._resumed_seconds:
            log.info("Going on from %d finished windows.", len(jobs))
        self._resumed_seconds += sum(result.seconds for result in done.values())
        share = share_each_token * _size(jobs)
        self._progress.advance(share, *_tally([(job, done[job.id]) for job in jobs]), resumed=True)
        return share

    def _run_round(self, dealt: list[list[Job]]) -> list[tuple[Job, Done]]:
        start, rank = time.perf_counter(), self._ranks.rank
        mine = self._run_here(dealt[rank]) if rank < len(dealt) else []
        self._require_unchanged()
        results = [values for theirs in self._ranks.gather(mine) for values in theirs]
        jobs = [job for batch in dealt for job in batch]
        if not all(np.isfinite(values).all() for values in results):
            raise EvalkitError(
                "The loss is not finite, so there is no record. The weights may hold NaN or infinity; "
                "if they do not, try --dtype f32."
            )
        each_token = (time.perf_counter() - start) / _size(jobs)
        return [(job, Done(values, each_token * len(job.tokens))) for job, values in zip(jobs, results, strict=True)]

    def _run_here(self, jobs: list[Job]) -> list[Values]:
        """A batch was cut for the leader's first plan, and is cut again for any other."""
        same_plan = self._ranks.leads and self.worker.engine.plan is self._first_plan
        if not same_plan and len(parts := self.worker.batches(jobs)) > 1:
            results: dict[int, Values] = {}
            for part in parts:
                results.update(zip(part.jobs, self._run_here([jobs[i] for i in part.jobs]), strict=True))
            return [results[index] for index in range(len(jobs))]
        try:
            values = self.worker.run(jobs)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
        else:
            self._keep_to_budget()
            return values
        self.worker.engine.recover()  # Outside the handler, where the failed attempt's tensors are no longer held.
        return self._run_here(jobs)

    def _keep_to_budget(self) -> None:
        """Nothing stops a process from passing its budget on the CPU, so a wrong prediction is caught here."""
        engine = self.worker.engine
        if engine.request.budget and (peak := self.peak.read()) > max(engine.request.budget, self._peak_seen):
            self._peak_seen = peak
            log.warning("Memory reached %s, which is over the budget. Stepping down.", format_size(peak))
            engine.step_down()


def _size(jobs: Sequence[Job]) -> int:
    return sum(len(job.tokens) for job in jobs)


def _tally(finished: list[tuple[Job, Done]]) -> tuple[int, Values]:
    losses = np.concatenate([result.values[: len(job.targets)] for job, result in finished])
    return sum(job.tokens_done for job, _ in finished), losses
