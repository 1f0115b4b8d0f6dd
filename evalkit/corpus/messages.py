"""Converts a row's chat from the many forms that data sets use to OpenAI's, which chat templates take."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from evalkit.corpus.documents import Chat, Message

Row = dict[str, Any]
Tidy = Callable[[str], str]
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TEXT_KEYS = ("content", "value", "text", "parts", "refusal")
_LABEL_KEYS = ("name", "id", "tool_call_id")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)


class RowError(Exception):
    """What is wrong with a row, worded to follow "row 3" in an error message."""


def parsed(value: Any) -> Any:
    """A CSV file can hold a list only as text in a cell: JSON, or Python's notation, which pandas writes."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval) if _OPENS_MESSAGES.match(value) else (json.loads,):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def holds_messages(value: Any) -> bool:
    """True even for a cell that starts like messages but does not parse, so that it is refused, not scored as text."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_OPENS_MESSAGES.match(value)))


def cell(row: Row, column: str) -> Any:
    if column not in row:
        raise RowError(f"has no {column!r}")
    return row[column]


def text_of(column: str, tidy: Tidy, row: Row) -> str:
    if not isinstance(value := cell(row, column), str | None):
        raise RowError(f"has {type(value).__name__} data in {column!r}, not text")
    return tidy(value or "")


def chat_of(column: str, tidy: Tidy, row: Row) -> Chat:
    """The chat in `column`, joined with a prompt or a final reply that the row keeps in another column."""
    messages = _messages(row, column, tidy)
    if messages and messages[0]["role"] == "assistant" and row.get("prompt"):
        return pair_of("prompt", column, tidy, row)
    reply = next((name for name in ("completion", "response") if row.get(name)), None)
    if messages and messages[-1]["role"] != "assistant" and reply:
        return pair_of(column, reply, tidy, row)
    return _with_system_and_tools(messages, row, tidy)


def pair_of(prompt: str, completion: str, tidy: Tidy, row: Row) -> Chat:
    """A chat from a prompt column and a completion column, each text or messages. Only the completion is scored."""
    asked, answered = (
        _messages(row, column, tidy)
        if holds_messages(cell(row, column))
        else [_message({"role": role, "content": text_of(column, str, row)}, tidy)]
        for column, role in ((prompt, "user"), (completion, "assistant"))
    )
    if not holds_messages(row[prompt]):  # Alpaca and Dolly keep the instruction's input in a third column.
        inputs = [name for name in ("input", "context") if name not in (prompt, completion) and row.get(name)]
        asked[0]["content"] = "\n\n".join([asked[0]["content"], *(text_of(name, tidy, row) for name in inputs)])
        asked = _history(row, tidy) + asked
    if asked and asked[-1]["role"] == "user" and asked[-1] in answered:  # Preference sets repeat the prompt.
        asked, answered = answered[:-1], answered[-1:]
    unscored = [message | {"weight": 0} if message["role"] == "assistant" else message for message in asked]
    is_text = not holds_messages(row[prompt]) and not holds_messages(row[completion])
    return replace(_with_system_and_tools(unscored + answered, row, tidy), is_text_pair=is_text)


def _history(row: Row, tidy: Tidy) -> list[Message]:
    """Earlier questions and answers, which some sets in Alpaca's form keep as pairs."""
    pairs = parsed(row.get("history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("has a 'history' that is no list of questions with their answers")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_message({"role": role, "content": content}, tidy) for role, content in turns]


def _with_system_and_tools(messages: list[Message], row: Row, tidy: Tidy) -> Chat:
    if row.get("image") or parsed(row.get("images")):
        raise RowError("has a picture, and only text can be scored")
    system = row.get("system") or row.get("system_prompt")
    if messages and messages[0]["role"] != "system" and isinstance(system, str) and system:
        messages = [{"role": "system", "content": tidy(system)}, *messages]
    functions = ({"type": "function", "function": function} for function in _objects(row.get("functions")))
    tools = _objects(row.get("tools")) or list(functions)
    return Chat(messages, tools or None)


def _objects(value: Any) -> list[dict[str, Any]]:
    value = parsed(value)
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _messages(row: Row, column: str, tidy: Tidy) -> list[Message]:
    given = parsed(cell(row, column)) or []
    if given != _objects(given):
        raise RowError(f"has no list of messages in {column!r}")
    return [
        _message({str(name).casefold(): value for name, value in message.items() if value is not None}, tidy)
        for message in given
    ]


def _message(given: dict[str, Any], tidy: Tidy) -> Message:
    role = str(given.pop("role", None) or given.pop("from", "")).strip().casefold()
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:  # A template would drop the turn, or it would go unscored.
        raise RowError(f"has a message whose role is {role[:40]!r}, and not user, assistant, system or tool")
    texts = [given.pop(key) for key in _TEXT_KEYS if key in given]
    others = [key for key, value in given.items() if isinstance(value, str) and key not in _LABEL_KEYS + REASONING_KEYS]
    if calls := _pop_tool_calls(given):
        given["tool_calls"] = calls
    elif others and not texts:
        raise RowError(f"has a message without 'content'. If its text is in {others[0][:40]!r}, rename that")
    content = tidy(_joined(next(filter(None, texts), "")))
    if role == "assistant" and not (content.strip() or calls or any(map(given.get, REASONING_KEYS))):
        given["weight"] = 0  # Like a blank document, it has nothing to score.
    return {"role": role, "content": content, **given}


def _joined(content: Any) -> str:
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise RowError("has a message with more than text in it, such as a picture")
        return "".join(parts)
    if not isinstance(content, str):
        raise RowError(f"has a message with {type(content).__name__} data for its text")
    return content


def _pop_tool_calls(given: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove and return a message's tool calls. OpenAI keeps their arguments as JSON text; templates want objects."""
    calls, single = given.pop("tool_calls", None), given.pop("function_call", None)
    calls = parsed(calls) or ([{"function": single}] if single else [])
    if calls != _objects(calls) or not all(isinstance(call.get("function", {}), dict) for call in calls):
        raise RowError("has a call to a tool that is no object")
    calls = [call if "function" in call else {"function": call} for call in calls]
    return [{"type": "function"} | call | {"function": _with_parsed_arguments(call["function"])} for call in calls]


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    with suppress(TypeError, ValueError, RecursionError):  # They are an object already, or text that a model got wrong.
        return function | {"arguments": json.loads(function.get("arguments", "{}"))}
    return function
