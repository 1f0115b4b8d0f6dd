"""`evalkit compare`: two set-ups on one text, token by token where their tokens are the same."""

import heapq
import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError, NoTokenizerError
from evalkit.measures import budget
from evalkit.measures.score import build_record, prepare, reading_of, request_for, score_documents, score_prepared
from evalkit.measures.session import Session, require_budget
from evalkit.measures.tally import SumsBuilder, Tally
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded, Tokenizer
from evalkit.options import OF_ONE_MODEL, CompareOptions, ScoreOptions, TextOptions, flag_of
from evalkit.records.comparison import compare_records
from evalkit.records.schema import CompareRecord, Comparison, Divergence, ScoreSettings, TokenGap, digest
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled

if TYPE_CHECKING:
    from evalkit.engine.engine import Engine, Request

log = logging.getLogger(__name__)

_WORST_TOKENS, _CONTEXT_BYTES, _SAMPLE = 10, 60, 2**14
_WINDOW_SETTINGS = {"protocol", "ctx", "stride", "bos", "max_windows", "chat", "score_on"}
_OF_THE_COMMAND = {"memory", "vram", "out", "force", "progress", "publish_text"}
SetUp = tuple[Session, ScoreSettings]


def compare_set_ups(model: Any, tokenizer: Any, options: CompareOptions) -> Comparison:
    first, second = _set_ups(model, tokenizer, options)
    (session, settings), (other, other_settings) = first, second
    key = digest("compare", session.key("score", settings), other.key("score", other_settings))
    session.companions.append(other)
    if stored := session.stored(CompareRecord, key, settings, other_settings):
        return stored.comparison
    if reason := _why_not_by_token(first, second):
        log.info("No KL divergence: %s.", reason)
        session.companions.clear()
        runs = [partial(_score_alone, *set_up) for set_up in (first, second)]
        return compare_records(*budget.in_turn(runs))
    record = session.save(_measure(first, second, key), settings, other_settings)
    session.finish([key])
    return record.comparison


def _set_ups(model: Any, tokenizer: Any, options: CompareOptions) -> list[SetUp]:
    given, changes = options.model_dump(exclude_unset=True, exclude={"against"}), dict(options.against)
    if unpairable := changes.keys() & {*TextOptions.model_fields, "score_on"}:
        raise EvalkitError(f"--against cannot change {min(unpairable)}: both set-ups must read the same text.")
    if shared := changes.keys() & _OF_THE_COMMAND:
        raise EvalkitError(f"--against cannot change {min(shared)}: {flag_of(min(shared))} is for the whole command.")
    tokenizer = given.pop("tokenizer", tokenizer)
    other_model = changes.pop("model", model)
    is_same = other_model is model or (isinstance(model, str) and other_model == model)
    kept = {name: value for name, value in given.items() if is_same or name not in OF_ONE_MODEL}
    other_tokenizer = changes.pop("tokenizer", tokenizer if is_same else None)
    other_options = ScoreOptions.parse(kept | changes)
    first = prepare(model, tokenizer, ScoreOptions.parse(given))
    corpus = first[0].corpus if other_options.protocol == options.protocol else None
    try:
        second = prepare(other_model, other_tokenizer, other_options, corpus)
    except NoTokenizerError:  # Such as two checkpoints of one run. A model that has its own keeps it.
        if tokenizer is None or other_tokenizer is not None:
            raise
        log.info("The second model has no tokenizer, so it takes the first's.")
        second = prepare(other_model, tokenizer, other_options, corpus)
    if len(first[1]) > 1 or len(second[1]) > 1:
        raise EvalkitError("A comparison is between two set-ups. Give each one --ctx and one --extend.")
    return [(session, settings) for session, (settings,) in (first, second)]


def _score_alone(session: Session, settings: ScoreSettings, changes: dict[str, Any]) -> Any:
    session.options = session.options.model_copy(update=changes)
    return score_prepared(session, [settings])[0]


def _why_not_by_token(first: SetUp, second: SetUp) -> str | None:
    (session, settings), (other, other_settings) = first, second
    windows = [its.model_dump(include=_WINDOW_SETTINGS) for its in (settings, other_settings)]
    if settings.ctx == "full" or windows[0] != windows[1]:
        return "it needs one --ctx, as a number, and one stride, protocol and BOS for both set-ups"

    def cut_alike(documents: list[Any]) -> bool:
        mine, theirs = (its.subject.tokenizer.encode(documents, reading_of(settings)) for its in (session, other))
        return all(
            np.array_equal(one.ids, its.ids) and np.array_equal(one.is_scored, its.is_scored)  # type: ignore[arg-type]
            for one, its in zip(mine, theirs, strict=True)
        )

    # A sample first, because the whole text may be tokenised only once the budget is known to hold it.
    sample = next(session.corpus.read())
    if cut_alike([sample[:_SAMPLE] if isinstance(sample, str | np.ndarray) else sample]):
        require_budget([(session, _requests(first, second)[0])])
        if all(map(cut_alike, session.corpus.chunks(budget.CHUNK_BYTES))):
            return None
    return "the tokenizers cut the text differently"


def _requests(first: SetUp, second: SetUp) -> tuple["Request", "Request", int]:
    """And the room that the first leaves for the second, which is the least that that one needs."""
    from evalkit.engine.comparer import WORKING_BYTES
    from evalkit.engine.engine import least_memory

    request, other_request = (request_for(session, [settings], records=3) for session, settings in (first, second))
    other_request = replace(other_request, reserved=0)
    room = least_memory(second[0].subject.source, other_request)
    return replace(request, reserved=request.reserved + room + WORKING_BYTES), other_request, room


def _measure(first: SetUp, second: SetUp, key: str) -> CompareRecord:
    from evalkit.engine.comparer import Comparer

    (session, settings), (other, other_settings) = first, second
    request, other_request, room = _requests(first, second)
    dropped: list[str] = []

    def both(engine: "Engine") -> Comparer:
        dropped.extend(engine.dropped)
        return Comparer(
            engine, other.engine(replace(other_request, baseline=engine.footprint.peak(engine.plan) - room))
        )

    tallies = Tally(settings, session.text), Tally(other_settings, other.text)
    gaps = _Gaps(session.subject.tokenizer, session.corpus.names)
    with session.running(request, [key], both, resumable=other.can_reuse(other_settings)) as runner:
        for (document, _, window), done in score_documents(session, runner, [settings]):
            if window and done:
                values = done.values.reshape(4, -1)
                for tally, losses in zip(tallies, values, strict=False):
                    tally.add(document, window, losses)
                gaps.add(document, window, values)
            else:
                for totals in (*tallies, gaps):
                    totals.begin(document)
        run = session.describe_run(runner)
    run = run.model_copy(update={"dropped": list(dict.fromkeys(dropped + run.dropped))})
    records = [build_record(*set_up, tally, run, []) for set_up, tally in zip((first, second), tallies, strict=True)]
    comparison = compare_records(*records).model_copy(update={"divergence": gaps.summary()})
    return CompareRecord(key=key, model=records[0].model, text=session.text, run=run, comparison=comparison)


class _Gaps:
    """Running totals of the divergence, and the tokens where it is largest."""

    def __init__(self, tokenizer: Tokenizer, names: list[str]) -> None:
        self._tokenizer, self._names, self._by_window = tokenizer, names, len(names) < ENOUGH_DOCUMENTS
        self._kl = SumsBuilder()
        self._agreeing = self._documents = 0
        self._worst: list[TokenGap] = []

    def begin(self, document: Encoded) -> None:
        self._documents += 1
        self._kl.extend(not self._by_window)

    def add(self, document: Encoded, window: Window, values: Values) -> None:
        first, second, kl, agree = values
        self._kl.extend(self._by_window)
        self._kl.add(-1, kl, 0)
        self._agreeing += int(agree.sum())
        to_beat = self._worst[-1].kl if len(self._worst) == _WORST_TOKENS else 0
        for place in np.argsort(-kl, kind="stable")[: min(_WORST_TOKENS, np.count_nonzero(kl > to_beat))]:
            token = window.scored[place]
            start = int(document.edges[token])
            self._worst.append(
                TokenGap(
                    document=self._documents,
                    document_name=self._names[self._documents - 1],
                    context=document.data[max(0, start - _CONTEXT_BYTES) : start].decode(errors="ignore"),
                    token=self._tokenizer.decode([document.ids[token]]),
                    kl=kl[place],
                    first=first[place],
                    second=second[place],
                )
            )
        self._worst = heapq.nlargest(_WORST_TOKENS, self._worst, key=lambda gap: gap.kl)

    def summary(self) -> Divergence:
        return Divergence(
            kl=Resampled(self._kl.nats, self._kl.tokens).estimate(),
            top1_agreement=self._agreeing / sum(self._kl.tokens),
            worst_tokens=self._worst,
        )
