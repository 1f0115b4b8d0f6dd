"""`evalkit score`: the loss of a text, window by window."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from evalkit.corpus.documents import Corpus, as_bytes
from evalkit.corpus.sources import open_corpus
from evalkit.engine.jobs import Done
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures.protocols import PROTOCOLS
from evalkit.measures.session import Session, for_record
from evalkit.measures.subject import default_ctx
from evalkit.measures.tally import Tally
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded
from evalkit.options import ScoreOptions
from evalkit.records.schema import Extension, Run, ScoreRecord, ScoreSettings, digest

if TYPE_CHECKING:
    from evalkit.engine.runner import Runner

# Text and windows are taken this much at a time, so memory does not grow with the corpus.
_CHUNK_BYTES = 2**21
_ROUND_TOKENS = 2**21
_DEFAULT_PIECE = 512


class Scored(NamedTuple):
    """One document under one of the settings."""

    settings: ScoreSettings
    document: Encoded
    windows: list[Window]
    results: list[Done]


def score_all(model: Any, tokenizer: Any, options: ScoreOptions, corpus: Corpus | None = None) -> list[ScoreRecord]:
    """One record for each extension and context. `corpus` stands in for the options' text."""
    session, wanted = prepare(model, tokenizer, options, corpus)
    by_model: dict[str, list[ScoreSettings]] = defaultdict(list)
    for settings in wanted:
        # A user's extension is told the context, so each context is another model.
        by_model[digest(settings.extension, settings.extension.is_custom and settings.ctx)].append(settings)
    records = {its: record for group in by_model.values() for its, record in _score_group(session, group).items()}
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
    contexts: tuple[int | Literal["full"], ...] = ("full",) if options.ctx == "full" else options.ctx or ()
    contexts = contexts or (default_ctx(session.subject.info, options, protocol.largest_default_ctx),)
    return session, list(dict.fromkeys(_settings(session, options, one, ctx) for one in extensions for ctx in contexts))


def _settings(
    session: Session, options: ScoreOptions, extension: Extension, ctx: int | Literal["full"]
) -> ScoreSettings:
    protocol, info = PROTOCOLS[options.protocol], session.subject.info
    if ctx == "full":
        length_matters = info.max_ctx is not None or extension.method != "none"
        stride, longest = (
            options.stride or _DEFAULT_PIECE,
            session.longest_document + 1 if length_matters else 2,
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
    max_windows = options.limit if protocol.is_one_document else None
    return ScoreSettings(**shared, protocol=options.protocol, ctx=ctx, stride=stride, max_windows=max_windows)


def _score_group(session: Session, group: list[ScoreSettings]) -> dict[ScoreSettings, ScoreRecord]:
    """Contexts that run on the same model share its loading, and windows that begin alike."""
    keys = {settings: session.key("score", settings) for settings in group}
    records = {its: found for its, key in keys.items() if (found := session.stored(ScoreRecord, key, its))}
    if missing := [settings for settings in group if settings not in records]:
        records |= _measure(session, missing, list(keys.values()))
    session.finish(list(keys.values()))
    return records


def _measure(session: Session, missing: list[ScoreSettings], keys: list[str]) -> dict[ScoreSettings, ScoreRecord]:
    from evalkit.engine.pieces import PieceScorer
    from evalkit.engine.scorer import Scorer

    longest = max(missing, key=lambda settings: settings.ctx)
    if longest.ctx == "full":
        whole = session.longest_document + 1
        running = session.running(session.request(longest, whole, longest.stride, whole), keys, PieceScorer)
    else:
        running = session.running(
            session.request(longest, longest.ctx, session.longest_window(longest.ctx)), keys, Scorer
        )
    tallies = {settings: Tally(settings, session.text) for settings in missing}
    seconds = dict.fromkeys(missing, 1e-9)
    with running as runner:
        for scored in score_documents(session, runner, missing):
            tallies[scored.settings].add(scored.document, scored.windows, [done.values for done in scored.results])
            seconds[scored.settings] += sum(done.seconds for done in scored.results)
        runs = {
            settings: session.describe_run(runner, seconds[settings] / sum(seconds.values())) for settings in missing
        }
    records = {its: build_record(session, its, tallies[its], runs[its], missing) for its in missing}
    for settings, record in records.items():
        if session.store:
            tallies[settings].save_losses(session.store.local(f"{record.key}.npy"))
        session.save(record)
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
        blocks=tally.blocks.build(),
        shared_with_ctx=[other.ctx for other in together if other != settings],
    )


def windows_of(length: int, settings: ScoreSettings) -> list[Window]:
    ctx, stride = (length + 2, 1) if settings.ctx == "full" else (settings.ctx, settings.stride)
    return list(islice(PROTOCOLS[settings.protocol].layout(length, ctx, stride, settings.bos), settings.max_windows))


def score_documents(session: Session, runner: "Runner", wanted: list[ScoreSettings]) -> Iterator[Scored]:
    tokenizer, first = session.subject.tokenizer, wanted[0]
    bos_id = tokenizer.bos_id(or_eos=PROTOCOLS[first.protocol].bos == "always") if first.bos else None
    for chunk in session.corpus.chunks(_CHUNK_BYTES):
        scored = [
            Scored(settings, document, windows_of(len(document.ids), settings), [])
            for document in tokenizer.encode(chunk, first.bos)
            for settings in wanted
        ]
        # Windows that start together stay together, so that the shorter can ride on the longer.
        places = [(index, window) for index, one in enumerate(scored) for window in one.windows]
        places.sort(key=lambda place: (place[0] // len(wanted), place[1].start))
        share = sum(len(as_bytes(document)) for document in chunk) / session.text.bytes
        each_token = share / max(1, sum(window.length for _, window in places))
        for part in _rounds(places):
            jobs = [window.job(scored[index].document.ids, bos_id) for index, window in part]
            finished = runner.run(jobs, each_token * sum(len(job.tokens) for job in jobs))
            for (index, _), done in zip(part, finished, strict=True):
                scored[index].results.append(done)
        yield from scored


def _rounds(places: list[tuple[int, Window]]) -> Iterator[list[tuple[int, Window]]]:
    start = tokens = 0
    for stop, (_, window) in enumerate(places, 1):
        tokens += window.length
        if tokens >= _ROUND_TOKENS or stop == len(places):
            yield places[start:stop]
            start, tokens = stop, 0
