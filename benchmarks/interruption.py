"""Kills runs at random moments, and checks that the same command ends with the uninterrupted result."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import psutil

from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit

_KILLS, _KILLS_A_RUN = 20, 5


def _command(given: Namespace, out: Path, ranks: int = 1, memory: str = "8GiB") -> list[str]:
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    options = [
        "--model=pythia-14m",
        f"--limit={3 * given.articles}",
        f"--memory={memory}",
        f"--out={out}",
        "--json",
    ]
    return [
        sys.executable,
        *(launcher if ranks > 1 else []),
        "-m",
        "evalkit",
        "score",
        *options,
        "--device=cpu",
    ]


def _finished_windows(out: Path) -> int:
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{out}/.local/journal.sqlite?mode=ro", uri=True)) as database,
    ):
        return database.execute("SELECT count(*) FROM jobs").fetchone()[0]
    return 0


def _interrupt(command: list[str], out: Path, delay: float, after_progress: bool, how: int = signal.SIGKILL) -> int:
    """Returns the number of windows that survived."""
    before, process = (
        _finished_windows(out),
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    )
    while after_progress and _finished_windows(out) <= before and process.poll() is None:
        time.sleep(0.05)
    time.sleep(delay)
    if process.poll() is not None:
        raise RuntimeError("The run ended before it could be killed. Give it more --articles.")
    for one in [*process.children(recursive=True), process]:
        with suppress(ProcessLookupError):
            os.kill(one.pid, how)
    process.wait()
    return _finished_windows(out)


def _row(what: str, survived: list[int], command: list[str], expected: dict) -> dict:
    metrics = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["metrics"]
    return {
        "Run": what,
        "Windows kept after each kill": ", ".join(map(str, survived)),
        "Counts equal": all(metrics[name] == expected[name] for name in ("windows", "tokens_scored", "bytes_scored")),
        "Loss difference": f"{metrics['loss'] - expected['loss']:+.0e}",
    }


def _uninterrupted(given: Namespace) -> dict:
    options = {"model": "pythia-14m", "limit": 3 * given.articles, "device": "cpu"}
    return run_evalkit("score", given.scratch, **options).records[0]["metrics"]


def kills(given: Namespace) -> None:
    def killed_again_and_again(run: int) -> dict:
        random, out = Random(run), given.scratch / str(run)
        # Some kills fall while it starts and loads, the rest while it scores.
        moments = [
            (random.uniform(0, 4), False) if random.random() < 0.3 else (random.uniform(0, 0.5), True)
            for _ in range(_KILLS_A_RUN)
        ]
        survived = [_interrupt(_command(given, out), out, *moment) for moment in moments]
        return _row(f"{_KILLS_A_RUN} kills", survived, _command(given, out), expected)

    expected = _uninterrupted(given)
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(killed_again_and_again, range(_KILLS // _KILLS_A_RUN)))
    show(f"pythia-14m, {expected['windows']} windows", rows)


def ranks(given: Namespace) -> None:
    out = given.scratch / "ranks"
    survived = [
        _interrupt(_command(given, out, 2), out, 0.2, True),
        _interrupt(_command(given, out, 1, "750MiB"), out, 0.2, True, signal.SIGINT),
    ]
    row = _row("2 ranks, 1, then 3", survived, _command(given, out, 3, "1GiB"), _uninterrupted(given))
    show("Killed, then stopped with Ctrl-C, under other ranks and budgets each time", [row])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would hand down "ignore".
    os.environ["OMP_NUM_THREADS"] = "1"  # Two runs go side by side.
    run_parts([kills, ranks], __doc__)
