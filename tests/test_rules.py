"""Every position rule against its dense form, and a user's own."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

import evalkit
from evalkit import EvalkitError, Region
from evalkit.kernels.bands import Band, Chunks
from evalkit.methods.rope_scaling import DynamicNtk
from evalkit.methods.self_extend import SelfExtend
from evalkit.report import describe
from tests.conftest import ROOT
from tests.dense_rules import dense
from tests.tensor_meter import TensorMeter
from tests.tiny import TEXTS, TRAINED, VOCABULARY, each_token_of, tiny_model, tiny_tokenizer, token_losses

RULES = ["window:window=20", "streaming:sinks=3,window=20", "lm-infinite:sinks=5,window=30", "rerope"]
RULES += ["leaky-rerope:factor=2.5", "dual-chunk:chunk=30,window=7", "string"]
ARCHITECTURES = ["gpt_neox", "llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2", "cohere"]
ARCHITECTURES += ["smollm3", "glm", "phi", "nanochat", "gpt_oss"]
IDS = torch.randint(2, VOCABULARY, (1, 100), generator=torch.Generator().manual_seed(0))
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_rule_equals_its_dense_form_in_one_pass_and_through_the_models_cache(model_type):
    model = tiny_model(model_type)
    stock = model(IDS).logits
    for rule in RULES:
        with evalkit.extend(model, rule) as settings:
            whole, cache = model(IDS).logits, DynamicCache(config=model.config)
            pieces = [model(piece, cache=cache).logits for piece in IDS.split([2, 21, 1, 40, 1, 34, 1], dim=1)]
        with dense(model, settings, TRAINED):
            expected = model(IDS, use_cache=False).logits
        assert (expected - stock).abs().max() > 0.02, rule
        assert_close(whole, expected)
        assert_close(torch.cat(pieces, dim=1), expected)
    assert torch.equal(model(IDS).logits, stock)


@pytest.mark.parametrize(("rule", "model_type"), list(zip(RULES, ARCHITECTURES[4:], strict=False)))
def test_scoring_equals_the_dense_form_in_windows_and_through_evalkits_cache(rule, model_type):
    model = tiny_model(model_type)
    windows = token_losses(model, ctx=150, extend=rule, out="results")
    in_pieces = token_losses(model, data=TEXTS[2:], ctx="full", stride=17, extend=rule)
    (record,) = evalkit.load()
    with dense(model, record.settings.extension, TRAINED):
        assert windows == each_token_of(partial(model, use_cache=False), 150)
        assert in_pieces == each_token_of(partial(model, use_cache=False), 1000, TEXTS[2:])
    assert not record.run.dropped


def test_streaming_equals_a_real_cache_that_drops_a_token_at_each_step():
    """As in StreamingLLM, the cache holds keys before RoPE, and they get their places in it as their positions."""
    from transformers.models.llama import modeling_llama

    model, sinks, size, held, rotate = tiny_model(), 3, 23, {}, modeling_llama.apply_rotary_pos_emb

    def attention(module, query, key, value, *arguments, **keywords):
        stored = torch.cat([held.get(module, torch.empty(0)), torch.stack([key, value])], 3)
        if stored.shape[3] > size:
            stored = torch.cat([stored[:, :, :, :sinks], stored[:, :, :, sinks + 1 :]], 3)
        held[module], (cos, sin) = stored, model.model.rotary_emb(key, torch.arange(stored.shape[3])[None])
        query, key = rotate(query, query, cos[:, -1:], sin[:, -1:])[0], rotate(stored[0], stored[0], cos, sin)[0]
        return torch.nn.functional.scaled_dot_product_attention(query, key, stored[1], enable_gqa=True), None

    with pytest.MonkeyPatch.context() as patch:  # Each token comes alone, so at position 0, which turns nothing.
        patch.setattr(modeling_llama, "eager_attention_forward", attention)
        expected = torch.cat([model(token, use_cache=False).logits for token in IDS.split(1, dim=1)], 1)
    with evalkit.extend(model, "streaming:sinks=3,window=20"):
        assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("rule", RULES)
def test_generate_with_padding_and_chunked_prefill(rule):
    model, prompts = tiny_model(), [IDS[0, :83], IDS[0, 40:]]
    batch = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=1, padding_side="left")
    options = {"attention_mask": batch != 1, "max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    with evalkit.extend(model, rule) as settings:
        written = [model.generate(batch, **options, **more)[:, -3:] for more in ({}, {"prefill_chunk_size": 25})]
    with dense(model, settings, TRAINED):
        for prompt, *replies in zip(prompts, *written, strict=True):
            expected = model(torch.cat([prompt, replies[0]])[None], use_cache=False).logits[0, -4:-1].argmax(-1)
            assert replies[0].tolist() == replies[1].tolist() == expected.tolist()


def test_a_window_also_narrows_sliding_layers_and_needs_no_rope():
    narrow = tiny_model("gemma3_text", sliding_window=8, layer_types=["sliding_attention"] * 2)
    mixed = tiny_model(
        "gemma3_text",
        rope_parameters=dict.fromkeys(
            narrow.config.rope_parameters, narrow.config.rope_parameters["sliding_attention"]
        ),
    )
    assert token_losses(mixed, extend="window:window=8") == each_token_of(narrow)
    gpt2, band = tiny_model("gpt2"), torch.ones(48, 48).tril().triu(-7).log()
    expected = each_token_of(lambda ids: gpt2(ids, attention_mask=band[None, None, : ids.shape[1], : ids.shape[1]]))
    assert token_losses(gpt2, extend="window:window=8") == expected


@given(
    start=st.integers(0, 9),
    width=st.none() | st.integers(1, 20),
    limit=st.none()
    | st.integers(1, 9)
    | st.tuples(st.integers(1, 9), st.integers(0, 2), st.none() | st.integers(1, 2)),
    first=st.integers(0, 30),
    count=st.integers(1, 30),
)
def test_a_bands_pieces_hold_each_of_its_pairs_once(start, width, limit, first, count):
    i, j = np.arange(first + count)[:, None], np.arange(first + count)
    band, expected = (
        Band(start, width and start + width),
        (i >= first) & (start <= i - j) & (i - j < start + (width or 99)),
    )
    if isinstance(limit, int):
        band, expected = Band(band.start, band.stop, sinks=limit), expected & (j < limit)
    elif limit:
        size, nearest, more = limit
        band, back = (
            Band(band.start, band.stop, chunks=Chunks(size, nearest, more and nearest + more)),
            i // size - j // size,
        )
        expected = expected & (nearest <= back) & (back < nearest + (more or 99))
    got = np.zeros_like(expected, int)
    for piece in band.pieces(range(first, first + count)):
        for query in piece.queries:
            causal = [key for key in piece.keys if start <= query - key < (band.stop or 99)]
            got[query, causal if piece.is_causal else piece.keys if piece.is_whole else band.keys_of(query)] += 1
        assert not piece.is_causal or piece.keys.stop == piece.queries.stop - start
    assert (got == expected).all()


@pytest.mark.parametrize("rule", ["streaming", "rerope", "dual-chunk:chunk=300"])
def test_doubling_the_length_at_most_doubles_the_working_memory(rule):
    model, peaks = tiny_model(), []
    with evalkit.extend(model, rule):
        for length in (2048, 4096):
            run = partial(model, torch.ones(1, 64 + length, dtype=torch.long), use_cache=False, logits_to_keep=1)
            run()
            with TensorMeter() as meter:
                run()
            peaks.append(meter.peak_bytes)
    assert peaks[0] < peaks[1] <= 2.05 * peaks[0]


def test_defaults_come_from_the_trained_length_and_idle_or_stretched_rules_are_marked(checkpoint):
    names = ["window", "streaming", "lm-infinite", "rerope", "leaky-rerope", "dual-chunk", "string"]
    records = evalkit.score(checkpoint, data=TEXTS[1:2], ctx=[2000, 8192], trained_ctx=2048, extend=names, out=None)
    assert [describe.extension(record.settings, record.model) for record in records] == [
        *("window:window=2048 (no effect at this length)", "window:window=2048"),
        *("streaming:sinks=4,window=2044 (no effect at this length)", "streaming:sinks=4,window=2044"),
        *("lm-infinite:sinks=10,window=2048 (no effect at this length)", "lm-infinite:sinks=10,window=2048"),
        *["rerope:window=1024"] * 2,
        *["leaky-rerope:window=512,factor=16"] * 2,
        *["dual-chunk:chunk=1536,window=256"] * 2,
        *("string:window=128,shift=682", "string:window=128,shift=682 (past its reach)"),
    ]


def test_a_users_rule_keeps_every_fast_path(checkpoint):
    class Mine(evalkit.PositionRule):
        def regions(self, trained_ctx):
            return [Region(stop=16), Region(query=lambda i: i // 5 + 13, key=lambda j: j // 5)]

    options = {"task": "dense-keys", "ctx": 512, "samples": 3, "max_new_tokens": 2, "trained_ctx": 200, "out": None}
    own, built_in = evalkit.tasks(checkpoint, extend=[Mine(), "self-extend:group=5,window=16"], **options)
    assert own.cells[0].answer_loss == built_in.cells[0].answer_loss and not own.run.dropped
    assert own.run.predicted_peak_bytes - built_in.run.predicted_peak_bytes < 2**26


def test_the_example_rule_equals_its_dense_form(monkeypatch):
    def thirds(rule, i, trained):
        d = i[:, None] - i
        return d < 8, [((d >= 8) & (d < 120), 8 + (i - 8) / 3, i / 3), (d >= 120, 0 * i + 8 + 112 / 3, 0.0 * i)]

    model = tiny_model()
    losses = token_losses(model, ctx=150, extend=f"{ROOT}/docs/examples/own_rule.py:Thirds:window=8", out="results")
    monkeypatch.setattr("tests.dense_rules.regions_of", thirds)
    with dense(model, evalkit.load()[0].settings.extension, TRAINED):
        assert losses == each_token_of(partial(model, use_cache=False), 150)


@pytest.mark.parametrize(
    ("regions", "cause"),
    [
        ([Region(stop=9), Region(stop=9)], "further back"),
        ([Region(), Region(stop=9)], "further back"),
        ([Region(sinks=4)], "sinks must be the last of several"),
        ([Region(stop=1, chunk=8), Region()], "the same `chunk`"),
        ([Region(stop=9), Region(query=lambda i: i / i.max(initial=1))], "that position alone"),
        ([Region(stop=9), Region(key=lambda j: j.no_such_thing)], "no_such_thing"),
        (Region(), "a list of evalkit.Region"),
    ],
)
def test_a_rule_that_is_unsound_is_refused(regions, cause, checkpoint):
    rule = type("Mine", (evalkit.PositionRule,), {"regions": lambda *_: regions, "__module__": __name__})()
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(checkpoint, data=TEXTS, extend=rule)


@pytest.mark.parametrize(
    ("model_type", "rule", "cause"),
    [
        ("gpt2", "streaming", "has none"),
        ("mamba", "window:window=8", "trained length"),
        ("llama4_text", "rerope", "no layer"),
        ("llama", "string:shift=8,window=8", "under its shift"),
        ("llama", "dual-chunk:chunk=8,window=8", "under its chunk"),
    ],
)
def test_what_a_rule_cannot_serve_is_refused(model_type, rule, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(tiny_model(model_type), tiny_tokenizer(), data=TEXTS, extend=rule)


def test_another_trained_length_is_refused_inside_the_block():
    model = tiny_model()
    with evalkit.extend(model, "streaming"):
        assert token_losses(model, trained_ctx=TRAINED) == pytest.approx(token_losses(model))
        with pytest.raises(EvalkitError, match="trained length of 64"):
            token_losses(model, trained_ctx=32)


@pytest.mark.parametrize(
    ("method", "ctx", "remark"),
    [
        (SelfExtend(group=1, window=16), 64, "no effect at this length"),
        (SelfExtend(group=1, window=16), 70, "only lifts the sliding window"),
        (DynamicNtk(factor=1), 128, "no effect at this length"),
        (DynamicNtk(factor=1), 129, None),
    ],
)
def test_no_effect_is_said_only_where_the_number_is_the_unchanged_models(method, ctx, remark):
    assert method.remark(evalkit.Target(ctx, 128, "default", 64 if isinstance(method, SelfExtend) else None)) == remark
