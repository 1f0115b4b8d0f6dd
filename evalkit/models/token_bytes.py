"""The bytes of text that ready token ids stand for."""

import re
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from transformers.convert_slow_tokenizer import bytes_to_unicode

from evalkit.corpus.documents import Ids

_AT_ONCE = 2**16


@cache
def byte_of_symbol() -> dict[str, int]:
    """A byte-level vocabulary writes each byte as one printable character."""
    return {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class TokenBytes:
    """Each token's exact bytes. `decode` gives U+FFFD for a part of a character, and may drop a leading space."""

    def __init__(self, tokenizer: Any, special: dict[int, str]) -> None:
        self._tokenizer, self._special = tokenizer, special
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._prefix = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._bytes_of = cache(self._bytes_of)  # type: ignore[method-assign]

    def text_of(self, ids: Ids) -> tuple[bytes, NDArray[np.int32]]:
        """The text, and where each token's bytes begin and the last one's end. Special tokens have none."""
        parts, edges, opens_text = [], np.zeros(len(ids) + 1, np.int32), True
        for start in range(0, len(ids), _AT_ONCE):
            token_bytes = []
            for id in ids[start : start + _AT_ONCE].tolist():
                token_bytes.append(self._bytes_of(id, opens_text))
                opens_text = id in self._special
            edges[start + 1 : start + 1 + len(token_bytes)] = edges[start] + np.cumsum(list(map(len, token_bytes)))
            parts.append(b"".join(token_bytes))
        return b"".join(parts), edges

    def _bytes_of(self, id: int, opens_text: bool) -> bytes:
        """SentencePiece drops the space before a text's first token, so any other is decoded after a dummy word."""
        if id in self._special:
            return b""
        before = [] if opens_text else self._prefix
        text = self._decode([*before, id]).removeprefix(self._decode(before))
        if "\ufffd" not in text:
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(id)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        symbols = byte_of_symbol()
        return bytes(symbols[symbol] for symbol in name) if symbols.keys() >= set(name) else text.encode()
