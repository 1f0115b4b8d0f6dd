"""`evalkit curve`: the same target tokens, scored with more and more context before them."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.sources import open_corpus
from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures import budget
from evalkit.measures.key_tokens import key_model_settings, key_tokens
from evalkit.measures.session import Session, for_record, require_budget
from evalkit.measures.spans import Span, choose_spans
from evalkit.measures.tally import exp_or_none
from evalkit.options import CurveOptions
from evalkit.records.curves import resample_spans
from evalkit.records.schema import (
    CurveMetrics,
    CurvePoint,
    CurveRecord,
    CurveSettings,
    Extension,
    PositionBin,
    Run,
    Settings,
    SpanLosses,
)

if TYPE_CHECKING:
    from evalkit.engine.engine import Request

_MOST_TARGETS = 512


def curve_all(model: Any, tokenizer: Any, options: CurveOptions) -> list[CurveRecord]:
    """One record for each extension, which is resolved once, for the longest context."""
    if len(options.ctx) < 2:
        raise EvalkitError("A curve needs at least two contexts, as in --ctx 256,1k,4k.")
    extensions = [parse_extension(text) for text in options.extend]
    (corpus := open_corpus(options)).require("text", "token ids", purpose="a curve")
    return _Curves(Session(model, tokenizer, options, corpus), options).records(extensions)


class _Curves:
    """The lines of one command. They share their spans, their key tokens and the unpatched model's baseline."""

    def __init__(self, session: Session, options: CurveOptions) -> None:
        self._session, self._options = session, options
        self._reference = session.for_other_model(options.key_model) if options.key_model else None
        # The baseline has the contexts at which the unpatched model is known to work, and the longest of all such.
        known = min(session.subject.known_length or options.ctx[-1], options.ctx[-1])
        self._baseline_contexts = (*(ctx for ctx in options.ctx if ctx < known), known)
        shortest = self._baseline_contexts[0]
        self._targets = options.targets or min(shortest // 2, _MOST_TARGETS)
        if not 0 < self._targets < shortest:
            raise EvalkitError(f"{self._targets} targets leave no context in {shortest} tokens. Use fewer --targets.")

    def records(self, extensions: list[Extension]) -> list[CurveRecord]:
        session = self._session
        keys = {settings: session.key("curve", settings) for settings in map(self._settings, extensions)}
        found = {its: record for its, key in keys.items() if (record := session.stored(CurveRecord, key, its))}
        # The unpatched line goes first, because it brings the baseline.
        missing = sorted((its for its in keys if its not in found), key=lambda its: its.extension.method != "none")
        if missing:
            unpatched = missing[0].model_copy(update={"extension": Extension()})
            runs = [(session, self._request(its, its.ctx[-1])) for its in missing]
            require_budget([*runs, *([(self._reference, self._reference_request)] if self._reference else [])])
            baseline = next((record.baseline for record in found.values()), None)
            if baseline is None and missing[0] != unpatched:
                baseline = self._baseline(self._score(unpatched, self._baseline_contexts, self._shared_keys)[0])
            for settings in missing:
                found[settings] = session.save(self._measure(settings, keys[settings], baseline), settings)
                baseline = found[settings].baseline
                session.finish([keys[settings]])
            session.finish(self._shared_keys)
            session.finish(["key tokens", *self._shared_keys])
        return [found[settings] for settings in keys]

    def _settings(self, extension: Extension) -> CurveSettings:
        options = self._options
        return CurveSettings(
            **dict(self._session.subject.settings(extension, options.ctx[-1])),
            ctx=options.ctx,
            spans=options.spans,
            targets=self._targets,
            key_model=self._reference.subject.info.fingerprint if self._reference else None,
            seed=options.seed or None,
        )

    @cached_property
    def _shared_keys(self) -> list[str]:
        """They name the journal of the work that all lines share."""
        return ["baseline", self._session.key("curve", self._settings(Extension()))]

    def _host_bytes(self) -> int:
        session, options = self._session, self._options
        contexts = {*options.ctx, *self._baseline_contexts}
        # Each span also keeps its longest window's tokens and text.
        jobs = budget.for_jobs(options.spans * (sum(contexts) + options.ctx[-1]), options.spans * len(contexts))
        sessions = (session, *session.companions)
        return jobs + max(budget.for_tokenising(session.corpus, one.subject.tokenizer) for one in sessions)

    def _request(self, settings: Settings, ctx: int) -> "Request":
        return self._session.request(settings, ctx, self._host_bytes())

    @cached_property
    def _reference_request(self) -> "Request":
        assert self._reference is not None
        request = self._reference.request(*key_model_settings(self._reference, self._options.ctx), self._host_bytes())
        return replace(request, baseline=self._session.baseline)

    @cached_property
    def _spans(self) -> list[Span]:
        options, bos = self._options, self._settings(Extension()).bos
        session = self._session
        return choose_spans(
            session.corpus, session.subject.tokenizer, options.ctx[-1], self._targets, options.spans, options.seed, bos
        )

    @cached_property
    def _is_key(self) -> NDArray[np.bool_] | None:
        if self._reference is None:
            return None
        keys = ["key tokens", *self._shared_keys]
        return key_tokens(self._reference, self._reference_request, self._spans, self._options.ctx[0], keys)

    def _score(
        self, settings: Settings, contexts: tuple[int, ...], keys: list[str]
    ) -> tuple[dict[int, list[Values]], Run]:
        """Each span's losses, by context. With the curve's longest context, all of a window's tokens are scored."""
        from evalkit.engine.scorer import Scorer

        session, spans, longest = self._session, self._spans, self._options.ctx[-1]
        bos_id = session.subject.tokenizer.bos_id() if settings.bos else None
        jobs = [span.job(ctx, bos_id, score_all=ctx == longest) for ctx in contexts for span in spans]
        with session.running(self._request(settings, contexts[-1]), keys, Scorer) as runner:
            results = iter(runner.run(jobs))
            run = session.describe_run(runner)
        return {ctx: [next(results).values for _ in spans] for ctx in contexts}, run

    def _of_targets(self, windows: list[Values]) -> NDArray[np.float64]:
        """[spans, targets]"""
        return np.array([values[-self._targets :] for values in windows], np.float64)

    def _baseline(self, results: dict[int, list[Values]]) -> list[SpanLosses]:
        sums = {ctx: self._of_targets(results[ctx]).sum(axis=1) for ctx in self._baseline_contexts}
        return [SpanLosses(ctx=ctx, span_nats=nats.round(6).tolist()) for ctx, nats in sums.items()]

    def _measure(self, settings: CurveSettings, key: str, baseline: list[SpanLosses] | None) -> CurveRecord:
        session, spans, is_key = self._session, self._spans, self._is_key
        contexts = tuple(sorted({*settings.ctx, *(() if baseline else self._baseline_contexts)}))
        results, run = self._score(settings, contexts, [key])
        losses = np.array([self._of_targets(results[ctx]) for ctx in settings.ctx])
        documents = [span.document for span in spans]
        resampled = resample_spans(losses.sum(axis=2), documents, settings.targets)
        beaten = resampled.beaten_by()
        return CurveRecord(
            key=key,
            model=session.subject.info,
            text=session.text,
            run=run,
            settings=for_record(settings),
            metrics=CurveMetrics(
                saturation_ctx=next(ctx for row, ctx in enumerate(settings.ctx) if not beaten[row, row:].any()),
                documents=len(set(documents)),
                spans=len(spans),
                tokens_scored=len(spans) * settings.targets,
                key_model=self._reference.subject.argument if self._reference else None,
                key_tokens=None if is_key is None else int(is_key.sum()),
            ),
            points=[
                CurvePoint(
                    ctx=ctx,
                    loss=resampled.estimate(row),
                    gain=resampled.difference(0, row),
                    long_ppl=exp_or_none(losses[row][is_key].mean()) if is_key is not None and is_key.any() else None,
                    span_nats=losses[row].sum(axis=1).round(6).tolist(),
                )
                for row, ctx in enumerate(settings.ctx)
            ],
            positions=_by_position(results[settings.ctx[-1]]),
            span_documents=documents,
            span_starts=[span.start for span in spans],
            baseline=baseline or self._baseline(results),
        )


def _by_position(windows: list[Values]) -> list[PositionBin]:
    """Bins that grow by half an octave. The loss at index i had i + 1 tokens before it."""
    losses = np.array(windows, np.float64)
    stop = losses.shape[1] + 1
    edges = [1, *(edge for power in range(8, 50) if (edge := round(2 ** (power / 2))) < stop), stop]
    parts = [(start, end, losses[:, start - 1 : end - 1]) for start, end in pairwise(edges)]
    return [PositionBin(start=start, stop=end, loss=part.mean(), tokens=part.size) for start, end, part in parts]
