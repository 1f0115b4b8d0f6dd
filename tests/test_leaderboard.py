"""Suites, tables, cards and the page."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import evalkit
from evalkit import EvalkitError
from evalkit.records.store import Store
from evalkit.report.describe import command
from tests.conftest import ROOT
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

NASTY = ["<b>|=1+1", "=cmd() $\\frac$ *x* [a](b) `c`\n---\n{{7}}</script>"]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A folder with a few of each kind of record."""
    folder = tmp_path_factory.mktemp("measured")
    options = {"data": TEXTS * 2, "out": folder / "results"}
    for seed, name in enumerate([*NASTY, "plain"]):
        model = save(folder / f"model{seed}", tiny_model(seed=seed), tiny_tokenizer(size=300 + 100 * seed))
        evalkit.score(model, name=name, ctx=[32, 64][: seed + 1], **options)
    evalkit.score(model, name="plain", ctx=32, limit=1, **options)
    evalkit.score(model, name="plain", ctx=32, protocol="gptq", **options)
    evalkit.curve(folder / "model1", name=NASTY[1], ctx="16,64", **options)
    evalkit.needle(folder / "model1", name=NASTY[1], ctx=200, trials=1, max_new_tokens=2, out=folder / "results")
    evalkit.leaderboard(out=folder / "results", format="latex,json")
    return folder


@pytest.fixture
def here(measured, tmp_path):
    shutil.copytree(measured, tmp_path, dirs_exist_ok=True)
    return Store(Path("results"))


def snapshot():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


def test_only_like_is_ranked_with_like(here):
    headline, *others = evalkit.leaderboard().rankings
    assert headline.title.endswith("sliding, context 32, stride 16") and len(headline.rows) == 3
    assert sorted(len(table.rows) for table in others) == [1, 1, 2]
    assert [row["Bits per byte"] for row in headline.rows] == sorted(row["Bits per byte"] for row in headline.rows)
    assert [row["Rank"] for row in headline.rows] == [1, 2, 3]
    assert {row["Model"] for row in headline.rows if row["Loss at 64"] is None} == {NASTY[0]}


def test_a_tokenizer_that_changes_the_text_is_shown_but_not_ranked(here):
    from tokenizers.normalizers import Replace

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Replace("e", "")
    evalkit.score(tiny_model(), tokenizer, name="lossy", ctx=32, data=TEXTS * 2)
    last = evalkit.leaderboard().rankings[0].rows[-1]
    assert (last["Model"], last["Rank"]) == ("lossy", None) and "changes the text" in last["Notes"]


def test_users_text_stays_text(here):
    for path in [Path("results/leaderboard.md"), *Path("model_cards").glob("*.md")]:
        body = path.read_text().partition("-->")[2]
        html = MarkdownIt().enable("table").render(body)
        assert "<b>" not in html and "<em>" not in html and "</script>" not in html and 'href="b"' not in html
    assert '<td style="text-align:left">&lt;b&gt;|=1+1</td>' in MarkdownIt().enable("table").render(
        Path("results/leaderboard.md").read_text()
    )
    with Path("results/leaderboard.csv").open(newline="") as file:
        assert {row["Model"] for row in csv.DictReader(file)} == {NASTY[0], "'" + NASTY[1], "plain"}
    assert r"\textless{}b\textgreater{}\textbar{}=1+1" in Path("results/leaderboard.tex").read_text()
    assert {row["Model"] for row in json.loads(Path("results/leaderboard.json").read_text())[0]["rows"]} == {
        *NASTY,
        "plain",
    }


def test_the_hub_reads_each_cards_results_back(here):
    cards = {card.data.model_name: card for card in map(ModelCard.load, Path("model_cards").glob("*.md"))}
    assert cards.keys() == {*NASTY, "plain"}
    for record in here.records():
        values = [result.metric_value for result in cards[record.model.name].data.eval_results]
        assert record.kind != "score" or round(record.metrics.loss, 5) in values


def test_each_data_sets_type_is_one_that_the_hub_takes(here):
    cards = map(ModelCard.load, [*Path("model_cards").glob("*.md"), *ROOT.glob("model_cards/*.md")])
    types = {result.dataset_type for card in cards for result in card.data.eval_results}
    assert "generated-text" in types and all(re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", one) for one in types)


def test_each_rows_command_repeats_it(here, cli, texts_file):
    import shlex

    evalkit.score("model0", data=texts_file, ctx=100, stride=7, bos="yes", extend="yarn", limit=2)
    evalkit.curve("model0", data=texts_file, ctx="16,100", extend="self-extend", spans=2)
    for record in here.records():
        if record.text.name != "texts":
            assert json.loads(cli(*shlex.split(command(record))[1:], "--json")[1])["key"] == record.key


def test_a_damaged_or_newer_record_is_named_and_the_rest_stand(here, caplog):
    before = Path("results/leaderboard.md").read_text()
    Path("results/damaged.json").write_text('{"format": 1, "kind": "score"}')
    Path("results/newer.json").write_text('{"format": 2}')
    evalkit.leaderboard()
    assert "damaged.json is damaged" in caplog.text and "newer.json has record format 2" in caplog.text
    assert Path("results/leaderboard.md").read_text() == before


def test_the_readme_block_follows_the_records_and_hand_written_cards_stay(here):
    Path("README.md").write_text("Before\n<!-- leaderboard -->\nold\n<!-- /leaderboard -->\nAfter\n")
    Path("model_cards/mine.md").write_text("Mine")
    with pytest.raises(EvalkitError, match="README"):
        evalkit.leaderboard(check=True)
    for path in Path("results").glob("plain-*.json"):
        path.unlink()
    evalkit.leaderboard()
    text = Path("README.md").read_text()
    assert text.startswith("Before") and text.endswith("After\n") and "Bits per byte" in text and "plain" not in text
    assert Path("model_cards/mine.md").exists() and not Path("model_cards/plain.md").exists()


@pytest.mark.slow
def test_a_suite_runs_what_it_lacks_and_then_needs_nothing(tmp_path, texts_file, monkeypatch):
    save(tmp_path / "model")
    Path("suite.toml").write_text(
        'title = "Mine"\ndefaults = { data = "texts.jsonl", stride = 8 }\n'
        'score = [{ model = "./absent" }, { model = "model", ctx = [16, 32], bos = true }]\n'
    )
    site = evalkit.leaderboard("suite.toml")
    assert [len(table.rows) for table in site.rankings] == [1, 1] and site.records[0].settings.bos
    assert "Unknown model" in site.not_run[0]["Reason"]
    tiny_model(seed=1).save_pretrained("model")
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace('{ model = "./absent" }, ', ""))
    assert (
        len(evalkit.leaderboard("suite.toml").records) == 2 < len(Store(Path("results")).records())
        and not Path("results/not-run.csv").exists()
    )
    shutil.rmtree("model")
    Path(texts_file).unlink()
    before = snapshot()
    monkeypatch.setattr("subprocess.run", None)
    evalkit.leaderboard("suite.toml")
    assert snapshot() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("score = [", "not TOML"),
        ("scores = []", "'scores'"),
        ("score = [{ ctx = 1 }]", "names no model"),
        ('score = [{ model = "a", strid = 1 }]', "entry 1: .*stride"),
        ("score = 3", "names no model"),
    ],
)
def test_a_bad_suite_is_refused_before_anything_runs(content, cause):
    Path("suite.toml").write_text(content)
    with pytest.raises(EvalkitError, match=cause):
        evalkit.leaderboard("suite.toml")


def test_the_committed_tables_are_in_step_with_the_committed_records():
    assert evalkit.leaderboard(out=ROOT / "results", check=True).rankings


def test_a_page_that_evalkit_did_not_write_is_not_overwritten(here):
    Path("results/index.html").write_text("Mine")
    with pytest.raises(EvalkitError, match="would be lost"):
        evalkit.leaderboard()


def test_a_relative_data_folder_holds_for_a_suite_in_another_folder(monkeypatch):
    for folder in ("data", "suites"):
        Path(folder).mkdir()
    Path("data/wiki.valid.raw").write_text("Found, and not WikiText.")
    Path("suites/one.toml").write_text('score = ["gpt2"]')
    monkeypatch.setenv("EVALKIT_DATA_DIR", "data")
    assert "hash differs" in evalkit.leaderboard("suites/one.toml").not_run[0]["Reason"]


@pytest.fixture
def entries_in_this_process(monkeypatch, cli):
    """A suite's entries run here, which saves importing torch for each."""

    def run(words, env, cwd, **_):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            patch.chdir(cwd)
            status, out, _ = cli(*words[words.index("evalkit") + 1 :])
        return subprocess.CompletedProcess(words, status, out)

    monkeypatch.setattr("evalkit.suite.leaderboard.subprocess.run", run)


def test_a_forced_rerun_that_fails_keeps_the_rows_and_cards_and_fails(cli, texts_file, entries_in_this_process):
    Path("suite.toml").write_text(f'score = [{{ model = "{save("./model")}", data = "texts.jsonl" }}]')
    assert cli("leaderboard", "suite.toml")[0] == 0
    Path(texts_file).unlink()
    before = snapshot()
    status, _, err = cli("leaderboard", "suite.toml", "--force")
    assert status == 1 and "There is no file texts.jsonl" in err
    assert {path: its for path, its in snapshot().items() if ".local" not in path.parts}.items() <= before.items()
    assert Path("model_cards/model.md").exists() and cli("leaderboard", "suite.toml")[0] == 0


@pytest.mark.parametrize(("optional", "status"), [("true", 0), ("false", 1)])
def test_a_suite_fails_with_an_entry_unless_that_is_optional(optional, status, cli, entries_in_this_process):
    Path("suite.toml").write_text(f'score = [{{ model = "./absent", data = "python-docs", optional = {optional} }}]')
    assert cli("leaderboard", "suite.toml")[0] == status and "absent" in Path("results/not-run.csv").read_text()


def test_an_adapters_row_follows_its_base_model(texts_file, entries_in_this_process):
    from peft import LoraConfig, get_peft_model

    base = tiny_model()
    base.name_or_path = save("./base", base)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained("lora")
    Path("suite.toml").write_text('score = [{ model = "lora", data = "texts.jsonl" }]')
    evalkit.leaderboard("suite.toml")
    tiny_model(seed=1).save_pretrained("base")
    (row,) = evalkit.leaderboard("suite.toml").rankings[0].rows
    assert row["Loss"] == pytest.approx(evalkit.score("base", data=texts_file, out=None).metrics.loss, abs=1e-5)


def test_a_suite_that_ends_while_another_runs_keeps_its_entries(
    checkpoint, texts_file, entries_in_this_process, monkeypatch
):
    for name, ctx in (("one", 16), ("two", 32)):
        Path(f"{name}.toml").write_text(f'score = [{{ model = "{checkpoint}", data = "texts.jsonl", ctx = {ctx} }}]')
    run = subprocess.run

    def meanwhile(words, **more):
        if "--ctx=16" in words:
            evalkit.leaderboard("two.toml")
        return run(words, **more)

    monkeypatch.setattr(subprocess, "run", meanwhile)
    assert len(evalkit.leaderboard("one.toml").rankings) == 2
    assert [len(its) for its in json.loads(Path("results/suite.lock").read_text())["suites"].values()] == [1, 1]


def test_a_table_that_evalkit_did_not_write_is_not_overwritten(here):
    Path("results/leaderboard.csv").write_text("team,points\n")
    with pytest.raises(EvalkitError, match=r"leaderboard\.csv was not written by evalkit"):
        evalkit.leaderboard()
    assert Path("results/leaderboard.csv").read_text() == "team,points\n"


def test_exports_follow_the_records_once_they_exist(here):
    evalkit.leaderboard(format="latex,json")
    for path in Path("results").glob("plain-*.json"):
        path.unlink()
    with pytest.raises(EvalkitError, match="Out of step"):
        evalkit.leaderboard(check=True)
    evalkit.leaderboard()
    assert not any("plain" in Path("results", name).read_text() for name in ("leaderboard.tex", "leaderboard.json"))


def test_changed_weights_are_seen_in_any_folder_and_leave_their_twins_row(
    tmp_path, texts_file, entries_in_this_process
):
    folder = tmp_path / "trial [2]"
    for name in ("step-1", "best"):
        save(folder / name)
    content = f'defaults = {{ data = "{texts_file}" }}\nscore = ["step-1", "best"]'
    (folder / "suite.toml").write_text(content)
    evalkit.leaderboard(folder / "suite.toml")
    tiny_model(seed=1).save_pretrained(folder / "best")
    rows = evalkit.leaderboard(folder / "suite.toml").rankings[0].rows
    assert len({row["Loss"] for row in rows}) == 2
    Path("suite.toml").write_text(content)
    with pytest.raises(EvalkitError, match="another file name"):
        evalkit.leaderboard("suite.toml")


def test_a_broken_checkpoint_leaves_the_rows_of_those_before_it(texts_file, entries_in_this_process):
    for step in (1, 2):
        save(f"run/checkpoint-{step}", tiny_model(seed=step))
    Path("suite.toml").write_text(f'score = [{{ model = "run/checkpoint-*", data = "{texts_file}" }}]')
    evalkit.leaderboard("suite.toml")
    os.truncate(Path(save("run/checkpoint-3"), "model.safetensors"), 1000)
    for _ in range(2):
        site = evalkit.leaderboard("suite.toml")
        assert site.failed and len(site.rankings[0].rows) == 2


def test_replaced_weights_leave_the_tables_also_when_the_options_change(texts_file, entries_in_this_process):
    for seed, ctx in enumerate(("32", "32,64")):
        model = save("./model", tiny_model(seed=seed))
        Path("suite.toml").write_text(f'score = [{{ model = "{model}", data = "{texts_file}", ctx = "{ctx}" }}]')
        site = evalkit.leaderboard("suite.toml")
    assert {row["Model"] for table in site.rankings for row in table.rows} == {"model"}


def test_a_suite_looks_once_at_the_files_behind_an_older_record(texts_file, entries_in_this_process):
    Path("suite.toml").write_text(f'score = [{{ model = "{save("./model")}", data = "{texts_file}" }}]')
    evalkit.leaderboard("suite.toml")
    for path in Path("results").rglob("*.json"):
        path.write_text(path.read_text().replace('"scoring_version": 2', '"scoring_version": 1'))
    assert [record.scoring_version for record in evalkit.leaderboard("suite.toml").records] == [2]
