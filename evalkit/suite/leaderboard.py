"""`evalkit leaderboard`: run what a suite still lacks, then write everything that the records make."""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from evalkit.errors import FAILURE_FILE, EvalkitError
from evalkit.options import LeaderboardOptions
from evalkit.records.store import Store
from evalkit.report.site import Site
from evalkit.suite.entries import Entry, Suite, read_suite
from evalkit.suite.lock import Lock, Outcome

log = logging.getLogger(__name__)


def leaderboard(suite: str | Path | None = None, **options: Any) -> Site:
    """Without a suite, the records that are there are written up and nothing is run."""
    asked = LeaderboardOptions.parse(options)
    out = asked.out.expanduser()
    store, lock = Store(out), Lock.read(out)
    listed = read_suite(Path(suite)) if suite is not None else None
    records = store.records()
    if listed and not asked.check:
        if _run_suite(listed, lock, {record.key for record in records}, out, asked.force):
            records = store.records()
    elif not out.is_dir():
        raise EvalkitError(f"There is no folder {out}. Score a model first, or give a suite or --out.")
    site = Site(out, lock.title, [one for one in records if one.key not in lock.superseded], lock.not_run())
    if not asked.check:
        site.write(asked.format)
    elif stale := site.stale():
        raise EvalkitError(
            f"Out of step with the records: {', '.join(map(str, stale[:5]))}. Run `evalkit leaderboard`."
        )
    return site


def _run_suite(suite: Suite, lock: Lock, present: set[str], out: Path, force: bool) -> bool:
    """Whether anything ran."""
    lock.title = suite.title or lock.title
    name = suite.path.name
    lock.claim(suite.path, out)
    known, ran = lock.suites.get(name, {}), False
    outcomes = {entry.signature: known[entry.signature] for entry in suite.entries if entry.signature in known}
    lock.suites[name] = outcomes
    for number, entry in enumerate(suite.entries, 1):
        before, hashes = outcomes.get(entry.signature), entry.local_hashes()
        has_records = before and before.records and present.issuperset(before.records)
        if (
            force
            or entry.runs_users_code
            or not (before and has_records and hashes.items() <= before.local_hashes.items())
        ):
            log.info("Entry %d of %d: %s", number, len(suite.entries), shlex.join(entry.arguments()))
            outcomes[entry.signature], ran = _run(entry, hashes, out, force), True
            lock.supersede(before.records if before else [])
            lock.write(out)
    lock.write(out)
    return ran


def _run(entry: Entry, hashes: dict[str, str], out: Path, force: bool) -> Outcome:
    """In a process of its own: its peak memory is then its own, and a crash does not stop the rest."""
    model = _without_paths(entry.options.get("name") or entry.options["model"])
    described = entry.command + (f" at {_without_paths(str(entry.options['ctx']))}" if "ctx" in entry.options else "")
    with tempfile.TemporaryDirectory() as scratch:
        message = Path(scratch, "failure")
        words = [
            sys.executable,
            "-P",
            "-m",
            "evalkit",
            *entry.arguments(),
            "--json",
            f"--out={out.resolve()}",
            *["--force"] * force,
        ]
        finished = subprocess.run(
            words,
            cwd=entry.folder,
            env=_environment() | {FAILURE_FILE: str(message)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        reason = message.read_text("utf-8") if message.exists() else f"It ended with status {finished.returncode}."
    if finished.returncode:
        # What the network said differs from day to day, and would change the tables for nothing.
        reason = re.sub(r"(?<=did not serve it) \(.*\)", "", reason)
        return Outcome(model=model, command=described, failure=_without_paths(reason))
    keys = [json.loads(line)["key"] for line in finished.stdout.splitlines() if line.startswith('{"format"')]
    return Outcome(model=model, command=described, records=keys, local_hashes=hashes)


def _environment() -> dict[str, str]:
    """An entry runs in its suite's folder, where a relative path would mean another place."""
    folder = os.environ.get("EVALKIT_DATA_DIR")
    return dict(os.environ) | ({"EVALKIT_DATA_DIR": str(Path(folder).expanduser().resolve())} if folder else {})


def _without_paths(text: str) -> str:
    return re.sub(r"(?<![\w.:/])[~/][^\s'\"]*/", "", text)
