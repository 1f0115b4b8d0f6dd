"""`evalkit leaderboard`: run what a suite still lacks, then write everything that the records make."""

import json
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from evalkit.errors import DEBUG, FAILURE_FILE, EvalkitError
from evalkit.keywords import LeaderboardKeywords
from evalkit.options import LeaderboardOptions
from evalkit.outdated import why_outdated
from evalkit.records.schema import SCORING_VERSION, BaseRecord
from evalkit.records.store import Store
from evalkit.report.site import Site
from evalkit.suite.entries import Entry, Suite, read_suite
from evalkit.suite.lock import Lock, Outcome
from evalkit.units import parse_path

log = logging.getLogger(__name__)


def leaderboard(suite: str | Path | None = None, **options: Unpack[LeaderboardKeywords]) -> Site:
    """Without a suite, the records that are there are written up and nothing is run.

    An entry that fails raises nothing, so that the others still run: see the result's `failed`.
    """
    asked = LeaderboardOptions.parse(options)
    out, listed = parse_path(asked.out), read_suite(Path(suite)) if suite is not None else None
    if listed is None or asked.check:
        asked.refuse(["force"], "with --check" if asked.check else "without a suite")
        if not out.is_dir():
            raise EvalkitError(f"There is no folder {out}. Score a model first, or give a suite or --out.")
    if asked.check:
        site = _site(out, Lock.read(out), [])
        if stale := site.stale(asked.format):
            files = ", ".join(map(str, stale[:5])) + f" and {len(stale) - 5} more" * (len(stale) > 5)
            raise EvalkitError(f"Out of step with the records: {files}. Run `evalkit leaderboard`.")
        return site
    failed = _run_suite(listed, out, asked.force) if listed else []
    with Lock.held(out) as lock:  # Or two suites that end together could each drop the other's rows.
        site = _site(out, lock, failed)
        site.write(asked.format)
    return site


def _site(out: Path, lock: Lock, failed: list[dict[str, str]]) -> Site:
    records = [record for record in Store(out).records() if record.key not in lock.superseded]
    return Site(out, lock.title, records, lock.not_run(), failed)


def _run_suite(suite: Suite, out: Path, force: bool) -> list[dict[str, str]]:
    """Returns the entries that failed and are not optional."""
    name, failed = suite.path.name, []
    with Lock.held(out) as lock:
        lock.title = suite.title or lock.title
        lock.claim(suite.path, out)
        known = lock.suites.get(name, {})
        signatures = [entry.signature for entry in suite.entries]
        lock.suites[name] = {signature: known[signature] for signature in signatures if signature in known}
        for dropped in known.keys() - lock.suites[name].keys():
            if _has_new_weights(known[dropped], suite):
                lock.supersede(known[dropped].records)
    stored = {record.key: record for record in Store(out).records()}
    for number, entry in enumerate(suite.entries, 1):
        before, hashes = known.get(entry.signature), entry.local_hashes()
        # A file that is missing counts as unchanged, so that a finished suite needs neither its models nor its texts.
        is_unchanged = before and not before.failure and hashes.items() <= before.local_hashes.items()
        earlier = [stored.get(key) for key in before.records] if before and is_unchanged else []
        is_done = earlier and all(record and _is_settled(record, bool(hashes)) for record in earlier)
        if is_done and not (force or entry.runs_users_code or entry.is_served):
            continue
        shown = replace(entry, options=entry.options | {"model": entry.label}) if entry.is_served else entry
        log.info("Entry %d of %d: %s", number, len(suite.entries), shlex.join(shown.arguments()))
        outcome = _run(entry, hashes, out, force)
        if outcome.failure and not entry.optional:
            failed.append(outcome.row())
        if outcome.failure and earlier and all(earlier):
            log.warning("The entry failed, so its earlier records stand.")
            continue
        with Lock.held(out) as lock:
            lock.suites.setdefault(name, {})[entry.signature] = outcome
            lock.supersede(before.records if before else [])
    return failed


def _is_settled(record: BaseRecord, has_local_files: bool) -> bool:
    """Whether the record needs no further run.

    A record of an older scoring version may be wrong without showing it. If its files are on this disk, its command
    runs once more to check them.
    """
    return not why_outdated(record) and (record.scoring_version == SCORING_VERSION or not has_local_files)


def _has_new_weights(outcome: Outcome, suite: Suite) -> bool:
    """Whether the suite still names this outcome's model, with other options, and that model's files have changed."""
    hashes = {entry.local_hashes().get("model") for entry in suite.entries if entry.label == outcome.model} - {None}
    return bool(hashes) and outcome.local_hashes.get("model") not in hashes


def _run(entry: Entry, hashes: dict[str, str], out: Path, force: bool) -> Outcome:
    """Run the entry in a process of its own, so that its peak memory is its own and a crash does not stop the rest."""
    described = entry.command + (f" at {entry.options['ctx']}" if "ctx" in entry.options else "")
    with tempfile.TemporaryDirectory() as scratch:
        message = Path(scratch, "failure")
        arguments = [*entry.arguments(), "--json", f"--out={out.resolve()}", *(["--force"] if force else [])]
        finished = subprocess.run(
            [sys.executable, "-P", "-m", "evalkit", *arguments],
            cwd=entry.folder,
            env=_environment() | {FAILURE_FILE: str(message)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        reason = message.read_text("utf-8") if message.exists() else f"It ended with status {finished.returncode}."
    # An entry that fails may have finished some of its checkpoints or methods.
    keys = [json.loads(line)["key"] for line in finished.stdout.split("\n")[:-1] if line.startswith('{"format"')]
    failure = reason if finished.returncode else None
    hashes = hashes if keys else {}
    return Outcome(model=entry.label, command=described, records=keys, local_hashes=hashes, failure=failure)


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    if folder := environment.get("EVALKIT_DATA_DIR"):  # An entry runs in its suite's folder, not in this one.
        environment["EVALKIT_DATA_DIR"] = str(parse_path(folder).resolve())
    return environment | ({DEBUG: "1"} if log.isEnabledFor(logging.DEBUG) else {})
