"""The peers' protocols against plain forms of them, and against what the peers themselves gave."""

import math

import pytest

import evalkit
from evalkit import EvalkitError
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


def test_llama_perplexitys_own_result(wikitext, from_hub):
    record = evalkit.score(from_hub("gpt2"), protocol="llama-cpp", ctx=1024, split="validation", limit=8)
    assert record.metrics.loss == pytest.approx(math.log(22.360), abs=1e-3)


def test_lm_evals_own_result(wikitext, from_hub):
    metrics = evalkit.score(from_hub("pythia-14m"), protocol="lm-eval").metrics
    assert (metrics.words_scored, metrics.bytes_scored) == (241_335, 1_290_527)
    assert metrics.word_perplexity == pytest.approx(120.4750, rel=1e-4)
