"""A tokenizer's chat template: the text round a message, and where an answer or a thought begins."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from evalkit.corpus.documents import Message
from evalkit.errors import EvalkitError, first_line

_QUESTION, _ANSWER = "EVALKITQUESTION", "EVALKITANSWER"
# Some templates print today's date, which would make a result differ from day to day. transformers passes them only
# data, so a macro of the same name takes the place of its function.
_DATE = datetime(2025, 1, 1)
_REPLACEMENTS = "".join(f"|replace('%{code}', '{_DATE:%{code}}')" for code in "aAbBdHIjmMpSyYzZ")
_FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form|replace('%-d', '1')|replace('%e', ' 1')|replace('%F', '%Y-%m-%d')"
    + _REPLACEMENTS
    + " }}{% endmacro %}{{ '' }}"
)


class ThoughtMarks(NamedTuple):
    sign: str  # A template or vocabulary that has this thinks in this way.
    opening: str
    end: str  # What the model writes when its thought is over.
    then: str  # What stands between that and the answer.


THOUGHT_MARKS = (
    ThoughtMarks("<think>", "<think>", "</think>", "\n\n"),
    ThoughtMarks(
        "<|channel|>", "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"
    ),
    ThoughtMarks("<channel|>", "<|channel>thought", "<channel|>", ""),
    ThoughtMarks("[/THINK]", "[THINK]", "[/THINK]", ""),
    ThoughtMarks("</seed:think>", "<seed:think>", "</seed:think>", ""),
)


class Frame(NamedTuple):
    """The text before and after a user's message."""

    before: str
    after: str


class ChatTemplate:
    def __init__(self, tokenizer: Any, remedy: str) -> None:
        """`remedy` is what a user can do if there is no template, or it fails."""
        if not tokenizer.chat_template:
            raise EvalkitError(f"The tokenizer has no chat template. {remedy}")
        self._tokenizer, self._remedy = tokenizer, remedy

    def render(self, messages: Sequence[Message], prompt: bool = False, thinks: bool = False, **more: Any) -> str:
        """`prompt` adds the opening of the assistant's turn."""
        return self._apply([*map(self._in_parts, messages)] if self._needs_parts else messages, prompt, thinks, more)

    def for_answer(self) -> Frame:
        """It ends where the answer's first word goes: in the answer's channel, and after an empty thought.

        The generation prompt may stop short of that place, which a finished turn shows.
        """
        before, after = self.for_generation()
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        finished = self.render(turns).partition(_QUESTION)[2]
        lead, marks = finished.partition(_ANSWER)[0], self._marks
        is_open = marks is not None and _leaves_open(after, marks)
        adds_thought = marks is not None and marks.opening in lead.removeprefix(after)
        if _ANSWER in finished and lead.startswith(after) and not adds_thought:
            after = lead
        if marks and is_open and _leaves_open(after, marks):
            after += ("\n" if after.endswith("\n") else "") + marks.end + marks.then
        return Frame(before, after)

    def for_thought(self) -> tuple[Frame, ThoughtMarks]:
        """It ends inside an open thought."""
        if (marks := self._marks) is None:
            raise EvalkitError(
                "Neither the chat template nor the vocabulary has marks for thinking. Leave out --think."
            )
        before, after = self.for_generation(thinks=True)
        opening = marks.opening + ("\n" if marks.opening.endswith(("<think>", "thought")) else "")
        return Frame(before, after if _leaves_open(after, marks) else after + opening), marks

    def for_generation(self, thinks: bool = False, earlier: Sequence[Message] = ()) -> Frame:
        """As the template itself prompts the model, after any `earlier` messages."""
        text = self.render([*earlier, {"role": "user", "content": _QUESTION}], prompt=True, thinks=thinks)
        if text.count(_QUESTION) != 1:
            raise EvalkitError(f"The chat template does not hold the user's message once. {self._remedy}")
        return Frame(*text.split(_QUESTION))

    @cached_property
    def _source(self) -> str:
        return self._tokenizer.get_chat_template()

    @cached_property
    def _marks(self) -> ThoughtMarks | None:
        known = "".join([self._source, *self._tokenizer.get_added_vocab()])
        return next((marks for marks in THOUGHT_MARKS if marks.sign in known), None)

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some models that also see pictures skip any content that is a plain string."""
        return _QUESTION not in self._apply([{"role": "user", "content": _QUESTION}], True, False, {})

    @staticmethod
    def _in_parts(message: Message) -> Message:
        content = message.get("content")
        return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message

    def _apply(self, messages: Sequence[Message], prompt: bool, thinks: bool, more: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=_FIXED_DATE + self._source if "strftime_now" in self._source else self._source,
                tokenize=False,
                add_generation_prompt=prompt,
                **{"enable_thinking": thinks, "thinking": thinks} | more,  # DeepSeek's switch has the second name.
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise EvalkitError(f"The chat template failed: {first_line(error)}. {self._remedy}") from error


def _leaves_open(text: str, marks: ThoughtMarks) -> bool:
    return text.rfind(marks.opening) > text.rfind(marks.end)
