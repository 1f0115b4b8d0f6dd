"""The context curve."""

import math
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.measures.key_tokens import carry_over
from tests.stand_ins import Copier
from tests.tiny import TEXTS, plain_losses, save, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("bos", [False, True])
def test_every_point_scores_the_same_tokens(bos):
    model, tokenizer = tiny_model(), tiny_tokenizer(adds_bos=bos)
    record = evalkit.curve(model, tokenizer, data=TEXTS, ctx="16,40,100", spans=2)
    documents = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in (TEXTS[0], TEXTS[2])]
    endings = [ids[: start + 8] for ids, start in zip(documents, record.span_starts, strict=True)]
    losses = {
        ctx: np.array([plain_losses(model, [0] * bos + ids[bos - ctx :]) for ids in endings]) for ctx in (16, 40, 100)
    }
    assert (record.metrics.documents, record.metrics.tokens_scored, record.span_documents) == (2, 16, [0, 2])
    for point in record.points:
        assert point.loss.value == pytest.approx(losses[point.ctx][:, -8:].mean(), abs=1e-5)
        assert point.gain.value == pytest.approx(losses[16][:, -8:].mean() - point.loss.value, abs=1e-5)
    assert sum(one.tokens for one in record.positions) == 2 * 99
    for one in record.positions:
        assert one.loss == pytest.approx(losses[100][:, one.start - 1 : one.stop - 1].mean(), abs=1e-5)


def repeating(period):
    """Token ids that only a model which sees a whole period back can predict."""
    np.save("ids.npy", np.tile(np.random.default_rng(0).permutation(np.arange(2, 500))[:period], 12))
    return "ids.npy"


def test_gain_ends_where_the_context_covers_the_repeat():
    record = evalkit.curve(Copier(), tiny_tokenizer(), data=repeating(50), ctx="16,32,64,128,256", spans=8)
    assert record.metrics.saturation_ctx == 64
    assert [point.gain.is_significant for point in record.points] == [False, False, True, True, True]


def test_a_key_model_that_auto_runs_in_bf16_does_not_answer_for_f32(checkpoint, monkeypatch):
    large = tiny_model(num_hidden_layers=4)
    monkeypatch.setattr("evalkit.backends.local.backend._BF16_FROM_PARAMETERS", large.num_parameters() - 1000)
    asked = {"data": TEXTS, "ctx": "16,48", "spans": 1, "key_model": save("./large", large)}
    auto, exact = (evalkit.curve(checkpoint, dtype=dtype, **asked) for dtype in ("auto", "f32"))
    assert auto.settings.dtype == "f32" and auto.key != exact.key


def test_long_ppl_is_over_the_references_key_tokens(tmp_path):
    (tmp_path / "reference.py").write_text(
        "from tests.stand_ins import Copier\nfrom tests.tiny import tiny_tokenizer\n"
        "def make():\n    return Copier(), tiny_tokenizer()\n"
    )
    model, tokenizer, text = tiny_model(), tiny_tokenizer(), TEXTS[0][:150] * 2 + TEXTS[2][:25]
    record = evalkit.curve(
        model, tokenizer, data=[text], ctx="48,128", spans=1, targets=30, key_model="reference.py:make"
    )
    ids = tokenizer(text)["input_ids"][: record.span_starts[0] + 30]
    short, long = (plain_losses(Copier(), ids[-ctx:])[-30:] for ctx in (48, 128))
    is_key = (long < 2) & (short - long > 2)
    assert 0 < record.metrics.key_tokens == is_key.sum() < 30
    for point in record.points:
        assert point.long_ppl == pytest.approx(
            math.exp(plain_losses(model, ids[-point.ctx :])[-30:][is_key].mean()), rel=1e-4
        )


def test_key_tokens_carry_over_by_the_text_they_cover():
    marked = carry_over(np.array([False, True, True, False]), np.array([0, 3, 5, 9, 12]), np.array([1, 4, 7, 9, 10]))
    assert marked.tolist() == [False, True, True, False]


def test_a_line_is_one_model_and_is_plotted(cli, tmp_path, texts_file):
    arguments = ["--model", save(tmp_path / "model"), "--data", texts_file, "--ctx", "16,128"]
    status, out, _ = cli("curve", *arguments, "--extend", "none", "--extend", "yarn")
    assert status == 0 and "yarn:factor=2" in out and "past its trained length" in out and "spans of" in out
    assert len(list(Path("results/plots").glob("model-curve-*.png"))) == 1


def test_documents_that_are_too_short_are_named(checkpoint):
    with pytest.raises(EvalkitError, match="No document has 4,096 tokens"):
        evalkit.curve(checkpoint, data=TEXTS, ctx="16,4k")
