"""`evalkit curve`: the same target tokens, scored with more and more context before them."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.backends.interface import SetUp, Work, Workload
from evalkit.backends.requests import Losses
from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError
from evalkit.measures.key_tokens import key_requests, key_tokens, key_workload
from evalkit.measures.spans import Span, choose_spans
from evalkit.measures.tally import exp_or_none
from evalkit.methods.treatments import Treatment, Treatments
from evalkit.models.names import as_folder
from evalkit.options import CurveOptions
from evalkit.records import schema
from evalkit.records.curves import resample_spans
from evalkit.records.schema import CurveRecord, CurveSettings, Run, SpanLosses
from evalkit.run import budget
from evalkit.run.lifecycle import Job, Measure, Round
from evalkit.run.session import Session

_MOST_TARGETS = 512


class Curve(Measure[CurveSettings, CurveRecord]):
    """One record for each method. They share their spans, their key tokens and the unpatched model's baseline."""

    kind = "curve"

    def __init__(self, model: Any, tokenizer: Any, options: CurveOptions, corpus: Corpus | None = None) -> None:
        if len(options.ctx) < 2:
            raise EvalkitError("A curve needs at least two contexts, as in --ctx 256,1k,4k.")
        treatments, self._options = Treatments(options), options
        (corpus := corpus or open_corpus(options)).require("text", "token ids", purpose="a curve")
        self.session = session = Session(model, tokenizer, options, corpus)
        self._reference = session.for_other_model(options.key_model) if options.key_model else None
        # The baseline has the contexts at which the unpatched model is known to work, and the longest of all such.
        known = min(session.backend.known_length(options) or options.ctx[-1], options.ctx[-1])
        self._baseline_contexts = (*(ctx for ctx in options.ctx if ctx < known), known)
        shortest = self._baseline_contexts[0]
        self._targets = options.targets or min(shortest // 2, _MOST_TARGETS)
        if not 0 < self._targets < shortest:
            raise EvalkitError(f"{self._targets} targets leave no context in {shortest} tokens. Use fewer --targets.")
        self.wanted, self.left_out = treatments.each(lambda each, _: self._set_up(each)), treatments.left_out
        self._unpatched = SetUp(self.wanted[0].settings.unchanged())

    def _set_up(self, treatment: Treatment) -> SetUp[CurveSettings]:
        """The method is resolved once, for the longest context."""
        if getattr(treatment.cache, "question", False):
            raise EvalkitError("A curve has no question for an eviction to see. Leave out the cache's question=yes.")
        options, shared = self._options, self.session.set_up(treatment, self._options.ctx[-1])
        key_model = self._key_model_hash(shared.settings.dtype)
        own = {"ctx": options.ctx, "spans": options.spans, "targets": self._targets, "seed": options.seed or None}
        return SetUp(CurveSettings(**dict(shared.settings) | own, key_model=key_model), shared.treatment)

    def _key_model_hash(self, dtype: str) -> str | None:
        """Under `--dtype auto`, a large key model runs in another dtype than a small model, and may pick other keys."""
        if self._reference is None:
            return None
        fingerprint = self._reference.backend.info.fingerprint
        own = key_workload(self._reference, self._options.ctx, 0).set_up.settings.dtype
        return fingerprint if own == dtype else schema.digest(fingerprint, own)

    def shared_scopes(self) -> list[list[str]]:
        return [self._scope("baseline"), self._scope("key tokens")]

    def _scope(self, work: str) -> list[str]:
        return [work, self.key(self._unpatched)]

    def renamed(self, stored: CurveRecord) -> dict[str, Any]:
        return {"metrics": stored.metrics.model_copy(update={"key_model": self._key_model()})}

    def _key_model(self) -> str | None:
        """The key model's name, in the form that `--key-model` takes."""
        info = self._reference.backend.info if self._reference else None
        return None if info is None else (info.name if info.revision else as_folder(info.source))

    def _host_bytes(self) -> int:
        session, options, contexts = self.session, self._options, {*self._options.ctx, *self._baseline_contexts}
        # Each span also keeps its longest window's tokens and text.
        requests = budget.for_requests(options.spans * (sum(contexts) + options.ctx[-1]), options.spans * len(contexts))
        tokenizers = [each.backend.tokenizer for each in (session, *session.companions)]
        return requests + max(budget.for_tokenising(session.corpus, tokenizer) for tokenizer in tokenizers)

    def workloads(self, run: list[SetUp[CurveSettings]]) -> list[tuple[Session, Workload]]:
        contexts, host_bytes = self._options.ctx, self._host_bytes()
        own = self.session, self.session.workload(run[0], contexts[-1], host_bytes)
        return [own, *((other, key_workload(other, contexts, host_bytes)) for other in self.session.companions)]

    def jobs_of(self, run: list[SetUp[CurveSettings]], scope: list[str], is_first: bool) -> list[Job]:
        """The first set-up also does the work that all share: the baseline, and picking the key tokens."""
        lacks_baseline, jobs = is_first and not self.records, []
        if lacks_baseline and run[0] != self._unpatched:
            jobs.append(self._baseline_job())
        if is_first and self._reference:
            jobs.append(self._key_job(self._reference))
        return [*jobs, self._job(run[0], self._contexts(lacks_baseline and run[0] == self._unpatched), scope)]

    def _contexts(self, with_baseline: bool) -> tuple[int, ...]:
        return tuple(sorted({*self._options.ctx, *(self._baseline_contexts if with_baseline else ())}))

    def _job(self, set_up: SetUp[CurveSettings], contexts: tuple[int, ...], scope: list[str]) -> Job:
        """With the curve's longest context, all of a window's tokens are scored."""
        session, longest = self.session, self._options.ctx[-1]

        def rounds() -> list[Round]:
            bos_id = session.backend.tokenizer.bos_id() if set_up.settings.bos else None
            return [([span.request(ctx, bos_id, ctx == longest) for ctx in contexts for span in self._spans], 1)]

        each_span = sum((Work.of(ctx, ctx if ctx == longest else self._targets) for ctx in contexts), Work())
        workload = replace(session.workload(set_up, contexts[-1], self._host_bytes()), after_context=self._targets + 1)
        return Job(session, workload, scope, each_span * self._options.spans, rounds)

    def _baseline_job(self) -> Job:
        return self._job(self._unpatched, self._baseline_contexts, self._scope("baseline"))

    def _key_job(self, reference: Session) -> Job:
        shortest, workload = self._options.ctx[0], key_workload(reference, self._options.ctx, self._host_bytes())

        def rounds() -> list[Round]:
            return [(key_requests(reference, workload, self._spans, shortest)[1], 1)]

        each_span = Work.of(shortest, self._targets) + Work.of(workload.longest, self._targets)
        return Job(reference, workload, self._scope("key tokens"), each_span * self._options.spans, rounds)

    @cached_property
    def _spans(self) -> list[Span]:
        corpus, tokenizer = self.session.corpus, self.session.backend.tokenizer
        options, bos = self._options, self._unpatched.settings.bos
        return choose_spans(corpus, tokenizer, options.ctx[-1], self._targets, options.spans, options.seed, bos)

    @cached_property
    def _is_key(self) -> NDArray[np.bool_] | None:
        if self._reference is None:
            return None
        job = self._key_job(self._reference)
        return key_tokens(job.session, job.workload, self._spans, self._options.ctx[0], job.scope)

    def _score(self, job: Job) -> tuple[dict[int, list[Losses]], Run]:
        """Each span's losses, by context."""
        ((requests, _),), results = job.rounds(), defaultdict(list)
        with job.session.running(job.workload, job.scope) as runner:
            for request, done in zip(requests, runner.score(requests), strict=True):
                results[len(request.tokens)].append(done.result.losses)
            return dict(results), runner.describe_run()

    def _of_targets(self, windows: list[Losses]) -> NDArray[np.float64]:
        """[spans, targets]"""
        return np.array([losses[-self._targets :] for losses in windows], np.float64)

    def _baseline(self, results: dict[int, list[Losses]]) -> list[SpanLosses]:
        sums = {ctx: self._of_targets(results[ctx]).sum(axis=1) for ctx in self._baseline_contexts}
        return [SpanLosses(ctx=ctx, span_nats=nats.round(6).tolist()) for ctx, nats in sums.items()]

    def measure(self, run: list[SetUp[CurveSettings]], scope: list[str]) -> list[CurveRecord]:
        # The baseline comes from another set-up's record, from this one if it is unpatched, or from a run of its own.
        baseline = next((record.baseline for record in self.records.values()), None)
        if baseline is None and run[0] != self._unpatched:
            baseline = self._baseline(self._score(self._baseline_job())[0])
        settings, spans, is_key = run[0].settings, self._spans, self._is_key
        results, how_it_ran = self._score(self._job(run[0], self._contexts(with_baseline=not baseline), scope))
        losses = np.array([self._of_targets(results[ctx]) for ctx in settings.ctx])
        documents = [span.document for span in spans]
        resampled = resample_spans(losses.sum(axis=2), documents, settings.targets)
        beaten = resampled.beaten_by()
        record = CurveRecord(
            **self.header(run[0], how_it_ran),
            settings=settings,
            metrics=schema.CurveMetrics(
                saturation_ctx=next(ctx for row, ctx in enumerate(settings.ctx) if not beaten[row, row:].any()),
                documents=len(set(documents)),
                spans=len(spans),
                tokens_scored=len(spans) * settings.targets,
                key_model=self._key_model(),
                key_tokens=None if is_key is None else int(is_key.sum()),
            ),
            points=[
                schema.CurvePoint(
                    ctx=ctx,
                    loss=resampled.estimate(row),
                    gain=resampled.difference(0, row),
                    long_ppl=exp_or_none(losses[row][is_key].mean()) if is_key is not None and is_key.any() else None,
                    span_nats=losses[row].sum(axis=1).round(6).tolist(),
                )
                for row, ctx in enumerate(settings.ctx)
            ],
            # An eviction comes after the context, whose own losses would hide its damage.
            positions=_by_position(
                results[settings.ctx[-1]], settings.targets if settings.cache and settings.cache.keep else None
            ),
            span_documents=documents,
            span_starts=[span.start for span in spans],
            baseline=baseline or self._baseline(results),
        )
        return [record]


def _by_position(windows: list[Losses], scored: int | None) -> list[schema.PositionBin]:
    """Bins that grow by half an octave, of all positions or the last `scored`. Index i had i + 1 tokens before it."""
    losses = np.array(windows, np.float64)
    stop = losses.shape[1] + 1
    first = stop - scored if scored else 1
    edges = [first, *(edge for power in range(8, 50) if first < (edge := round(2 ** (power / 2))) < stop), stop]
    parts = [(start, end, losses[:, start - 1 : end - 1]) for start, end in pairwise(edges)]
    return [schema.PositionBin(start=start, stop=end, loss=part.mean(), tokens=part.size) for start, end, part in parts]
