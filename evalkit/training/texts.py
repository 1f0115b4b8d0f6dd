"""Training and validation text, kept apart."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError
from evalkit.options import TrainOptions

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
# Shorter lines, such as headings, recur in unrelated texts.
_TELLING_CHARACTERS = 60


def split_texts(options: TrainOptions) -> tuple[Corpus, Corpus]:
    """Training and validation text. Any document or long line that they share is taken out of the first."""
    training, validation = _choose(options)
    documents = {text.strip() for text in validation.texts()}
    lines = {
        line.strip() for text in documents for line in text.split("\n") if len(line.strip()) >= _TELLING_CHARACTERS
    }

    def unshared() -> Iterator[str]:
        for text in training.texts():
            if text.strip() not in documents:
                yield "\n".join(line for line in text.split("\n") if line.strip() not in lines)

    if not any(text.strip() for text in unshared()):
        raise EvalkitError("All of the training text is in the validation text. Give another --split or --validation.")
    cleaned = Corpus.survey(training.name, training.split, None, unshared)
    if removed := training.bytes - cleaned.bytes:
        log.info("Left %s bytes out of the training text: the validation text has them too.", f"{removed:,}")
    return replace(cleaned, limit=training.limit), validation


def _choose(options: TrainOptions) -> tuple[Corpus, Corpus]:
    whole = open_corpus(options, default_split="train")
    if options.validation or options.data == "wikitext-103":
        data = options.validation or options.data
        return whole, open_corpus(options.model_copy(update={"data": data, "split": None, "limit": None}))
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
    return replace(training, limit=whole.limit), Corpus.survey(
        f"{whole.name} (held out)", whole.split, None, readers[1]
    )
