"""Paired comparisons of records and of set-ups."""

from pathlib import Path

import pytest
import torch

import evalkit
from evalkit import EvalkitError
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer


def test_kl_equals_a_dense_float64_form(checkpoint, tmp_path):
    other = tiny_model(seed=1)
    found = evalkit.compare(checkpoint, against={"model": save(tmp_path / "other", other)}, data=TEXTS, ctx=400)
    with torch.no_grad():
        inputs = [torch.tensor([tiny_tokenizer()(text)["input_ids"]]) for text in TEXTS]
        log_p, log_q = (
            torch.cat([one(ids).logits[0, :-1] for ids in inputs]).double().log_softmax(1)
            for one in (tiny_model(), other)
        )
    kl = (log_p.exp() * (log_p - log_q)).sum(1)
    assert found.divergence.kl.value == pytest.approx(float(kl.mean()), abs=1e-5)
    assert [gap.kl for gap in found.divergence.worst_tokens] == pytest.approx(kl.topk(10).values.tolist(), abs=1e-4)
    assert all(gap.context + gap.token in TEXTS[gap.document - 1] for gap in found.divergence.worst_tokens)
    assert found.divergence.top1_agreement == pytest.approx(float((log_p.argmax(1) == log_q.argmax(1)).double().mean()))
    alone = [evalkit.score(model, data=TEXTS, ctx=400).metrics.loss for model in (checkpoint, tmp_path / "other")]
    assert [found.first.loss, found.second.loss] == pytest.approx(alone, abs=1e-5)
    assert found.difference.value == pytest.approx(alone[1] - alone[0], abs=1e-5)


def test_a_model_does_not_differ_from_itself(checkpoint):
    found = evalkit.compare(checkpoint, against={"dtype": "f32"}, data=TEXTS)
    assert (found.divergence.kl.value, found.divergence.top1_agreement, found.difference.value) == (0, 1, 0)
    assert not found.difference.is_significant and not found.documents


@pytest.mark.parametrize(
    ("change", "has_kl"),
    [("dtype=bf16-native", True), ("extend=linear:factor=2", True), ("ctx=16", False), ("bos=yes", False)],
)
def test_any_option_may_differ(change, has_kl, cli, checkpoint, texts_file):
    arguments = ["compare", "--model", checkpoint, "--data", texts_file, "--against", change]
    status, out, _ = cli(*arguments)
    assert status == 0 and "B - A" in out and ("top-1 agreement" in out) == has_kl
    assert cli(*arguments)[1] == out


def test_records_of_different_tokenizers_compare_by_bytes(cli, checkpoint, tmp_path):
    other = save(tmp_path / "other", tokenizer=tiny_tokenizer(adds_bos=True, size=300))
    first, second = (evalkit.score(model, data=TEXTS * 3) for model in (checkpoint, other))
    found = evalkit.compare(first, second)
    assert found.unit == "bits a byte" and found.difference.is_significant
    assert found.difference.value == pytest.approx(second.metrics.bits_per_byte - first.metrics.bits_per_byte, abs=0.05)
    assert "bits a byte" in cli("compare", *Path("results").glob("*.json"))[1]


def test_different_texts_do_not_compare(checkpoint):
    with pytest.raises(EvalkitError, match="different texts"):
        evalkit.compare(*(evalkit.score(checkpoint, data=TEXTS, limit=limit) for limit in (1, 2)))
    with pytest.raises(EvalkitError, match="same text"):
        evalkit.compare(checkpoint, against={"limit": 1}, data=TEXTS)


def test_a_comparison_reaches_the_leaderboard(checkpoint):
    found = evalkit.compare(checkpoint, data=TEXTS, against="dtype=bf16-native")
    (row,) = evalkit.leaderboard().others[0].rows
    assert (row["A"], row["B"], row["KL"]) == ("tiny, F32", "tiny, BF16 native", found.divergence.kl.value)
