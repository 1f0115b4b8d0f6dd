"""A server's own tokenizer and chat template, for a model whose files are not at hand."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from evalkit.backends.server.connection import RefusedError
from evalkit.backends.server.programs import Program, Tokens
from evalkit.corpus.documents import Message
from evalkit.errors import EvalkitError
from evalkit.models.chat import THOUGHT_MARKS
from evalkit.models.tokens import Encoded, Tokenizer

_MARK = re.compile(r"<\S+>|\[/?[A-Z_]{3,}\]")
_COMMON_MARKS = "<s>", "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>"
_END = 2**20  # No server names every token that ends a reply, so this id, past any vocabulary, stands for them all.
_LONGEST_BROKEN_TOKEN = 32  # In characters.


class ServerTokenizer(Tokenizer):
    def __init__(self, program: Program) -> None:
        super().__init__(_Remote(program))

    def _from_ids(self, *_: Any) -> Encoded:
        raise EvalkitError("A server does not tell which bytes ready token ids stand for. Give --tokenizer.")


class _Remote:
    """The part of a transformers tokenizer that `Tokenizer` and `ChatTemplate` use."""

    is_fast, eos_token_id = True, _END
    all_special_ids = all_special_tokens = ()

    def __init__(self, program: Program) -> None:
        self._program = program
        plain, whole = (program.tokenise("a", adds_bos) for adds_bos in (False, True))
        self.bos_token_id = whole[0][0] if whole[0] != plain[0] else None
        self.bos_token = None if self.bos_token_id is None else whole[0][1]

    def __len__(self) -> int:
        return _END + 1

    def __call__(
        self, text: str | list[str], add_special_tokens: bool = True, split_special_tokens: bool = False, **_: Any
    ) -> dict[str, Any]:
        if isinstance(text, str):
            return {"input_ids": [id for id, _ in self._program.tokenise(text, add_special_tokens)]}
        rows = [self._program.tokenise(each, add_special_tokens, split_special_tokens) if each else [] for each in text]
        if split_special_tokens and (marks := {id for row in rows for id, _ in row} & self._special.keys()):
            raise EvalkitError(
                f"The text spells {self._special[min(marks)]}, which the server reads as a mark. Give --tokenizer."
            )
        return {
            "input_ids": [[id for id, _ in row] for row in rows],
            "offset_mapping": list(map(spans_in, text, rows, strict=True)),
        }

    def decode(self, ids: list[int], **_: Any) -> str:
        return self._program.detokenise(known) if (known := [id for id in ids if id != _END]) else ""

    def convert_ids_to_tokens(self, id: int) -> str:
        """It is asked only how many bytes of a character a text's first token has. One is the usual number."""
        return "?"

    @cached_property
    def chat_template(self) -> str | None:
        """A short chat as the template writes it, which shows its marks. None if the model has no template."""
        with suppress(RefusedError):
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
            return self._program.render(turns, True, {})
        return None

    def get_chat_template(self) -> str:
        return self.chat_template or ""

    def apply_chat_template(
        self, messages: Sequence[Message], chat_template: str, tokenize: bool, add_generation_prompt: bool, **more: Any
    ) -> str:
        return self._program.render(messages, add_generation_prompt, more)

    @cached_property
    def _marks(self) -> dict[int, str]:
        """No server lists its special tokens. These are the template's, and well-known ones that are one token."""
        known = [*_COMMON_MARKS, *(mark for marks in THOUGHT_MARKS for mark in marks)]
        tokens = self._program.tokenise(self.get_chat_template() + "\n".join(known), adds_bos=True)
        return {id: text for id, text in tokens if text and _MARK.fullmatch(text)}

    @cached_property
    def _special(self) -> dict[int, str]:
        return {id: text for id, text in self._marks.items() if "think" not in text.lower()}

    def get_added_vocab(self) -> dict[str, int]:
        return {text: id for id, text in self._marks.items()}

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        special = self._special | {_END: "<end of the reply>"}
        return {id: SimpleNamespace(content=text, special=True) for id, text in special.items()}


def spans_in(text: str, tokens: Tokens) -> list[tuple[int, int]]:
    """The characters that each token covers. Tokens that hold parts of characters cover those together."""
    spans: list[tuple[int, int]] = []
    place = broken = 0
    for _, piece in tokens:
        start = -1
        # SentencePiece puts a space before a text, and after a mark, that the text does not have.
        for form in () if piece is None else (piece, piece.removeprefix(" ")):
            limit = place + len(form) + broken * _LONGEST_BROKEN_TOKEN
            if (start := text.find(form, place + bool(broken), limit)) >= 0:
                spans += [*[(place, start)] * broken, (start, start + len(form))]
                place, broken = start + len(form), 0
                break
        broken += start < 0
    return spans + [(place, len(text))] * broken
