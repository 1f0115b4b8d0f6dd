"""A window on a document, and the job that it makes."""

from typing import NamedTuple

import numpy as np

from evalkit.corpus.documents import Ids
from evalkit.engine.jobs import Job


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
