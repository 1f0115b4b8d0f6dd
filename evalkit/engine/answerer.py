"""Prompts to greedy answers, and the loss of the right one. What prompts share is computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from evalkit.engine.engine import Engine
from evalkit.engine.jobs import Batch, Job, Values
from evalkit.engine.model import Memory
from evalkit.engine.reader import Reader
from evalkit.engine.scorer import require_known_tokens
from evalkit.models.limits import frequency_class


@dataclass(frozen=True, eq=False)
class Question(Job):
    """`tokens` is the prompt and `targets` the right answer. Its result is their losses, then the answer's ids."""

    is_settled: Callable[[list[int]], bool]
    max_new_tokens: int

    @property
    def tokens_done(self) -> int:
        return len(self.tokens)


class Answerer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._frequencies = 0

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
        return frequency_class(self.engine.body.module, len(job.tokens))

    def _answer(self, reader: Reader, job: Question) -> Values:
        head, prompt, body = self.engine.head, job.tokens, reader.body
        require_known_tokens(job, head.vocabulary)
        if self._class_of(job) != self._frequencies:
            reader.forget()
        self._frequencies = self._class_of(job)
        with_answer = np.concatenate([prompt, job.targets])
        # The right answer is read along with the prompt: while the model agrees with it, that decodes it too.
        # Where RoPE depends on the length, the prompt must go in alone.
        fixed_frequencies = frequency_class(body.module, len(with_answer)) == self._frequencies
        if fixed_frequencies or body.shortcuts.memory is Memory.NONE:
            hidden = reader.read(with_answer, len(prompt) - 1)
        else:
            hidden = torch.cat([reader.read(prompt, len(prompt) - 1), reader.read(with_answer, len(prompt))])
        losses = head.losses(hidden[:-1], torch.from_numpy(job.targets.astype(np.int64)).to(hidden.device))
        known = head.logits(hidden if fixed_frequencies else hidden[:1]).argmax(-1).tolist()
        answer: list[int] = []
        while len(answer) < job.max_new_tokens and not (answer and job.is_settled(answer)):
            if len(answer) < len(known) and answer == job.targets[: len(answer)].tolist():
                answer.append(known[len(answer)])
            else:
                so_far = np.concatenate([prompt, np.array(answer, np.int32)])
                answer.append(int(head.logits(reader.read(so_far, len(so_far) - 1)).argmax()))
        return np.concatenate([losses, np.array(answer, np.float32)])
