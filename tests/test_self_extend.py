"""Self-Extend against its dense form, and RoPE scaling against transformers'."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

import evalkit
from evalkit import EvalkitError
from evalkit.methods.self_extend import SelfExtend, reach
from tests.dense_rules import dense_self_extend
from tests.tensor_meter import TensorMeter
from tests.tiny import (
    TEXTS,
    TRAINED,
    VOCABULARY,
    assert_close_in_bf16,
    each_token_of,
    plain_loss,
    save,
    tiny_model,
    tiny_tokenizer,
    token_losses,
)

ROPE_MODELS = {
    name: (name, {})
    for name in [
        "gpt_neox",
        "llama",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma2",
        "gemma3_text",
        "phi3",
        "olmo2",
        "cohere",
        "smollm3",
        "glm",
        "phi",
        "nanochat",
        "gpt_oss",
    ]
} | {
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "a window longer than the trained length": ("mistral", {"sliding_window": 70}),
    "llama 3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 1e4,
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            }
        },
    ),
}
IDS = torch.randint(2, VOCABULARY, (1, 100), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ROPE_MODELS)
@pytest.mark.parametrize(("group", "window"), [(4, 16), (3, 10)])
def test_the_patch_equals_the_dense_form(name, group, window):
    model = tiny_model(ROPE_MODELS[name][0], **ROPE_MODELS[name][1])
    stock = model(IDS).logits
    with dense_self_extend(model, group, window, TRAINED):
        expected = model(IDS, use_cache=False).logits
    assert (expected - stock).abs().max() > 0.02
    with evalkit.self_extend(model, group=group, window=window):
        assert_close(model(IDS).logits, expected)
        cache = DynamicCache(config=model.config)
        pieces = [model(piece, cache=cache).logits for piece in IDS.split([7, 30, 1, 1, 40, 1, 19, 1], dim=1)]
        assert_close(torch.cat(pieces, dim=1), expected)
    assert torch.equal(model(IDS).logits, stock)
    with evalkit.self_extend(model, group=1, window=window):
        assert_close(model(IDS[:, :TRAINED]).logits, stock[:, :TRAINED])


@pytest.mark.parametrize("model_type", ["mistral", "ministral", "phi3"])
def test_a_window_that_every_layer_has_is_lifted_as_its_authors_do(model_type):
    model, unwindowed = (tiny_model(model_type, sliding_window=window) for window in (40, 10**4))
    stock = model(IDS).logits
    with dense_self_extend(unwindowed, 4, 16, 40):
        expected = unwindowed(IDS, use_cache=False).logits
        loss = plain_loss(lambda ids: unwindowed(ids, use_cache=False), tiny_tokenizer(), TEXTS, 100)
    options = {"data": TEXTS, "ctx": 100}
    with evalkit.self_extend(model, group=4, window=16):
        cache = DynamicCache(config=model.config)
        assert_close(torch.cat([model(piece, cache=cache).logits for piece in IDS.split(45, dim=1)], dim=1), expected)
        inside = evalkit.score(model, tiny_tokenizer(), **options)
    assert torch.equal(model(IDS).logits, stock)
    outside = evalkit.score(model, tiny_tokenizer(), extend="self-extend:group=4,window=16", **options)
    assert [inside.metrics.loss, outside.metrics.loss] == pytest.approx([loss] * 2, abs=1e-5)
    with pytest.raises(EvalkitError, match="reaches 112 tokens"):  # It never saw a distance past its window.
        evalkit.score(model, tiny_tokenizer(), data=TEXTS, ctx=113, extend="self-extend:group=4,window=16")


@pytest.mark.parametrize(
    ("model_type", "changes", "method"),
    [
        ("mistral", {}, "yarn"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "linear"),
        ("cohere2", {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}, "self-extend"),
        ("llama4_text", {}, "self-extend"),
    ],
)
def test_a_method_that_would_extend_no_layer_is_refused(model_type, changes, method):
    with pytest.raises(EvalkitError, match="no layer"):
        evalkit.score(tiny_model(model_type, **changes), tiny_tokenizer(), data=TEXTS, ctx=100, extend=method)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_generate_with_padding_and_chunked_prefill(model_type):
    model, prompts = tiny_model(model_type), [IDS[0, :83], IDS[0, 40:]]
    expected = []
    with dense_self_extend(model, 4, 16, TRAINED):
        for tokens in prompts:
            for _ in range(5):
                tokens = torch.cat([tokens, model(tokens[None], use_cache=False).logits[0, -1:].argmax(-1)])
            expected.append(tokens[-5:].tolist())
    batch = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=1, padding_side="left")
    settings = {"attention_mask": batch != 1, "max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    with evalkit.self_extend(model, group=4, window=16):
        for more in ({}, {"prefill_chunk_size": 25}, {"cache_implementation": "static"}):
            assert model.generate(batch, **settings, **more)[:, -5:].tolist() == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_logit(side):
    model = tiny_model()
    batch = torch.nn.utils.rnn.pad_sequence([IDS[0], IDS[0, :61]], batch_first=True, padding_value=1, padding_side=side)
    with evalkit.self_extend(model, group=4, window=16):
        assert_close(model(batch, attention_mask=batch != 1).logits[1][batch[1] != 1], model(IDS[:, :61]).logits[0])


def test_it_never_sees_the_future_and_never_trains_silently():
    model, changed = tiny_model(), torch.cat([IDS[:, :-1], IDS[:, :1]], dim=1)
    with evalkit.self_extend(model, group=4, window=16), torch.enable_grad():
        logits = model(IDS).logits
        assert torch.equal(model(changed).logits[:, :-1], logits[:, :-1])
        with pytest.raises(EvalkitError, match="inference only"):
            logits.sum().backward()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_score_equals_the_dense_form(dtype, tmp_path):
    model = tiny_model("gemma3_text")
    with dense_self_extend(model, 4, 16, TRAINED):
        expected = each_token_of(lambda ids: model(ids, use_cache=False), 150)
    options = {"data": TEXTS, "ctx": 150, "dtype": dtype}
    saved = {"model": save(tmp_path / "model", model), "extend": "self-extend:group=4,window=16"}
    losses = token_losses(**saved, **options)
    assert_close_in_bf16(losses, expected.expected)
    assert dtype == "bf16" or losses == expected
    with evalkit.self_extend(model, group=4, window=16):
        assert token_losses(model, **options) == pytest.approx(losses, abs=1e-4)
        assert evalkit.score(model, tiny_tokenizer(), **options).settings == evalkit.score(**saved, **options).settings


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gpt2", "has none"),
        ("mamba", "has none"),
        ("hunyuan_v1_dense", "do more than rotate"),
        ("gptj", "has none"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_and_left_as_it_was(model_type, cause):
    model = tiny_model(model_type)
    before = model(IDS[:, :20]).logits
    with pytest.raises(EvalkitError), evalkit.self_extend(model, group=4, window=16):
        pass
    assert torch.equal(model(IDS[:, :20]).logits, before)
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(model, tiny_tokenizer(), data=TEXTS, extend="self-extend")


def test_a_length_past_its_reach_is_refused_with_a_group_that_would_do(checkpoint):
    assert reach(2, 16, TRAINED) == 112
    with pytest.raises(EvalkitError, match=r"reaches 112 tokens .* group=3"):
        evalkit.score(checkpoint, data=TEXTS, ctx=113, extend="self-extend:group=2,window=16")
    model = tiny_model()
    with evalkit.self_extend(model, group=2, window=48), pytest.raises(EvalkitError, match="group=4"):
        model(IDS)


@given(trained=st.integers(8, 10**5), stretch=st.floats(0.1, 200), window=st.none() | st.floats(0.01, 0.99))
def test_the_chosen_group_reaches_the_wanted_length(trained, stretch, window):
    asked = SelfExtend(window=window and max(1, int(window * trained)))
    chosen = asked.resolve(evalkit.Target(wanted := min(int(trained * stretch) + 2, 2**24), trained, "default"))
    assert (wanted - 1) // chosen.group + chosen.window - chosen.window // chosen.group < trained


@pytest.mark.parametrize(
    ("method", "rope", "positions"),
    [
        ("linear", {"rope_type": "linear", "factor": 2.5}, TRAINED),
        ("ntk", {"rope_theta": 500 * 2.5 ** (16 / 14)}, TRAINED),
        ("dynamic", {"rope_type": "dynamic", "factor": 1.0}, TRAINED),
        ("yarn", {"rope_type": "yarn", "factor": 2.5, "original_max_position_embeddings": TRAINED}, 160),
        (
            "llama3",
            ROPE_MODELS["llama 3"][1]["rope_parameters"]
            | {"rope_theta": 500.0, "factor": 2.5, "original_max_position_embeddings": TRAINED},
            160,
        ),
    ],
)
def test_rope_scaling_equals_transformers_and_keeps_the_other_settings(method, rope, positions):
    own = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    scaled = tiny_model("gpt_neox", rope_parameters=own | rope, max_position_embeddings=positions)
    expected = each_token_of(lambda ids: copy.deepcopy(scaled)(ids), 160)
    model = tiny_model("gpt_neox", rope_parameters=own)
    assert token_losses(model, ctx=160, extend=method) == expected != token_losses(model, ctx=160)


def test_rope_that_is_already_scaled_is_not_overwritten():
    with pytest.raises(EvalkitError, match="already scaled"):
        evalkit.score(tiny_model("llama", **ROPE_MODELS["llama 3"][1]), tiny_tokenizer(), data=TEXTS, extend="yarn")


def test_a_researchers_own_method_joins_the_comparison_and_always_runs_afresh(checkpoint, tmp_path):
    path = tmp_path / "mine.py"
    for slower in (2, 4):
        path.write_text(
            f"def stretch(model, ctx, trained_ctx):\n"
            f"    model.model.rotary_emb.inv_freq /= {slower / 2} * ctx / trained_ctx\n" + "#" * slower
        )
        mine, linear = evalkit.score(
            checkpoint, data=TEXTS, ctx=128, extend=[f"{path}:stretch", f"linear:factor={slower}"]
        )
        assert mine.metrics.loss == pytest.approx(linear.metrics.loss, abs=1e-5)
    assert mine.settings.extension.method == "mine.py:stretch"
    assert not any(str(tmp_path) in record.read_text() for record in Path("results").glob("*.json"))


def test_the_patch_runs_under_autocast():
    model = tiny_model()
    with evalkit.self_extend(model, group=4, window=16):
        expected = model(IDS).logits
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(model(IDS).logits.float(), expected, atol=0.3, rtol=0)


def test_doubling_the_length_at_most_doubles_the_working_memory():
    model, peaks = tiny_model(), []
    with evalkit.self_extend(model, group=256, window=16):
        for length in (2048, 4096):  # Past the window: only those tokens have a far part, which is most of the memory.
            run = partial(model, torch.ones(1, 16 + length, dtype=torch.long), use_cache=False, logits_to_keep=1)
            run()  # Masks and angles are cached, and would count or not by what ran before this test.
            with TensorMeter() as meter:
                run()
            peaks.append(meter.peak_bytes)
    assert peaks[0] < peaks[1] <= 2 * peaks[0]
