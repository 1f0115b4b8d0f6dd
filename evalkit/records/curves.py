"""Paired statistics of a context curve, from its spans, and the length to which its loss holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evalkit.records.schema import CurveRecord, Estimate
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled
from evalkit.records.verdicts import Verdict

TOLERANCE = 0.1  # Nats a token, which is about 10% of perplexity.


def resample_spans(nats: ArrayLike, documents: list[int], targets: int) -> Resampled:
    """Resample `nats`, of shape [rows, spans], by document, or by span if there are too few documents."""
    distinct, starts, counts = np.unique(documents, return_index=True, return_counts=True)
    if len(distinct) < ENOUGH_DOCUMENTS:
        return Resampled(nats, targets)
    return Resampled(np.add.reduceat(np.asarray(nats), starts, axis=1), counts * targets)


class Excess(NamedTuple):
    """A context's loss, less that of the unpatched model at `baseline_ctx`, on the same tokens."""

    nats: Estimate
    baseline_ctx: int
    times_to_tell: int | None  # About how many times as many spans would show which side of the tolerance it is on.

    @property
    def holds(self) -> bool | None:
        if self.nats.margin is None or abs(self.nats.value - TOLERANCE) <= self.nats.margin:
            return None
        return self.nats.value < TOLERANCE


def excesses(record: CurveRecord) -> dict[int, Excess]:
    """For each context, how far its loss exceeds the unpatched model's best at the same or a shorter context.

    An unpatched record is compared with strictly shorter contexts, so its shortest has no entry.
    """
    rows = [*record.points, *record.baseline]
    resampled = resample_spans([row.span_nats for row in rows], record.span_documents, record.settings.targets)
    is_unpatched = record.settings.is_unchanged
    found = {}
    for row, point in enumerate(record.points):
        longest = point.ctx - 1 if is_unpatched else point.ctx
        if baselines := [other for other in range(len(record.points), len(rows)) if rows[other].ctx <= longest]:
            best = min(baselines, key=lambda other: resampled.values[other])
            nats = resampled.difference(row, best)
            needed = None if nats.margin is None else resampled.times_for(row, best, abs(nats.value - TOLERANCE))
            found[point.ctx] = Excess(nats, rows[best].ctx, needed)
    return found


def loss_verdict(record: CurveRecord) -> Verdict:
    """A context holds if its excess's 95% interval is wholly under the tolerance, and fails if wholly over it."""
    if not record.baseline or len(record.span_documents) < 2:
        return Verdict.of(dict.fromkeys(record.settings.ctx))
    found = excesses(record)
    return Verdict.of({ctx: found[ctx].holds if ctx in found else True for ctx in record.settings.ctx})


def holds_to(record: CurveRecord) -> int | None:
    """The longest context up to which the loss is shown to hold. See `Verdict.length`."""
    return loss_verdict(record).length
