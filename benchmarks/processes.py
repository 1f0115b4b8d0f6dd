"""Runs a command, and measures its time and peak memory from outside."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from evalkit.options import flag_of
from evalkit.units import MIB, parse_size

EVALKIT = [sys.executable, "-m", "evalkit"]
# A child's peak starts from its parent's size, so a small process in between starts it and reports.
_REPORTER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print("\\n", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


@dataclass(frozen=True)
class Measured:
    stdout: str
    stderr: str
    seconds: float
    peak_bytes: int  # Resident memory.

    @property
    def records(self) -> list[dict]:
        return [json.loads(line) for line in self.stdout.splitlines() if line.startswith("{")]


def run_measured(command: list) -> Measured:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", _REPORTER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    stdout, _, peak = done.stdout.rstrip().rpartition("\n")
    return Measured(stdout, done.stderr, time.perf_counter() - start, int(peak))


def for_this_torch(budget: str) -> str:
    """A budget that was chosen under torch's CPU build, with room for what its CUDA build takes more."""
    return f"{parse_size(budget) // MIB + 380}MiB" if torch.version.cuda else budget


def smallest_budget(run: Callable[[str], object]) -> int:
    """In MiB, as the refusal of an impossible one names it. `run` runs a command under the `--memory` that it gets."""
    try:
        run("1MiB")
    except RuntimeError as refusal:
        if named := re.search(r"works is --memory (\d+)MiB", str(refusal)):
            return int(named[1])
        raise
    raise AssertionError("1 MiB was not refused.")


def run_evalkit(command: str, out: object, afresh: bool = True, **options: object) -> Measured:
    """Options that are None are left out."""
    flags = [f"{flag_of(name)}={value}" for name, value in options.items() if value is not None]
    return run_measured([*EVALKIT, command, *flags, f"--out={out}", *["--force"] * afresh, "--json"])
