"""The worst tokens of a text, in their context, and what the model expected in their place."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalkit.backends.interface import Capability
from evalkit.backends.requests import GenerateRequest
from evalkit.corpus.documents import Ids
from evalkit.diagnosis.findings import HardToken
from evalkit.diagnosis.pieces import Pieces
from evalkit.measures.score import Score
from evalkit.measures.walk import bos_id_of
from evalkit.measures.windows import Window

_BYTES_BEFORE, _BYTES_AFTER = 60, 20


class Worst(NamedTuple):
    value: float
    token: HardToken
    contexts: list[tuple[Window, Ids]]  # What each model had read, and of which document.


def worst_tokens(documents: Iterator[Pieces], count: int) -> list[Worst]:
    worst: list[Worst] = []
    for pieces in documents:
        values, to_beat = pieces.values, worst[-1].value if len(worst) == count else 0
        places = np.argsort(-values, kind="stable")[: min(count, np.count_nonzero(values > to_beat))]
        worst = heapq.nlargest(count, [*worst, *(_described(pieces, at) for at in places)], key=lambda one: one.value)
    return worst


def _described(pieces: Pieces, index: int) -> Worst:
    first, start, stop = pieces.sides[0], pieces.starts[index], pieces.stops[index]
    token = HardToken(
        document=first.number,
        document_name=first.name,
        line=1 + first.document.data.count(b"\n", 0, start),
        before=pieces.between(start - _BYTES_BEFORE, start),
        token=pieces.text(index),
        after=pieces.between(stop, stop + _BYTES_AFTER),
        losses=pieces.losses[:, index].tolist(),
    )
    contexts = [
        (side.window_of(at), side.document.ids) for side, at in zip(pieces.sides, pieces.tokens[:, index], strict=True)
    ]
    return Worst(float(pieces.values[index]), token, contexts)


def likeliest_after(score: Score, contexts: Sequence[tuple[Window, Ids]]) -> list[str]:
    """The model reads each context as it did when it was scored."""
    (set_up,), session = score.wanted, score.session
    bos_id = bos_id_of(set_up.settings, tokenizer := session.backend.tokenizer)
    prompts = [window.request(ids, bos_id).tokens for window, ids in contexts]
    requests = [GenerateRequest(ids, len(ids) - 1, ids[:0], lambda _: True, 1) for ids in prompts]
    ((_, scoring),) = score.workloads([set_up])
    workload = session.workload(set_up, max(map(len, prompts)) + 1, scoring.host_bytes, Capability.GENERATE)
    session.backend.check(workload)
    with session.running(workload, []) as runner:
        return [tokenizer.decode(done.result.ids) for done in runner.generate(requests)]
