"""`evalkit curve`: the same target tokens, scored with more and more context before them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.sources import open_corpus
from evalkit.engine.jobs import Job, Values
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures.session import Session, for_record
from evalkit.measures.tally import exp_or_none
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded
from evalkit.options import CurveOptions
from evalkit.records.curves import resample_spans
from evalkit.records.schema import (
    CurveMetrics,
    CurvePoint,
    CurveRecord,
    CurveSettings,
    Extension,
    PositionBin,
    Settings,
)

_MOST_TARGETS = 512
# LongPPL's key tokens (Fang et al.): easy with the long context, and much harder with the short one.
_KEY_LOSS_UNDER, _KEY_GAIN_OVER = 2.0, 2.0


@dataclass(frozen=True)
class Span:
    document: int
    encoded: Encoded
    targets: range

    def job(self, ctx: int, bos_id: int | None, score_all: bool = False) -> Job:
        bos = bos_id is not None
        start = max(0, self.targets.stop - ctx + bos)
        scored = range(start + (not bos), self.targets.stop) if score_all else self.targets
        return Window(start, self.targets.stop, scored, bos).job(self.encoded.ids, bos_id)

    @property
    def edges(self) -> NDArray[np.int64]:
        return self.encoded.edges[self.targets.start : self.targets.stop + 1]


def curve_all(model: Any, tokenizer: Any, options: CurveOptions) -> list[CurveRecord]:
    """One record for each extension, which is resolved once, for the longest context."""
    if len(options.ctx) < 2:
        raise EvalkitError("A curve needs at least two contexts, as in --ctx 256,1k,4k.")
    targets = options.targets or min(options.ctx[0] // 2, _MOST_TARGETS)
    if targets >= options.ctx[0]:
        raise EvalkitError(f"{targets} targets leave no context at --ctx {options.ctx[0]}. Use fewer --targets.")
    extensions = [parse_extension(text) for text in options.extend]
    session = Session(model, tokenizer, options, open_corpus(options))
    reference = session.for_other_model(options.key_model) if options.key_model else None
    lines = dict.fromkeys(
        CurveSettings(
            **dict(session.subject.settings(extension, options.ctx[-1])),
            ctx=options.ctx,
            spans=options.spans,
            targets=targets,
            key_model=reference.subject.info.fingerprint if reference else None,
        )
        for extension in extensions
    )
    keys = {settings: session.key("curve", settings) for settings in lines}
    spans = cache(lambda: _choose_spans(session, options.ctx[-1], options.spans, targets, next(iter(lines)).bos))
    key_tokens = cache(lambda: _key_tokens(reference, spans(), options.ctx, list(keys.values())) if reference else None)
    records = []
    for settings, key in keys.items():
        record = (
            None if reference and not reference.subject.can_be_keyed else session.stored(CurveRecord, key, settings)
        )
        records.append(record or _measure(session, settings, key, spans(), key_tokens, reference))
        session.finish([key])
    if reference:
        reference.finish(["key tokens", *keys.values()])
    return records


def _choose_spans(session: Session, longest: int, wanted: int, targets: int, bos: bool) -> list[Span]:
    """Spread evenly over the first documents that are long enough, each with `longest` tokens up to its end."""
    documents: list[tuple[int, Encoded]] = []
    most = 0
    for index, text in enumerate(session.corpus.read()):
        if len(documents) < wanted:
            (encoded,) = session.subject.tokenizer.encode([text], bos)
            most = max(most, len(encoded.ids))
            if len(encoded.ids) >= longest:
                documents.append((index, encoded))
    if not documents:
        raise EvalkitError(
            f"No document has {longest:,} tokens: the longest has {most:,}. Use shorter contexts, "
            "or longer texts such as --data pg19."
        )
    room = [(len(encoded.ids) - longest) // targets + 1 for _, encoded in documents]
    turns = sorted((turn, place) for place, count in enumerate(room) for turn in range(min(count, wanted)))
    counts = np.bincount([place for _, place in turns[:wanted]], minlength=len(documents))
    return [
        Span(index, encoded, range(stop - targets, stop))
        for (index, encoded), count in zip(documents, counts, strict=True)
        for stop in np.linspace(len(encoded.ids), longest, count).astype(int).tolist()[::-1]
    ]


def _measure(
    session: Session,
    settings: CurveSettings,
    key: str,
    spans: list[Span],
    key_tokens: Callable[[], NDArray[np.bool_] | None],
    reference: Session | None,
) -> CurveRecord:
    from evalkit.engine.scorer import Scorer

    is_key, longest = key_tokens(), settings.ctx[-1]
    bos_id = session.subject.tokenizer.bos_id() if settings.bos else None
    jobs = [span.job(ctx, bos_id, score_all=ctx == longest) for ctx in settings.ctx for span in spans]
    with session.running(session.request(settings, longest), [key], Scorer) as runner:
        results = [done.values for done in runner.run(jobs)]
        run = session.describe_run(runner)
    losses = np.array([values[-settings.targets :] for values in results], np.float64)
    losses = losses.reshape(len(settings.ctx), len(spans), settings.targets)
    documents = [span.document for span in spans]
    resampled = resample_spans(losses.sum(axis=2), documents, settings.targets)
    beaten = resampled.beaten_by()
    record = CurveRecord(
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
            key_model=reference.subject.info.name if reference else None,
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
        positions=_by_position(results[-len(spans) :]),
        span_documents=documents,
    )
    session.save(record)
    return record


def _by_position(windows: list[Values]) -> list[PositionBin]:
    """Bins that grow by half an octave. The loss at index i had i + 1 tokens before it."""
    losses = np.array(windows, np.float64)
    stop = losses.shape[1] + 1
    edges = [1, *(edge for power in range(8, 50) if (edge := round(2 ** (power / 2))) < stop), stop]
    parts = [(start, end, losses[:, start - 1 : end - 1]) for start, end in pairwise(edges)]
    return [PositionBin(start=start, stop=end, loss=part.mean(), tokens=part.size) for start, end, part in parts]


def _reference_settings(reference: Session, contexts: tuple[int, ...]) -> tuple[Settings, int]:
    """The reference runs unpatched, so its long context is at most its trained length."""
    long = min(contexts[-1], reference.subject.info.trained_ctx or contexts[-1])
    if long <= contexts[0]:
        raise EvalkitError(
            f"The key model was trained on {long} tokens, no more than the shortest context. Give a longer one."
        )
    return reference.subject.settings(Extension(), long), long


def _key_tokens(reference: Session, spans: list[Span], contexts: tuple[int, ...], keys: list[str]) -> NDArray[np.bool_]:
    """[spans, targets]: which tokens lie wholly inside text that the reference marks as key."""
    from evalkit.engine.scorer import Scorer

    settings, long = _reference_settings(reference, contexts)
    tokenizer = reference.subject.tokenizer
    bos_id = tokenizer.bos_id() if settings.bos else None
    texts = {span.document: span.encoded.text for span in spans}
    encoded = dict(zip(texts, tokenizer.encode(list(texts.values())), strict=True))
    theirs = [_same_text(span, encoded[span.document]) for span in spans]
    # Its tokenizer may need more tokens for the targets; the short context before them stays the same.
    before = contexts[0] - len(spans[0].targets)
    sizes = [(min(long, len(span.targets) + before), long) for span in theirs]
    if any(len(span.targets) >= long for span in theirs):
        raise EvalkitError("The targets do not fit the key model's context. Use fewer --targets.")
    jobs = [span.job(ctx, bos_id) for span, pair in zip(theirs, sizes, strict=True) for ctx in pair]
    with reference.running(reference.request(settings, long), ["key tokens", *keys], Scorer) as runner:
        losses = [done.values for done in runner.run(jobs)]
    return np.array(
        [
            carry_over((far < _KEY_LOSS_UNDER) & (near - far > _KEY_GAIN_OVER), their.edges, span.edges)
            for span, their, near, far in zip(spans, theirs, losses[::2], losses[1::2], strict=True)
        ]
    )


def _same_text(span: Span, encoded: Encoded) -> Span:
    """Another tokenizer's tokens that overlap the span's targets."""
    start = max(1, int(np.searchsorted(encoded.edges, span.edges[0], side="right")) - 1)
    stop = max(start + 1, int(np.searchsorted(encoded.edges, span.edges[-1])))
    return Span(span.document, encoded, range(start, stop))


def carry_over(marked: NDArray[np.bool_], edges: NDArray[np.int64], onto: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which tokens with the byte edges `onto` lie wholly inside marked tokens with the byte edges `edges`."""
    marked_before = np.interp(onto, edges, np.append(0, np.cumsum(marked * np.diff(edges))))
    return (np.diff(onto) > 0) & (np.diff(marked_before) >= np.diff(onto) - 1e-6)
