"""`evalkit score`: the loss of a text, window by window."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from evalkit.corpus.documents import Corpus, as_bytes
from evalkit.corpus.sources import open_corpus
from evalkit.engine.jobs import Done
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures import budget
from evalkit.measures.protocols import PROTOCOLS
from evalkit.measures.session import Session, for_record, require_budget
from evalkit.measures.subject import default_ctx
from evalkit.measures.tally import Tally
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded, Reading
from evalkit.options import ScoreOptions
from evalkit.records.schema import Extension, Run, ScoreRecord, ScoreSettings, digest

if TYPE_CHECKING:
    from evalkit.engine.engine import Request
    from evalkit.engine.runner import Runner

_DEFAULT_PIECE = 512


class Step(NamedTuple):
    """A window on a document. Each document first comes once without one, for it may have none."""

    document: Encoded
    settings: int  # Their place among those that are scored together.
    window: Window | None


def score_all(model: Any, tokenizer: Any, options: ScoreOptions, corpus: Corpus | None = None) -> list[ScoreRecord]:
    """One record for each extension and context. `corpus` stands in for the options' text."""
    return score_prepared(*prepare(model, tokenizer, options, corpus))


def score_prepared(session: Session, wanted: list[ScoreSettings]) -> list[ScoreRecord]:
    keys = {settings: session.key("score", settings) for settings in wanted}
    records = {its: found for its, key in keys.items() if (found := session.stored(ScoreRecord, key, its))}
    # Contexts that run on the same model share its loading, and windows that begin alike.
    groups: dict[str, list[ScoreSettings]] = defaultdict(list)
    for settings in wanted:
        # A user's extension is told the context, so each context is another model.
        groups[digest(settings.extension, settings.extension.is_custom and settings.ctx)].append(settings)
    runs = [(group, [settings for settings in group if settings not in records]) for group in groups.values()]
    if len(records) < len(wanted):
        require_budget((session, request_for(session, missing, len(wanted))) for _, missing in runs if missing)
    for group, missing in runs:
        its_keys = [keys[settings] for settings in group]
        if missing:
            records |= _measure(session, missing, request_for(session, missing, len(wanted)), its_keys)
        session.finish(its_keys)
    return [records[settings] for settings in wanted]


def corpus_of(options: ScoreOptions) -> Corpus:
    """As the protocol wants it."""
    protocol = PROTOCOLS[options.protocol]
    return open_corpus(options, protocol.view, protocol.split)


def prepare(
    model: Any, tokenizer: Any, options: ScoreOptions, corpus: Corpus | None = None
) -> tuple[Session, list[ScoreSettings]]:
    """Check the request and resolve its defaults. The text comes first: it fails faster than a model."""
    extensions, protocol = [parse_extension(text) for text in options.extend], PROTOCOLS[options.protocol]
    if options.stride and not protocol.has_stride:
        raise EvalkitError(f"The {options.protocol} protocol has disjoint chunks. Leave out --stride.")
    if options.ctx == "full" and options.protocol != "sliding":
        raise EvalkitError(f"The {options.protocol} protocol has windows of a set length. Give --ctx a number.")
    session = Session(model, tokenizer, options, corpus or corpus_of(options))
    if options.protocol != "sliding":
        session.corpus.require("text", "token ids", purpose=f"the {options.protocol} protocol")
    options.refuse([] if session.corpus.has_unscored_parts else ["score_on"], "without chats or labelled ids")
    options.refuse([] if "chats" in session.corpus.kinds else ["chat"], "without chats or completions")
    if options.chat == "yes" and not session.subject.info.has_chat_template:
        raise EvalkitError("The tokenizer has no chat template. Leave out --chat.")
    contexts: tuple[int | Literal["full"], ...] = ("full",) if options.ctx == "full" else options.ctx or ()
    contexts = contexts or (default_ctx(session.subject.info, options, protocol.largest_default_ctx),)
    return session, list(dict.fromkeys(_settings(session, options, one, ctx) for one in extensions for ctx in contexts))


def _settings(
    session: Session, options: ScoreOptions, extension: Extension, ctx: int | Literal["full"]
) -> ScoreSettings:
    protocol, info = PROTOCOLS[options.protocol], session.subject.info
    chat = (options.chat != "no" and info.has_chat_template) if "chats" in session.corpus.kinds else None
    if ctx == "full":
        length_matters = info.max_ctx is not None or extension.method != "none"
        stride, longest = (
            options.stride or _DEFAULT_PIECE,
            session.longest_document(Reading(template=chat is not False)) + 1 if length_matters else 2,
        )
    else:
        stride, longest = options.stride or protocol.default_stride(ctx), ctx
        if stride > ctx:
            raise EvalkitError(
                f"A stride of {stride} would skip text at a context of {ctx}. Use --stride {ctx} or less."
            )
    shared = dict(session.subject.settings(extension, longest))
    if options.bos == "auto" and protocol.bos != "if used":
        shared["bos"] = protocol.bos == "always" or info.adds_bos
    if options.bos == "auto" and chat:  # The template decides.
        shared["bos"] = info.template_has_bos
    shared |= {"chat": chat, "score_on": options.score_on if session.corpus.has_unscored_parts else None}
    max_windows = options.limit if protocol.is_one_document else None
    return ScoreSettings(**shared, protocol=options.protocol, ctx=ctx, stride=stride, max_windows=max_windows)


def reading_of(settings: ScoreSettings) -> Reading:
    marks_are_text = PROTOCOLS[settings.protocol].marks_are_text
    return Reading(settings.bos, marks_are_text, settings.chat is not False, settings.score_on == "all")


def request_for(session: Session, together: list[ScoreSettings], records: int) -> "Request":
    """`records` is how many the command holds in the end."""
    longest = max(together, key=lambda settings: settings.ctx)
    reading = reading_of(longest)._replace(bos=False)
    window = (
        session.longest_document(reading) + 1 if longest.ctx == "full" else session.longest_window(longest.ctx, reading)
    )
    strides, tokenizer = [settings.stride for settings in together], session.subject.tokenizer
    host_bytes = budget.for_scoring(session.corpus, tokenizer, window * session.ranks.size, strides, records)
    if longest.ctx == "full":
        return session.request(longest, window, host_bytes, longest.stride, cached_tokens=window)
    return session.request(longest, longest.ctx, host_bytes, window)


def _measure(
    session: Session, missing: list[ScoreSettings], request: "Request", keys: list[str]
) -> dict[ScoreSettings, ScoreRecord]:
    from evalkit.engine.pieces import PieceScorer
    from evalkit.engine.scorer import Scorer

    tallies, seconds = [Tally(settings, session.text) for settings in missing], [1e-9] * len(missing)
    with session.running(request, keys, PieceScorer if missing[0].ctx == "full" else Scorer) as runner:
        for (document, place, window), done in score_documents(session, runner, missing):
            if window and done:
                tallies[place].add(document, window, done.values)
                seconds[place] += done.seconds
            else:
                tallies[place].begin(document)
        runs = [session.describe_run(runner, its / sum(seconds)) for its in seconds]
    records = {}
    for settings, tally, run in zip(missing, tallies, runs, strict=True):
        records[settings] = record = session.save(build_record(session, settings, tally, run, missing), settings)
        if session.store:
            tally.save_losses(session.store.local(f"{record.key}.npy"))
    return records


def build_record(
    session: Session, settings: ScoreSettings, tally: Tally, run: Run, together: list[ScoreSettings]
) -> ScoreRecord:
    return ScoreRecord(
        key=session.key("score", settings),
        model=session.subject.info,
        text=session.text,
        run=run,
        settings=for_record(settings),
        metrics=tally.metrics(),
        documents=tally.documents.build(),
        document_names=session.corpus.names,
        blocks=tally.blocks(),
        shared_with_ctx=[other.ctx for other in together if other != settings],
    )


def windows_of(document: Encoded, settings: ScoreSettings) -> Iterator[Window]:
    """Where only some tokens count, a window comes once for each run of them, and its runs share one pass."""
    length = len(document.ids)
    ctx, stride = (length + 2, 1) if settings.ctx == "full" else (settings.ctx, settings.stride)
    for window in islice(PROTOCOLS[settings.protocol].layout(length, ctx, stride, settings.bos), settings.max_windows):
        if document.is_scored is None:
            yield window
            continue
        counts = document.is_scored[window.scored.start : window.scored.stop]
        changes = window.scored.start + np.flatnonzero(np.diff(counts, prepend=False, append=False))
        yield from (window._replace(scored=range(*run)) for run in changes.reshape(-1, 2).tolist())


def score_documents(
    session: Session, runner: "Runner", wanted: list[ScoreSettings]
) -> Iterator[tuple[Step, Done | None]]:
    """In the order of the text. Text and windows are taken a little at a time, so memory does not grow with them."""
    tokenizer, first, protocol = session.subject.tokenizer, wanted[0], PROTOCOLS[wanted[0].protocol]
    bos_id = tokenizer.bos_id(or_eos=protocol.bos == "always") if first.bos else None
    for chunk in session.corpus.chunks(budget.CHUNK_BYTES):
        share = sum(len(as_bytes(document)) for document in chunk) / session.text.bytes
        documents = tokenizer.encode(chunk, reading_of(first))
        tokens = sum(window.length for one in documents for its in wanted for window in windows_of(one, its))
        for steps in _rounds(_steps(documents, wanted), session.ranks.size):
            jobs = [step.window.job(step.document.ids, bos_id) for step in steps if step.window]
            finished = iter(runner.run(jobs, share * sum(len(job.tokens) for job in jobs) / max(1, tokens)))
            yield from ((step, next(finished) if step.window else None) for step in steps)


def _steps(documents: list[Encoded], wanted: list[ScoreSettings]) -> Iterator[Step]:
    def under(place: int, document: Encoded) -> Iterator[Step]:
        return (Step(document, place, window) for window in windows_of(document, wanted[place]))

    for document in documents:
        yield from (Step(document, place, None) for place in range(len(wanted)))
        # Windows that start together stay together, so that the shorter can ride on the longer.
        each = (under(place, document) for place in range(len(wanted)))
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
