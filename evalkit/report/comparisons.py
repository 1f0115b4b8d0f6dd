"""The table of what `compare` ran side by side."""

from typing import Any

from evalkit.records.schema import PRECISION_LABELS, CompareRecord, Side
from evalkit.records.statistics import interval_scope
from evalkit.report import describe
from evalkit.report.table import Table

_NOTE = (
    "Each row ran two set-ups on the same tokens. The difference is B's loss less A's, in nats, with its paired 95% "
    "interval. KL is the divergence of B's predictions from A's."
)
_FORMATS = {"Context": "d", "Difference": "+.4f", "± 95%": ".4f", "KL": ".4f", "Top-1 agreement": ".1%"}


def _set_up(side: Side) -> str:
    extension = "" if side.settings.is_unchanged else f", {describe.extension(side.settings)}"
    return f"{side.name}, {PRECISION_LABELS[side.settings.dtype]}{extension}"


def _row(record: CompareRecord) -> dict[str, Any]:
    comparison = record.comparison
    return {
        "A": _set_up(comparison.first),
        "B": _set_up(comparison.second),
        "Text": comparison.text.label,
        "Context": comparison.first.settings.ctx,
        "Difference": comparison.difference.value,
        "± 95%": comparison.difference.margin,
        "KL": comparison.divergence and comparison.divergence.kl.value,
        "Top-1 agreement": comparison.divergence and comparison.divergence.top1_agreement,
        "Interval over": interval_scope(comparison.resampled_units, comparison.text.documents),
        "Notes": "; ".join(describe.marks(record)),
    }


def comparisons(records: list[CompareRecord]) -> Table | None:
    return Table("comparisons", "Comparisons", _NOTE, list(map(_row, records)), dict(_FORMATS)) if records else None
