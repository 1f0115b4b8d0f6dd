"""Text to token ids, each tied to the bytes that it covers."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.documents import Chat, Document, Ids, MaskedIds, Page
from evalkit.errors import EvalkitError
from evalkit.models import stitching
from evalkit.models.chat import ChatTemplate
from evalkit.models.chat_tokens import ChatRenderer, scored_part
from evalkit.models.stitching import Piece
from evalkit.models.token_bytes import TokenBytes

log = logging.getLogger(__name__)

Offsets = NDArray[np.int32]
_OR_PLAIN_TEXT = "Mend the chat, or give --field a column of plain text."
_BYTES_PER_CALL = 2**16
# A tokenizer call's memory for each byte of text. At worst every byte is a token, with its string, offsets and masks.
_MEMORY_PER_BYTE = 320
_TOKENS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Encoded:
    data: bytes  # The text in UTF-8.
    ids: Ids
    edges: Offsets  # Token i covers the bytes from edges[i] up to edges[i + 1].
    lossless: bool
    untidied: str | None = None  # What the text was before a protocol tidied it.
    is_scored: NDArray[np.bool_] | None = None  # For each token; None if all are.


class Reading(NamedTuple):
    """How documents become tokens."""

    bos: bool = False  # Each window will get a BOS, so one that ready ids or a chat start with is dropped.
    marks_are_text: bool = True  # Plain text that spells a special token is not read as that token.
    template: bool = True  # Chats go through the chat template.
    everything: bool = False  # All tokens of chats and labelled ids are scored, not only the assistant's.


class Tokenizer:
    """A Hugging Face tokenizer that adds no special token, and reads text that spells one as text."""

    def __init__(self, tokenizer: Any, saved_config: dict[str, Any] | None = None) -> None:
        self.inner = tokenizer
        self._saved_config = saved_config or getattr(tokenizer, "init_kwargs", {})
        self._gives_offsets = bool(getattr(tokenizer, "is_fast", False))

    def adds_bos(self) -> bool:
        return self.inner("probe")["input_ids"][:1] == [self.inner.bos_token_id]

    def uses_bos(self) -> bool:
        """Whether the model expects a BOS. `add_bos_token` can be false while one is added, or be lost at loading."""
        if self.inner.bos_token_id is None:
            return False
        return bool(self.adds_bos() or self._saved_config.get("add_bos_token") or self.template_has_bos)

    @cached_property
    def template_has_bos(self) -> bool:
        if not self.inner.chat_template or self.inner.bos_token is None:
            return False
        turns = [{"role": role, "content": "probe"} for role in ("user", "assistant")]
        try:
            rendered = ChatTemplate(self.inner, "So it is not asked about a BOS; see --bos.").render(turns)
        except EvalkitError as error:
            log.warning("%s", error)
            return False
        # ChatML tokenizers may call `<|im_start|>` their BOS. It opens every turn, and says nothing about plain text.
        before_reply = rendered[: rendered.rfind("probe")]
        return rendered.startswith(self.inner.bos_token) and before_reply.count(self.inner.bos_token) == 1

    def bos_id(self, or_eos: bool = False) -> int:
        if self.inner.bos_token_id is not None:
            return self.inner.bos_token_id
        if or_eos and self.inner.eos_token_id is not None:
            return self.inner.eos_token_id
        raise EvalkitError("The tokenizer has no beginning-of-sequence token. Use --bos no.")

    def decode(self, ids: Any) -> str:
        return self.inner.decode(np.asarray(ids).tolist(), clean_up_tokenization_spaces=False)

    def encode(self, documents: Sequence[Document], reading: Reading = Reading()) -> list[Encoded]:  # noqa: B008
        texts = [document for document in documents if isinstance(document, str)]
        parts = self._in_parts(texts, reading.marks_are_text, checked=True)
        chats = self._from_chats([document for document in documents if isinstance(document, Chat)], reading)

        def encoded(document: Document) -> Encoded:
            if isinstance(document, str):
                return self._from_text(document, next(parts))
            return next(chats) if isinstance(document, Chat) else self._from_ids(document, reading)

        return [encoded(document) for document in documents]

    def encode_prompt(self, text: str) -> tuple[Ids, Offsets]:
        """Ids, and the character at which each ends. Text that spells a special token is that token."""
        rows = np.concatenate([part.rows[:, ::2] for part in next(self._in_parts([text], marks_are_text=False))])
        return rows[:, 0].copy(), np.maximum.accumulate(rows[:, 1])

    def count(self, documents: Sequence[Document], reading: Reading = Reading()) -> list[int]:  # noqa: B008
        """The lengths that `encode` gives, without the memory that a long text takes there."""
        texts = [document for document in documents if isinstance(document, str)]
        parts = self._in_parts(texts, reading.marks_are_text)

        def length(document: Document) -> int:
            if isinstance(document, str):
                return sum(len(part.rows) for part in next(parts))
            if isinstance(document, np.ndarray):
                return len(self._without_bos(document, reading.bos))
            return len(self.encode([document], reading)[0].ids)

        return [length(document) for document in documents]

    def working_bytes(self, total: int, longest: int) -> int:
        """The peak memory of a tokenizer call, for documents of `total` bytes of which the longest has `longest`."""
        return _MEMORY_PER_BYTE * min(total, max(_BYTES_PER_CALL, 0 if self._gives_offsets else longest))

    def special_tokens(self) -> dict[int, str]:
        added = {id: token.content for id, token in self.inner.added_tokens_decoder.items() if token.special}
        return added | dict(zip(self.inner.all_special_ids, self.inner.all_special_tokens, strict=True))

    @cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self.inner, self.special_tokens())

    def _without_bos(self, ids: Ids, bos: bool) -> Ids:
        return ids[1:] if bos and len(ids) > 1 and ids[0] == self.inner.bos_token_id else ids

    def _from_chats(self, chats: list[Chat], reading: Reading) -> Iterator[Encoded]:
        template = ChatTemplate(self.inner, _OR_PLAIN_TEXT) if reading.template and self.inner.chat_template else None
        special = self.special_tokens()
        # An added token that ends a turn is not always flagged as special.
        renderer = ChatRenderer(template, [*special.values(), *self._end_of_turn_tokens], reading.everything)
        # `--bos no` also drops the BOS that a template writes, unless that token opens every turn, as in ChatML.
        drops_bos = reading.bos or (template is not None and self.template_has_bos)
        is_special = np.isin(np.arange(len(self.inner)), list(special))
        rendered = [renderer.render(chat) for chat in chats]
        tokenised = self._in_parts([chat.text for chat in rendered], marks_are_text=template is None, checked=True)
        for chat, parts in zip(rendered, map(list, tokenised), strict=True):
            rows = np.concatenate([part.rows for part in parts])
            ids, ends = rows[:, 0].copy(), np.maximum.accumulate(rows[:, 2])
            data, edges, is_scored = scored_part(chat, ids, ends, is_special[ids])
            skipped = len(ids) - len(self._without_bos(ids, drops_bos))
            lossless = all(part.lossless for part in parts)
            yield Encoded(data, ids[skipped:], edges[skipped:], lossless, is_scored=is_scored[skipped:])

    @cached_property
    def _end_of_turn_tokens(self) -> list[str]:
        pattern = re.compile(r"<.*(end|eo[tm]).*>", re.IGNORECASE)
        return list(filter(pattern.fullmatch, self.inner.get_added_vocab()))

    def _from_ids(self, document: Ids | MaskedIds, reading: Reading) -> Encoded:
        ids = self._without_bos(document.ids if isinstance(document, MaskedIds) else document, reading.bos)
        if ids.max() >= len(self.inner):
            raise EvalkitError(
                f"The file has token {ids.max()}, but the tokenizer knows only {len(self.inner)}. "
                "Use the tokenizer that made the file."
            )
        data, edges = self._token_bytes.text_of(ids)
        if isinstance(document, MaskedIds) and not reading.everything:
            return Encoded(data, ids, edges, lossless=True, is_scored=document.is_scored[-len(ids) :])
        return Encoded(data, ids, edges, lossless=True)

    def _from_text(self, text: str, parts: Iterator[Piece]) -> Encoded:
        id_parts: list[Ids] = []
        end_parts, lossless, splits_character = [np.zeros(1, np.int32)], True, False
        for rows, part_is_lossless in parts:
            if not id_parts and len(rows) > 1:
                splits_character = rows[1, 1] < rows[0, 2]
            id_parts.append(rows[:, 0].copy())
            # Edges come from the tokens' ends, because some tokenizers leave a leading space out of a token's span.
            end_parts.append(rows[:, 2].copy())
            lossless &= part_is_lossless
        ids, edges, data = np.concatenate(id_parts), np.concatenate(end_parts), text.encode()
        np.maximum.accumulate(edges, out=edges)
        if len(data) != len(text):
            _characters_to_bytes(text, edges)
        if splits_character:  # The first token, which may go unscored, ends inside a character.
            name = self.inner.convert_ids_to_tokens(int(ids[0]))
            edges[1] = min(int(edges[1]), 1 if re.fullmatch("<0x..>", name) else len(name.lstrip("▁")))
        edges[-1] = len(data)
        return Encoded(data, ids, edges, lossless, text.raw if isinstance(text, Page) else None)

    def _in_parts(self, texts: list[str], marks_are_text: bool, checked: bool = False) -> Iterator[Iterator[Piece]]:
        """For each text, its tokens in parts. The iterators share one stream, so exhaust each before the next."""
        tokenise = partial(self._tokenise, marks_are_text=marks_are_text, checked=checked)
        if not self._gives_offsets:  # Stitching needs offsets, so each text goes in whole.
            return (iter([whole]) for whole in tokenise(texts))
        pieces = tokenise(piece for text in texts for piece in stitching.cut(text))
        return (stitching.stitch(text, pieces, tokenise) for text in texts)

    def _tokenise(self, texts: Iterable[str], marks_are_text: bool, checked: bool) -> Iterator[Piece]:
        """`checked` asks whether the tokens decode to the text, which takes as long again."""
        for batch in _batches(texts):
            encoding = self.inner(
                batch,
                add_special_tokens=False,
                split_special_tokens=marks_are_text,
                return_attention_mask=False,
                return_offsets_mapping=self._gives_offsets,
                verbose=False,
            )
            pieces = []
            for row, (text, ids) in enumerate(zip(batch, encoding["input_ids"], strict=True)):
                rows = np.empty((len(ids), 3), np.int32)
                if ids:
                    spans = encoding["offset_mapping"][row] if self._gives_offsets else self._guess_spans(ids, text)
                    rows[:, 0], rows[:, 1:] = ids, spans
                pieces.append(Piece(rows, not checked or _canonical(self.decode(ids)) == _canonical(text)))
            del encoding
            yield from pieces

    def _guess_spans(self, ids: list[int], text: str) -> NDArray[np.int64]:
        """For tokenizers that give no offsets: share the text out by the lengths of the tokens' names."""
        ends = np.cumsum([0, *map(len, self.inner.convert_ids_to_tokens(ids))])
        ends = ends * len(text) // max(ends[-1], 1)
        return np.stack([ends[:-1], ends[1:]], axis=1)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group texts into batches of limited size. A fast tokenizer works on a batch's texts in parallel."""
    batch: list[str] = []
    filled = 0
    for text in texts:
        size = len(text.encode())
        if batch and filled + size > _BYTES_PER_CALL:
            yield batch
            batch, filled = [], 0
        batch.append(text)
        filled += size
    if batch:
        yield batch


def _canonical(text: str) -> str:
    """The text without changes that lose nothing: SentencePiece's leading space, and composed accents."""
    return unicodedata.normalize("NFC", text).lstrip(" ")


def _characters_to_bytes(text: str, offsets: Offsets) -> None:
    """Convert rising character offsets to UTF-8 byte offsets in place, a stretch at a time to save memory."""
    characters = size = 0
    for start in range(0, len(offsets), _TOKENS_AT_ONCE):
        part = offsets[start : start + _TOKENS_AT_ONCE]
        last = int(part[-1])
        data = np.frombuffer(text[characters:last].encode(), np.uint8)
        character_starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
        part[:] = size + character_starts[part - characters]
        characters, size = last, size + len(data)
