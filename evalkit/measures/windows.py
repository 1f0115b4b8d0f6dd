"""A window on a document, and the request that it makes."""

from typing import NamedTuple

import numpy as np

from evalkit.backends.requests import ScoreRequest
from evalkit.corpus.documents import Ids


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

    def request(self, ids: Ids, bos_id: int | None) -> ScoreRequest:
        tokens = ids[self.start : self.stop]
        if self.bos:
            tokens = np.concatenate([np.array([bos_id], np.int32), tokens])
        return ScoreRequest(tokens, self.first_context - 1, ids[self.scored.start : self.scored.stop])
