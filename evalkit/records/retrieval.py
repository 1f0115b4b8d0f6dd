"""The effective length of a needle grid, after NoLiMa, stated only as far as its trials show it."""

import math
from typing import NamedTuple

from evalkit.records.schema import NeedleRecord, Record
from evalkit.records.statistics import wilson_interval
from evalkit.records.verdicts import Verdict

KEPT_SHARE, LOWEST_BASELINE = 0.85, 0.5
# A trial uses the same answer at every depth, so more depths cannot make up for too few trials.
_FEWEST_TRIALS = 3


class Found(NamedTuple):
    """Of the prompts at one length that need their needle, how many were answered."""

    right: int
    prompts: int

    @property
    def share(self) -> float:
        return self.right / self.prompts if self.prompts else 0.0

    def times(self, factor: int) -> Found:
        return Found(self.right * factor, self.prompts * factor)


def found_at(record: NeedleRecord, ctx: int) -> Found:
    """A trial that the model also gets right without the needle shows nothing about retrieval, and is left out."""
    control = next(cell for cell in record.controls if cell.ctx == ctx)
    cells = [cell for cell in record.cells if cell.ctx == ctx]
    pairs = (pair for cell in cells for pair in zip(cell.trials, control.trials, strict=True))
    outcomes = [trial.outcome for trial, without_needle in pairs if without_needle.outcome != "right"]
    return Found(outcomes.count("right"), len(outcomes))


def baseline_of(record: NeedleRecord) -> Found:
    """The unpatched model's counts at the shortest length, which the other lengths are compared with."""
    return Found(*record.metrics.baseline_found or (0, 0))


def retrieval_verdict(record: NeedleRecord, times: int = 1) -> Verdict | None:
    """None without controls, or if the baseline is too low. `times` supposes that many times the trials."""
    baseline, settings = baseline_of(record).times(times), record.settings
    if not record.controls or baseline.share < LOWEST_BASELINE:
        return None
    shown: dict[int, bool | None] = {}
    for ctx in settings.ctx:
        found = found_at(record, ctx).times(times)
        if min(found.prompts, baseline.prompts) < _FEWEST_TRIALS * len(settings.depths):
            shown[ctx] = None
        elif ctx == settings.ctx[0] and settings.is_unchanged:  # This is the baseline itself.
            shown[ctx] = True if wilson_interval(*found)[0] >= LOWEST_BASELINE else None
        else:
            shown[ctx] = _keeps_share(found, baseline)
    return Verdict.of(shown)


def _keeps_share(found: Found, baseline: Found) -> bool | None:
    """Whether `found` keeps `KEPT_SHARE` of the baseline's accuracy. None if the trials cannot tell.

    It uses Newcombe's interval for a difference, which joins the two shares' Wilson intervals.
    """
    (low, high), (baseline_low, baseline_high) = wilson_interval(*found), wilson_interval(*baseline)
    lead = found.share - KEPT_SHARE * baseline.share
    if lead > math.hypot(found.share - low, KEPT_SHARE * (baseline_high - baseline.share)):
        return True
    return False if -lead > math.hypot(high - found.share, KEPT_SHARE * (baseline.share - baseline_low)) else None


def trials_to_tell(record: NeedleRecord) -> int | None:
    """About how many trials would settle the first length that is unclear, if the shares stayed as they are."""
    verdict = retrieval_verdict(record)
    for times in range(2, 101):
        if verdict and (projected := retrieval_verdict(record, times)) and projected.unclear_at != verdict.unclear_at:
            return times * record.settings.trials
    return None


def with_effective_length(record: NeedleRecord, baseline: Found) -> NeedleRecord:
    """The record with these counts as its baseline, and the effective length that follows from them."""
    record = record.model_copy(update={"metrics": record.metrics.model_copy(update={"baseline_found": (*baseline,)})})
    verdict = retrieval_verdict(record)
    metrics = record.metrics.model_copy(update={"effective_ctx": verdict.length if verdict else None})
    return record.model_copy(update={"metrics": metrics})


def migrated(record: Record) -> Record:
    """Scoring version 1 stated an effective length without evidence. It is stated afresh from the trials."""
    if not isinstance(record, NeedleRecord) or not record.controls or record.metrics.baseline_found is not None:
        return record
    settings = record.settings
    prompts = settings.trials * len(settings.depths)
    if settings.is_unchanged:
        return with_effective_length(record, found_at(record, settings.ctx[0]))
    return with_effective_length(record, Found(round((record.metrics.baseline_accuracy or 0) * prompts), prompts))
