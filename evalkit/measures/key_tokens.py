"""LongPPL's key tokens (Fang et al.): those that a reference model finds easy with a long context, and only then."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from evalkit.errors import EvalkitError
from evalkit.measures.session import Session
from evalkit.measures.spans import Span, encode_some
from evalkit.models.tokens import Encoded, Offsets
from evalkit.records.schema import Extension, Settings

if TYPE_CHECKING:
    from evalkit.engine.engine import Request

_KEY_LOSS_UNDER, _KEY_GAIN_OVER = 2.0, 2.0


def key_model_settings(reference: Session, contexts: tuple[int, ...]) -> tuple[Settings, int]:
    """And its long context. The reference runs unpatched, so that is at most its trained length."""
    long = min(contexts[-1], reference.subject.info.trained_ctx or contexts[-1])
    if long <= contexts[0]:
        raise EvalkitError(
            f"The key model was trained on {long} tokens, no more than the shortest context. Give a longer one."
        )
    return reference.subject.settings(Extension(), long), long


def key_tokens(
    reference: Session, request: "Request", spans: list[Span], shortest: int, keys: list[str]
) -> NDArray[np.bool_]:
    """[spans, targets]: which tokens lie wholly inside text that the reference marks as key."""
    from evalkit.engine.scorer import Scorer

    tokenizer, long, bos = reference.subject.tokenizer, request.ctx, request.settings.bos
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
    jobs = [span.job(ctx, bos_id) for span in theirs for ctx in (min(long, span.targets + before), long)]
    with reference.running(request, keys, Scorer) as runner:
        losses = [done.values for done in runner.run(jobs)]
    return np.array(
        [
            carry_over((far < _KEY_LOSS_UNDER) & (near - far > _KEY_GAIN_OVER), their.edges, span.edges)
            for span, their, near, far in zip(spans, theirs, losses[::2], losses[1::2], strict=True)
        ]
    )


def _same_text(span: Span, document: Encoded, longest: int) -> Span:
    """Another tokenizer's tokens that overlap the span's targets."""
    start = max(1, int(np.searchsorted(document.edges, span.edges[0], side="right")) - 1)
    stop = max(start + 1, int(np.searchsorted(document.edges, span.edges[-1])))
    return Span.cut(span.document, document, range(start, stop), longest)


def carry_over(marked: NDArray[np.bool_], edges: Offsets, onto: Offsets) -> NDArray[np.bool_]:
    """Which tokens with the byte edges `onto` lie wholly inside marked tokens with the byte edges `edges`."""
    marked_before = np.interp(onto, edges, np.append(0, np.cumsum(marked * np.diff(edges))))
    return (np.diff(onto) > 0) & (np.diff(marked_before) >= np.diff(onto) - 1e-6)
