"""Concept models have no token loss, so they have tables of their own, with the baselines in each."""

from collections import defaultdict
from typing import Any

from evalkit.records.schema import ConceptMetrics, ConceptRecord, digest
from evalkit.report.describe import marks
from evalkit.report.table import Table

_NOTE = (
    "Loss is 0.7 MSE + 0.3 (1 - cosine) + 0.5 norm error. Picks next is how often the true next sentence is the "
    "nearest in its document. Spread is the variance of the predictions over that of the truth."
)
_FORMATS = {
    "Loss": ".4f",
    "MSE": ".5f",
    "Cosine": ".4f",
    "Norm error": ".4f",
    "Picks next": ".2%",
    "MRR": ".4f",
    "Spread": ".3f",
}


def _row(name: str, metrics: ConceptMetrics, notes: list[str | None]) -> dict[str, Any]:
    values = (
        metrics.loss,
        metrics.mse,
        metrics.cosine,
        metrics.norm_error,
        metrics.accuracy,
        metrics.mean_reciprocal_rank,
        metrics.spread,
    )
    note = "; ".join(filter(None, ["collapsed" if metrics.collapsed else "", *notes]))
    return {"Model": name, **dict(zip(_FORMATS, values, strict=True)), "Notes": note}


def concept_tables(records: list[ConceptRecord]) -> list[Table]:
    groups = defaultdict(list)
    for record in sorted(records, key=lambda one: one.metrics.loss):
        groups[digest(record.text.sha256, record.settings)].append(record)
    tables = []
    for key, its in sorted(groups.items()):
        first = its[0]
        rows = [
            _row(
                one.model.name,
                one.metrics,
                [one.model.trained_on and f"trained on {one.model.trained_on}", *marks(one)],
            )
            for one in its
        ]
        rows += [_row(name, metrics, ["baseline"]) for name, metrics in first.baselines.items()]
        title = f"Concept models on {first.text.label}: {first.settings.encoder}, {first.settings.ctx} sentences"
        note = f"{_NOTE} Of {first.metrics.sentences_scored:,} sentences, chance picks {first.metrics.chance:.2%}."
        tables.append(Table(f"concepts-{key[:8]}", title, note, rows, dict(_FORMATS)))
    return tables
