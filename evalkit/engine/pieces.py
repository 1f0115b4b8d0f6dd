"""Whole documents to per-token losses, fed in pieces to a model that carries its own memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import xxhash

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
        """A batch is one document. A chat has a job for each of the assistant's turns."""
        by_document: dict[bytes, list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            by_document[xxhash.xxh3_128_digest(job.tokens.tobytes())].append(index)
        return sorted((Batch(its, len(jobs[its[0]].tokens)) for its in by_document.values()), key=lambda one: -one.cost)

    def run(self, jobs: Sequence[Job]) -> list[Values]:
        body, head, piece = self.engine.body, self.engine.head, self.engine.request.longest
        tokens, stop = jobs[0].tokens, max(job.first + len(job.targets) for job in jobs)
        targets, losses = np.full(stop, -1), np.zeros(stop, np.float32)  # By the position that predicts each.
        for job in jobs:
            require_known_tokens(job, head.vocabulary)
            targets[job.first : job.first + len(job.targets)] = job.targets
        reader = Reader(body, body.shortcuts.memory, len(tokens))
        for start in range(0, stop, piece):
            hidden = reader.read(tokens[: min(start + piece, stop)], start)
            if len(rows := np.flatnonzero(targets[start : start + piece] >= 0)):
                wanted = torch.from_numpy(targets[start + rows]).to(hidden.device)
                losses[start + rows] = head.losses(hidden[torch.from_numpy(rows)], wanted)
        return [losses[job.first : job.first + len(job.targets)] for job in jobs]
