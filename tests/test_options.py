"""No option is ignored, or applied to something that it was not meant for."""

import json
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit import EvalkitError
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

RULER, GRID = {"task": "samples.jsonl"}, {"ctx": 200}


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    Path("samples.jsonl").write_text(json.dumps({"input": "Say it.", "answer_prefix": " It is", "outputs": ["so"]}))
    np.save("ids.npy", np.arange(2, 50))


@pytest.mark.parametrize(
    ("verb", "options", "ignored"),
    [
        *(("needle", RULER, one) for one in ({"depths": 50}, {"seed": 1}, {"limit": 1}, {"trials": 2}, {"think": 9})),
        *(("needle", GRID, one) for one in ({"ruler_match": "all"}, {"split": "test"}, {"encoding": "cp1252"})),
        ("score", {"data": "python-docs"}, {"field": "text"}),
        ("score", {"data": "wikitext-103"}, {"encoding": "cp1252"}),
        ("score", {"data": TEXTS}, {"split": "test"}),
        ("score", {"data": "ids.npy"}, {"field": "text"}),
        ("score", {"memory": "8GiB"}, {"vram": "4GiB"}),
        ("concepts", {"data": TEXTS}, {"model_arg": "width=2"}),
        ("train", {"data": [text * 9 for text in TEXTS], "steps": 2, "ctx": 8}, {"warmup": 5}),
    ],
    ids=str,
)
def test_an_option_that_would_do_nothing_is_refused(verb, options, ignored, checkpoint):
    with pytest.raises(EvalkitError, match="--" + next(iter(ignored)).replace("_", "-")):
        getattr(evalkit, verb)(checkpoint, **options, **ignored)


def test_more_options_that_would_do_nothing(checkpoint):
    record = evalkit.score(checkpoint, data=TEXTS)
    Path("suite.toml").write_text('defaults = { spans = 3 }\nscore = ["gpt2"]')
    for flag, call in {
        "--revision": lambda: evalkit.score(tiny_model(), tiny_tokenizer(), data=TEXTS, revision="step1"),
        "--tokenizer": lambda: evalkit.compare(record, record, tokenizer=checkpoint),
        "--memory": lambda: evalkit.compare(checkpoint, data=TEXTS, against="memory=1GiB"),
        "--force": lambda: evalkit.leaderboard(force=True),
        "'spans'": lambda: evalkit.leaderboard("suite.toml", check=True),
    }.items():
        with pytest.raises(EvalkitError, match=flag):
            call()


def test_rulers_samples_get_the_chat_template_on_request():
    tokenizer = tiny_tokenizer(chat_template="<s>U: {{ messages[0].content }}\nA: ")
    prompts = [
        evalkit.needle_prompt(tiny_model(), tokenizer, at=(0, None, 1), chat=c, **RULER) for c in ("auto", "yes")
    ]
    assert prompts == ["Say it. It is", "<s>U: Say it.\nA: It is"]
    assert evalkit.needle(tiny_model(), tokenizer, chat="yes", max_new_tokens=1, **RULER).settings.chat
    Path("samples.jsonl").write_text(json.dumps({"input": prompts[1], "outputs": ["so"]}))
    with pytest.raises(EvalkitError, match="template already"):
        evalkit.needle(tiny_model(), tokenizer, chat="yes", **RULER)


def test_the_other_model_of_a_comparison_keeps_its_own_tokenizer(cli, checkpoint, texts_file):
    tiny_model(seed=1).save_pretrained("bare")
    tiny_model(seed=2).save_pretrained("bare too")
    other = save("other", tokenizer=tiny_tokenizer(size=300))
    arguments = "compare", "--model", "bare", "--tokenizer", checkpoint, "--data", texts_file, "--json", "--against"
    for model, its_tokenizer in ((other, None), ("bare too", checkpoint)):
        alone = evalkit.score(model, its_tokenizer, data=texts_file, out=None).metrics.loss
        assert json.loads(cli(*arguments, f"model={model}")[1])["second"]["loss"] == pytest.approx(alone, abs=1e-5)
