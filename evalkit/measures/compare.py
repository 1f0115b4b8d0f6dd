"""`evalkit compare`: two set-ups on one text, token by token where their tokens are the same."""

import heapq
import logging
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.errors import EvalkitError
from evalkit.measures.score import Scored, build_record, prepare, score_all, score_documents
from evalkit.measures.session import Session
from evalkit.measures.tally import SumsBuilder, Tally
from evalkit.models.tokens import Tokenizer
from evalkit.options import OF_ONE_MODEL, CompareOptions, ScoreOptions, TextOptions
from evalkit.records.comparison import compare_records
from evalkit.records.schema import CompareRecord, Comparison, Divergence, ScoreSettings, TokenGap, digest
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled

if TYPE_CHECKING:
    from evalkit.engine.engine import Engine

log = logging.getLogger(__name__)

_WORST_TOKENS, _CONTEXT_BYTES = 10, 60
_WINDOW_SETTINGS = {"protocol", "ctx", "stride", "bos", "max_windows"}


def compare_set_ups(model: Any, tokenizer: Any, options: CompareOptions) -> Comparison:
    given = options.model_dump(exclude_unset=True, exclude={"against"})
    changes = dict(options.against)
    other_model, other_tokenizer = changes.pop("model", model), changes.pop("tokenizer", None)
    if other_model is model and other_tokenizer is None:
        other_tokenizer = tokenizer
    if unpairable := changes.keys() & TextOptions.model_fields.keys():
        raise EvalkitError(f"--against cannot change {min(unpairable)}: both set-ups must read the same text.")
    kept = {name: value for name, value in given.items() if other_model is model or name not in OF_ONE_MODEL}
    sides = (
        (model, tokenizer, ScoreOptions.parse(given)),
        (other_model, other_tokenizer, ScoreOptions.parse(kept | changes)),
    )
    (session, wanted), (other, other_wanted) = (prepare(*side) for side in sides)
    if len(wanted) > 1 or len(other_wanted) > 1:
        raise EvalkitError("A comparison is between two set-ups. Give each one --ctx and one --extend.")
    settings, other_settings = wanted[0], other_wanted[0]
    key = digest("compare", session.key("score", settings), other.key("score", other_settings))
    can_reuse = other.can_reuse(other_settings)
    if can_reuse and (stored := session.stored(CompareRecord, key, settings)):
        return stored.comparison
    if reason := _why_not_by_token(session, settings, other, other_settings):
        log.info("No KL divergence: %s.", reason)
        return compare_records(*(score_all(*side)[0] for side in sides))
    record = _measure(session, settings, other, other_settings, key)
    session.save(record)
    session.finish([key])
    return record.comparison


def _why_not_by_token(
    session: Session, settings: ScoreSettings, other: Session, other_settings: ScoreSettings
) -> str | None:
    if settings.ctx == "full" or settings.model_dump(include=_WINDOW_SETTINGS) != other_settings.model_dump(
        include=_WINDOW_SETTINGS
    ):
        return "it needs one --ctx, as a number, and one stride, protocol and BOS for both set-ups"
    mine, theirs = session.subject.tokenizer, other.subject.tokenizer
    for chunk in session.corpus.chunks(2**20):
        pairs = zip(mine.encode(chunk), theirs.encode(chunk), strict=True)
        if not all(np.array_equal(one.ids, another.ids) for one, another in pairs):
            return "the tokenizers cut the text differently"
    return None


def _measure(
    session: Session, settings: ScoreSettings, other: Session, other_settings: ScoreSettings, key: str
) -> CompareRecord:
    from evalkit.engine import devices
    from evalkit.engine.comparer import WORKING_BYTES, Comparer
    from evalkit.engine.engine import least_memory

    assert settings.ctx != "full"
    ctx, longest = settings.ctx, session.longest_window(settings.ctx)

    def both(first: "Engine") -> Comparer:
        still_to_come = max(0, first.predicted_peak - room_for_other - devices.used_bytes(first.plan.device))
        return Comparer(first, other.engine(other.request(other_settings, ctx, longest, reserved=still_to_come)))

    room_for_other = least_memory(other.subject.source, other.request(other_settings, ctx, longest))
    tallies = Tally(settings, session.text), Tally(other_settings, other.text)
    gaps = _Gaps(session.subject.tokenizer, by_window=session.text.documents < ENOUGH_DOCUMENTS)
    request = session.request(settings, ctx, longest, reserved=room_for_other + WORKING_BYTES)
    with session.running(request, [key], both, resumable=other.can_reuse(other_settings)) as runner:
        for scored in score_documents(session, runner, [settings]):
            values = [done.values.reshape(4, -1) for done in scored.results]
            for side, tally in enumerate(tallies):
                tally.add(scored.document, scored.windows, [its[side] for its in values])
            gaps.add(scored, values)
        run = session.describe_run(runner)
    first = build_record(session, settings, tallies[0], run, [])
    second = build_record(other, other_settings, tallies[1], run, [])
    comparison = compare_records(first, second).model_copy(update={"divergence": gaps.summary()})
    return CompareRecord(key=key, model=first.model, text=first.text, run=run, comparison=comparison)


class _Gaps:
    """Running totals of the divergence, and the tokens where it is largest."""

    def __init__(self, tokenizer: Tokenizer, by_window: bool) -> None:
        self._tokenizer, self._by_window = tokenizer, by_window
        self._kl, self._agreeing = SumsBuilder(), 0
        self._numbers = count(1)
        self._worst: list[TokenGap] = []

    def add(self, scored: Scored, values: list[np.ndarray]) -> None:
        number = next(self._numbers)
        if not values:
            return
        first, second, kl, agree = np.concatenate(values, axis=1)
        tokens = np.concatenate([np.arange(window.scored.start, window.scored.stop) for window in scored.windows])
        window_of = np.repeat(np.arange(len(values)), [len(window.scored) for window in scored.windows])
        piece_of = window_of if self._by_window else np.zeros_like(window_of)
        self._kl.add(piece_of[-1] + 1, piece_of, kl, np.zeros_like(piece_of))
        self._agreeing += int(agree.sum())
        data, edges = scored.document.text.encode(), scored.document.edges
        for place in np.argsort(-kl, kind="stable")[:_WORST_TOKENS]:
            start = int(edges[tokens[place]])
            self._worst.append(
                TokenGap(
                    document=number,
                    context=data[max(0, start - _CONTEXT_BYTES) : start].decode(errors="ignore"),
                    token=self._tokenizer.decode([scored.document.ids[tokens[place]]]),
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
            worst_tokens=[gap for gap in self._worst if gap.kl > 0],
        )
