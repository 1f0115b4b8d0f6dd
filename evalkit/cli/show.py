"""Results as text for a terminal."""

from typing import TYPE_CHECKING

from evalkit.records.schema import PRECISION_LABELS, ScoreRecord, Settings
from evalkit.units import format_duration, format_size

if TYPE_CHECKING:
    from evalkit.measures.plan import PlanReport


def number(value: float | None, digits: int = 2) -> str:
    return "n/a" if value is None else f"{value:,.{digits}f}" if value < 1e9 else f"{value:.3g}"


def set_up(settings: Settings) -> str:
    parts = [f"BOS {'yes' if settings.bos else 'no'}", PRECISION_LABELS[settings.dtype]]
    return ", ".join(parts if settings.extension.method == "none" else [*parts, str(settings.extension)])


def score(record: ScoreRecord) -> str:
    settings, metrics, run = record.settings, record.metrics, record.run
    lines = [
        f"{record.model.name} on {record.text.label}",
        f"  {settings.protocol}, context {settings.ctx}, stride {settings.stride}, {set_up(settings)}",
        f"  loss {metrics.loss:.5f}   perplexity {number(metrics.perplexity, 3)}   "
        f"bits per byte {metrics.bits_per_byte:.4f}   word perplexity {number(metrics.word_perplexity)}",
        f"  {metrics.tokens_scored:,} tokens in {metrics.windows:,} windows (mean of window means "
        f"{metrics.window_mean_loss:.5f}), {format_duration(run.seconds)}, peak {format_size(run.peak_memory_bytes)}",
    ]
    if settings.past_trained_ctx and settings.extension.method == "none":
        lines.append(f"  Unpatched, and past its trained length of {settings.trained_ctx}.")
    if 2 * sum(tokens + 1 < settings.ctx for tokens in record.documents.tokens) > record.text.documents:
        lines.append(
            f"  Most documents are shorter than the context: {metrics.tokens_in_full_windows:,} tokens "
            f"({metrics.tokens_in_full_windows / metrics.tokens_scored:.0%}) were scored in a full window, "
            f"and the mean token had {metrics.mean_context:,.0f} before it."
        )
    if not metrics.lossless:
        lines.append("  The tokenizer drops or changes some of this text, so bits per byte do not compare.")
    return "\n".join(lines)


def plan(report: "PlanReport") -> str:
    extension = "" if report.extension == "none" else f", {report.extension}"
    return "\n".join(
        [
            f"{report.model} ({report.parameters / 1e6:,.0f}M parameters) on {report.device}",
            f"  context {report.ctx}, {PRECISION_LABELS[report.dtype]}{extension}",
            f"  plan: {report.step}",
            f"  batches of {report.batch_tokens:,} tokens, feed-forward slices of {report.slice_tokens:,}, "
            f"head tiles of {report.head_tile[0]:,} by {report.head_tile[1]:,}",
            f"  predicted peak {format_size(report.predicted_peak_bytes)} of {format_size(report.memory_budget_bytes)}",
        ]
    )
