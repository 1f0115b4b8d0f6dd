"""Interrupted runs, runs side by side, and ranks."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.scorer import Scorer
from evalkit.records.store import Store
from evalkit.run import journal
from tests.conftest import COMMAND, launcher
from tests.tiny import TEXTS, save, tiny_model

LONG = [f"{number}. " + " ".join(TEXTS) * 5 + str(number) for number in range(3)]
# Stops itself without warning, after a batch has reached the journal.
KILLED = """
import os, signal, sys
from evalkit.cli.main import main
from evalkit.backends.local import scorer
from evalkit.run import journal
journal._COMMIT_SECONDS, run, calls = 0, scorer.Scorer.run, []
def dying(self, jobs):
    calls.append(1)
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return run(self, jobs)
scorer.Scorer.run = dying
main()
"""


@pytest.fixture
def counted(monkeypatch):
    """The sizes of the batches that run. `stop_at` interrupts that batch."""
    run = Scorer.run

    class Batches(list):
        stop_at = None

    def counting(self, jobs):
        if len(batches) == batches.stop_at:
            raise KeyboardInterrupt
        batches.append(len(jobs))
        return run(self, jobs)

    batches = Batches()
    monkeypatch.setattr(Scorer, "run", counting)
    return batches


def assert_same(record, expected):
    assert record.metrics.model_dump() == pytest.approx(expected.metrics.model_dump(), rel=1e-5)


def unfinished_jobs():
    with sqlite3.connect("results/.local/journal.sqlite") as database:
        return database.execute("SELECT count(*) FROM jobs").fetchone()[0]


def test_ctrl_c_loses_only_the_batch_in_hand(checkpoint, counted):
    expected = evalkit.score(checkpoint, data=LONG, out=None)
    everything = sum(counted)
    counted.clear()
    counted.stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        evalkit.score(checkpoint, data=LONG)
    assert not Store(Path("results")).records()
    counted.stop_at = None
    assert_same(evalkit.score(checkpoint, data=LONG, memory="20GiB"), expected)
    assert sum(counted) == everything and unfinished_jobs() == 0


def test_unfinished_work_of_other_weights_is_not_used(tmp_path, counted):
    folder, counted.stop_at = save(tmp_path / "model"), 1
    with pytest.raises(KeyboardInterrupt):
        evalkit.score(folder, data=LONG)
    tiny_model(seed=1).save_pretrained(folder)
    counted.stop_at = None
    assert_same(evalkit.score(folder, data=LONG), evalkit.score(folder, data=LONG, out=None))


def test_a_full_disk_is_named_and_the_run_goes_on_afterwards(checkpoint, counted, monkeypatch):
    expected, connect = evalkit.score(checkpoint, data=LONG, out=None), sqlite3.connect

    def small(*arguments, **keywords):
        database = connect(*arguments, **keywords)
        database.execute("PRAGMA max_page_count = 1" if len(counted) > 1 else "PRAGMA user_version")
        return database

    counted.clear()
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_COMMIT_SECONDS", 0)
        patch.setattr(sqlite3, "connect", small)
        with pytest.raises(EvalkitError, match="disk is full"):
            evalkit.score(checkpoint, data=LONG)
    assert unfinished_jobs() == counted[0]
    assert_same(evalkit.score(checkpoint, data=LONG), expected)


def test_a_record_that_cannot_be_written_leaves_nothing_behind(checkpoint, counted, monkeypatch):
    Store(Path("results")).local("")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        with pytest.raises(OSError, match="No space"):
            evalkit.score(checkpoint, data=LONG)
    assert [path.name for path in Path("results").iterdir()] == [".local"]
    counted.clear()
    assert evalkit.score(checkpoint, data=LONG).metrics.windows and not counted


def on_ranks(count, *arguments):
    command = [*launcher(count), "-m", "evalkit", *arguments, "--json", "--device=cpu"]
    return [
        json.loads(line) for line in subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    ]


def test_a_killed_run_goes_on_under_two_ranks(checkpoint):
    Path("long.json").write_text(json.dumps(LONG))
    arguments = ["score", "--model", checkpoint, "--data", "long.json", "--stride", "8"]
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments]).returncode == -signal.SIGKILL
    assert unfinished_jobs() and not Store(Path("results")).records()
    (printed,) = on_ranks(2, *arguments)
    (record,) = Store(Path("results")).records()
    assert printed["key"] == record.key and record.run.ranks == 2
    assert_same(record, evalkit.score(checkpoint, data=LONG, stride=8, out=None))


@pytest.mark.slow
def test_more_ranks_than_windows(checkpoint):
    Path("short.txt").write_text(TEXTS[1])
    (printed,) = on_ranks(2, "score", "--model", checkpoint, "--data", "short.txt")
    alone = evalkit.score(checkpoint, data="short.txt", out=None).metrics
    assert alone.windows == 1 and printed["metrics"] == pytest.approx(alone.model_dump(), rel=1e-5)


@pytest.mark.slow
def test_two_runs_share_one_folder(checkpoint, texts_file):
    runs = [
        subprocess.Popen([*COMMAND, "score", "--model", checkpoint, "--data", texts_file, "--ctx", ctx])
        for ctx in ("16,32", "32,48")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert sorted(record.settings.ctx for record in Store(Path("results")).records()) == [16, 32, 48]


@pytest.mark.parametrize("damage", ["zeroblob(length(result))", "substr(result, 1, 12)", "'text'"])
def test_damaged_work_in_the_journal_is_measured_again(damage, checkpoint, counted, caplog):
    expected = evalkit.score(checkpoint, data=LONG, out=None)
    counted.stop_at = len(counted) + 1
    with pytest.raises(KeyboardInterrupt):
        evalkit.score(checkpoint, data=LONG)
    with sqlite3.connect("results/.local/journal.sqlite") as database:
        database.execute(f"UPDATE jobs SET result = {damage} WHERE rowid % 3 = 0")
    counted.stop_at = None
    assert_same(evalkit.score(checkpoint, data=LONG), expected)
    assert "is damaged in" in caplog.text


def test_a_fresh_run_with_repeats_does_not_claim_to_resume(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("evalkit.run.budget.CHUNK_BYTES", 1)
    with caplog.at_level("INFO", "evalkit"):
        evalkit.score(checkpoint, data=[TEXTS[1]] * 2)
    assert "Plan:" in caplog.text and "Going on" not in caplog.text


def test_stored_results_come_from_a_folder_that_is_read_only(checkpoint, monkeypatch):
    options = {"data": TEXTS, "ctx": "16,32"}
    stored, connect = evalkit.curve(checkpoint, **options), sqlite3.connect
    shutil.rmtree("results/plots")
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(30, "Read-only file system")))
    monkeypatch.setattr(sqlite3, "connect", lambda path, **more: connect(f"file:{path}?mode=ro", uri=True, **more))
    assert evalkit.curve(checkpoint, name="another", **options).points == stored.points
