"""`evalkit score`: the loss of a text under a sliding window."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from evalkit.corpus.sources import open_corpus
from evalkit.engine.jobs import Values
from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.measures.session import Session, for_record
from evalkit.measures.subject import default_ctx
from evalkit.measures.tally import Tally, block_size
from evalkit.measures.windows import Window, sliding
from evalkit.options import ScoreOptions
from evalkit.records.schema import Extension, ScoreRecord, ScoreSettings, digest

if TYPE_CHECKING:
    from evalkit.engine.runner import Runner

log = logging.getLogger(__name__)

# Text and windows are taken this much at a time, so memory does not grow with the corpus.
_CHUNK_CHARACTERS = 2**21
_ROUND_TOKENS = 2**21


def score(model: Any, tokenizer: Any = None, **options: Any) -> Any:
    """Score a text, and return its `ScoreRecord`; or a list of them, for several contexts or extensions.

    `model` is a short name, a Hub id, a folder or a live model. The options are those of `evalkit score`.
    """
    records = score_all(model, tokenizer, ScoreOptions.parse(options))
    return records[0] if len(records) == 1 else records


def score_all(model: Any, tokenizer: Any, options: ScoreOptions) -> list[ScoreRecord]:
    extensions = [parse_extension(text) for text in options.extend]
    session = Session(model, tokenizer, options, open_corpus(options))
    contexts = options.ctx or (default_ctx(session.subject.info, options),)
    wanted = list(
        dict.fromkeys(_settings(session, options, one, ctx) for one in extensions for ctx in contexts)
    )
    by_model: dict[str, list[ScoreSettings]] = defaultdict(list)
    for settings in wanted:
        # A user's extension is told the context, so each context is another model.
        by_model[digest(settings.extension, settings.extension.is_custom and settings.ctx)].append(settings)
    records = {
        its: record for group in by_model.values() for its, record in _score_group(session, group).items()
    }
    return [records[settings] for settings in wanted]


def _settings(session: Session, options: ScoreOptions, extension: Extension, ctx: int) -> ScoreSettings:
    stride = options.stride or ctx // 2
    if stride > ctx:
        raise EvalkitError(
            f"A stride of {stride} would skip text at a context of {ctx}. Use --stride {ctx} or less."
        )
    shared = session.subject.settings(extension, ctx)
    return ScoreSettings(**dict(shared), protocol=options.protocol, ctx=ctx, stride=stride)


def _score_group(session: Session, group: list[ScoreSettings]) -> dict[ScoreSettings, ScoreRecord]:
    """Contexts that run on the same model share its loading, and windows that begin alike."""
    keys = {settings: session.key("score", settings) for settings in group}
    records = {its: found for its, key in keys.items() if (found := session.stored(ScoreRecord, key, its))}
    todo = [settings for settings in group if settings not in records]
    if not todo:
        session.journal(list(keys.values()), group[0]).clear()
        return records
    from evalkit.engine.scorer import Scorer

    tallies = {settings: Tally(settings.ctx, block_size(session.text)) for settings in todo}
    ctx = max(settings.ctx for settings in todo)
    with session.running(todo[0], ctx, session.longest_window(ctx), list(keys.values()), Scorer) as runner:
        for texts in session.corpus.chunks(_CHUNK_CHARACTERS):
            _score_chunk(session, runner, texts, tallies)
        seconds = sum(tally.seconds for tally in tallies.values())
        for settings, tally in tallies.items():
            records[settings] = ScoreRecord(
                key=keys[settings],
                model=session.subject.info,
                text=session.text,
                settings=for_record(settings),
                metrics=tally.metrics(),
                documents=tally.documents.build(),
                blocks=tally.blocks.build(),
                shared_with_ctx=[other.ctx for other in todo if other != settings],
                run=session.describe_run(runner, tally.seconds / (seconds or 1)),
            )
        for settings, tally in tallies.items():
            if session.store:
                tally.save_losses(session.store.local(f"{keys[settings]}.npy"))
            session.save(records[settings])
    return records


def _score_chunk(
    session: Session, runner: "Runner", texts: list[str], tallies: dict[ScoreSettings, Tally]
) -> None:
    tokenizer = session.subject.tokenizer
    documents = tokenizer.encode(texts)
    bos_id = tokenizer.bos_id() if next(iter(tallies)).bos else None
    windows = {
        (index, settings): list(sliding(len(document.ids), settings.ctx, settings.stride, settings.bos))
        for index, document in enumerate(documents)
        for settings in tallies
    }
    # Windows that start together stay together, so that the shorter can ride on the longer.
    ordered = sorted(
        ((place, window) for place, its in windows.items() for window in its),
        key=lambda item: (item[0][0], item[1].start),
    )
    share = sum(map(len, (text.encode() for text in texts))) / session.text.bytes
    each_token = share / max(1, sum(window.length for _, window in ordered))
    results: dict[tuple[int, ScoreSettings], list[Values]] = defaultdict(list)
    for part in _rounds(ordered):
        jobs = [window.job(documents[index].ids, bos_id) for (index, _), window in part]
        finished = runner.run(jobs, each_token * sum(len(job.tokens) for job in jobs))
        for (place, _), done in zip(part, finished, strict=True):
            results[place].append(done.values)
            tallies[place[1]].seconds += done.seconds
    for (index, settings), its_windows in windows.items():
        tallies[settings].add(texts[index], documents[index], its_windows, results[index, settings])


def _rounds(items: list[tuple[Any, Window]]) -> Iterator[list[tuple[Any, Window]]]:
    start = tokens = 0
    for stop, (_, window) in enumerate(items, 1):
        tokens += window.length
        if tokens >= _ROUND_TOKENS or stop == len(items):
            yield items[start:stop]
            start, tokens = stop, 0
