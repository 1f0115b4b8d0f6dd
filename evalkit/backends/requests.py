"""What a measure asks of a back end, and what comes back. All of it is token ids and NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from evalkit.corpus.documents import Ids

Losses = NDArray[np.float32]  # In nats, one for each target.


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """The model reads `tokens`, and its output at position `first + i` is to predict `targets[i]`."""

    tokens: Ids
    first: int
    targets: Ids
    # So many of the tokens come before the question or the targets: a cache that evicts does so after them.
    # None where that is not known.
    context: int | None = field(default=None, kw_only=True)

    @cached_property
    def id(self) -> bytes:
        """A hash of its content, so that finished work is recognised whatever the batches or ranks were."""
        header = np.array([len(self.tokens), self.first, len(self.targets)], np.int64)
        return xxhash.xxh3_128_digest(b"".join(part.tobytes() for part in (header, self.tokens, self.targets)))


class Thinking(NamedTuple):
    """Before it answers, the model writes freely: until `is_over` says so, or for `most_tokens`."""

    most_tokens: int
    is_over: Callable[[list[int]], bool]
    closed: Callable[[list[int]], list[int]]  # What it wrote, ended properly and with the answer's opening words.


@dataclass(frozen=True, eq=False)
class GenerateRequest(ScoreRequest):
    """Continue `tokens` greedily, until `is_settled(ids so far)`. `targets` is the right answer, which is scored."""

    is_settled: Callable[[list[int]], bool]
    max_new_tokens: int
    thinking: Thinking | None = None
    rule: str = ""  # Names `is_settled`. Two tasks may ask the same, and want replies of different lengths.
    is_teacher_forced: bool = False  # The reply's `likeliest` is wanted.

    @cached_property
    def id(self) -> bytes:
        return xxhash.xxh3_128_digest(super().id + f"{self.max_new_tokens} {self.rule}".encode(errors="replace"))

    @property
    def most_written(self) -> int:
        return self.max_new_tokens + (self.thinking.most_tokens if self.thinking else 0)


@dataclass(frozen=True, slots=True)
class Scores:
    losses: Losses


@dataclass(frozen=True, slots=True)
class Reply(Scores):
    """`losses` is empty if the back end cannot give them."""

    ids: Ids
    thought: Ids
    # For each target, the token that the model found likeliest in its place. Only with `Capability.PREDICT`.
    likeliest: Ids = field(default_factory=lambda: np.empty(0, np.int32))


@dataclass(frozen=True, slots=True)
class Divergences(Scores):
    """Two models on the same targets. `losses` are the first model's."""

    second_losses: Losses
    kl: Losses  # KL(first || second) between their whole distributions.
    agrees: NDArray[np.bool_]  # Whether both find the same token likeliest.


class Batch(NamedTuple):
    requests: list[int]  # Indexes into the list that was batched.
    cost: float  # In any unit. It deals equal work to ranks, and gives the time left.
