"""Whole documents to per-token losses. Each is fed in pieces, and the model's cache or state carries the rest."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from evalkit.backends.local.body import CacheSupport
from evalkit.backends.local.engine import Engine
from evalkit.backends.requests import Batch, ScoreRequest, Scores
from evalkit.errors import EvalkitError
from evalkit.kernels.operators import upload
from evalkit.models.rope import frequency_class


class ChunkedScorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        if engine.body.fast_paths.cache is CacheSupport.NONE:
            remedy = "the model a `forward_with_state(ids, state)` method"
            if any("supports_cache" in reason for reason in engine.body.fast_paths.dropped):
                remedy = "the method `supports_cache = True`"
            kind = type(engine.body.module).__name__
            raise EvalkitError(
                f"{kind} cannot go on from what it has read, which --ctx full needs. Give a number, or give {remedy}."
            )
        if frequency_class(engine.body.module, engine.workload.longest):
            raise EvalkitError(
                "This RoPE depends on the input's length, so pieces would change it. Give --ctx a number."
            )

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        """A batch is one document. A chat has a request for each of the assistant's turns."""
        by_document: dict[bytes, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_document[xxhash.xxh3_128_digest(request.tokens.tobytes())].append(index)
        batches = [Batch(indexes, len(requests[indexes[0]].tokens)) for indexes in by_document.values()]
        return sorted(batches, key=lambda batch: -batch.cost)

    def run(self, requests: Sequence[ScoreRequest]) -> list[Scores]:
        tokens, piece = requests[0].tokens, self.engine.footprint.longest
        spans = [slice(request.first, request.first + len(request.targets)) for request in requests]
        stop = max(span.stop for span in spans)
        targets, losses = np.full(stop, -1), np.zeros(stop, np.float32)  # By the position that predicts each.
        for request, span in zip(requests, spans, strict=True):
            self.engine.require_known_tokens(request)
            targets[span] = request.targets
        self.engine.caches = []  # The last document's goes first.
        cache = self.engine.new_cache(len(tokens))
        for start in range(0, stop, piece):
            hidden = cache.read(tokens[: min(start + piece, stop)], start)  # [piece, width]
            if len(rows := np.flatnonzero(targets[start : start + piece] >= 0)):
                places, wanted = upload(torch.from_numpy(np.stack([rows, targets[start + rows]])), hidden.device)
                losses[start + rows] = self.engine.head.losses(hidden[places], wanted)
        self.engine.caches = [cache]
        return [Scores(losses[span]) for span in spans]
