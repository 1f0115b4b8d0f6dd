"""Plots of records. They use no global state of matplotlib's, and draw users' text as it is."""

import io
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from evalkit.records.schema import CurveRecord, NeedleRecord, ScoreRecord
from evalkit.report import describe
from evalkit.report.long_context import effective_length
from evalkit.units import counted, format_length

COLOURS = ("#2563eb", "#d9480f", "#2b8a3e", "#9c36b5", "#0b7285", "#a07800", "#495057")
_MOST_LABELS = 25
# Beyond this many nats above the best line, a collapsed model would flatten every other.
_ZOOM_NATS = 1.0


def plain(text: str) -> str:
    """Escape text for matplotlib, where `$` starts mathematics and a leading `_` hides a legend's entry."""
    return ("\u200a" if text.startswith("_") else "") + " ".join(text.split()).replace("$", r"\$")


def figure(panels: int = 1, width: float = 5.2, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    drawing = Figure(figsize=(width * panels, height), layout="constrained")
    for axes in drawing.subplots(1, panels, squeeze=False)[0]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e9ecef")
        axes.set_axisbelow(True)
    return drawing, drawing.axes


def as_png(drawing: Figure, stamp: str = "") -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # About glyphs that the font lacks.
        drawing.savefig(buffer, format="png", dpi=110, metadata={"Software": None, "Comment": stamp})
    return buffer.getvalue()


def _set_up(record: CurveRecord | NeedleRecord) -> str:
    marks = [mark.split(",")[0] for mark in describe.marks(record)]
    return plain(", ".join([describe.extension(record.settings), *marks]))


def _length_axis(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(format_length, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)


def loss_by_size(records: Sequence[ScoreRecord], title: str) -> Figure:
    drawing, (axes,) = figure(width=7.2, height=4.0)
    points = sorted((record.metrics.bits_per_byte, record.model.parameters, record.model.name) for record in records)
    axes.scatter([size for _, size, _ in points], [bits for bits, _, _ in points], color=COLOURS[0], zorder=3)
    axes.set_xscale("log")
    axes.margins(x=0.25, y=0.1)
    gap, height = 0.05 * (points[-1][0] - points[0][0]), -np.inf
    for bits, size, name in points if len(points) <= _MOST_LABELS else []:
        height = max(bits, height + gap)  # Labels are pushed apart, and a line leads back to the point.
        line = {"arrowstyle": "-", "color": "#adb5bd", "relpos": (0, 0.5)}
        axes.annotate(plain(name), (size, bits), (size * 1.12, height), va="center", fontsize=8.5, arrowprops=line)
    low, high = axes.get_xlim()
    ticks = [step * 10.0**power for power in range(2, 13) for step in (1, 2, 5) if low <= step * 10.0**power <= high]
    axes.set_xticks(ticks[:: 1 + len(ticks) // 9] or [points[0][1]])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: describe.count(value)))
    axes.set(xlabel="Parameters", ylabel="Bits per byte (lower is better)")
    axes.set_title(plain(title), fontsize=10)
    return drawing


def loss_by_step(records: Sequence[ScoreRecord], steps: Sequence[Any]) -> Figure:
    drawing, (axes,) = figure(width=6.5)
    lines: dict[str, list[tuple[int, float]]] = {}
    for record, step in zip(records, steps, strict=True):
        run = record.model.name.rpartition("/")[0]
        label = f"{run} context {record.settings.ctx}, {record.settings.changes()}".removesuffix(", none")
        lines.setdefault(label.strip(), []).append((step, record.metrics.loss))
    for (label, points), colour in zip(lines.items(), cycle(COLOURS)):
        axes.plot(*zip(*sorted(points), strict=True), marker="o", color=colour, label=plain(label))
    axes.set(xlabel="Step", ylabel="Loss (nats)", title=plain(records[0].text.label))
    axes.legend(frameon=False)
    return drawing


def context_curves(records: Sequence[CurveRecord]) -> Figure:
    first = records[0]
    drawing, (by_context, gain, by_position) = figure(3, width=4.1)
    for index, record in enumerate(records):
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "markersize": 4}
        contexts, label = record.settings.ctx, _set_up(record)
        by_context.plot(contexts, [point.loss.value for point in record.points], "o-", label=label, **style)
        gains, margins = zip(*((point.gain.value, point.gain.margin or 0) for point in record.points), strict=True)
        gain.errorbar(np.multiply(contexts, 1.03**index), gains, margins, fmt="o-", capsize=2, **style)
        bins = record.positions[1:] or record.positions
        by_position.plot([(bin.start * bin.stop) ** 0.5 for bin in bins], [bin.loss for bin in bins], ".-", **style)
    best = max(point.gain.value + (point.gain.margin or 0) for record in records for point in record.points)
    low, high = gain.get_ylim()
    if high - low > _ZOOM_NATS + best:
        gain.set_ylim(-max(best, 0.1), max(best, 0.1) * 1.15)
    gain.axhline(0, color="#868e96", linewidth=0.8)
    longest, trained = first.settings.ctx[-1], first.settings.trained_ctx
    _length_axis(by_context, first.settings.ctx, "Context (tokens)")
    _length_axis(gain, first.settings.ctx, "Context (tokens)")
    ticks = [longest >> shift for shift in range(0, 12, 2) if longest >> shift >= 16] or [longest]
    _length_axis(by_position, ticks, "Position in the longest window")
    if trained and trained < longest:
        for axes in drawing.axes:
            axes.axvline(trained, color="#868e96", linestyle=":", label="trained length")
    by_context.set_ylabel("Loss of the same tokens (nats)")
    gain.set_ylabel("Gain over the shortest context (95%)")
    by_position.set_ylabel("Loss (nats)")
    by_context.legend(frameon=False, fontsize=8)
    metrics = first.metrics
    spans = f"{counted(metrics.spans, 'span')} of {counted(metrics.documents, 'document')}"
    sample_size = f"{metrics.tokens_scored:,} tokens in {spans}"
    drawing.suptitle(plain(f"{first.model.name} on {first.text.label}: {sample_size}"), fontsize=10)
    return drawing


def heat_maps(records: Sequence[NeedleRecord]) -> Figure:
    first = records[0]
    contexts, depths = first.settings.ctx, first.settings.depths
    drawing, panels = figure(len(records), max(3.9, 1.2 + 0.8 * len(contexts)), 1.5 + 0.5 * max(3, len(depths)))
    for axes, record in zip(panels, records, strict=True):
        accuracy = np.array([cell.accuracy for cell in record.cells]).reshape(len(contexts), len(depths)).T
        axes.imshow(accuracy, cmap="RdYlBu", vmin=-0.15, vmax=1.15, aspect="auto")
        for index, cell in enumerate(record.cells):
            colour = "white" if abs(cell.accuracy - 0.5) > 0.42 else "black"
            text = f"{cell.accuracy:.0%}" + ("" if cell.answer_loss is None else f"\n{cell.answer_loss:.1f}")
            axes.text(*divmod(index, len(depths)), text, ha="center", va="center", fontsize=8, color=colour)
        axes.grid(False)
        axes.set_xticks(range(len(contexts)), map(str, contexts))
        axes.set_yticks(range(len(depths)), [f"{depth:g}%" for depth in depths])
        axes.set(xlabel="Prompt tokens", ylabel="Depth")
        axes.set_title(f"{_set_up(record)}\neffective length: {effective_length(record)}", fontsize=9)
    what = f"accuracy of {first.settings.trials} trials" + ", and the answer's loss" * (not first.model.server)
    drawing.suptitle(plain(f"{first.model.name}, {first.settings.task_title}") + f"\n{what}", fontsize=10)
    return drawing


def training(history: Sequence[dict[str, float]], name: str) -> Figure:
    drawing, (rate, losses) = figure(2, width=4.6, height=3.4)
    series = [(rate, "learning_rate", None), (losses, "loss", "training"), (losses, "eval_loss", "validation")]
    for (axes, field, label), colour in zip(series, (COLOURS[0], *COLOURS), strict=False):
        points = [(entry["step"], entry[field]) for entry in history if field in entry]
        style = "o-" if field == "eval_loss" else "-"
        axes.plot(*zip(*points, strict=True), style, color=colour, label=label, markersize=4)
    rate.set(xlabel="Step", ylabel="Learning rate")
    losses.set(xlabel="Step", ylabel="Loss")
    losses.legend(frameon=False)
    drawing.suptitle(plain(name), fontsize=10)
    return drawing
