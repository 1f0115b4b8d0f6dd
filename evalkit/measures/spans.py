"""The runs of target tokens that a curve scores, spread over the text by a seed."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evalkit.backends.requests import ScoreRequest
from evalkit.corpus.documents import Corpus, Ids, as_bytes
from evalkit.errors import EvalkitError
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded, Offsets, Reading, Tokenizer


@dataclass(frozen=True)
class Span:
    document: int
    start: int  # The first target's place in the document.
    ids: Ids  # The targets, after as much of the document as the longest context takes.
    edges: Offsets  # Of the targets, in the document's bytes.

    @classmethod
    def cut(cls, number: int, document: Encoded, targets: range, longest: int) -> Self:
        """It holds copies, so that the document need not stay in memory."""
        ids = document.ids[max(0, targets.stop - longest) : targets.stop].copy()
        return cls(number, targets.start, ids, document.edges[targets.start : targets.stop + 1].copy())

    @property
    def targets(self) -> int:
        return len(self.edges) - 1

    def request(self, ctx: int, bos_id: int | None, score_all: bool = False) -> ScoreRequest:
        bos, stop = bos_id is not None, len(self.ids)
        start = max(0, stop - ctx + bos)
        scored = range(start + (not bos) if score_all else stop - self.targets, stop)
        request = Window(start, stop, scored, bos).request(self.ids, bos_id)
        # The token that predicts the first target is no context, so that an eviction touches every target.
        return replace(request, context=len(request.tokens) - self.targets - 1)


def choose_spans(
    corpus: Corpus, tokenizer: Tokenizer, longest: int, targets: int, wanted: int, seed: int, bos: bool
) -> list[Span]:
    """Each has `longest` tokens up to its end. Documents get equal numbers of them, as far as they have room."""
    lengths = _draw_documents(corpus, tokenizer, longest, wanted, seed, bos)
    room = [(length - longest) // targets + 1 for length in lengths.values()]
    turns = sorted((turn, place) for place, slots in enumerate(room) for turn in range(min(slots, wanted)))
    counts = dict(zip(lengths, np.bincount([place for _, place in turns[:wanted]]).tolist(), strict=True))
    spans = []
    for number, document in encode_some(corpus, tokenizer, set(lengths), bos):
        random = np.random.default_rng([seed, number])
        # The places where a span can end are a span apart, so that none overlap. One is drawn from each equal share.
        slots, spare = divmod(len(document.ids) - longest, targets)
        bounds = np.arange(counts[number] + 1) * (slots + 1) // counts[number]
        stops = longest + random.integers(spare + 1) + targets * random.integers(bounds[:-1], bounds[1:])
        spans += [Span.cut(number, document, range(stop - targets, stop), longest) for stop in stops.tolist()]
    return spans


def encode_some(corpus: Corpus, tokenizer: Tokenizer, numbers: set[int], bos: bool) -> Iterator[tuple[int, Encoded]]:
    for number, document in enumerate(corpus.read()):
        if number in numbers:
            yield number, tokenizer.encode([document], Reading(bos))[0]


def _draw_documents(
    corpus: Corpus, tokenizer: Tokenizer, longest: int, wanted: int, seed: int, bos: bool
) -> dict[int, int]:
    """Up to `wanted` documents of at least `longest` tokens, drawn from the whole corpus, with their lengths.

    Each gets a random lot, and the highest lots win. So only a document that could still win is tokenised.
    """
    winners: list[tuple[float, int, int]] = []
    random, most = np.random.default_rng(seed), 0
    for number, document in enumerate(corpus.read()):
        lot, size = random.random(), len(as_bytes(document))
        could_win = len(winners) < wanted or lot > winners[0][0]
        if could_win and (size + 1 >= longest or (not winners and size >= most)):  # No token is under a byte.
            (length,) = tokenizer.count([document], Reading(bos))
            most = max(most, length)
            if length >= longest:
                (heapq.heappush if len(winners) < wanted else heapq.heapreplace)(winners, (lot, number, length))
    if not winners:
        raise EvalkitError(
            f"No document has {longest:,} tokens: the longest has {most:,}. Use shorter contexts, "
            "or longer texts such as --data pg19."
        )
    return {number: length for _, number, length in sorted(winners, reverse=True)}
