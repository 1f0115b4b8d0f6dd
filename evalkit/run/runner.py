"""Sends requests to a back end. It alone deals batches to ranks, keeps the journal and shows progress."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from evalkit.backends.interface import Backend
from evalkit.backends.requests import Divergences, GenerateRequest, Losses, Reply, ScoreRequest, Scores
from evalkit.errors import EvalkitError
from evalkit.records.schema import Run
from evalkit.run.journal import Journal
from evalkit.run.progress import Progress
from evalkit.run.ranks import Ranks

log = logging.getLogger(__name__)


class Done[AnyResult: Scores](NamedTuple):
    result: AnyResult
    seconds: float


@dataclass
class Runner:
    """Each call gives every request's result, on every rank. `share` is those requests' part of the whole run."""

    _backend: Backend
    _journal: Journal
    _ranks: Ranks
    _progress: Progress
    _require_unchanged: Callable[[], None]  # Fails if the model's files have changed since they were hashed.
    _start: float = field(default_factory=time.perf_counter)
    _resumed_seconds: float = 0.0

    def score(self, requests: Sequence[ScoreRequest], share: float = 1.0) -> list[Done[Scores]]:
        return self._run(self._backend.score, Scores, requests, share)

    def generate(self, requests: Sequence[GenerateRequest], share: float = 1.0) -> list[Done[Reply]]:
        return self._run(self._backend.generate, Reply, requests, share)

    def compare(self, requests: Sequence[ScoreRequest], share: float = 1.0) -> list[Done[Divergences]]:
        return self._run(self._backend.compare, Divergences, requests, share)

    def describe_run(self, share: float = 1.0) -> Run:
        """`share` is one record's part of the time, where a run makes several. Resumed work's time counts too."""
        seconds = time.perf_counter() - self._start + self._resumed_seconds
        runs = self._ranks.gather(self._backend.describe_run(seconds * share))
        peak = max(run.peak_memory_bytes for run in runs)
        return runs[0].model_copy(update={"peak_memory_bytes": peak, "ranks": len(runs)})

    def _run[AnyResult: Scores](
        self, call: Any, kind: type[AnyResult], requests: Sequence[ScoreRequest], share: float
    ) -> list[Done[Any]]:
        distinct = list({request.id: request for request in requests}.values())
        kept = self._ranks.from_leader(self._journal.find(request.id for request in distinct))
        done = {id: Done(kind(**safetensors.numpy.load(data)), seconds) for id, (data, seconds) in kept.items()}
        missing = [request for request in distinct if request.id not in done]
        if done:
            share -= self._resume([(r, done[r.id]) for r in distinct if r.id in done], share / _size(distinct))
        batches = self._ranks.from_leader(self._backend.batches(missing) if missing and self._ranks.leads else [])
        cost = sum(batch.cost for batch in batches)
        try:
            # In each round, every rank takes one batch. Neighbouring batches cost about the same, so none waits long.
            for start in range(0, len(batches), self._ranks.size):
                dealt = batches[start : start + self._ranks.size]
                finished = self._run_round([(call, [missing[index] for index in batch.requests]) for batch in dealt])
                for request, outcome in finished:
                    done[request.id] = outcome
                    if self._journal.is_kept:
                        self._journal.add(request.id, safetensors.numpy.save(_arrays(outcome.result)), outcome.seconds)
                self._journal.commit(if_due=True)
                self._progress.advance(share * sum(batch.cost for batch in dealt) / cost, *_tally(finished))
        finally:
            self._journal.commit()
        return [done[request.id] for request in requests]

    def _resume(self, finished: list[tuple[ScoreRequest, Done[Any]]], share_each_token: float) -> float:
        if not self._resumed_seconds:
            log.info("Going on from %d finished windows.", len(finished))
        self._resumed_seconds += sum(done.seconds for _, done in finished)
        share = share_each_token * _size([request for request, _ in finished])
        self._progress.advance(share, *_tally(finished), resumed=True)
        return share

    def _run_round(self, dealt: list[tuple[Any, list[ScoreRequest]]]) -> list[tuple[ScoreRequest, Done[Any]]]:
        start, rank = time.perf_counter(), self._ranks.rank
        mine = [result for call, batch in dealt[rank : rank + 1] for result in call(batch)]
        self._require_unchanged()
        results = [result for theirs in self._ranks.gather(mine) for result in theirs]
        requests = [request for _, batch in dealt for request in batch]
        pairs = zip(requests, results, strict=False)
        if len(results) != len(requests) or not all(_fits(*pair) for pair in pairs):
            raise EvalkitError("The back end did not give one loss for each target, so there is no record.")
        if not all(np.isfinite(array).all() for result in results for array in _arrays(result).values()):
            raise EvalkitError(
                "The loss is not finite, so there is no record. The weights may hold NaN or infinity; "
                "if they do not, try --dtype f32."
            )
        each_token = (time.perf_counter() - start) / _size(requests)
        return [(r, Done(result, each_token * len(r.tokens))) for r, result in zip(requests, results, strict=True)]


def _fits(request: ScoreRequest, result: Scores) -> bool:
    return len(result.losses) == len(request.targets) or (isinstance(result, Reply) and not len(result.losses))


def _arrays(result: Scores) -> dict[str, Any]:
    return {part.name: np.ascontiguousarray(getattr(result, part.name)) for part in fields(result)}


def _size(requests: Sequence[ScoreRequest]) -> int:
    return sum(len(request.tokens) for request in requests)


def _tally(finished: list[tuple[ScoreRequest, Done[Any]]]) -> tuple[int, Losses]:
    """For the progress bar. Its rate counts the tokens that were scored, or for prompts those that were read."""
    tokens = sum(len(r.tokens if isinstance(r, GenerateRequest) else r.targets) for r, _ in finished)
    return tokens, np.concatenate([done.result.losses for _, done in finished])
