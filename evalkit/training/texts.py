"""Training and validation text, kept apart."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from evalkit.corpus.documents import Corpus
from evalkit.corpus.folders import PROSE_SUFFIXES, find_files
from evalkit.corpus.opening import format_suffix
from evalkit.corpus.sources import BUILT_IN, open_corpus
from evalkit.errors import EvalkitError
from evalkit.options import TextOptions, TrainOptions

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
# In characters. Shorter passages, such as headings, recur in unrelated texts.
_SHORTEST_PASSAGE = 60


def split_texts(options: TrainOptions) -> tuple[Corpus, Corpus]:
    """Training and validation text. Any document or passage that they share is taken out of the first."""
    training, validation = _choose(options)
    documents = {text.strip() for text in validation.texts()}
    passages = {passage for text in documents for passage, _ in _passages(text.split("\n"))}

    def unshared() -> Iterator[str]:
        for text in training.texts():
            if text.strip() not in documents:
                lines = text.split("\n")
                shared = {number for passage, numbers in _passages(lines) if passage in passages for number in numbers}
                yield "\n".join(line for number, line in enumerate(lines) if number not in shared)

    if not any(text.strip() for text in unshared()):
        raise EvalkitError("All of the training text is in the validation text. Give another --split or --validation.")
    cleaned = Corpus.survey(training.name, training.split, None, unshared)
    if removed := training.bytes - cleaned.bytes:
        log.info("Left %s bytes out of the training text: the validation text has them too.", f"{removed:,}")
    return replace(cleaned, limit=training.limit), validation


def _passages(lines: list[str]) -> Iterator[tuple[str, range]]:
    """For each line, the shortest run of lines from it that is long enough to be a passage, and their numbers."""
    for start in (number for number, line in enumerate(lines) if line.strip()):
        passage, stop = "", start
        while len(passage) < _SHORTEST_PASSAGE and stop < len(lines):
            passage, stop = passage + lines[stop].strip(), stop + 1
        if len(passage) >= _SHORTEST_PASSAGE:
            yield passage, range(start, stop)


def _choose(options: TrainOptions) -> tuple[Corpus, Corpus]:
    whole = open_corpus(options, default_split="train")
    if options.validation or options.data == "wikitext-103":
        data = options.validation or "wikitext-103"
        # --field and --encoding are for both texts, where both can use them.
        suffixes = set() if data in BUILT_IN else {format_suffix(path) for path in find_files(data)}
        has_columns = data not in BUILT_IN and not (suffixes and suffixes <= set(PROSE_SUFFIXES))
        given = {"data": data, "field": options.field if has_columns else None}
        if suffixes - {".parquet", ".arrow"}:
            given["encoding"] = options.encoding
        return whole, open_corpus(TextOptions.parse(given))
    readers: tuple[Callable[[], Iterator[str]], ...]
    if whole.documents > 1:
        kept = whole.documents - min(_MOST_HELD_OUT, math.ceil(whole.documents * _HELD_OUT_SHARE))
        readers = (lambda: islice(whole.texts(), kept)), (lambda: islice(whole.texts(), kept, None))
    else:
        (text,) = whole.texts()
        cut = int(len(text) * (1 - _HELD_OUT_SHARE))
        cut = text.rfind("\n", cut // 2, cut) + 1 or cut
        readers = (lambda: iter([text[:cut]])), (lambda: iter([text[cut:]]))
    training = Corpus.survey(whole.name, whole.split, None, readers[0])
    held_out = Corpus.survey(f"{whole.name} (held out)", whole.split, None, readers[1])
    return replace(training, limit=whole.limit), held_out
