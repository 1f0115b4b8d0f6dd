"""The processes that share a run under `torchrun` or `accelerate launch`."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

lazy from torch import distributed

# One rank may wait this long for another to download a model.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone reads and writes `--out`, so the machines need no shared disk."""
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def from_leader[T](self, value: T) -> T:
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]


def is_follower() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and int(os.environ.get("RANK", 0)) > 0


@cache
def join() -> Ranks:
    """Only small results travel, so Gloo serves on GPUs too."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return Ranks()
    if distributed.is_initialized():  # The ranks are a training job's, which may call from one of them alone.
        return Ranks()
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return Ranks(distributed.get_rank(), distributed.get_world_size())
