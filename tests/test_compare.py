"""Paired comparisons of records and of set-ups."""

import copy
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


@pytest.mark.parametrize("other_size", [2500, 2200, 3100])
@pytest.mark.parametrize("own_head", [False, True])
def test_heads_of_several_tiles_other_widths_and_far_offsets(other_size, own_head):
    models = tiny_model("phi", vocab_size=2500), tiny_model("phi", seed=1, vocab_size=other_size)
    models[1].lm_head.bias.data += 500
    if own_head:
        models[1].lm_head.register_forward_hook(lambda *_: None)
    found = evalkit.compare(
        models[0],
        tokenizer=tiny_tokenizer(),
        against={"model": models[1], "tokenizer": tiny_tokenizer()},
        data=TEXTS[:1],
        ctx=400,
    )
    ids, shared = torch.tensor([tiny_tokenizer()(TEXTS[0])["input_ids"]]), min(2500, other_size)
    first, second = (model(ids).logits[0, :-1].detach().double() for model in models)
    log_p, log_q = first[:, :shared].log_softmax(1), second[:, :shared].log_softmax(1)
    losses = [float(torch.nn.functional.cross_entropy(logits, ids[0, 1:])) for logits in (first, second)]
    assert [found.first.loss, found.second.loss] == pytest.approx(losses, abs=2e-5)
    assert found.divergence.kl.value == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum(1).mean()), abs=2e-5)


def test_the_likeliest_token_is_found_in_any_tile():
    model = tiny_model(vocab_size=2500)
    nudged = copy.deepcopy(model)
    nudged.lm_head.weight.data += 0.03 * torch.randn(2500, 128)
    against = {"model": nudged, "tokenizer": tiny_tokenizer()}
    found = evalkit.compare(model, tokenizer=tiny_tokenizer(), against=against, data=TEXTS[:1], ctx=400)
    ids = torch.tensor([tiny_tokenizer()(TEXTS[0])["input_ids"]])
    agreeing = model(ids).logits[0, :-1].argmax(1) == nudged(ids).logits[0, :-1].argmax(1)
    assert 0.2 < found.divergence.top1_agreement == pytest.approx(float(agreeing.double().mean()))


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
