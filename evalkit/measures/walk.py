"""Goes through a text's windows in order, a little at a time, so that memory does not grow with the text."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from evalkit.backends.requests import ScoreRequest, Scores
from evalkit.corpus.documents import as_bytes
from evalkit.measures.protocols import protocol_of
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded, Reading, Tokenizer
from evalkit.records.schema import ScoreSettings
from evalkit.run import budget
from evalkit.run.runner import Done
from evalkit.run.session import Session


class Step(NamedTuple):
    """A window on a document. Each document first comes once without a window, because it may have none."""

    document: Encoded
    place: int  # Which of the settings that are scored together the window is for.
    window: Window | None


def reading_of(settings: ScoreSettings) -> Reading:
    marks_are_text = protocol_of(settings).marks_are_text
    return Reading(settings.bos, marks_are_text, settings.chat is not False, settings.score_on == "all")


def bos_id_of(settings: ScoreSettings, tokenizer: Tokenizer) -> int | None:
    """A protocol that always starts with a BOS takes the EOS from a tokenizer that has none."""
    return tokenizer.bos_id(or_eos=protocol_of(settings).bos == "always") if settings.bos else None


def windows_of(document: Encoded, settings: ScoreSettings) -> Iterator[Window]:
    """Where only some tokens count, a window comes once for each run of them. A back end reads it only once."""
    windows = protocol_of(settings).layout(len(document.ids), settings.window or 0, settings.stride, settings.bos)
    for window in islice(windows, settings.max_windows):
        if document.is_scored is None:
            yield window
            continue
        counts = document.is_scored[window.scored.start : window.scored.stop]
        changes = window.scored.start + np.flatnonzero(np.diff(counts, prepend=False, append=False))
        yield from (window._replace(scored=range(*run)) for run in changes.reshape(-1, 2).tolist())


def walk[AnyResult: Scores](
    session: Session, send: Callable[[list[ScoreRequest], float], list[Done[AnyResult]]], wanted: list[ScoreSettings]
) -> Iterator[tuple[Step, Done[AnyResult] | None]]:
    """Each step, with what `send` gave for its window. `send` also gets its requests' share of the whole text."""
    for steps, requests, share in rounds_of(session, wanted):
        done = iter(send(requests, share))
        yield from ((step, next(done) if step.window else None) for step in steps)


def rounds_of(session: Session, wanted: list[ScoreSettings]) -> Iterator[tuple[list[Step], list[ScoreRequest], float]]:
    """The steps that are taken together, their requests, and their share of the whole text."""
    tokenizer, first = session.backend.tokenizer, wanted[0]
    bos_id = bos_id_of(first, tokenizer)
    for chunk in session.corpus.chunks(budget.CHUNK_BYTES):
        share = sum(len(as_bytes(document)) for document in chunk) / session.text.bytes
        documents = tokenizer.encode(chunk, reading_of(first))
        tokens = sum(step.window.length for step in _steps(documents, wanted) if step.window)
        for steps in _rounds(_steps(documents, wanted), session.ranks.size):
            requests = [step.window.request(step.document.ids, bos_id) for step in steps if step.window]
            yield steps, requests, share * sum(len(request.tokens) for request in requests) / max(1, tokens)


def _steps(documents: list[Encoded], wanted: list[ScoreSettings]) -> Iterator[Step]:
    for document in documents:
        yield from (Step(document, place, None) for place in range(len(wanted)))
        # Windows that start together stay together, so that one pass over the longer serves the shorter too.
        each = (map(partial(Step, document, place), windows_of(document, own)) for place, own in enumerate(wanted))
        yield from heapq.merge(*each, key=lambda step: step.window.start if step.window else 0)


def _rounds(steps: Iterator[Step], ranks: int) -> Iterator[list[Step]]:
    """However long the windows are, a round has one for each rank."""
    taken: list[Step] = []
    tokens = windows = 0
    for step in steps:
        taken.append(step)
        if step.window:
            tokens, windows = tokens + step.window.length, windows + 1
        if (tokens >= budget.ROUND_TOKENS and windows >= ranks) or len(taken) >= budget.ROUND_WINDOWS:
            yield taken
            taken, tokens, windows = [], 0, 0
    if taken:
        yield taken
