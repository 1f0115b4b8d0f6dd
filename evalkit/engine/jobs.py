"""What a measure hands the runner, and what the runner needs of whoever does the work."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from evalkit.corpus.documents import Ids

Values = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Job:
    """Position `first + i` of `tokens` is to predict `targets[i]`."""

    tokens: Ids
    first: int
    targets: Ids

    @property
    def tokens_done(self) -> int:
        """What it adds to the rate on the progress bar."""
        return len(self.targets)

    @cached_property
    def id(self) -> bytes:
        """By content, so that finished work is recognised whatever the batches or ranks were."""
        header = np.array([len(self.tokens), self.first], np.int64)
        return xxhash.xxh3_128_digest(b"".join(part.tobytes() for part in (header, self.tokens, self.targets)))


class Batch(NamedTuple):
    jobs: list[int]  # Places in the list that was batched.
    cost: float


class Done(NamedTuple):
    values: Values  # Starts with each target's loss.
    seconds: float


AnyJob = TypeVar("AnyJob", bound=Job, contravariant=True)


class Worker(Protocol[AnyJob]):
    def batches(self, jobs: Sequence[AnyJob]) -> list[Batch]:
        """Every job once. Batches that come together should cost about the same."""

    def run(self, jobs: Sequence[AnyJob]) -> list[Values]: ...

    @property
    def engine(self) -> Any:
        """The engine to step down when memory runs out."""
