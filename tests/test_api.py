"""The Python calls are typed, and a notebook needs no private file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.run.session import Session
from scripts import write_keywords
from tests.conftest import FIXTURES, ROOT
from tests.tiny import TEXTS, save, tiny_tokenizer

PROGRAM = """
import evalkit

class Mine(evalkit.Method):
    alpha: float = 1
    def install(self, model: object, trained_ctx: int | None) -> None: ...

loss: float = evalkit.score("gpt2", ctx="1k", dtype="bf16", vram="4GiB", bos=True, extend=Mine(alpha=2)).metrics.loss
losses: list[float] = [record.metrics.loss for record in evalkit.score("gpt2", ctx=[256, "1k"], out=None)]
gain: float = evalkit.curve("gpt2", ctx=[256, 512]).points[0].gain.value
found: float = evalkit.needle(["gpt2", "distilgpt2"], ctx=512, depths=[0, 50.5])[0].metrics.accuracy
mean: float = evalkit.tasks("gpt2", ctx="1k", task=["graph", "copying"], within=3, time="20m").lengths[0].margin
worse: bool = evalkit.compare("gpt2", against={"dtype": "bf16"}).difference.is_significant
peak: int = evalkit.plan("gpt2", memory="1GiB").predicted_peak_bytes
read: int = evalkit.plan(["gpt2"], for_="needle", ctx="1k", trials=2, extend=["none", Mine()]).runs[0].tokens
tokens: int = evalkit.load("results", kind="score")[0].metrics.tokens_scored
evalkit.score("gpt2", contxt=512)  # wrong
evalkit.score("gpt2", dtype="fp16")  # wrong
evalkit.score("gpt2").metrics.los  # wrong
evalkit.needle("gpt2", ctx=512).cells[0].acuracy  # wrong
evalkit.curve("gpt2", spans=3)  # wrong
evalkit.plan("gpt2", trials=8)  # wrong
evalkit.plan("gpt2", for_="curve", ctx=[256, 512], stride=8)  # wrong
evalkit.train("gpt2", steps="many")  # wrong
evalkit.scor("gpt2")  # wrong
Mine(alpah=2)  # wrong
"""


@pytest.mark.slow
def test_mypy_rejects_misspelt_options_and_fields_and_wrong_values():
    Path("program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", Path("program.py").resolve()]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", printed))) == wrong, printed


def test_the_keywords_are_in_step_with_the_options():
    assert write_keywords.TARGET.read_text() == write_keywords.module_text(), "Run `make keywords`."


def test_every_public_name_is_there_and_documented():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert all(getattr(evalkit, name) and re.search(rf"\b{name}\b", pages, re.IGNORECASE) for name in evalkit.__all__)


@pytest.mark.parametrize(
    "options", [{"ctx": 32, "bos": True}, {"ctx": "full", "stride": 9}, {"ctx": 32, "protocol": "lm-eval"}], ids=str
)
def test_tokens_spell_the_text_and_their_losses_make_the_score(options, checkpoint):
    texts = [*TEXTS, "Ünïcode, 語 and all."]
    tokens, record = (call(checkpoint, data=texts, **options) for call in (evalkit.token_losses, evalkit.score))
    by_document = tokens.groupby("document")
    assert by_document["loss"].sum().tolist() == pytest.approx(record.documents.nats, rel=1e-5)
    assert tokens["context"].mean() == pytest.approx(record.metrics.mean_context)
    for text, (_, rows) in zip(texts, by_document, strict=True):
        ids = tiny_tokenizer()(text)["input_ids"]
        assert rows["token_id"].tolist() == [ids[at] for at in rows["position"]]
        assert text.endswith(spelt := "".join(rows["token"])) and len(spelt) > len(text) - 8


def test_a_chats_tokens_are_the_assistants(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant: ' * add_generation_prompt }}"
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It is said."}]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns * 2, "id": "first"}))
    tokens = evalkit.token_losses(save(tmp_path / "m", None, tiny_tokenizer(chat_template=template)), data="chat.jsonl")
    assert "".join(tokens["token"]).replace(" I", "I") == "It is said.</s>" * 2
    assert set(tokens["document_name"]) == {"first"}


def test_stored_losses_are_used_and_lost_or_damaged_ones_measured_again(checkpoint, monkeypatch):
    runs, running = [], Session.running
    monkeypatch.setattr(Session, "running", lambda *given: runs.append(1) or running(*given))
    path = Path(f"results/.local/{evalkit.score(checkpoint, data=TEXTS).key}.npy")
    expected = evalkit.token_losses(checkpoint, data=TEXTS)
    assert len(runs) == 1
    for damage in (path.unlink, lambda: path.write_bytes(b"x"), lambda: np.save(path, np.ones(len(expected)))):
        damage()
        assert evalkit.token_losses(checkpoint, data=TEXTS).equals(expected)
    with pytest.raises(EvalkitError, match="one set-up"):
        evalkit.token_losses(checkpoint, data=TEXTS, ctx="16,32")


def test_load_gives_whole_records_from_a_folder_or_a_file(checkpoint, texts_file):
    score = evalkit.score(checkpoint, data=texts_file)
    curve = evalkit.curve(checkpoint, data=texts_file, ctx="16,32")
    assert score.document_names and evalkit.load() == [curve, score]
    assert evalkit.load("results", kind="score") == evalkit.load(next(Path("results").glob("*-score-*"))) == [score]
    for path, kind, cause in [("absent", None, "cannot be read"), ("results", "scores", "Choose score")]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.load(path, kind=kind)


def test_the_table_has_a_row_for_each_figure_of_released_records():
    table, records = evalkit.table(FIXTURES), evalkit.load(FIXTURES)
    assert set(table["kind"]) == {"score", "curve", "needle", "compare", "concepts"}
    for record in records:
        rows = table[table["key"] == record.key]
        if record.kind == "needle":
            assert rows[~rows["control"]]["accuracy"].tolist() == [cell.accuracy for cell in record.cells]
        elif record.kind == "curve":
            assert rows[["ctx", "loss"]].values.tolist() == [[point.ctx, point.loss.value] for point in record.points]
            assert rows["outdated"].notna().all()
        elif record.kind == "compare":
            assert rows["loss"].tolist() == [record.comparison.first.loss, record.comparison.second.loss]
        else:
            assert rows["loss"].tolist() == evalkit.table(record)["loss"].tolist() == [record.metrics.loss]
    assert evalkit.table([]).empty
