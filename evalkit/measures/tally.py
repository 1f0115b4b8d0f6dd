"""Per-token losses to sums and metrics. Sum first, in float64, and divide once."""

import math
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.documents import Page
from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded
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


@dataclass
class SumsBuilder:
    nats: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)

    def add(self, pieces: int, piece_of: NDArray[np.int64], losses: Values, sizes: NDArray[np.int64]) -> None:
        """Tokens whose piece is negative are left out."""
        inside = piece_of >= 0
        piece_of = piece_of[inside]
        self.nats += np.bincount(piece_of, losses[inside], pieces).round(6).tolist()
        self.tokens += np.bincount(piece_of, minlength=pieces).tolist()
        self.bytes += np.bincount(piece_of, sizes[inside], pieces).astype(int).tolist()

    def build(self) -> Sums:
        return Sums(nats=self.nats, tokens=self.tokens, bytes=self.bytes)


class Tally:
    """One record's running totals. It keeps nothing in memory for each token."""

    def __init__(self, settings: ScoreSettings, text: TextInfo) -> None:
        self._ctx, self._block_bytes = settings.ctx, _block_size(settings, text)
        self._is_cut_short = settings.max_windows is not None
        self._counts_raw_pages = settings.protocol == "lm-eval"
        self.documents, self.blocks = SumsBuilder(), SumsBuilder()
        self._nats = self._window_means = 0.0
        self._words = self._windows = self._in_full_windows = self._context = 0
        self._lossless = True
        self._losses = tempfile.SpooledTemporaryFile(2**21)  # noqa: SIM115

    def add(self, encoded: Encoded, windows: list[Window], results: list[Values]) -> None:
        """One document."""
        losses = np.concatenate([np.empty(0, np.float32), *results])
        scored = np.concatenate([np.arange(0), *(np.arange(w.scored.start, w.scored.stop) for w in windows)])
        starts, stops, data = encoded.edges[scored], encoded.edges[scored + 1], encoded.text.encode()
        self.documents.add(1, np.zeros_like(scored), losses, stops - starts)
        if self._counts_raw_pages:  # As lm-eval does: it takes the empty ends of a split for words.
            raw = encoded.text.raw if isinstance(encoded.text, Page) else encoded.text
            self.documents.bytes[-1] = len(raw.encode())
            self._words += len(re.split(r"\s+", raw))
        else:
            self._words += _words_ending_in(data, starts, stops)
        cuts = block_starts(data, self._block_bytes)
        cuts = cuts[
            : np.searchsorted(cuts, stops[-1] if self._is_cut_short and len(stops) else len(data) + _SEARCH_BYTES)
        ]
        self.blocks.add(len(cuts), np.searchsorted(cuts, starts, side="right") - 1, losses, stops - starts)
        self._nats += losses.sum(dtype=np.float64)
        self._lossless &= encoded.lossless
        self._losses.write(losses.astype("<f4").tobytes())
        for window, its_losses in zip(windows, results, strict=True):
            count = len(its_losses)
            self._windows += 1
            self._window_means += its_losses.sum(dtype=np.float64) / count
            self._in_full_windows += count if window.length == self._ctx else 0
            self._context += count * window.first_context + count * (count - 1) // 2

    def metrics(self) -> ScoreMetrics:
        tokens, size = sum(self.documents.tokens), sum(self.documents.bytes)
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


def _words_ending_in(data: bytes, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> int:
    space = _IS_SPACE[np.frombuffer(data + b" ", np.uint8)]
    last_bytes = np.flatnonzero(~space[:-1] & space[1:])
    return int((np.searchsorted(last_bytes, stops) - np.searchsorted(last_bytes, starts)).sum())
