"""Ranks score records by bits per byte, with error bars. Each text, protocol and window has a table of its own."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from evalkit.outdated import why_outdated
from evalkit.records.comparison import covers_same_text, pieces
from evalkit.records.schema import ScoreRecord, digest
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled, interval_scope
from evalkit.report import describe
from evalkit.report.table import Table
from evalkit.units import MIB

Names = dict[tuple[str, str], str]
_FORMATS: dict[str, Any] = {
    "Rank": "d",
    "Bits per byte": ".4f",
    "± 95%": ".4f",
    "Loss": ".4f",
    "Perplexity": lambda value: f"{value:,.2f}" if value < 1e7 else f"{value:.3g}",
    "Context": "d",
    "Parameters": describe.count,
    describe.CACHE_COLUMN: ",d",
    "Tokens/s": ",.0f",
    "Peak MiB": ",.0f",
}
NOTE = (
    "Ranked by bits per byte, because loss per token depends on the tokenizer. A rank is 1 plus the number of rows "
    "that are significantly better in a paired test, so it can separate rows whose own intervals overlap. The test "
    "allows for the number of pairs in the table."
)


class Family(NamedTuple):
    """Records that differ at most in their windows."""

    sha256: str
    limit: int | None
    max_windows: int | None
    protocol: str
    score_on: str | None
    outdated_version: int | None  # Outdated records rank only with each other.


def family_of(record: ScoreRecord) -> Family:
    text, settings = record.text, record.settings
    version = record.scoring_version if why_outdated(record) else None
    return Family(text.sha256, text.limit, settings.max_windows, settings.protocol, settings.score_on, version)


def length_of(record: ScoreRecord) -> float:
    return record.settings.window or math.inf


def _set_up(record: Any) -> tuple[Any, ...]:
    settings = record.settings
    alone = record.variant > 1 and record.key  # A repeated result of users' own code cannot be matched across contexts.
    changes = settings.extension, settings.cache, settings.weights
    return describe.identity(record.model), settings.dtype, settings.bos, settings.chat, changes, alone


def rankings(records: list[ScoreRecord], names: Names) -> list[Table]:
    """The headline table comes first: whole texts before parts, then the most models, then the longest context."""
    groups: dict[tuple[Family, float, int], list[ScoreRecord]] = defaultdict(list)
    for record in records:
        groups[family_of(record), length_of(record), record.settings.stride].append(record)

    def prominence(key: tuple[Family, float, int]) -> tuple[Any, ...]:
        family, length, stride = key
        is_outdated = family.outdated_version is not None
        is_partial = bool(family.limit or family.max_windows)
        models = len({describe.identity(record.model) for record in groups[key]})
        size = groups[key][0].text.bytes
        return is_outdated, is_partial, -models, family.protocol != "sliding", -size, -length, stride, repr(family)

    order = sorted(groups, key=prominence)
    tables = [_ranking(groups[key], names) for key in order]
    titles = Counter(table.title for table in tables)
    for table, (family, *_) in zip(tables, order, strict=True):
        table.title += f" (text {family.sha256[:8]})" if titles[table.title] > 1 else ""
    if tables:
        family, length, stride = order[0]
        longer = [key for key in order if key[0] == family and key[1] > length]
        alike = [key for key in longer if key[1] == math.inf or key[2] * length == stride * key[1]]
        _add_longer(tables[0], [groups[key] for key in sorted(alike, key=lambda key: key[1])])
    return tables


def title_of(record: ScoreRecord) -> str:
    settings = record.settings
    windows = f"context {settings.ctx}, stride {settings.stride}"
    if settings.window is None:
        windows = f"whole documents in pieces of {settings.stride}"
    old = f" (scoring version {record.scoring_version})" if why_outdated(record) else ""
    return f"{record.text_label}: {settings.protocol}, {windows}{old}"


def _ranking(records: list[ScoreRecord], names: Names) -> Table:
    records = sorted(records, key=lambda record: (record.metrics.bits_per_byte, record.model.name, record.key))
    lossless = [record for record in records if record.metrics.lossless and any(record.blocks.bytes)]
    ranked = [record for record in lossless if covers_same_text(lossless[0], record)]
    places: dict[int, tuple[int | None, float | None]] = {}
    note = ""
    if ranked:
        sums, documents = pieces(ranked), ranked[0].text.documents
        resampled = Resampled(np.array([row.nats for row in sums]) / math.log(2), [row.bytes for row in sums])
        if documents < ENOUGH_DOCUMENTS:
            note = f"Intervals and ranks are over {interval_scope(resampled.units, documents)}."
        margins = [resampled.estimate(index).margin for index in range(len(ranked))]
        places = dict(zip(map(id, ranked), zip(resampled.ranks(), margins, strict=True), strict=True))
    records.sort(key=lambda record: places[id(record)][0] or 0 if id(record) in places else math.inf)
    rows = [_row(record, names, *places.get(id(record), (None, None))) for record in records]
    first = records[0]
    name = f"ranking-{digest(family_of(first), first.settings.ctx, first.settings.stride)[:8]}"
    return Table(name, title_of(first), note, rows, dict(_FORMATS), [[record] for record in records])


def _row(record: ScoreRecord, names: Names, rank: int | None, margin: float | None) -> dict[str, Any]:
    metrics, settings, run = record.metrics, record.settings, record.run
    why_unranked = "it scored other bytes" if metrics.lossless else "its tokenizer changes the text"
    notes = [
        describe.extension(settings, record.model) if not settings.is_unchanged else "",
        "past its trained length" if settings.is_unpatched_past_trained(record.longest_context) else "",
        *describe.trained_length(record),
        "no chat template" if settings.chat is False else "",
        "BOS" if settings.bos else "",
        f"trained on {record.model.trained_on}" if record.model.trained_on else "",
        "" if rank else f"not ranked: {why_unranked}",
        *describe.marks(record),
    ]
    # Windows shared with another context would flatter the speed.
    speed = round(metrics.tokens_scored / run.seconds) if run.seconds and not record.shared_with_ctx else None
    return {
        "Rank": rank,
        "Model": names[describe.identity(record.model)],
        "Bits per byte": metrics.bits_per_byte,
        "± 95%": margin and round(margin, 6),
        "Loss": metrics.loss,
        "Perplexity": metrics.perplexity,
        "Context": settings.ctx,
        "Precision": describe.precision(record.model, settings),
        "Parameters": record.model.parameters or None,
        describe.CACHE_COLUMN: describe.cache_bytes(record),
        "Tokens/s": speed,
        "Peak MiB": round(run.peak_memory_bytes / MIB) or None,
        "Notes": "; ".join(filter(None, notes)),
    }


def _add_longer(table: Table, groups: list[list[ScoreRecord]]) -> None:
    """Put each row's loss at these longer contexts beside its own."""
    longer = {
        f"Loss at {group[0].settings.ctx}": {_set_up(record): record.metrics.loss for record in group}
        for group in groups
    }
    table.formats.update(dict.fromkeys(longer, ".4f"))
    for index, (row, records) in enumerate(zip(table.rows, table.records, strict=True)):
        items, at = list(row.items()), list(row).index("Perplexity")
        losses = [(column, found.get(_set_up(records[0]))) for column, found in longer.items()]
        table.rows[index] = dict(items[:at] + losses + items[at:])
