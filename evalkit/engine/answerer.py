"""Prompts to greedy answers, and the loss of the right one. What prompts share is computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from evalkit.corpus.documents import Ids
from evalkit.engine.engine import Engine
from evalkit.engine.jobs import Batch, Job, Values
from evalkit.engine.reader import Reader
from evalkit.engine.scorer import require_known_tokens


class Thought(NamedTuple):
    """The model first writes freely, until `is_over` or for `most_tokens`."""

    most_tokens: int
    is_over: Callable[[list[int]], bool]
    closed: Callable[[list[int]], list[int]]  # What it wrote, ended properly and with the answer's opening words.


@dataclass(frozen=True, eq=False)
class Question(Job):
    """`tokens` is the prompt and `targets` the right answer."""

    is_settled: Callable[[list[int]], bool]
    max_new_tokens: int
    thought: Thought | None = None

    @property
    def tokens_done(self) -> int:
        return len(self.tokens)

    def parts(self, result: Values) -> tuple[Values, list[int], list[int]]:
        """The right answer's losses, the thought's ids and the reply's."""
        length, *ids = result[len(self.targets) :].astype(int).tolist()
        return result[: len(self.targets)], ids[:length], ids[length:]


class Answerer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._length_class = 0

    def batches(self, jobs: Sequence[Question]) -> list[Batch]:
        """In this order each prompt has the most in common with the one before it, and no prefix comes up twice."""
        order = sorted(range(len(jobs)), key=lambda i: (self._class_of(jobs[i]), jobs[i].tokens.tobytes()))
        batches, before = [], np.empty(0, np.int32)
        for index in order:
            tokens = jobs[index].tokens
            differs = np.flatnonzero(tokens[: len(before)] != before[: len(tokens)])
            shared = differs[0] if len(differs) else min(len(before), len(tokens))
            batches.append(Batch([index], float(len(tokens) - shared + 256)))
            before = tokens
        return batches

    def run(self, jobs: Sequence[Question]) -> list[Values]:
        # It is kept with the engine, which drops it on a step down. If this fails midway, it is not put back.
        engine = self.engine
        reader, engine.reader = engine.reader, None
        reader = reader or Reader(engine.body, engine.body.shortcuts.memory, engine.request.cached_tokens)
        results = [self._answer(reader, job) for job in jobs]
        engine.reader = reader
        return results

    def _class_of(self, job: Question) -> int:
        return self.engine.body.length_class(len(job.tokens))

    def _answer(self, reader: Reader, job: Question) -> Values:
        head, prompt, body = self.engine.head, job.tokens, reader.body
        require_known_tokens(job, head.vocabulary)
        if self._class_of(job) != self._length_class or body.shortcuts.foreign_code:
            reader.forget()
        self._length_class = self._class_of(job)
        thought: list[int] = []
        if job.thought:
            while len(thought) < job.thought.most_tokens and not job.thought.is_over(thought):
                thought.append(self._next_token(reader, prompt, thought))
            prompt = np.concatenate([prompt, np.array(job.thought.closed(thought), np.int32)])
        with_answer = np.concatenate([prompt, job.targets])
        # The right answer is read along with the prompt: while the model agrees with it, that decodes it too.
        # Each token must be predicted as from an input that ends before it. Where RoPE changes with the length,
        # that takes one pass for each class of lengths.
        runs = [list(run) for _, run in groupby(range(len(prompt), len(with_answer) + 1), body.length_class)]
        runs = [run for run in runs if run[0] < len(with_answer)]
        hidden = torch.cat([reader.read(with_answer[: run[-1]], run[0] - 1) for run in runs])
        targets = torch.from_numpy(job.targets.astype(np.int64)).to(hidden.device)
        losses, known = head.losses(hidden[: len(targets)], targets), head.logits(hidden).argmax(-1).tolist()
        answer: list[int] = []
        while len(answer) < job.max_new_tokens and not (answer and job.is_settled(answer)):
            if len(answer) < len(known) and answer == job.targets[: len(answer)].tolist():
                answer.append(known[len(answer)])
            else:
                answer.append(self._next_token(reader, prompt, answer))
        return np.concatenate([losses, np.array([len(thought), *thought, *answer], np.float32)])

    def _next_token(self, reader: Reader, prompt: Ids, written: list[int]) -> int:
        so_far = np.concatenate([prompt, np.array(written, np.int32)])
        return int(self.engine.head.logits(reader.read(so_far, len(so_far) - 1)).argmax())
