"""Text to token ids, each tied to the bytes that it covers."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.documents import Document, Ids
from evalkit.errors import EvalkitError

# The tokenizer takes over 100 bytes of memory a character, so long texts go in overlapping pieces.
_PIECE = 2**16
_OVERLAP = 2**10
_CHARACTERS_A_CALL = 2**17


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: Ids
    edges: NDArray[np.int64]  # Token i covers the text's bytes from edges[i] up to edges[i + 1].
    lossless: bool


@dataclass(frozen=True)
class _Piece:
    ids: Ids
    spans: NDArray[np.int64]  # [tokens, 2], in characters.


class Tokenizer:
    """A Hugging Face tokenizer that adds no special token, and reads text that spells one as text."""

    def __init__(self, tokenizer: Any, saved_config: dict[str, Any] | None = None) -> None:
        self.inner = tokenizer
        self._saved_config = saved_config or getattr(tokenizer, "init_kwargs", {})

    def adds_bos(self) -> bool:
        return self.inner("probe")["input_ids"][:1] == [self.inner.bos_token_id]

    def uses_bos(self) -> bool:
        """`add_bos_token` alone misleads: it can read false while one is added, or be lost at loading."""
        if self.inner.bos_token_id is None:
            return False
        if self.adds_bos() or self._saved_config.get("add_bos_token"):
            return True
        if not self.inner.chat_template:
            return False
        # In ChatML the "BOS" may be the mark that opens every turn, which says nothing about plain text.
        turns = [{"role": role, "content": "probe"} for role in ("user", "assistant")]
        try:
            rendered = self.inner.apply_chat_template(turns, tokenize=False)
        except Exception:  # A template is a program, and may refuse these turns.
            return False
        before_reply = rendered[: rendered.rfind("probe")]
        return rendered.startswith(self.inner.bos_token) and before_reply.count(self.inner.bos_token) == 1

    def bos_id(self, or_eos: bool = False) -> int:
        if self.inner.bos_token_id is None and or_eos and self.inner.eos_token_id is not None:
            return self.inner.eos_token_id
        if self.inner.bos_token_id is None:
            raise EvalkitError("The tokenizer has no beginning-of-sequence token. Use --bos no.")
        return self.inner.bos_token_id

    def decode(self, ids: Any) -> str:
        return self.inner.decode(np.asarray(ids).tolist(), clean_up_tokenization_spaces=False)

    def encode(self, documents: Sequence[Document], bos: bool = False) -> list[Encoded]:
        """`bos` says that windows get a BOS, so ready ids must not bring a second."""
        texts = iter(self._encode_texts([one for one in documents if isinstance(one, str)]))
        return [next(texts) if isinstance(one, str) else self._with_text(one, bos) for one in documents]

    def _with_text(self, ids: Ids, bos: bool) -> Encoded:
        """Ready ids, with the text that they spell. Bytes are shared out by what each token spells alone."""
        ids = ids[1:] if bos and len(ids) > 1 and ids[0] == self.inner.bos_token_id else ids
        distinct, places = np.unique(ids, return_inverse=True)
        if distinct[-1] >= len(self.inner):
            raise EvalkitError(
                f"The file has token {distinct[-1]}, but the tokenizer knows only {len(self.inner)}. "
                "Use the tokenizer that made the file."
            )
        marks = self.special_tokens()
        text = self.decode(ids[~np.isin(ids, list(marks))])
        spelt = ("" if id in marks else self.decode([id]).replace("\ufffd", "?") for id in distinct.tolist())
        sizes = np.array([len(piece.encode()) for piece in spelt])
        edges = np.append(0, np.cumsum(sizes[places]))
        return Encoded(text, ids, edges * len(text.encode()) // max(edges[-1], 1), lossless=True)

    def _encode_texts(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        starts = [range(0, max(len(text) - _OVERLAP, 1), _PIECE) for text in texts]
        cut = [
            text[start : start + _PIECE + _OVERLAP]
            for text, its_starts in zip(texts, starts, strict=True)
            for start in its_starts
        ]
        pieces = iter(self._encode_pieces(cut))
        encoded = []
        for text, its_starts in zip(texts, starts, strict=True):
            whole = _stitch([next(pieces) for _ in its_starts]) or self._encode_pieces([text])[0]
            encoded.append(Encoded(text, whole.ids, self._byte_edges(text, whole), self._restores(text, whole.ids)))
        return encoded

    def encode_prompt(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """Ids, and the character at which each ends. Unlike in `encode`, special tokens count as such."""
        (piece,) = self._encode_pieces([text], marks_are_text=False)
        return piece.ids, np.maximum.accumulate(piece.spans[:, 1])

    def special_tokens(self) -> dict[int, str]:
        added = {id: token.content for id, token in self.inner.added_tokens_decoder.items() if token.special}
        return added | dict(zip(self.inner.all_special_ids, self.inner.all_special_tokens, strict=True))

    def _encode_pieces(self, texts: list[str], marks_are_text: bool = True) -> list[_Piece]:
        calls = np.cumsum([len(text) for text in texts]) // _CHARACTERS_A_CALL
        bounds = [0, *(np.flatnonzero(np.diff(calls)) + 1), len(texts)]
        with_spans = bool(getattr(self.inner, "is_fast", False))
        pieces = []
        for start, stop in pairwise(bounds):
            found = self.inner(
                texts[start:stop],
                add_special_tokens=False,
                split_special_tokens=marks_are_text,
                return_attention_mask=False,
                return_offsets_mapping=with_spans,
                verbose=False,
            )
            for row, ids in enumerate(found["input_ids"]):
                spans = found["offset_mapping"][row] if with_spans else self._guess_spans(ids, texts[start + row])
                pieces.append(_Piece(np.array(ids, np.int32), np.array(spans, np.int64).reshape(-1, 2)))
        return pieces

    def _guess_spans(self, ids: list[int], text: str) -> NDArray[np.int64]:
        """For tokenizers that give no offsets: share the text out by the lengths of the tokens' names."""
        ends = np.cumsum([0, *map(len, self.inner.convert_ids_to_tokens(ids))])
        ends = ends * len(text) // max(ends[-1], 1)
        return np.stack([ends[:-1], ends[1:]], axis=1)

    def _byte_edges(self, text: str, piece: _Piece) -> NDArray[np.int64]:
        data = np.frombuffer(text.encode(), np.uint8)
        # Ends, because some tokenizers leave a token's leading space out of its span.
        edges = np.maximum.accumulate(np.append(0, piece.spans[:, 1]))
        if len(data) != len(text):
            edges = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))[edges]
        if len(piece.ids) > 1 and piece.spans[1, 0] < piece.spans[0, 1]:
            # The first token, which may go unscored, ends inside a character.
            name = self.inner.convert_ids_to_tokens(int(piece.ids[0]))
            edges[1] = min(edges[1], 1 if re.fullmatch("<0x..>", name) else len(name.lstrip("▁")))
        edges[-1] = len(data)
        return edges

    def _restores(self, text: str, ids: Ids) -> bool:
        def canonical(text: str) -> str:
            # SentencePiece adds or drops a space at the start, and some tokenizers compose accents.
            return unicodedata.normalize("NFC", text).lstrip(" ")

        return canonical(self.decode(ids)) == canonical(text)


def _stitch(pieces: list[_Piece]) -> _Piece | None:
    """Join overlapping pieces where they agree on the tokens; None if two of them do not."""
    if len(pieces) == 1:
        return pieces[0]
    rows = [np.column_stack([piece.ids, piece.spans + index * _PIECE]) for index, piece in enumerate(pieces)]
    for index in range(1, len(rows)):
        middle = index * _PIECE + np.array([_OVERLAP // 4, 3 * _OVERLAP // 4])
        left, right = (slice(*np.searchsorted(side[:, 2], middle)) for side in rows[index - 1 : index + 1])
        if left.start == left.stop or not np.array_equal(rows[index - 1][left], rows[index][right]):
            return None
        rows[index - 1], rows[index] = rows[index - 1][: left.start], rows[index][right.start :]
    joined = np.concatenate(rows)
    return _Piece(joined[:, 0].astype(np.int32), joined[:, 1:])
