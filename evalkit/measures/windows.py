"""Where a document's windows lie, and which tokens each one scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evalkit.engine.jobs import Job
from evalkit.models.tokens import Ids


class Window(NamedTuple):
    """The model reads the text's tokens `start:stop`, after a BOS if `bos`, and predicts those in `scored`."""

    start: int
    stop: int
    scored: range
    bos: bool

    @property
    def length(self) -> int:
        return self.stop - self.start + self.bos

    @property
    def first_context(self) -> int:
        """How many tokens come before the first that is scored."""
        return self.scored.start - self.start + self.bos

    def job(self, ids: Ids, bos_id: int | None) -> Job:
        tokens = ids[self.start : self.stop]
        if self.bos:
            tokens = np.concatenate([np.array([bos_id], np.int32), tokens])
        return Job(tokens, self.first_context - 1, ids[self.scored.start : self.scored.stop])


def sliding(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    """Every token is scored once, except the first when no BOS comes before it."""
    step, start, unscored = min(stride, ctx - 1), 0, 0 if bos else 1
    while unscored < length:
        stop = min(start + ctx - bos, length)
        yield Window(start, stop, range(unscored, stop), bos)
        start, unscored = start + step, stop
