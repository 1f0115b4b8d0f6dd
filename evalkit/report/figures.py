"""What every plot is made of. It draws users' text as it is, and leaves matplotlib's global state alone."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from evalkit.report.scales import COLOURS, compression
from evalkit.units import format_length

GREY = "#868e96"
_MARKERS, _DASHES = "osD^v", ("-", "--", "-.", ":")
_CHARACTERS_AN_INCH, _LEGEND_LINE = 13, 0.22


def plain(text: str, width: float | None = None) -> str:
    """Escape text for matplotlib, where `$` starts mathematics and a leading `_` hides a legend's entry.

    It is wrapped to `width`, in inches.
    """
    words = " ".join(text.split())
    words = textwrap.fill(words, round(width * _CHARACTERS_AN_INCH)) if width else words
    return ("\u200a" if text.startswith("_") else "") + words.replace("$", r"\$")


def figure(panels: int = 1, width: float = 5.2, height: float = 3.8, across: int = 3) -> tuple[Figure, list[Axes]]:
    columns, rows = min(panels, across), math.ceil(panels / across)
    drawing = Figure(figsize=(width * columns, height * rows), layout="constrained")
    for number in range(1, panels + 1):
        axes = drawing.add_subplot(rows, columns, number)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e9ecef")
        axes.set_axisbelow(True)
    return drawing, drawing.axes


def style(index: int) -> dict[str, Any]:
    """Neighbours differ in marker too, so that they can be told apart in grey."""
    colour, dashes = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]
    return {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "linestyle": dashes, "markersize": 4.5}


def finish(drawing: Figure, title: str, keyed: Axes | None = None) -> Figure:
    """Add the title, and below the panels the legend of `keyed`. The figure grows to hold it."""
    width = drawing.get_figwidth()
    drawing.suptitle(plain(title, width), fontsize=10)
    if keyed:
        handles, labels = keyed.get_legend_handles_labels()
        columns = max(1, min(len(labels), int(width * _CHARACTERS_AN_INCH) // (max(map(len, labels)) + 6)))
        labels = [textwrap.fill(label, round(width * _CHARACTERS_AN_INCH)) for label in labels]
        drawing.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)
        lines = sum(1 + label.count("\n") for label in labels)
        drawing.set_figheight(drawing.get_figheight() + _LEGEND_LINE * math.ceil(lines / columns))
    return drawing


def length_axis(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(format_length, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)


# These two are not lambdas, so that a figure can be pickled.
def _tightened(low: float, width: float, loss: Any) -> Any:
    return np.arcsinh((loss - low) / width)


def _loosened(low: float, width: float, height: Any) -> Any:
    return low + width * np.sinh(height)


def loss_axis(axes: Axes, values: Iterable[float], label: str) -> None:
    """Linear, unless that would flatten most of the values. See `Compression`."""
    losses = list(values)
    if not (found := compression(losses)):
        axes.set_ylabel(label)
        return
    low, width, ticks = found
    forward, inverse = partial(_tightened, low, width), partial(_loosened, low, width)
    axes.set_yscale("function", functions=(forward, inverse))
    top = forward(max(losses))
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_ylim(min(axes.dataLim.ymin, inverse(-0.08 * top)), inverse(1.06 * top))
    axes.set_ylabel(f"{label}\nthe scale tightens upwards")


def as_bytes(drawing: Figure, form: str = "png", stamp: str = "") -> bytes:
    """The same figure gives the same bytes. A PDF has TrueType fonts, since many journals refuse Type 3."""
    buffer, metadata = (
        io.BytesIO(),
        {
            "png": {"Software": None, "Comment": stamp},
            "svg": {"Date": None, "Creator": None, "Description": stamp},
            "pdf": {"CreationDate": None, "Creator": None, "Producer": None, "Subject": stamp},
        },
    )
    # The warnings are about glyphs that the font lacks.
    with warnings.catch_warnings(action="ignore"), rc_context({"svg.hashsalt": "evalkit", "pdf.fonttype": 42}):
        drawing.savefig(buffer, format=form, dpi=110, metadata=metadata[form])
    return buffer.getvalue()
