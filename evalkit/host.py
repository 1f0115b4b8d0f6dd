"""This process's memory on the host: what it holds, and what it may hold. No torch."""

import ctypes
import platform
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from evalkit.errors import EvalkitError

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Limit(NamedTuple):
    bytes: int  # The most resident memory that the process could have.
    source: str


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    """Hand freed memory back to the system, so that it no longer counts as resident."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class PassingMemory:
    """Measures the memory that some work frees again when it ends. The work calls `sample` as often as it likes."""

    def __init__(self) -> None:
        self._highest, self._sampled = 0, 0.0

    def sample(self) -> None:
        if (now := time.monotonic()) - self._sampled > 0.005:
            self._highest, self._sampled = max(self._highest, resident_bytes()), now

    def read(self) -> int:
        """Call it once the work is over."""
        highest = max(self._highest, resident_bytes())
        trim_heap()
        return max(0, highest - resident_bytes())


def tightest_limit(processes: int = 1) -> Limit:
    """Free memory and cgroup limits are divided among `processes`, but a `ulimit` applies to each on its own."""
    held = resident_bytes()
    shared = [Limit(psutil.virtual_memory().available + held, "free memory"), *cgroup_limits(held)]
    return min([*(Limit(size // processes, source) for size, source in shared), *ulimits()])


def ulimits() -> Iterator[Limit]:
    """A ulimit bounds mapped memory, not resident, so each limit is what is resident plus the room left under it."""
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # Other systems do not enforce these.
        usage = process.memory_info()
        for kind, used, flag in ((psutil.RLIMIT_AS, usage.vms, "-v"), (psutil.RLIMIT_DATA, usage.data, "-d")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield Limit(max(0, usage.rss + limit - used), f"ulimit {flag}")


def ran_out(when: str) -> EvalkitError:
    """The error for an allocation that failed."""
    if ulimit := min(ulimits(), default=None):
        return EvalkitError(
            f"Memory ran out {when}, under {ulimit.source}. That limit also counts the whole of a weights file while "
            "it is mapped. Raise it, and bound the run with --memory instead."
        )
    return EvalkitError(f"Memory ran out {when}. Free some of it, or give a smaller --memory.")


def cgroup_limits(held: int, root: Path = Path("/")) -> Iterator[Limit]:
    """The limits of this process's cgroup and its parents, less what others use there. `held` is this one's use.

    A container has its limit at the top. Slurm and systemd put theirs on a group some levels down.
    """
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, place in memberships:
        if not controllers:
            mount, files, in_use = "sys/fs/cgroup", ("memory.max", "memory.high"), "anon"
        elif "memory" in controllers.split(","):  # Version 1 has a tree for each controller.
            mount, files, in_use = "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "total_rss"  # type: ignore[assignment]
        else:
            continue
        group = Path(place.lstrip("/"))
        for folder in (root / mount / part for part in (group, *group.parents)):
            others = 0
            with suppress(OSError, KeyError, ValueError):
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                others = max(0, int(statistics[in_use]) - held)
            for file in files:
                with suppress(OSError, ValueError):  # "max" stands for no limit.
                    yield Limit(max(0, int((folder / file).read_text()) - others), "the control group's limit")
