"""LongPPL's key tokens (Fang et al.): those that a reference model finds easy with a long context, and only then."""

import numpy as np
from numpy.typing import NDArray

from evalkit.backends.interface import Workload
from evalkit.backends.requests import ScoreRequest
from evalkit.errors import EvalkitError
from evalkit.measures.spans import Span, encode_some
from evalkit.methods.treatments import Treatment
from evalkit.models.tokens import Encoded, Offsets
from evalkit.run.session import Session

_KEY_LOSS_UNDER, _KEY_GAIN_OVER = 2.0, 2.0


def key_workload(reference: Session, contexts: tuple[int, ...], host_bytes: int) -> Workload:
    """The reference runs unpatched, so its long context is at most its trained length."""
    long = min(contexts[-1], reference.backend.info.trained_ctx or contexts[-1])
    if long <= contexts[0]:
        raise EvalkitError(
            f"The key model was trained on {long} tokens, no more than the shortest context. Give a longer one."
        )
    return reference.workload(reference.set_up(Treatment(), long), long, host_bytes)


def key_requests(
    reference: Session, workload: Workload, spans: list[Span], shortest: int
) -> tuple[list[Span], list[ScoreRequest]]:
    """The spans in the reference's own tokens, and for each a request with a short context and one with a long."""
    tokenizer, long, bos = reference.backend.tokenizer, workload.longest, workload.set_up.settings.bos
    theirs = [
        _same_text(span, document, long)
        for number, document in encode_some(reference.corpus, tokenizer, {span.document for span in spans}, bos)
        for span in spans
        if span.document == number
    ]
    if any(span.targets >= long for span in theirs):
        raise EvalkitError("The targets do not fit the key model's context. Use fewer --targets.")
    # Its tokenizer may need more tokens for the targets; the short context before them stays the same.
    before, bos_id = shortest - spans[0].targets, tokenizer.bos_id() if bos else None
    requests = [span.request(ctx, bos_id) for span in theirs for ctx in (min(long, span.targets + before), long)]
    return theirs, requests


def key_tokens(
    reference: Session, workload: Workload, spans: list[Span], shortest: int, scope: list[str]
) -> NDArray[np.bool_]:
    """[spans, targets]: which tokens lie wholly inside text that the reference marks as key."""
    theirs, requests = key_requests(reference, workload, spans, shortest)
    with reference.running(workload, scope) as runner:
        losses = [done.result.losses for done in runner.score(requests)]
    nears, fars = losses[::2], losses[1::2]
    is_key = [(far < _KEY_LOSS_UNDER) & (near - far > _KEY_GAIN_OVER) for near, far in zip(nears, fars, strict=True)]
    by_span = zip(is_key, theirs, spans, strict=True)
    return np.array([carry_over(marked, their.edges, span.edges) for marked, their, span in by_span])


def _same_text(span: Span, document: Encoded, longest: int) -> Span:
    """Another tokenizer's tokens that overlap the span's targets."""
    start = max(1, int(np.searchsorted(document.edges, span.edges[0], side="right")) - 1)
    stop = max(start + 1, int(np.searchsorted(document.edges, span.edges[-1])))
    return Span.cut(span.document, document, range(start, stop), longest)


def carry_over(marked: NDArray[np.bool_], edges: Offsets, onto: Offsets) -> NDArray[np.bool_]:
    """Which tokens with the byte edges `onto` lie wholly inside marked tokens with the byte edges `edges`."""
    marked_before = np.interp(onto, edges, np.append(0, np.cumsum(marked * np.diff(edges))))
    return (np.diff(onto) > 0) & (np.diff(marked_before) >= np.diff(onto) - 1e-6)
