"""Nothing private reaches the files that are meant to be published, and commands say when they cannot repeat a run."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit.report.describe import caveat, command
from tests.tiny import TEXTS, save, tiny_tokenizer

SECRET = "Patient Roe owes 4,200 dollars. "
FACTORY = "from tests.tiny import *\ndef build(**given):\n    return tiny_model(), tiny_tokenizer()\n"


def published():
    files = [path for folder in ("results", "model_cards") for path in Path(folder).rglob("*") if path.is_file()]
    return "\n".join(f"{path} {path.read_text(errors='replace')}" for path in files if ".local" not in path.parts)


def test_a_factorys_arguments_are_published_only_if_they_are_plain_numbers_or_switches():
    Path("f.py").write_text(FACTORY)
    given = ["hf_token=hf_madeup", "weights=../bigbank/w.pt", "pin=7391", "width=64", "rate=1e-3", "tied=true"]
    record = evalkit.score("f.py:build", data=TEXTS, model_arg=given)
    evalkit.leaderboard()
    assert not any(secret in published() for secret in ("hf_madeup", "bigbank", "pin=7391"))
    assert "--model-arg width=64 --model-arg rate=1e-3 --model-arg tied=true" in published()
    assert "private arguments are left out" in Path("model_cards/f.build.md").read_text()
    assert "hf_madeup" in Path(f"results/.local/{record.key}.json").read_text()


def test_the_folders_above_a_model_a_text_or_a_suite_are_not_published(cli, tmp_path):
    home = tmp_path / "acme merger"
    for name in ("llama3", "checkpoint-500", "final"):
        evalkit.score(save(home / name), data=TEXTS, ctx=len(name))
    (home / "rows.csv").write_text(f"17,{SECRET.replace(',', '')}\n")
    (home / "samples.jsonl").write_text(json.dumps({"input": TEXTS[1], "outputs": ["a"]}))
    evalkit.needle(home / "llama3", task=home / "samples.jsonl", max_new_tokens=1)
    (home / "suite.toml").write_text(f'score = [{{ model = "llama3", data = "rows.csv" }}, "{home}/gone"]')
    status, _, err = cli("leaderboard", home / "suite.toml")
    assert status == 1 and "Patient Roe" in err and "Patient Roe" in Path("results/.local/suite.lock").read_text()
    assert not any(secret in published() for secret in ("acme", "merger", "Roe"))


def test_excerpts_and_replies_stay_local_unless_asked_for(checkpoint):
    def run(**more):
        gaps = evalkit.compare(checkpoint, data=[SECRET * 2], against="dtype=bf16-native", **more).divergence
        grid = evalkit.needle(checkpoint, task="mine.jsonl", ctx=150, depths=50, max_new_tokens=2, **more)
        return gaps.worst_tokens, grid.cells[0].trials

    Path("mine.jsonl").write_text(
        json.dumps({"needle": "Roe lives in Quaytown.", "question": "?", "answer": "Quaytown"})
    )
    gaps, trials = run()
    assert any("Roe" in gap.context for gap in gaps) and trials[0].expected == ["Quaytown"]
    assert evalkit.leaderboard() and "Roe" not in published() and "Quaytown" not in published()
    assert run() == (gaps, trials) == run(publish_text=True)
    assert "Roe" in published() and "Quaytown" in published()


@pytest.mark.parametrize(
    ("data", "shown", "said"),
    [
        ("src/**/*.py", "'**/*.py'", "Put your own path before tiny, **/*.py."),
        ("src/*/acme/*.py", "'.../*.py'", "cannot name the text"),
        ("src/lib/acme", "acme", "Put your own path before tiny, acme."),
        (TEXTS, "texts", "cannot name the text"),
    ],
    ids=range(4),
)
def test_a_command_repeats_the_text_or_says_that_it_cannot(data, shown, said, checkpoint):
    Path("src/lib/acme").mkdir(parents=True)
    for name in ("a.py", "a.txt"):
        Path("src/lib/acme", name).write_text(TEXTS[1])
    record = evalkit.score(checkpoint, data=data, out=None)
    assert f"--data {shown} " in command(record) and said in caveat(record)


def test_a_python_object_cannot_be_named(checkpoint):
    assert "Python object" in caveat(evalkit.score(checkpoint, tiny_tokenizer(), data="python-docs", limit=1))


def test_a_new_name_replaces_the_old_in_comparisons_and_plots(checkpoint):
    for name in ("codename", "public"):
        evalkit.compare(checkpoint, data=TEXTS, name=name, against="dtype=bf16-native")
        evalkit.curve(checkpoint, data=TEXTS, name=name, ctx="16,32", spans=2)
        evalkit.leaderboard()
    assert "public" in published() and "codename" not in published()


def test_text_is_published_only_while_it_is_asked_for(checkpoint):
    def is_published(**more):
        evalkit.compare(checkpoint, data=[SECRET * 2], against="dtype=bf16-native", **more)
        return "Roe" in published()

    assert is_published(publish_text=True) and not is_published()
    shutil.rmtree("results/.local")
    assert is_published(publish_text=True)


def test_a_command_repeats_depths_encodings_and_folders_with_short_names(checkpoint, cli):
    row = {"needle": "Le café ouvre à {answer}.", "question": "?"}
    Path("mine.jsonl").write_text(json.dumps(row, ensure_ascii=False), "cp1252")
    grid = {"ctx": 150, "depths": 100 / 3, "trials": 1, "max_new_tokens": 1}
    record = evalkit.needle(save("./model"), task="mine.jsonl", encoding="cp1252", **grid)
    assert json.loads(cli(*shlex.split(command(record))[1:], "--json")[1])["key"] == record.key
    record = evalkit.curve(checkpoint, data=TEXTS, ctx="16,32", spans=2, key_model=save("refs/gpt2"))
    assert "--key-model ./gpt2" in command(record)
