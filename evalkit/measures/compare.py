"""`evalkit compare`: two set-ups on one text, token by token where their tokens are the same."""

import heapq
import logging
from array import array
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from evalkit.backends.interface import Capability, SetUp, Workload
from evalkit.backends.requests import Divergences
from evalkit.errors import BudgetError, EvalkitError, NoTokenizerError
from evalkit.measures.score import Score
from evalkit.measures.tally import SumsBuilder, Tally
from evalkit.measures.walk import reading_of, walk
from evalkit.measures.windows import Window
from evalkit.models.names import is_address
from evalkit.models.tokens import Encoded, Tokenizer
from evalkit.options import (
    OF_A_SERVER,
    OF_ONE_MODEL,
    OF_THIS_MACHINE,
    CompareOptions,
    ScoreOptions,
    TextOptions,
    flag_of,
)
from evalkit.records.comparison import compare_records
from evalkit.records.schema import (
    CompareRecord,
    Comparison,
    Divergence,
    PositionGap,
    ScoreRecord,
    ScoreSettings,
    TokenGap,
    digest,
)
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled
from evalkit.run import budget
from evalkit.run.lifecycle import Measure, require_budget
from evalkit.run.remedies import Remedies
from evalkit.run.session import Session

log = logging.getLogger(__name__)

_WORST_TOKENS, _CONTEXT_BYTES, _SAMPLE = 10, 60, 2**14
_FIRST_BIN = 128
_WINDOW_SETTINGS = {"protocol", "ctx", "stride", "bos", "max_windows", "chat", "score_on"}
_OF_THE_COMMAND = {"memory", "vram", "out", "force", "progress", "publish_text"}


class _NotByTokenError(Exception):
    """The two set-ups cannot run side by side. It holds the reason."""


def compare_set_ups(model: Any, tokenizer: Any, options: CompareOptions) -> Comparison:
    sides = _sides(model, tokenizer, options)

    def attempt(changes: dict[str, Any], spare_bytes: int) -> None:
        if changes.keys() & options.against.keys():
            raise EvalkitError("That would change what is compared.")
        first, second = (side.rehearsed(changes) for side in sides)
        try:
            Compare(first, second).admitted_workload(spare_bytes)
        except _NotByTokenError:
            for side, left_behind in ((first, 0), (second, budget.LEFT_BY_A_RUN)):
                side.look_up()
                side.require_budget(spare_bytes + left_behind)

    try:
        try:
            return Compare(*sides).run()[0].comparison
        except _NotByTokenError as reason:
            log.info("No KL divergence: %s.", reason)
        return compare_records(*_scored_apart(sides))
    except BudgetError as refusal:
        if refusal.longest:  # It came before any loading, so a rehearsal sees what it saw.
            (remedies := Remedies(options.ctx, refusal.longest)).narrow(attempt)
            refusal.would_fit = remedies.as_flags()
        raise


def _scored_apart(sides: tuple[Score, Score]) -> list[ScoreRecord]:
    """A server goes last. Its work is never kept, so it would be wasted if the other side then did not fit."""

    def score(side: Score, changes: dict[str, Any]) -> ScoreRecord:
        side.session.companions, side.session.runs_users_code = [], False  # `Compare` had tied the two together.
        side.session.options = side.session.options.model_copy(update=changes)
        return side.run()[0]

    local = [side for side in sides if not side.session.backend.info.server]
    records = dict(zip(local, budget.in_turn([partial(score, side) for side in local]), strict=True))
    return [records[side] if side in records else score(side, {}) for side in sides]


def _sides(model: Any, tokenizer: Any, options: CompareOptions) -> tuple[Score, Score]:
    given = {name: getattr(options, name) for name in options.model_fields_set - {"against"}}
    changes = dict(options.against)
    if unpairable := changes.keys() & {*TextOptions.model_fields, "score_on"}:
        raise EvalkitError(f"--against cannot change {min(unpairable)}: both set-ups must read the same text.")
    if shared := changes.keys() & _OF_THE_COMMAND:
        raise EvalkitError(f"--against cannot change {min(shared)}: {flag_of(min(shared))} is for the whole command.")
    tokenizer = given.pop("tokenizer", tokenizer)
    other_model = changes.pop("model", model)
    is_same = other_model is model or (isinstance(model, str) and other_model == model)
    not_shared = () if is_same else OF_ONE_MODEL + OF_A_SERVER + OF_THIS_MACHINE * is_address(other_model)
    kept = {name: value for name, value in given.items() if name not in not_shared}
    if is_address(model) and not is_address(other_model):  # Those for this machine can only be meant for the other.
        given = {name: value for name, value in given.items() if name not in OF_THIS_MACHINE}
    other_tokenizer = changes.pop("tokenizer", tokenizer if is_same else None)
    other_options = ScoreOptions.parse(kept | changes)
    first = Score(model, tokenizer, ScoreOptions.parse(given))
    corpus = first.session.corpus if other_options.protocol == options.protocol else None
    try:
        second = Score(other_model, other_tokenizer, other_options, corpus)
    except NoTokenizerError:  # Such as two checkpoints of one run. A model that has its own keeps it.
        if tokenizer is None and is_address(other_model) and not is_address(model):
            tokenizer = first.session.backend.tokenizer.inner
        if tokenizer is None or other_tokenizer is not None:
            raise
        log.info("The second model has no tokenizer, so it takes the first's.")
        second = Score(other_model, tokenizer, other_options, corpus)
    if any(len(side.wanted) > 1 or side.left_out for side in (first, second)):
        raise EvalkitError("A comparison is between two set-ups. Give each one --ctx, --extend, --cache and --weights.")
    for side in (first, second):  # Or the first might be scored at length, only for the second to be refused.
        if side.session.backend.info.server:
            require_budget(side.workloads(side.wanted))
    return first, second


class Compare(Measure[ScoreSettings, CompareRecord]):
    """Both set-ups side by side on the same windows, which gives the divergence of their whole distributions."""

    kind = "compare"

    def __init__(self, first: Score, second: Score) -> None:
        self._sides, self.session, self.wanted = (first, second), first.session, first.wanted
        self.session.companions, self.session.runs_users_code = [second.session], second.wanted[0].treatment.is_users

    def key(self, set_up: SetUp[Any]) -> str:
        return digest(self.kind, *(side.key(side.wanted[0]) for side in self._sides))

    def renamed(self, stored: CompareRecord) -> dict[str, Any]:
        sides = {
            place: getattr(stored.comparison, place).model_copy(update={"name": side.session.backend.info.name})
            for place, side in zip(("first", "second"), self._sides, strict=True)
        }
        return {"comparison": stored.comparison.model_copy(update=sides | {"text": self.session.text})}

    def workloads(self, run: list[SetUp[ScoreSettings]]) -> list[tuple[Session, Workload]]:
        return [(self.session, self._workload)]

    @cached_property
    def _workload(self) -> Workload:
        """Raises `_NotByTokenError` unless both sides have the same windows and tokens, all through the text."""
        workload = self.admitted_workload()
        for chunk in self.session.corpus.chunks(budget.CHUNK_BYTES):
            self._require_same_tokens(chunk)
        return workload

    def admitted_workload(self, spare_bytes: int = 0) -> Workload:
        first, second = (side.wanted[0].settings.model_dump(include=_WINDOW_SETTINGS) for side in self._sides)
        if not self.wanted[0].settings.window or first != second:
            raise _NotByTokenError("it needs one --ctx, as a number, and one stride, protocol and BOS for both set-ups")
        if not all(Capability.COMPARE in side.session.backend.capabilities for side in self._sides):
            raise _NotByTokenError(f"a back end cannot {Capability.COMPARE.value}")
        # A sample first, because the whole text may be tokenised only once the budget is known to hold it.
        sample = next(self.session.corpus.read())
        self._require_same_tokens([sample[:_SAMPLE] if isinstance(sample, str | np.ndarray) else sample])
        (_, own), (other, others) = (side.workloads(side.wanted, records=3)[0] for side in self._sides)
        workload = replace(own, needs=frozenset([Capability.COMPARE]), second=(other.backend, others))
        require_budget([(self.session, workload)], spare_bytes)
        return workload

    def _require_same_tokens(self, documents: list[Any]) -> None:
        reading = reading_of(self.wanted[0].settings)
        encodings = (side.session.backend.tokenizer.encode(documents, reading) for side in self._sides)
        for first, second in zip(*encodings, strict=True):
            if not (np.array_equal(first.ids, second.ids) and np.array_equal(first.is_scored, second.is_scored)):
                raise _NotByTokenError("the tokenizers cut the text differently")

    def measure(self, run: list[SetUp[ScoreSettings]], scope: list[str]) -> list[CompareRecord]:
        session, sides = self.session, self._sides
        tallies = [Tally(side.wanted[0].settings, session.text) for side in sides]
        gaps = _Gaps(session.backend.tokenizer, session.corpus.names)
        with session.running(self._workload, scope) as runner:
            for (document, _, window), done in walk(session, runner.compare, [run[0].settings]):
                if window and done:
                    tallies[0].add(document, window, done.result.losses)
                    tallies[1].add(document, window, done.result.second_losses)
                    gaps.add(document, window, done.result)
                else:
                    for totals in (tallies[0], tallies[1], gaps):
                        totals.begin(document)
            ran = runner.describe_run()
        records = [side.record(side.wanted[0], tally, ran, []) for side, tally in zip(sides, tallies, strict=True)]
        found = compare_records(*records).model_copy(update={"divergence": gaps.summary()})
        return [CompareRecord(**self.header(run[0], ran), comparison=found)]


class _Gaps:
    """Running totals of the divergence, and the tokens where it is largest."""

    def __init__(self, tokenizer: Tokenizer, names: list[str]) -> None:
        """Intervals are over documents, or over windows where the documents are too few. Each gets a sum."""
        self._tokenizer, self._names, self._by_window = tokenizer, names, len(names) < ENOUGH_DOCUMENTS
        self._kl = SumsBuilder()
        self._agreeing = self._documents = 0
        self._worst: list[TokenGap] = []
        self._by_position = _ByPosition()

    def begin(self, document: Encoded) -> None:
        self._documents += 1
        self._kl.extend(not self._by_window)

    def add(self, document: Encoded, window: Window, found: Divergences) -> None:
        kl = found.kl
        self._kl.extend(self._by_window)
        self._kl.add(-1, kl, 0)
        self._by_position.add(len(self._kl.nats), window, found)
        self._agreeing += int(found.agrees.sum())
        to_beat = self._worst[-1].kl if len(self._worst) == _WORST_TOKENS else 0
        for place in np.argsort(-kl, kind="stable")[: min(_WORST_TOKENS, np.count_nonzero(kl > to_beat))]:
            token = window.scored[place]
            start = int(document.edges[token])
            gap = TokenGap(
                document=self._documents,
                document_name=self._names[self._documents - 1],
                context=document.data[max(0, start - _CONTEXT_BYTES) : start].decode(errors="ignore"),
                token=self._tokenizer.decode([document.ids[token]]),
                kl=kl[place],
                first=found.losses[place],
                second=found.second_losses[place],
            )
            self._worst.append(gap)
        self._worst = heapq.nlargest(_WORST_TOKENS, self._worst, key=lambda gap: gap.kl)

    def summary(self) -> Divergence:
        kl = Resampled(self._kl.nats, self._kl.tokens).estimate()
        agreement, by_position = self._agreeing / sum(self._kl.tokens), self._by_position.summary()
        return Divergence(kl=kl, top1_agreement=agreement, worst_tokens=self._worst, by_position=by_position)


class _ByPosition:
    """The divergence by how many tokens came before a target in its window, in bins that double."""

    def __init__(self) -> None:
        # For each bin, and each document or window that reaches it: its number, tokens, KL and difference in loss.
        self._sums: dict[int, array[float]] = defaultdict(lambda: array("d"))
        self._longest = 0

    def add(self, unit: int, window: Window, found: Divergences) -> None:
        before = np.arange(len(found.kl)) + window.first_context
        bins = np.frexp(before // _FIRST_BIN)[1]  # The binary exponent: 0 under 128, 1 under 256, 2 under 512...
        self._longest = max(self._longest, int(before[-1]))
        for number in np.unique(bins).tolist():
            sums, inside = self._sums[number], bins == number
            if not sums or sums[-4] != unit:
                sums.extend([unit, 0, 0, 0])
            sums[-3] += inside.sum()
            sums[-2] += found.kl[inside].sum(dtype=float)
            sums[-1] += (found.second_losses[inside] - found.losses[inside]).sum(dtype=float)

    def summary(self) -> list[PositionGap]:
        gaps = []
        for number, sums in sorted(self._sums.items()):
            _, tokens, *nats = np.reshape(sums, (-1, 4)).T
            resampled, stop = Resampled(nats, tokens), _FIRST_BIN << number
            found = {"tokens": int(tokens.sum()), "kl": resampled.estimate(0), "difference": resampled.estimate(1)}
            gaps.append(PositionGap(start=stop // 2 if number else 1, stop=min(stop, self._longest + 1), **found))
        return gaps
