"""A tokenizer whose only file is SentencePiece's `tokenizer.model`."""

import logging
from pathlib import Path
from typing import Any

lazy from sentencepiece import SentencePieceProcessor
lazy from transformers import TokenizersBackend

from evalkit.errors import EvalkitError

log = logging.getLogger(__name__)
_SAMPLE = "The ﬁrst of 123 naïve questions,  as it was asked:\n    what is the type of this object?"


def true_to_sentencepiece(tokenizer: Any, file: Path) -> Any:
    """A tokenizer that cuts text as the file says, which is how the model was trained.

    A class such as LlamaTokenizer takes only the file's vocabulary, and keeps rules of its own for spaces and merges.
    They are not OpenLLaMA's, for one. transformers' general conversion takes the file's rules too.
    """
    try:
        pieces = SentencePieceProcessor(model_file=str(file)).encode(_SAMPLE, out_type=str)
    except RuntimeError, OSError:  # tiktoken's files have the same name.
        return tokenizer
    if tokenizer.tokenize(_SAMPLE) == pieces or not isinstance(tokenizer, TokenizersBackend):
        return tokenizer
    general = TokenizersBackend.from_pretrained(file.parent)
    if general.tokenize(_SAMPLE) != pieces or general.get_vocab() != tokenizer.get_vocab():
        raise EvalkitError(
            f"transformers does not cut text as {file.name} does. Give --tokenizer one that has a tokenizer.json."
        )
    log.info("%s does not cut text as %s does, so the file's own rules are used.", type(tokenizer).__name__, file.name)
    return general
