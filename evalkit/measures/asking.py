"""Turns a task's samples into requests, and the replies into graded trials."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evalkit.backends.interface import Capability
from evalkit.backends.requests import GenerateRequest, Reply, Thinking
from evalkit.corpus.documents import Ids
from evalkit.errors import EvalkitError
from evalkit.records.schema import Trial
from evalkit.task.interface import Sample, Task
from evalkit.task.prompts import Framer
from evalkit.task.replies import Replies

_CLOSING_TOKENS = 96  # Room between a thought and the answer, for the marks that end it and the opening words.
_SHORTEST_SHARE = 0.8  # Of its cell's length. A shorter prompt's result would claim a length that was never read.


@dataclass(frozen=True)
class Question:
    sample: Sample
    ids: Ids
    answer_ids: list[Ids]  # The right answer, under each of its aliases.
    context: int | None  # The tokens before the question itself, if the sample shows where that starts.


def reply_tokens(max_new_tokens: int, think: int | None) -> int:
    """The most that can follow a prompt."""
    return max_new_tokens + (think + _CLOSING_TOKENS if think else 0)


def needs_of(tasks: list[Task], think: int | None) -> list[Capability]:
    is_forced = any(task.is_teacher_forced for task in tasks)
    return [Capability.GENERATE, *[Capability.THINK] * bool(think), *[Capability.PREDICT] * is_forced]


def require_length(tokens: int, ctx: int) -> None:
    if not _SHORTEST_SHARE * ctx <= tokens <= ctx:
        raise EvalkitError(
            f"The task made a prompt of {tokens} tokens for a length of {ctx}. It must have from "
            f"{_SHORTEST_SHARE:.0%} to 100% of that: count with `cell.tokens(sample)`."
        )


class Asker:
    def __init__(self, task: Task, framer: Framer, max_new_tokens: int, think: int | None, name: str) -> None:
        self._task, self.framer, self.replies, self._name = task, framer, Replies(framer), name
        self._most, self._think = max_new_tokens, think if framer.thought_marks else None

    def question(self, sample: Sample, is_control: bool = False) -> Question:
        if not (sample.references and all(sample.references)):
            raise EvalkitError("A sample needs a reference, and none may be empty: their loss is measured.")
        prompt, marks = self.framer.frame(sample.prompt, sample.opening), self.framer.thought_marks
        context = self.framer.tokens_before(prompt, sample.opening, sample.question_length())
        if is_control:  # Nothing is evicted from a control.
            context = 0
        elif not sample.context and 4 * (context or 0) < len(prompt.ids):
            # The last line was taken for the question, but it is over 3/4 of the prompt. So the boundary is unknown.
            context = None
        before = marks.end + marks.then + sample.opening.lstrip() if marks else prompt.text
        aliases = [(text,) for text in sample.references] if sample.are_aliases else [sample.references]
        answers = [self.framer.answer_ids(before, alias, sample.evidence) for alias in aliases]
        # The prompts' texts would take more memory than their ids, and built-in grading never reads them.
        kept = sample if self._task.is_users else replace(sample, prompt="", context="", control=None)
        return Question(kept, prompt.ids, answers, context)

    def requests(self, question: Question) -> list[GenerateRequest]:
        """The first gets the reply. The others only score another alias of the answer."""
        thinking, is_forced = None, question.sample.is_teacher_forced
        if self._think:
            opening, room = question.sample.opening.lstrip(), reply_tokens(0, self._think)
            closed = partial(self.replies.closed_thought, opening, room)
            thinking = Thinking(self._think, self.replies.thought_is_over, closed)
        answers = (answer if is_forced else answer[: self._most] for answer in question.answer_ids)
        first, *others = {answer.tobytes(): answer for answer in answers}.values()
        rule = partial(self.is_settled, question), 0 if is_forced else self._most, thinking, self._name, is_forced
        request = GenerateRequest(question.ids, len(question.ids) - 1, first, *rule, context=question.context)
        return [request, *(replace(request, targets=alias, max_new_tokens=0) for alias in others)]

    def is_settled(self, question: Question, ids: list[int]) -> bool:
        text, has_ended = self.replies.read(ids)
        with self._task.explaining_failures():
            return has_ended or self._task.is_settled(question.sample, text)

    def trial(self, question: Question, replies: list[Reply]) -> Trial:
        sample, ids, thought = question.sample, replies[0].ids.tolist(), replies[0].thought.tolist()
        if sample.is_teacher_forced:
            if len(likeliest := replies[0].likeliest) != len(question.answer_ids[0]):
                raise EvalkitError(f"The back end cannot {Capability.PREDICT.value}.")
            text, score = self.framer.tokenizer.decode(likeliest), float(np.mean(likeliest == question.answer_ids[0]))
            is_right, is_settled = score == 1, True
        else:
            text, is_settled = self.replies.read(ids)[0], self.is_settled(question, ids)
            with self._task.explaining_failures():
                score, is_right = float(self._task.grade(sample, text)), self._task.is_right(sample, text)
        if not 0 <= score <= 1:
            raise EvalkitError(f"{self._name} gave a reply the grade {score}. Grades go from 0 to 1.")
        loss = min(float(reply.losses.sum(dtype=float)) for reply in replies)
        return Trial(
            expected=list(sample.references),
            answer=text,
            # A reply that ran out of room is right if what it has said is, and otherwise cut off rather than wrong.
            outcome="right" if is_right else "wrong" if is_settled else "cut off",
            answer_loss=round(loss, 5) if len(replies[0].losses) else None,
            score=score,
            thought=self.replies.thought_text(thought) if thought else None,
            thought_was_cut=bool(thought) and not self.replies.thought_is_over(thought),
        )
