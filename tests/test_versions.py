"""Records of released versions open, and only those that a fix has touched are measured again."""

import json
import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.cli import show
from evalkit.outdated import FIRST_VERSION, why_outdated
from evalkit.records.schema import digest
from evalkit.records.store import Store, read_record
from evalkit.run.session import Session
from tests.conftest import FIXTURES
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[name]) for name, value in old.items() if name != "effective_ctx")
    return all(map(is_within, old, new, strict=False)) and len(old) == len(new) if isinstance(old, list) else old == new


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.json")), ids=lambda path: path.stem[:32])
def test_a_record_of_format_1_opens_whole_and_keeps_its_key(path):
    record = read_record(path)
    assert is_within(json.loads(path.read_text()), record.model_dump(mode="json"))
    assert show.comparison(record.comparison) if record.kind == "compare" else getattr(show, record.kind)(record)
    if record.kind in ("score", "curve", "needle"):
        parts = record.kind, record.model.fingerprint, record.text.sha256, record.settings
        assert digest(FIRST_VERSION, *parts) == record.key


def test_an_old_effective_length_is_stated_afresh_from_its_trials():
    unpatched, extended = sorted(FIXTURES.glob("*needle*"))
    assert [json.loads(path.read_text())["metrics"]["effective_ctx"] for path in (unpatched, extended)] == [2048, 8192]
    assert [read_record(path).metrics.effective_ctx for path in (unpatched, extended)] == [1024, None]


def test_an_old_score_of_a_csv_file_is_suspected():
    record = read_record(next(FIXTURES.glob("*score*")))
    renamed = record.model_copy(update={"text": record.text.model_copy(update={"name": "Reviews.CSV"})})
    assert not why_outdated(record) and "misread" in why_outdated(renamed)


def test_old_scores_of_a_few_documents_compare_by_document():
    first, second = (one for one in Store(FIXTURES).records() if one.kind == "score" and one.text.documents == 5)
    assert len(first.blocks.nats) > 30 and evalkit.compare(first, second).resampled_units == 5


def test_outdated_rows_are_marked_everywhere_and_left_out_of_a_cards_results():
    shutil.copytree(FIXTURES, "results")
    site = evalkit.leaderboard()
    assert sorted(record.kind for record in site.records if why_outdated(record)) == ["compare", "curve"]
    for file in (
        "results/index.html",
        "results/long-context.csv",
        "results/comparisons.csv",
        "model_cards/pythia-160m.md",
    ):
        assert "outdated, scoring version 1" in Path(file).read_text()
    assert "context_gain" not in Path("model_cards/pythia-160m.md").read_text()
    assert not any("outdated" in table.to_text() for table in site.rankings)


@pytest.fixture
def is_measured_again(monkeypatch):
    """Runs a measure, makes its record one of version 1, and says whether the same call then runs the model."""
    running = Session.running

    def check(measure, model, **options):
        shutil.rmtree("results", ignore_errors=True)
        measure(model, **options)
        for path in Path("results").rglob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"scoring_version": 1}))
        runs = []
        monkeypatch.setattr(Session, "running", lambda *given, **more: runs.append(1) or running(*given, **more))
        measure(model, **options)
        assert [record.scoring_version for record in Store(Path("results")).records()] == [2]
        return bool(runs)

    return check


def test_only_affected_records_are_measured_again(is_measured_again, checkpoint, tmp_path):
    sliding, whole = (save(tmp_path / str(n), tiny_model("mistral", sliding_window=n)) for n in (32, None))
    extended = {"data": TEXTS, "extend": "self-extend:group=8,window=8", "ctx": 100}
    assert not is_measured_again(evalkit.score, checkpoint, data=TEXTS)
    assert not is_measured_again(evalkit.score, whole, **extended)
    assert is_measured_again(evalkit.score, sliding, **extended)
    assert not is_measured_again(evalkit.score, checkpoint, data=TEXTS, protocol="gptq")
    assert is_measured_again(evalkit.score, checkpoint, data=[*TEXTS, "</s>"], protocol="gptq")
    assert is_measured_again(evalkit.curve, checkpoint, data=TEXTS, ctx="16,32")
    grid = {"ctx": 200, "depths": 50, "trials": 1, "max_new_tokens": 1}
    for template, has_moved in (("A:", False), ("<think>", True)):
        tokenizer = tiny_tokenizer(chat_template="{{ messages[0].content }}{# </think> #}" + template)
        assert is_measured_again(evalkit.needle, save(tmp_path / "chat", None, tokenizer), **grid) == has_moved


def test_an_old_record_of_a_checkpoint_that_is_now_refused_is_not_given(is_measured_again, tmp_path, monkeypatch):
    config = Path(save(tmp_path / "model", tiny_model(rope_theta=1e6)), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_scaling": {"type": "linear", "factor": 2}}))
    with monkeypatch.context() as patch:
        patch.setattr("evalkit.models.checkpoint.require_one_rope", lambda *_: None)
        is_measured_again(evalkit.score, "model", data=TEXTS)
    (path,) = Path("results").glob("*.json")
    path.write_text(path.read_text().replace('"scoring_version": 2', '"scoring_version": 1'))
    with pytest.raises(EvalkitError, match="rope_scaling"):
        evalkit.score("model", data=TEXTS)
