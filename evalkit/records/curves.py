"""Paired statistics of a context curve, from its spans."""

import numpy as np
from numpy.typing import ArrayLike

from evalkit.records.schema import CurveRecord
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled


def resample_spans(nats: ArrayLike, documents: list[int], targets: int) -> Resampled:
    """[rows, spans] sums, resampled by document; by span where documents are few."""
    distinct, starts, counts = np.unique(documents, return_index=True, return_counts=True)
    if len(distinct) < ENOUGH_DOCUMENTS:
        return Resampled(nats, targets)
    return Resampled(np.add.reduceat(np.asarray(nats), starts, axis=1), counts * targets)


def holds_to(record: CurveRecord) -> int | None:
    """The longest context up to which none is significantly worse than a shorter one. None if one span is all."""
    nats, contexts = [point.span_nats for point in record.points], record.settings.ctx
    resampled = resample_spans(nats, record.span_documents, record.settings.targets)
    worse = np.flatnonzero(np.tril(resampled.beaten_by()).any(axis=1))
    return None if resampled.units < 2 else contexts[worse[0] - 1] if len(worse) else contexts[-1]
