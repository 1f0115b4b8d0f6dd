"""The examples in the README and the docs run: Python as it is, and commands on a tiny model and short texts."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import Trainer, TrainingArguments

import evalkit
from evalkit.suite.entries import read_suite
from tests.conftest import ROOT
from tests.lm_eval_tasks import use_local_tasks
from tests.stand_in_servers import Vllm
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SMALL = {
    "curve": {"--spans": "2"},
    "needle": {"--trials": "1", "--depths": "50", "--max-new-tokens": "2"},
    "tasks": {"--task": "dense-keys", "--samples": "1", "--max-new-tokens": "2"},
    "train": {"--steps": "2", "--batch-size": "1", "--ctx": "8", "--limit": "2", "--validation": "held.txt"},
    "lm-eval": {"--tasks": "choosing", "--include-path": "tasks", "--limit": "2"},
    "concepts": {"--data": "held.txt"},
}
# Lengths in k are divided by this, as is the trained length.
SHRINK = 4
CHAT = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.fixture
def readers_files():
    """What the examples suppose that the reader has."""
    for folder in ("my-checkpoint", "checkpoints/final"):
        save(folder, tiny_model(max_position_embeddings=2048 // SHRINK), tiny_tokenizer(chat_template=CHAT))
    for folder in ("my-texts", "texts"):
        Path(folder).mkdir()
        for number in range(3):
            Path(folder, f"{number}.md").write_text(f"{number}. {' '.join(TEXTS[number:])}\n" * 5)
    Path("book.txt").write_text("\n".join(f"{number}. {TEXTS[0]}" for number in range(15)))
    Path("held.txt").write_text(" ".join(f"Sentence number {number} is held out." for number in range(9)))
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), TEXTS, strict=False)]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}))
    (ruler := Path("ruler-data/128/vt")).mkdir(parents=True)
    (ruler / "validation.jsonl").write_text(json.dumps({"index": 0, "input": TEXTS[0][:300], "outputs": ["A"]}))
    Path("my-suite.toml").write_text('title = "Mine"')
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    for name, ctx in (("FIRST", 32), ("SECOND", 64)):
        record = evalkit.score("my-checkpoint", data="my-texts", ctx=ctx, name=name)
        Path(f"results/{name}.json").write_text(record.model_dump_json())


@pytest.fixture
def server():
    with Vllm(tiny_model(), tiny_tokenizer(chat_template=CHAT)) as running:
        yield running


def at_a_small_size(command, *words):
    changes = dict(SMALL.get(command, {}))
    changes = {} if "ruler-data/" in words else changes
    reads_text = command in ("score", "curve", "train") or (command == "compare" and "--model" in words)
    if reads_text and "chats.jsonl" not in words:
        changes["--data"] = "book.txt" if command == "curve" else "my-texts"
    small = [command]
    for flag, word in zip(("", *words), words, strict=False):
        if flag in ("--model", "--tokenizer") and not re.search("[/:]", word):
            word = "my-checkpoint"
        elif flag == "--memory" and command != "plan":
            word = "8GiB"  # This process already holds more than some of the examples allow.
        elif flag == "--ctx":
            word = re.sub(r"(\d+)(k?)", lambda size: str(int(size[1]) * (1024 if size[2] else 1) // SHRINK), word)
            word = "512,600" if command == "tasks" else word
        if not {flag, word} & {*changes, "--split", "--within"}:
            small.append(word)
    return small + [word for change in changes.items() for word in change]


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_run(page, cli, readers_files, from_hub, server, monkeypatch):
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(re.sub(r"http://localhost:\d+/v1", server.url, line), comments=True)
        if "lm-eval" in words:
            use_local_tasks(Path("tasks").resolve(), monkeypatch)
        if "--concepts" in words:
            from_hub("sentence-transformers/all-MiniLM-L6-v2")
        if words[0] == "make":
            assert subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0, line
        elif line != ". .venv/bin/activate":  # test_crossed.py covers launchers; here their command runs alone.
            words, saved_as = (words[:-2], words[-1]) if words[-2] == ">" else (words, "printed")
            status, out, err = cli(*at_a_small_size(*words[words.index("evalkit") + 1 :]))
            assert status == 0 and out, (line, err)
            Path(saved_as).write_text(out)


@pytest.mark.parametrize("page", pages_with("toml"))
def test_the_suites_entries_run(page, cli, readers_files):
    for content in blocks(page, "toml"):
        Path("suite.toml").write_text(content)
        for entry in read_suite(Path("suite.toml")).entries:
            words = [word for argument in entry.arguments() for word in argument.split("=", 1)]
            status, out, err = cli(*at_a_small_size(*words))
            assert status == 0 and out, (words, err)


def test_the_descriptions_of_tasks_run(cli, checkpoint):
    for folder in ("babi", "intents"):
        Path(folder).mkdir()
    Path("babi/qa1_test.txt").write_text("1 Ann went to the shed.\n2 Where is Ann? \tshed\t1\n")
    for name in ("train", "test"):
        Path(f"intents/{name}.csv").write_text(f"text,category\nA lost card to {name},card\nNo money to {name},cash\n")
    for content in blocks("task-files.md", "TOML"):
        Path("task.toml").write_text(content)
        status, out, err = cli("tasks", "--model", checkpoint, "--task", "task.toml", "--ctx", "256")
        assert status == 0 and "mean" in out, err


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_programs_run_and_print(page, from_hub, capsys):
    from_hub("pythia-14m")
    for code in blocks(page, "python"):
        exec(code, {})
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", pages_with("py"))
def test_the_fragments_run_inside_a_readers_program(page, wikitext, capsys):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    trainer = Trainer(model, TrainingArguments("run", use_cpu=True))
    callbacks = len(trainer.callback_handler.callbacks)
    for code in blocks(page, "py"):
        exec(code, {"evalkit": evalkit, "model": model, "tokenizer": tokenizer, "trainer": trainer, "step": 0})
    assert len(trainer.callback_handler.callbacks) == callbacks + 1 and capsys.readouterr().out
