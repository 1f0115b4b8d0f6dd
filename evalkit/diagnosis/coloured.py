"""`show --html`: the text, coloured by loss or by the difference between two records."""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.diagnosis.pieces import Pieces
from evalkit.errors import EvalkitError
from evalkit.records.store import LOCAL, write_atomically
from evalkit.report.rendering import render

MOST_PIECES = 300_000  # A browser takes seconds to open more.
_MARK = "<!-- Written by `evalkit show`. It quotes the text that was scored. -->"
_SHADES, _DARKEST_LOSS = 8, 12.0


def require_private(path: Path, folders: list[Path]) -> None:
    """`folders` hold records, and are meant to be published, as is the site in any other such folder."""
    parents = path.resolve().parents
    published = {folder.resolve() for folder in folders} | {p for p in parents if (p / "leaderboard.md").exists()}
    published |= {p for p in parents if p.name == "model_cards"}
    if any(folder in parents and folder / LOCAL not in parents for folder in published):
        raise EvalkitError(
            f"--html would put your text in {path.parent}, among files for publishing. Name another folder."
        )
    if path.is_dir() or (path.exists() and _MARK.encode() not in path.read_bytes()):
        raise EvalkitError(f"{path} was not written by `evalkit show`, and would be lost. Give --html another name.")


def write_coloured(path: Path, title: str, documents: Iterator[Pieces], order: list[int], sizes: list[int]) -> str:
    """`order` has the documents' indexes, the worst first, and `sizes` their tokens. Says what was left out, if any."""
    room = MOST_PIECES - np.cumsum([0, *(sizes[index] for index in order)])
    shares = {index + 1: int(left) for index, left in zip(order, room, strict=False) if left > 0}
    kept = {number: pieces for pieces in documents if (number := pieces.sides[0].number) in shares}
    chosen = [(kept[number], min(left, len(kept[number].starts))) for number, left in shares.items()]
    is_pair = len(chosen[0][0].sides) == 2
    darkest = _DARKEST_LOSS
    if is_pair:  # Two dtypes differ by thousandths of a nat, and two models by several.
        gaps = np.abs(np.concatenate([pieces.values[:count] for pieces, count in chosen]))
        darkest = max(1e-4, min(heapq.nlargest(1 + len(gaps) // 100, gaps.tolist()), default=0))
    left_out = f"The page has the first {MOST_PIECES:,} tokens of the worst documents." if room[-1] < 0 else ""
    values = {"mark": _MARK, "title": title, "is_pair": is_pair, "darkest": darkest, "shades": _SHADES}
    sections = [_section(pieces, count, darkest) for pieces, count in chosen if count]
    write_atomically(path, render("coloured.html", sections=sections, left_out=left_out, **values))
    return left_out


def _section(pieces: Pieces, count: int, darkest: float) -> dict[str, Any]:
    values = pieces.values
    shades = np.rint(np.clip(values / darkest, -1, 1) * _SHADES).astype(int).tolist()
    digits = "+.3g" if len(pieces.sides) == 2 else ".2f"
    parts = (
        (text, None, "") if index is None else (text, shades[index], format(values[index], digits))
        for text, index in pieces.with_gaps(count)
    )
    bits = values.sum() / np.log(2) / max(1, int((pieces.stops - pieces.starts).sum()))
    return {"name": pieces.sides[0].name, "mean": format(bits, digits), "parts": parts}
