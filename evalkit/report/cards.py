"""Model cards: what a model is, its results, how to repeat them, and front matter that the Hub reads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from evalkit.outdated import why_outdated
from evalkit.records.schema import BaseRecord, CurveRecord, Extension, NeedleRecord, ScoreRecord, TasksRecord, TextInfo
from evalkit.records.store import slug
from evalkit.report import describe
from evalkit.report.table import Table
from evalkit.report.task_tables import tasks_title

_SETTINGS_IN_NAME = ("protocol", "task", "ctx", "dtype", "extension", "cache", "weights")


def _results(record: BaseRecord) -> Iterator[EvalResult]:
    measured: dict[str, Any] = {}
    label = record.text_label if isinstance(record, ScoreRecord) else record.text.label
    if isinstance(record, ScoreRecord):
        measured = record.metrics.model_dump(include={"loss", "perplexity", "bits_per_byte"})
    elif isinstance(record, NeedleRecord):
        measured = {"accuracy": record.metrics.accuracy, "effective_length": record.metrics.effective_ctx}
    elif isinstance(record, TasksRecord):
        label, measured = tasks_title(record), {f"score_at_{length.ctx}": length.score for length in record.lengths}
        measured["effective_length"] = record.metrics.effective_ctx
    elif isinstance(record, CurveRecord):
        measured = {"context_gain": record.points[-1].gain.value}
    measured = {metric: value for metric, value in measured.items() if value is not None}
    text = record.text
    settings = record.settings.model_dump(mode="json", exclude_none=True)  # type: ignore[attr-defined]
    settings |= {name: str(value) for name, value in record.settings if isinstance(value, Extension)}  # type: ignore[attr-defined]
    settings |= (
        {"tasks": list(dict.fromkeys(task["name"] for task in settings["tasks"]))} if "tasks" in settings else {}
    )
    words = {name: f"{name} {settings[name]}" for name in ("cache", "weights") if name in settings}
    set_up = ", ".join(words.get(name, str(settings[name])) for name in _SETTINGS_IN_NAME if name in settings)
    # The Hub groups results by data set and configuration, so a part of a text needs a configuration of its own.
    is_part = text.limit or text.field or ":" in text.name or settings.keys() & {"max_windows", "score_on", "tasks"}
    for metric, value in measured.items():
        yield EvalResult(
            task_type="text-generation",
            dataset_type=_data_set_type(text),
            dataset_name=label,
            dataset_split=text.split,
            dataset_config=slug(label) if is_part else None,
            metric_type=metric,
            metric_name=f"{metric.replace('_', ' ')} ({set_up})",
            metric_value=round(value, 5),
            metric_args=settings,
        )


def _data_set_type(text: TextInfo) -> str:
    """The Hub takes only a data set's id here, or one word."""
    if text.origin == "hub":
        return text.name.partition(":")[0]
    return "Salesforce/wikitext" if text.name == "wikitext-103" else slug(text.name, "text")


def front_matter(name: str, records: list[BaseRecord]) -> str:
    results = [result for record in records if not why_outdated(record) for result in _results(record)]
    return ModelCardData(model_name=name, eval_results=results or None, tags=["evalkit"]).to_yaml(line_break="\n")


def facts(record: BaseRecord) -> Table:
    model = record.model
    values = {
        "Source": model.source,
        "Revision": model.revision,
        "Adapter of": model.adapter_of,
        "Architecture": None if model.server else model.architecture,
        "Served by": model.server,
        "Parameters": model.parameters and f"{model.parameters:,}",
        "Trained length": model.trained_ctx and str(model.trained_ctx),
        "Positions": f"RoPE ({model.rope})" if model.rope else f"a table of {model.max_ctx}" if model.max_ctx else None,
        "Quantisation": model.quantization,
        "Trained on": model.trained_on,
        "Tokenizer": model.tokenizer,
    }
    return Table("facts", "", "", [{"Property": name, "Value": value} for name, value in values.items() if value])


def by_model(tables: list[Table]) -> dict[tuple[str, str], list[Table]]:
    """Each model's own rows of each table."""
    found: dict[tuple[str, str], dict[str, Table]] = {}
    for table in tables:
        for row, records in zip(table.rows, table.records, strict=False):
            if records:
                tables_of_model = found.setdefault(describe.identity(records[0].model), {})
                own = tables_of_model.setdefault(table.name, replace(table, rows=[], records=[]))
                own.rows.append({column: value for column, value in row.items() if column not in ("Model", "Rank")})
                own.records.append(records)
    return {model: list(tables_of_model.values()) for model, tables_of_model in found.items()}
