"""A chat as the tokens that the model reads, and which of them are the assistant's."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.corpus.documents import Chat, Ids, Message
from evalkit.corpus.messages import REASONING_KEYS
from evalkit.errors import EvalkitError
from evalkit.models.chat import ChatTemplate

_PLACEHOLDER = "EVALKITTURN"


class Rendered(NamedTuple):
    text: str
    scored: list[tuple[int, int]]  # The start and stop of each scored span, in characters.


class ChatRenderer:
    """Renders a chat and finds its scored spans. Without a `template`, a prompt and completion are simply joined."""

    def __init__(self, template: ChatTemplate | None, special_tokens: list[str], everything: bool) -> None:
        self._template, self._everything = template, everything
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s?(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def render(self, chat: Chat) -> Rendered:
        if self._template is None:
            if not chat.is_text_pair or len(chat.messages) > 2:
                raise EvalkitError(
                    "Chats need a chat template, and this tokenizer has none, or --chat no is given. "
                    "Name a tokenizer that has one with --tokenizer, or give --field a column of plain text."
                )
            prompt, completion = (message["content"] for message in chat.messages)
            text, turns = prompt + completion, iter([(len(prompt), len(prompt + completion))])
        else:
            try:
                text = self._render(chat, chat.messages)
            except EvalkitError:  # DeepSeek's templates take a call's arguments only as JSON text.
                chat = replace(chat, messages=list(map(_with_arguments_as_text, chat.messages)))
                text = self._render(chat, chat.messages)
            turns = self._assistant_turns(chat, text)
        return Rendered(text, [(0, len(text))] if self._everything else list(turns))

    def _render(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        assert self._template is not None
        return self._template.render(messages, prompt, _has_reasoning(chat), tools=chat.tools)

    def _assistant_turns(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """What the assistant wrote in each turn, with the token that ends the turn."""
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                calls = message.get("tool_calls", ())
                by_prefix = self._span_by_prefix(chat, number, text) if calls else None
                start, stop = by_prefix or self._span_by_placeholder(chat, number, text)
                if calls and str(calls[0]["function"].get("name", "")) not in text[start:stop]:
                    raise EvalkitError(
                        f"The chat template leaves out calls to tools, as in message {number + 1} of a chat. Give such "
                        'turns "weight": 0, or name a tokenizer whose template has tools with --tokenizer.'
                    )
                yield start, stop

    def _span_by_placeholder(self, chat: Chat, number: int, text: str) -> tuple[int, int]:
        """Find a turn as what changes when a placeholder replaces it, since templates trim, drop and move text."""
        messages = list(chat.messages)
        messages[number] = {"role": "assistant", "content": _PLACEHOLDER}
        before, found, after = self._render(chat, messages).partition(_PLACEHOLDER)
        if not found:
            raise EvalkitError(f"The chat template leaves out message {number + 1} of a chat, an assistant's turn.")
        start = _common_prefix_length(before, text)
        same_after = _common_prefix_length(after[::-1], text[start:][::-1])
        end = self._end_of_turn.match(text, len(text) - same_after) if same_after == len(after) else None
        return start, end.end() if end else len(text) - same_after

    def _span_by_prefix(self, chat: Chat, number: int, text: str) -> tuple[int, int] | None:
        """Find a turn by rendering the chat up to it. None if later turns change how this one is rendered.

        It is for tool calls, which a placeholder cannot replace: how the tool's answer is rendered depends on the call.
        """
        so_far = self._render(chat, chat.messages[: number + 1]).rstrip()
        if not number or not text.startswith(so_far):
            return None
        return _common_prefix_length(self._render(chat, chat.messages[:number], prompt=True), text), len(so_far)


def _has_reasoning(chat: Chat) -> bool:
    """Whether to render with thinking on. With it off, some templates drop a thought or tell the model to have none."""
    turns = (message for message in chat.messages if message["role"] == "assistant")
    return any(any(map(turn.get, REASONING_KEYS)) or "</think>" in turn["content"] for turn in turns)


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments")
        return function | {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _common_prefix_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next((at for at, (left, right) in enumerate(zip(first, second, strict=False)) if left != right), len(second))


def scored_part(
    rendered: Rendered, ids: Ids, ends: NDArray[np.int32], is_special: NDArray[np.bool_]
) -> tuple[bytes, NDArray[np.int32], NDArray[np.bool_]]:
    """The scored text, each token's edges in its bytes, and which tokens are scored. `ends` are in characters.

    The text has only what the scored tokens cover, and nothing of special tokens. So bits per byte compare between
    templates that keep the turns' text as it is.
    """
    edges, sizes, is_scored = np.concatenate([[0], ends]), np.zeros(len(ids), np.int32), np.zeros(len(ids), bool)
    parts: list[bytes] = []
    for start, stop in rendered.scored:
        # A token counts if any of it lies inside. One that holds part of a character ends with that character.
        first, last = int(ends.searchsorted(start, "right")), int(ends.searchsorted(stop, "left"))
        last = int(ends.searchsorted(stop, "right")) - 1 if last < len(ends) and ends[last] == stop else last
        tokens = range(first, min(last + 1, len(ids))) if start < stop else range(0)
        if parts and tokens and not is_scored[first - 1]:  # A newline keeps two turns' words apart, and is not counted.
            parts.append(b"\n")
            sizes[first - 1] += 1
        is_scored[tokens.start : tokens.stop] = True
        bounds = edges[tokens.start : tokens.stop + 1].clip(start, stop).tolist()
        for token, (begin, end) in zip(tokens, pairwise(bounds), strict=False):
            if not is_special[token]:
                parts.append(rendered.text[begin:end].encode())
                sizes[token] += len(parts[-1])
    return b"".join(parts), np.append(0, np.cumsum(sizes)).astype(np.int32), is_scored
