"""Whole documents to per-token losses, fed in pieces to a model that carries its own memory."""

from collections.abc import Sequence

import numpy as np
import torch

from evalkit.engine.engine import Engine
from evalkit.engine.jobs import Batch, Job, Values
from evalkit.engine.model import Memory
from evalkit.engine.reader import Reader
from evalkit.engine.scorer import require_known_tokens
from evalkit.errors import EvalkitError
from evalkit.models.limits import frequency_class


class PieceScorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        if engine.body.shortcuts.memory is Memory.NONE:
            raise EvalkitError(
                f"{type(engine.body.module).__name__} cannot go on from what it has read, which --ctx full needs. "
                "Give a number, or give the model a `forward_with_state(ids, state)` method."
            )
        if frequency_class(engine.body.module, engine.request.cached_tokens):
            raise EvalkitError(
                "This RoPE depends on the input's length, so pieces would change it. Give --ctx a number."
            )

    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        return sorted((Batch([index], len(job.tokens)) for index, job in enumerate(jobs)), key=lambda one: -one.cost)

    def run(self, jobs: Sequence[Job]) -> list[Values]:
        return [self._score(job) for job in jobs]

    def _score(self, job: Job) -> Values:
        body, head, piece = self.engine.body, self.engine.head, self.engine.request.longest
        require_known_tokens(job, head.vocabulary)
        reader, losses = Reader(body, body.shortcuts.memory, len(job.tokens)), []
        for start in range(0, len(job.targets), piece):
            targets = torch.from_numpy(job.targets[start : start + piece].astype(np.int64))
            hidden = reader.read(job.tokens[: start + len(targets)], start)
            losses.append(head.losses(hidden, targets.to(hidden.device)))
        return np.concatenate(losses)
