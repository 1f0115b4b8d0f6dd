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
# Each column's field of `ConceptMetrics`, and its format.
_COLUMNS = {
    "Loss": ("loss", ".4f"),
    "MSE": ("mse", ".5f"),
    "Cosine": ("cosine", ".4f"),
    "Norm error": ("norm_error", ".4f"),
    "Picks next": ("accuracy", ".2%"),
    "MRR": ("mean_reciprocal_rank", ".4f"),
    "Spread": ("spread", ".3f"),
}
_FORMATS = {column: form for column, (_, form) in _COLUMNS.items()}


def _row(name: str, metrics: ConceptMetrics, notes: list[str | None]) -> dict[str, Any]:
    values = {column: getattr(metrics, field) for column, (field, _) in _COLUMNS.items()}
    note = "; ".join(filter(None, ["collapsed" if metrics.collapsed else "", *notes]))
    return {"Model": name, **values, "Notes": note}


def concept_tables(records: list[ConceptRecord]) -> list[Table]:
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.metrics.loss):
        groups[digest(record.text.sha256, record.settings)].append(record)
    tables = []
    for key, group in sorted(groups.items()):
        first, rows = group[0], []
        for record in group:
            trained_on = record.model.trained_on and f"trained on {record.model.trained_on}"
            rows.append(_row(record.model.name, record.metrics, [trained_on, *marks(record)]))
        rows += [_row(name, metrics, ["baseline"]) for name, metrics in first.baselines.items()]
        title = f"Concept models on {first.text.label}: {first.settings.encoder}, {first.settings.ctx} sentences"
        note = f"{_NOTE} Of {first.metrics.sentences_scored:,} sentences, chance picks {first.metrics.chance:.2%}."
        tables.append(Table(f"concepts-{key[:8]}", title, note, rows, dict(_FORMATS)))
    return tables
