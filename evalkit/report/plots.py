"""Plots of records."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from evalkit.records.curves import TOLERANCE, excesses
from evalkit.records.schema import CurveRecord, NeedleRecord, ScoreRecord, TasksRecord
from evalkit.report import describe
from evalkit.report.figures import GREY, figure, finish, length_axis, loss_axis, plain, style
from evalkit.report.grids import grid_of
from evalkit.report.long_context import effective_length
from evalkit.report.scales import COLOURS
from evalkit.units import counted, format_length

_MOST_LABELS = 25
_CACHE_SIZE = re.compile(r"(?<=keep=|bits=)([0-9.]+)")


def _labels(records: Sequence[Any]) -> list[str]:
    """What tells each from the others."""
    parts = [own.values() for own in describe.differing_conditions(records, always=["changes"])]
    marks = ([mark.split(",")[0] for mark in describe.marks(record)] for record in records)
    return [", ".join([*words, *own]) for words, own in zip(parts, marks, strict=True)]


def _mark_trained_length(panels: Sequence[Axes], records: Sequence[Any]) -> None:
    lengths, longest = {r.settings.trained_ctx for r in records}, max(r.settings.ctx[-1] for r in records)
    if len(lengths) == 1 and (trained := lengths.pop()) and trained < longest:
        for axes in panels:
            axes.axvline(trained, color=GREY, linestyle=":", label="trained length")


def _side_by_side(contexts: Sequence[int], index: int, count: int) -> Any:
    """A little apart, so that error bars do not hide each other."""
    return np.multiply(contexts, 1.2 ** ((index - (count - 1) / 2) / max(count, 8)))


def _name(record: ScoreRecord) -> str:
    return record.model.name + ("" if record.settings.is_unchanged else f", {record.settings.changes()}")


def _count(value: float, _: object) -> str:
    return describe.count(value)


def loss_by_size(records: Sequence[ScoreRecord], title: str) -> Figure:
    drawing, (axes,) = figure(width=7.2, height=4.0)
    points = sorted((record.metrics.bits_per_byte, record.model.parameters, _name(record)) for record in records)
    axes.scatter([size for _, size, _ in points], [bits for bits, _, _ in points], color=COLOURS[0], zorder=3)
    axes.set_xscale("log")
    axes.margins(x=0.25, y=0.1)
    loss_axis(axes, (bits for bits, _, _ in points), "Bits per byte (lower is better)")
    low, high = axes.get_xlim()
    to_share, height = axes.transScale + axes.transLimits, -1.0
    for bits, size, name in points if len(points) <= _MOST_LABELS else []:
        # The names stand beside the panel, pushed apart, and a line leads back to each point.
        height = max(to_share.transform((size, bits))[1], height + 0.045)
        line = {"arrowstyle": "-", "color": "#ced4da", "relpos": (0, 0.5), "linewidth": 0.7}
        label = plain(name if len(name) <= 40 else f"...{name[-37:]}")
        axes.annotate(
            label, (size, bits), (1.02, height), textcoords="axes fraction", va="center", fontsize=8.5, arrowprops=line
        )
    ticks = [step * 10.0**power for power in range(2, 13) for step in (1, 2, 5) if low <= step * 10.0**power <= high]
    axes.set_xticks(ticks[:: 1 + len(ticks) // 9] or [points[0][1]])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(_count))
    axes.set_xlabel("Parameters")
    return finish(drawing, title)


def loss_by_step(records: Sequence[ScoreRecord], steps: Sequence[Any]) -> Figure:
    drawing, (axes,) = figure(width=6.5)
    lines: dict[str, list[tuple[int, float]]] = {}
    for record, step in zip(records, steps, strict=True):
        run = record.model.name.rpartition("/")[0]
        label = f"{run} context {record.settings.ctx}, {record.settings.changes()}".removesuffix(", none")
        lines.setdefault(label.strip(), []).append((step, record.metrics.loss))
    for index, (label, points) in enumerate(lines.items()):
        axes.plot(*zip(*sorted(points), strict=True), label=plain(label), **style(index))
    axes.set_xlabel("Step")
    loss_axis(axes, (record.metrics.loss for record in records), "Loss (nats)")
    return finish(drawing, records[0].text.label, axes)


def context_curves(records: Sequence[CurveRecord]) -> Figure:
    first, over_best, at_positions = records[0], [0.0, TOLERANCE], []
    drawing, (by_context, excess, by_position) = figure(3, width=4.1)
    for index, (record, label) in enumerate(zip(records, _labels(records), strict=True)):
        by_context.plot(record.settings.ctx, [p.loss.value for p in record.points], label=plain(label), **style(index))
        over = {ctx: found.nats for ctx, found in excesses(record).items()}
        values, margins = [each.value for each in over.values()], [each.margin or 0 for each in over.values()]
        excess.errorbar(_side_by_side(list(over), index, len(records)), values, margins, capsize=2, **style(index))
        bins = record.positions[1:] or record.positions
        by_position.plot([(bin.start * bin.stop) ** 0.5 for bin in bins], [bin.loss for bin in bins], **style(index))
        over_best += values
        at_positions += [bin.loss for bin in bins]
    excess.axhspan(0, TOLERANCE, color="#f1f3f5", zorder=0)
    longest = first.settings.ctx[-1]
    length_axis(by_context, first.settings.ctx, "Context (tokens)")
    length_axis(excess, first.settings.ctx, "Context (tokens)")
    ticks = [longest >> shift for shift in range(0, 12, 2) if longest >> shift >= 16] or [longest]
    length_axis(by_position, ticks, "Position in the longest window")
    loss_axis(by_context, (p.loss.value for record in records for p in record.points), "Loss of the same tokens (nats)")
    loss_axis(excess, over_best, "Over the unchanged model's best (95%)")
    loss_axis(by_position, at_positions, "Loss (nats)")
    _mark_trained_length(drawing.axes, records)
    metrics = first.metrics
    spans = f"{counted(metrics.spans, 'span')} of {counted(metrics.documents, 'document')}"
    title = f"{first.model.name} on {first.text.label}: {metrics.tokens_scored:,} tokens in {spans}. Lower is better"
    return finish(drawing, title, by_context)


def scores_by_length(records: Sequence[TasksRecord], title: str) -> Figure:
    drawing, (axes,) = figure(width=7.2, height=4.0)
    for index, (record, label) in enumerate(zip(records, _labels(records), strict=True)):
        contexts, scores, margins = zip(*((n.ctx, 100 * n.score, 100 * n.margin) for n in record.lengths), strict=True)
        places = _side_by_side(contexts, index, len(records))
        axes.errorbar(places, scores, margins, capsize=2, elinewidth=0.8, label=plain(label), **style(index))
    length_axis(axes, sorted({each.ctx for record in records for each in record.lengths}), "Prompt tokens")
    axes.set_ylim(0, min(102, axes.get_ylim()[1]))
    axes.set_ylabel("Score (points, 95%; higher is better)")
    _mark_trained_length([axes], records)
    return finish(drawing, title, axes)


def against_cache(records: Sequence[Any], points: Sequence[Sequence[float]], label: str, title: str) -> Figure:
    """Each point has the cache's bytes a token, a value and its margin. A line joins the sizes of one kind of cache."""
    drawing, (axes,) = figure(width=7.2, height=4.0)
    lines = defaultdict(list)
    for point, name in sorted(zip(points, _labels(records), strict=True), key=lambda pair: -pair[0][0]):
        # Names that differ only in that number share a line, whose label lists the numbers: `keep=0.5,0.25`.
        start, setting, end = parts if len(parts := _CACHE_SIZE.split(name, 1)) == 3 else (name, "", "")
        lines[start, end].append((setting, *point))
    for index, ((start, end), own) in enumerate(lines.items()):
        settings, sizes, values, margins = zip(*own, strict=True)
        look: dict[str, Any] = style(index) | {"markersize": 7, "label": plain(start + ",".join(settings) + end)}
        axes.errorbar(sizes, values, margins if any(margins) else None, capsize=2, elinewidth=0.8, **look)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel(describe.CACHE_COLUMN)
    if records[0].kind == "curve":
        loss_axis(axes, (value for _, value, _ in points), label)
    else:
        axes.set_ylabel(label)
    return finish(drawing, title, axes)


def heat_maps(records: Sequence[NeedleRecord]) -> Figure:
    first = records[0]
    contexts, depths = first.settings.ctx, first.settings.depths
    width = max(3.9, 1.2 + 0.8 * len(contexts))
    drawing, panels = figure(len(records), width, 1.5 + 0.5 * max(3, len(depths)))
    for axes, record, label in zip(panels, records, _labels(records), strict=True):
        cells = grid_of(record)[: len(record.cells)]
        scores = np.array([cell.score for cell in cells]).reshape(len(contexts), len(depths)).T
        axes.imshow(scores, cmap="RdYlBu", vmin=-0.15, vmax=1.15, aspect="auto")
        for index, cell in enumerate(cells):
            colour = "white" if abs(cell.score - 0.5) > 0.42 else "black"
            text = f"{cell.score:.0%}" + ("" if cell.answer_loss is None else f"\n{cell.answer_loss:.1f}")
            axes.text(*divmod(index, len(depths)), text, ha="center", va="center", fontsize=8, color=colour)
        axes.grid(False)
        axes.set_xticks(range(len(contexts)), map(format_length, contexts))
        axes.set_yticks(range(len(depths)), [f"{depth:g}%" for depth in depths])
        axes.set(xlabel="Prompt tokens", ylabel="Depth of the needle")
        axes.set_title(f"{plain(label, width - 0.5)}\neffective length: {effective_length(record)}", fontsize=9)
    what = f"score of {first.settings.trials} trials" + ", and the answer's loss" * (not first.model.server)
    return finish(drawing, f"{first.model.name}, {first.settings.task_title}: {what}")


def training(history: Sequence[dict[str, float]], name: str) -> Figure:
    drawing, (rate, losses) = figure(2, width=4.6, height=3.4)
    series = [(rate, "learning_rate", None), (losses, "loss", "training"), (losses, "eval_loss", "validation")]
    for (axes, field, label), colour in zip(series, (COLOURS[0], *COLOURS), strict=False):
        points = [(entry["step"], entry[field]) for entry in history if field in entry]
        marks = "o-" if field == "eval_loss" else "-"
        axes.plot(*zip(*points, strict=True), marks, color=colour, label=label, markersize=4)
    rate.set(xlabel="Step", ylabel="Learning rate")
    losses.set(xlabel="Step", ylabel="Loss")
    return finish(drawing, name, losses)
