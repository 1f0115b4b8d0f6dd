"""The peers' protocols against plain forms of them, and against what the peers themselves gave."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.measures.score import corpus_of
from evalkit.options import ScoreOptions
from tests.tiny import TEXTS, plain_losses, tiny_model, tiny_tokenizer

MODEL, CTX = tiny_model(), 32


def stream(tokenizer):
    return tokenizer("\n\n".join(TEXTS))["input_ids"]


def chunks(ids):
    return [ids[start : start + CTX] for start in range(0, len(ids) - CTX + 1, CTX)]


def hf_guide(tokenizer):
    ids, done = stream(tokenizer), 0
    for start in range(0, len(ids), 12):
        stop = min(start + CTX, len(ids))
        if stop > done:
            yield from plain_losses(MODEL, ids[start:stop])[done - stop :]
        done = stop


def gptq(tokenizer):
    for chunk in chunks(stream(tokenizer)):
        yield from plain_losses(MODEL, chunk)


def llama_cpp(tokenizer):
    ids = stream(tokenizer)
    for chunk in chunks(ids):
        yield from plain_losses(MODEL, [0, *chunk[1:]] if ids[0] == 0 else chunk)[CTX // 2 :]


def lm_eval(tokenizer):
    for text in TEXTS:
        ids = [0, *tokenizer(text, add_special_tokens=False)["input_ids"]]
        for start in range(1, len(ids), CTX):
            stop = min(start + CTX, len(ids))
            yield from plain_losses(MODEL, ids[max(0, stop - CTX - 1) : stop])[start - stop :]


@pytest.mark.parametrize("plain", [hf_guide, gptq, llama_cpp, lm_eval])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_protocol_equals_its_plain_form(plain, adds_bos):
    tokenizer, protocol = tiny_tokenizer(adds_bos), plain.__name__.replace("_", "-")
    losses = list(plain(tokenizer))
    stride = 12 if plain is hf_guide else None
    metrics = evalkit.score(MODEL, tokenizer, data=TEXTS, protocol=protocol, ctx=CTX, stride=stride).metrics
    assert (metrics.tokens_scored, metrics.loss) == (
        len(losses),
        pytest.approx(float(sum(losses)) / len(losses), abs=1e-5),
    )


def test_a_limit_counts_windows_where_the_text_is_one_document(cli, checkpoint, texts_file):
    out = cli("score", "--model", checkpoint, "--data", texts_file, "--protocol", "gptq", "--limit", "2")[1]
    assert "first 2 windows" in out and "126 tokens in 2 windows" in out


def test_a_stride_does_not_fit_disjoint_chunks(checkpoint):
    with pytest.raises(EvalkitError, match="Leave out --stride"):
        evalkit.score(checkpoint, data=TEXTS, protocol="gptq", stride=8)


@pytest.mark.slow
def test_llama_perplexitys_own_result(wikitext, from_hub):
    record = evalkit.score(from_hub("gpt2"), protocol="llama-cpp", ctx=1024, split="validation", limit=8)
    assert record.metrics.loss == pytest.approx(math.log(22.360), abs=1e-3)


@pytest.mark.slow
def test_lm_evals_own_result(wikitext, from_hub):
    metrics = evalkit.score(from_hub("pythia-14m"), protocol="lm-eval").metrics
    assert (metrics.words_scored, metrics.bytes_scored) == (241_335, 1_290_527)
    assert metrics.word_perplexity == pytest.approx(120.4750, rel=1e-4)


@pytest.mark.parametrize(("protocol", "is_token"), [("hf-guide", 1), ("gptq", 1), ("lm-eval", 1), ("llama-cpp", 0)])
def test_text_that_spells_a_special_token_is_read_as_each_peer_reads_it(protocol, is_token):
    tokenizer, text = tiny_tokenizer(), "</s>".join(TEXTS)
    np.save("ids.npy", tokenizer(text, split_special_tokens=not is_token)["input_ids"])
    records = [evalkit.score(MODEL, tokenizer, data=data, protocol=protocol, ctx=CTX) for data in ([text], "ids.npy")]
    assert records[0].metrics.loss == pytest.approx(records[1].metrics.loss, abs=1e-6)


def test_the_peers_read_a_file_as_it_is():
    def is_read_as(text, file, protocol):
        return len({corpus_of(ScoreOptions(data=data, protocol=protocol)).sha256 for data in (file, [text])}) == 1

    saved = "\ufeffOne.\r\nTwo.\r\n"
    Path("a.txt").write_bytes(saved.encode())
    Path("a.jsonl").write_text(json.dumps({"text": saved}))
    assert is_read_as(saved, "a.txt", "llama-cpp") and is_read_as("One.\nTwo.\n", "a.txt", "gptq")
    assert is_read_as(saved, "a.jsonl", "lm-eval") and is_read_as("One.\nTwo.\n", "a.jsonl", "sliding")
