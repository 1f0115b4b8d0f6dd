"""`evalkit show`, and the gate of `compare`."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import evalkit
from evalkit import EvalkitError
from evalkit.records.store import Store
from tests.conftest import FIXTURES, ROOT
from tests.readers import Reader
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

FILES = {"a.txt": TEXTS[0], "<b>.txt": "One.\n<script>alert(1)</script> \x1b[2J é東京 & more\n", "c.txt": TEXTS[1]}


@pytest.fixture
def texts():
    Path("texts").mkdir()
    for name, text in FILES.items():
        Path("texts", name).write_text(text)
    return "texts"


def file_of(record):
    return Store(Path("results").absolute()).path(record)


def text_in(page):
    """Each document's, as a browser would show it."""
    sections = re.findall(r"</summary><div>(.*?)</div>", Path(page).read_text(), re.DOTALL)
    return sorted(html.unescape(re.sub("<[^>]*>", "", section)) for section in sections)


@pytest.mark.parametrize("options", [{}, {"bos": "yes", "stride": 7}, {"protocol": "lm-eval"}, {"ctx": "full"}])
def test_the_worst_tokens_are_those_of_the_table_and_the_model_expected_its_likeliest(options, checkpoint, texts):
    options = {"data": texts, "ctx": 32} | options
    record, table = evalkit.score(checkpoint, **options), evalkit.token_losses(checkpoint, **options)
    found, model, tokenizer = evalkit.show(file_of(record), top=6), tiny_model(), tiny_tokenizer()
    worst = table.nlargest(6, "loss")
    assert [(token.document_name, token.token) for token in found.tokens] == list(
        zip(worst.document_name, worst.token, strict=True)
    )
    for token, row in zip(found.tokens, worst.itertuples(), strict=True):
        ids = tokenizer(FILES[row.document_name], add_special_tokens=False)["input_ids"][: row.position]
        read = ids[len(ids) - row.context :] if row.context <= len(ids) else [tokenizer.bos_token_id, *ids]
        read = [tokenizer.bos_token_id, *read[1:]] if options.get("bos") else read
        with torch.no_grad():
            logits = model(torch.tensor([read])).logits[0, -1]
        assert token.losses == pytest.approx([-logits.log_softmax(0)[row.token_id].item()], abs=1e-4)
        assert token.expected == [tokenizer.decode(logits.argmax())]
    hardest = np.argmax(np.divide(record.documents.nats, record.documents.bytes))
    assert found.documents[0].name == record.document_names[hardest] and not found.notes


@pytest.mark.parametrize(
    "changes",
    [
        {"extend": "streaming:sinks=2", "cache": "q4_0:rotate=no"},
        {"extend": "yarn", "weights": "q8_0", "dtype": "bf16"},
    ],
)
def test_a_changed_model_is_set_up_again_from_its_record(changes, checkpoint, texts):
    found = evalkit.show(evalkit.score(checkpoint, data=texts, ctx=100, **changes), top=1)
    assert found.tokens[0].expected and not found.notes


def test_it_finds_the_model_and_the_text_from_another_folder_and_prints_text_safely(texts, cli, monkeypatch):
    path = file_of(evalkit.score(save("./model"), data=texts, ctx=32))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, out, err = cli("show", path, "--top=300", "--html=page.html")
    assert status == 0 and "<b>.txt, line 2" in out and "\x1b" not in out and "expected" in out, err
    assert text_in("page.html") == sorted(FILES.values()) and "<script>" not in Path("page.html").read_text()
    assert str(Path.cwd().parent) not in path.read_text()


def test_two_tokenizers_are_compared_where_both_cut(checkpoint, texts):
    other = save("./other", tiny_model(seed=1), tiny_tokenizer(size=300))
    records = [evalkit.score(model, data=texts, ctx=32, bos="yes") for model in (checkpoint, other)]
    found = evalkit.show(*records, top=10_000, html="page.html")
    gaps = [float(value) for value in re.findall(r'title="([^"]+)"', Path("page.html").read_text())]
    assert sum(gaps) == pytest.approx(sum(records[1].documents.nats) - sum(records[0].documents.nats), rel=0.01)
    assert found.tokens[0].losses[1] - found.tokens[0].losses[0] == pytest.approx(max(gaps), rel=0.01)
    assert text_in("page.html") == sorted(FILES.values()) and len(found.tokens[0].expected) == 2


def test_a_long_text_gives_a_page_of_its_worst_documents(checkpoint, texts, monkeypatch):
    monkeypatch.setattr("evalkit.diagnosis.coloured.MOST_PIECES", 20)
    found = evalkit.show(evalkit.score(checkpoint, data=texts, ctx=32), html="page.html")
    (shown,) = text_in("page.html")
    assert FILES[found.documents[0].name].startswith(shown) and "first 20 tokens" in found.notes[0]


def test_the_page_never_goes_among_the_published_files_or_over_another(checkpoint, texts):
    record = evalkit.score(checkpoint, data=texts, ctx=32)
    Path("mine.html").write_text("Mine")
    for path, cause in (("results/text.html", "publishing"), ("results/a/b.html", "publishing"), ("mine.html", "lost")):
        with pytest.raises(EvalkitError, match=cause):
            evalkit.show(record, html=path)
    for _ in range(2):
        evalkit.show(record, html="results/.local/text.html")
    assert Path("mine.html").read_text() == "Mine"


def test_what_has_changed_or_gone_is_named_and_the_documents_still_show(texts):
    record = evalkit.score(model := save("./model"), data=texts, ctx=32)

    def note():
        found = evalkit.show(file_of(record))
        assert len(found.documents) == 3 and not found.tokens
        return found.notes[0]

    shutil.copytree(model, "kept"), shutil.copytree(texts, "kept texts")
    tiny_model(seed=1).save_pretrained(model)
    assert "is not the record's" in note()
    Path(texts, "a.txt").write_text("Changed")
    assert "has changed" in note() and evalkit.show(record, model="kept", data="kept texts").tokens
    with pytest.raises(EvalkitError, match="has changed"):
        evalkit.show(record, html="page.html")
    shutil.rmtree("results/.local")
    assert "--force" in note()


def test_a_record_never_makes_code_run_by_itself(checkpoint, texts):
    Path("method.py").write_text("from pathlib import Path\nPath('ran').touch()\ndef idle(*_):\n    pass\n")
    record = evalkit.score(checkpoint, data=texts, ctx=32, extend="method.py:idle")
    Path("ran").unlink()
    assert "--extend" in evalkit.show(record).notes[0] and not Path("ran").exists()
    assert evalkit.show(record, extend="method.py:idle").tokens[0].expected
    live = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "data": TEXTS}
    record = evalkit.score(**live, ctx=32)
    assert not evalkit.show(record).tokens and evalkit.show(record, **live).tokens


def test_a_chats_marks_are_spelt_out():
    model = save(
        "./chat", tokenizer=tiny_tokenizer(chat_template="{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    )
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It is said."}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}))
    found = evalkit.show(evalkit.score(model, data="chats.jsonl"), top=99, html="page.html")
    assert "</s>" in [token.token for token in found.tokens] and "It is said.</s>" in text_in("page.html")[0]


def test_failed_trials_come_with_their_replies_and_lead_to_their_prompts(checkpoint, cli):
    grid = "--model", checkpoint, "--ctx=200,256", "--depths=0,50", "--trials=2", "--max-new-tokens=2"
    tasks = "--model", checkpoint, "--ctx=512", "--task=dense-keys", "--samples=3", "--max-new-tokens=2"
    for verb, words, trials in (("needle", grid, 8), ("tasks", tasks, 3)):
        cli(verb, *words)
        (record,) = evalkit.load(kind=verb)
        out, found = cli("show", file_of(record), "--top=3")[1], evalkit.show(record, top=3)
        assert f"{trials} of {trials} replies fell short" in out and len(found.failures) == 3
        for failure, place in zip(found.failures, re.findall(r"--show-prompt (.*)\)", out), strict=True):
            assert repr(failure.trial.answer) in out
            assert failure.trial.expected[0] in cli(verb, *words, "--show-prompt", *shlex.split(place))[1]
    assert "--html does nothing" in cli("show", file_of(record), "--html=page.html")[2]


def test_a_curves_spans_are_named(checkpoint, texts):
    record = evalkit.curve(checkpoint, data=texts, ctx="16,64", spans=2, targets=8)
    found = evalkit.show(record)
    assert [span.document_name for span in found.spans] == ["a.txt"] * 2  # The others are too short.
    assert np.mean([span.losses[64] for span in found.spans]) == pytest.approx(record.points[1].loss.value)


def test_every_stored_record_is_shown_or_refused(cli):
    for path in [*FIXTURES.glob("*.json"), *sorted(ROOT.glob("results/*-score-*.json"))[:1]]:
        status, out, err = cli("show", path)
        assert (status == 0 and out) or "only means" in err, (path, err)


def test_the_gate_fails_when_b_is_worse_by_more_than_the_limit(checkpoint, texts, cli):
    pair = evalkit.score(checkpoint, data=texts, ctx=64, weights=["saved", "q4_0"])
    pair.sort(key=lambda record: record.metrics.loss)
    gap, (better, worse) = pair[1].metrics.loss - pair[0].metrics.loss, map(file_of, pair)
    statuses = [
        cli("compare", better, worse, f"--fail-above={limit}")[0] for limit in (0, 0.99 * gap, 1.01 * gap, "nan")
    ]
    assert statuses == [1, 1, 0, 2] and cli("compare", worse, better, "--fail-above=0")[0] == 0
    words = "--model", checkpoint, "--data", texts, "--ctx=32", "--against=weights=q4_0", "--json"
    status, out, err = cli("compare", *words, "--fail-above=-9")
    difference = json.loads(out)["difference"]["value"]
    assert status == 1 and f"B {'loses' if difference > 0 else 'gains'} {abs(difference):.5f}" in err


def test_the_gate_refuses_records_of_other_windows_unless_those_are_what_is_compared(checkpoint, texts, cli):
    short, long = (file_of(evalkit.score(checkpoint, data=texts, ctx=ctx)) for ctx in (8, 64))
    status, _, err = cli("compare", short, long, "--fail-above=9")
    assert status == 2 and "--ctx 8 --stride 4" in err and cli("compare", short, long)[0] == 0
    assert (
        cli("compare", "--model", checkpoint, "--data", texts, "--ctx=8", "--against=ctx=64", "--fail-above=9")[0] == 0
    )


def test_the_gate_takes_the_worst_length_in_points_and_needs_them_all(cli):
    def run(ctx, sees, depths="0,100"):
        record = evalkit.needle(Reader(tiny_tokenizer(), sees=sees), ctx=ctx, depths=depths, trials=2, out=None)
        (path := Path(f"{ctx} {sees} {depths}.json")).write_text(record.model_dump_json())
        return path

    whole, short = run("256,1024", 9999), run("256,1024", 300)
    status, _, err = cli("compare", whole, short, "--fail-above=49")
    assert status == 1 and re.search(r"50.0 ± .* points at 1k", err)
    assert cli("compare", whole, short, "--fail-above=50")[0] == cli("compare", short, whole, "--fail-above=0")[0] == 0
    assert cli("compare", whole, run("256", 9999), "--fail-above=49")[0] == 2
    assert cli("compare", whole, run("256,1024", 300, depths="100"), "--fail-above=49")[0] == 2


def test_a_pairs_title_names_what_differs_and_an_idle_flag_is_refused(checkpoint, texts):
    first, second = (evalkit.score(checkpoint, data=texts, ctx=32, stride=stride) for stride in (8, 16))
    assert re.match(r"B \(.*stride 16\) against A \(.*stride 8\)", evalkit.show(first, second, top=1).title)
    with pytest.raises(EvalkitError, match="--extend does nothing"):
        evalkit.show(first, extend="yarn")
    with pytest.raises(EvalkitError, match="publishing"):
        evalkit.show(first, html="model_cards/text.html")
