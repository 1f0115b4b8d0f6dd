"""Per-token losses to sums and metrics. Sum first, in float64, and divide once."""

import math
import re
import shutil
import tempfile
from array import array
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path

import numpy as np

from evalkit.backends.requests import Losses
from evalkit.errors import EvalkitError
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded, Offsets
from evalkit.records.schema import ScoreMetrics, ScoreSettings, Sums, TextInfo
from evalkit.records.statistics import ENOUGH_DOCUMENTS
from evalkit.records.store import atomic_file

_BLOCKS, _SMALLEST_BLOCK = 40, 256
_WORD_END = re.compile(rb"(?<=\S) ")
_SEARCH_BYTES, _BYTES_A_TOKEN = 64, 4
_IS_SPACE = np.isin(np.arange(256), list(b" \t\n\r\v\f"))


def _block_size(settings: ScoreSettings, text: TextInfo) -> int | None:
    if text.documents >= ENOUGH_DOCUMENTS:
        return None
    covered = settings.max_windows * settings.stride * _BYTES_A_TOKEN if settings.max_windows else text.bytes
    return max(_SMALLEST_BLOCK, min(covered, text.bytes) // _BLOCKS)


def block_starts(data: bytes, size: int | None) -> list[int]:
    """Cuts that depend on the text alone, at the ends of words, where tokenizers cut too.

    The first word is in no block: a model without a BOS cannot score it.
    """
    starts = []
    for rough in range(1, len(data), size or len(data)):
        found = _WORD_END.search(data, rough, rough + _SEARCH_BYTES)
        starts.append(found.start() if found else rough + _SEARCH_BYTES // 4)
    return starts


def exp_or_none(exponent: float) -> float | None:
    return math.exp(exponent) if exponent < 700 else None


class SumsBuilder:
    """In arrays, because a corpus may have millions of documents."""

    def __init__(self) -> None:
        self.nats, self.tokens, self.bytes = array("d"), array("q"), array("q")

    def extend(self, pieces: int) -> None:
        for column in (self.nats, self.tokens, self.bytes):
            column.extend([0] * pieces)

    def add(self, piece: int, losses: Losses, size: int) -> None:
        self.nats[piece] += float(losses.sum(dtype=np.float64))
        self.tokens[piece] += len(losses)
        self.bytes[piece] += size

    def build(self, pieces: int | None = None) -> Sums:
        nats = np.round(self.nats[:pieces], 6).tolist()
        return Sums.model_construct(nats=nats, tokens=self.tokens[:pieces].tolist(), bytes=self.bytes[:pieces].tolist())


class Tally:
    """One record's running totals. It keeps nothing in memory for each token."""

    def __init__(self, settings: ScoreSettings, text: TextInfo) -> None:
        self._ctx, self._block_bytes = settings.window, _block_size(settings, text)
        self._is_cut_short = settings.max_windows is not None
        self._has_prompts = settings.score_on == "assistant"
        self._counts_raw_pages = settings.protocol == "lm-eval"
        self.documents, self._blocks = SumsBuilder(), SumsBuilder()
        self._nats = self._window_means = 0.0
        self._words = self._windows = self._in_full_windows = self._context = 0
        self._lossless = True
        self._losses = tempfile.SpooledTemporaryFile(2**21)  # noqa: SIM115
        self._cuts: list[int] = []  # Where the blocks of the document in hand start,
        self._scored_to = 0  # and how many of its bytes lie behind.

    def begin(self, document: Encoded) -> None:
        """The windows that are added next are this document's."""
        self._cuts = block_starts(document.data, self._block_bytes)
        if document.is_scored is not None:  # A prompt comes before its first word, so every model scores that.
            self._cuts[:1] = [0]
        self.documents.extend(1)
        self._blocks.extend(len(self._cuts))
        self._lossless &= document.lossless
        if self._counts_raw_pages:  # As lm-eval does: it takes the empty ends of a split for words.
            raw = document.untidied or document.data.decode(errors="replace")
            self.documents.bytes[-1] = len(raw.encode()) if document.untidied else len(document.data)
            self._words += 1 + sum(1 for _ in re.finditer(r"\s+", raw))

    def add(self, document: Encoded, window: Window, losses: Losses) -> None:
        edges, count = document.edges[window.scored.start : window.scored.stop + 1], len(losses)
        start, self._scored_to = int(edges[0]), int(edges[-1])
        self.documents.add(-1, losses, 0 if self._counts_raw_pages else self._scored_to - start)
        self._add_to_blocks(edges, losses)
        if not self._counts_raw_pages:
            self._words += _words_ending_in(document.data, start, self._scored_to)
        nats = float(losses.sum(dtype=np.float64))
        self._nats += nats
        self._losses.write(losses.astype("<f4").tobytes())
        self._windows += 1
        self._window_means += nats / count
        self._in_full_windows += count if window.length == self._ctx else 0
        self._context += count * window.first_context + count * (count - 1) // 2

    def _add_to_blocks(self, edges: Offsets, losses: Losses) -> None:
        """A token belongs to the block in which it starts."""
        firsts = [*edges[:-1].searchsorted(self._cuts).tolist(), len(losses)]
        for block, (first, stop) in enumerate(pairwise(firsts), -len(self._cuts)):
            if first < stop:
                self._blocks.add(block, losses[first:stop], int(edges[stop] - edges[first]))

    def blocks(self) -> Sums:
        """A limit on windows, which is for one document, leaves the blocks after them out."""
        return self._blocks.build(bisect_left(self._cuts, self._scored_to) if self._is_cut_short else None)

    def metrics(self) -> ScoreMetrics:
        tokens, size = sum(self.documents.tokens), sum(self.documents.bytes)
        if self._has_prompts and not size:
            raise EvalkitError("No row has any text of the assistant's to score. Use --score-on all.")
        if not tokens or not size:
            raise EvalkitError(
                "The text is too short: no token of it is scored. Give a longer one, or a shorter --ctx."
            )
        return ScoreMetrics(
            loss=self._nats / tokens,
            window_mean_loss=self._window_means / self._windows,
            perplexity=exp_or_none(self._nats / tokens),
            bits_per_byte=self._nats / size / math.log(2),
            word_perplexity=exp_or_none(self._nats / self._words) if self._words else None,
            tokens_scored=tokens,
            bytes_scored=size,
            words_scored=self._words,
            windows=self._windows,
            tokens_in_full_windows=self._in_full_windows,
            mean_context=self._context / tokens,
            lossless=self._lossless,
        )

    def save_losses(self, path: Path) -> None:
        """Every scored token's loss, in order, as a .npy file."""
        header = {"descr": "<f4", "fortran_order": False, "shape": (sum(self.documents.tokens),)}
        with self._losses, atomic_file(path) as file:
            np.lib.format.write_array_header_1_0(file, header)
            self._losses.seek(0)
            shutil.copyfileobj(self._losses, file)


def _words_ending_in(data: bytes, start: int, stop: int) -> int:
    space = _IS_SPACE[np.frombuffer(data[start:stop] + (data[stop : stop + 1] or b" "), np.uint8)]
    return int(np.count_nonzero(~space[:-1] & space[1:]))
