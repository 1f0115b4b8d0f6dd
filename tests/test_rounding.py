"""`--weights`, and the caches that round: against `gguf.quants`, and against dense attention on rounded keys."""

import copy
from functools import partial

import gguf
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local import engine
from evalkit.backends.local.prefix_cache import PrefixCache
from evalkit.kernels import rounding
from evalkit.kernels.bands import Rounding
from evalkit.methods import parse_cache
from evalkit.methods.caches import Cache
from evalkit.records.schema import Extension
from tests.dense_rules import dense
from tests.test_cache import CAPACITY, body_of, plainly, went_on
from tests.tiny import TEXTS, TRAINED, each_token_of, save, tiny_model, tiny_tokenizer, token_losses


def by_gguf(name, tensor):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(tensor.contiguous().numpy(), kind), kind))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_ggmls_types_equal_ggufs_to_the_bit(name):
    torch.manual_seed(0)
    coarse = torch.randint(-254, 255, (500, 64)) / 2  # With halves, and a largest size that both signs reach.
    coarse[:, ::32], coarse[:, 1::32] = 127, -127
    blocks = [torch.randn(2000, 64) * 10 ** torch.randn(2000, 1), coarse, -coarse, torch.zeros(1, 64)]
    values = torch.cat([*blocks, torch.randn(500, 64).bfloat16().float()])
    assert torch.equal(rounding.GGML_TYPES[name](values), by_gguf(name, values))
    short = torch.nn.functional.pad(values[:, :40], (0, 24))
    assert torch.equal(rounding.GGML_TYPES[name](values[:, :40]), by_gguf(name, short)[:, :40])


def plain_cache(text):
    """As the definitions read, on [heads, tokens, width] keys and values."""

    def ggml(vectors, size):
        turn = torch.tensor(scipy.linalg.hadamard(size) / size**0.5, dtype=torch.float32)
        turn = torch.block_diag(*[turn] * (vectors.shape[-1] // size))
        return by_gguf(text[:4], vectors @ turn) @ turn.T

    def between_ends(group, axis):
        lowest, highest = group.amin(axis, keepdim=True), group.amax(axis, keepdim=True)
        step = ((highest - lowest) / (2 ** int(text[-1]) - 1)).clamp(min=1e-30)
        return lowest + step * ((group - lowest) / step).round()

    def kivi(key, value):
        pairs = (key, 1), (value, 2)
        return *(torch.cat([between_ends(part, axis) for part in x.split(32, axis)], axis) for x, axis in pairs), 32

    rotates = "rotate=no" not in text
    return (
        kivi
        if "kivi" in text
        else lambda key, value: (ggml(key, 128 if rotates else 1), ggml(value, 64 if rotates else 1), 0)
    )


@pytest.mark.parametrize("text", ["q8_0", "q4_0", "q4_0:rotate=no", "kivi:bits=2", "kivi:bits=4"])
@pytest.mark.parametrize("way", [{"ctx": 1000}, {"ctx": "full", "stride": 21}])
def test_every_query_reads_rounded_keys_and_values(text, way):
    """A value that lies between two steps may go either way, so the test is by how much of the damage is explained."""
    model = tiny_model("qwen3", head_dim=128, num_hidden_layers=1)
    exact = each_token_of(model, 1000).expected
    with dense(model, Extension(), TRAINED, plain_cache(text)):
        expected = each_token_of(partial(model, use_cache=False), 1000).expected
    assert np.abs(token_losses(model, cache=text, **way) - expected).mean() < 0.03 * np.abs(expected - exact).mean()


def test_a_llamas_keys_are_rounded_in_ggufs_order_of_channels():
    keys, order = torch.randn(1, 2, 9, 64), [pair + 32 * half for pair in range(32) for half in (0, 1)]
    rounded = parse_cache("q4_0:rotate=no").rounding("llama").keys(keys)
    assert torch.equal(rounded[..., order], by_gguf("q4_0", keys[..., order]))


class Smooth(Cache):
    """It goes by groups of tokens as KIVI does, but has no steps at which a rounding error could tip it."""

    def rounding(self, model_type=""):
        def keys(vectors):
            return torch.cat([group - group.mean(2, keepdim=True) / 2 for group in vectors.split(8, 2)], 2)

        return Rounding(keys, torch.tanh, group=8)


@pytest.mark.parametrize(
    "extend", ["none", "self-extend:window=5", "streaming:sinks=3,window=19", "dual-chunk:chunk=14"]
)
@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 90), st.booleans()), min_size=3, max_size=5))
@example([(0, 90, False), (70, 1, False), (71, 1, True), (13, 90, False), (2, 9, False)])
@torch.no_grad()
def test_groups_of_keys_are_the_same_however_a_sequence_is_read(extend, steps):
    body, tokens = body_of("gemma3_text", extend, Smooth()), np.empty(0, np.int32)
    cache = PrefixCache(body, body.fast_paths, CAPACITY, 13)
    for seed, (kept, added, forks) in enumerate(steps):
        tokens = went_on(tokens, kept, added, seed)
        cache, first = cache.fork(tokens) if forks else cache, max(0, len(tokens) - 3)
        expected = plainly(body, went_on(tokens, len(tokens), 5, 0))[first : len(tokens)]  # Later tokens do not matter.
        torch.testing.assert_close(cache.read(tokens, first, kept * (seed % 2)), expected, atol=2e-4, rtol=0)


def test_keys_are_rounded_at_their_true_positions_and_then_moved():
    """A rule that moves queries and keys alike changes no distance, so it must change nothing."""

    class Shifted(evalkit.PositionRule):
        def regions(self, trained_ctx):
            return [evalkit.Region(stop=40), evalkit.Region(query=lambda i: i + 7, key=lambda j: j + 7)]

    model = tiny_model(num_hidden_layers=1)
    for cache in ("q4_0", "kivi"):
        expected = pytest.approx(token_losses(model, ctx=100, cache=cache), abs=1e-4)
        assert token_losses(model, ctx=100, cache=cache, extend=Shifted()) == expected != token_losses(model, ctx=100)


@pytest.mark.parametrize(
    ("model_type", "name", "turned"),
    [("llama", "q4_0", ()), ("gpt2", "q8_0", (".c_",)), ("mixtral", "q4_0", ()), ("gpt_oss", "q4_0", ("experts",))],
)
@torch.no_grad()
def test_weights_equal_a_model_that_gguf_has_rounded(model_type, name, turned, tmp_path, monkeypatch):
    model = tiny_model(model_type).bfloat16().float()
    expected, folder = copy.deepcopy(model), save(tmp_path / "model", copy.deepcopy(model).bfloat16())
    for key, weight in expected.named_parameters():
        if weight.ndim > 1 and key.count(".") > 3 and not any(word in key for word in ("bias", "router", "gate.")):
            view = weight.mT if any(word in key for word in turned) else weight
            view.copy_(by_gguf(name, view))
    evalkit.models.rope.refresh(expected)
    assert token_losses(folder, weights=name) == each_token_of(expected) != token_losses(folder)
    mixed, plans = token_losses(folder, weights=name, dtype="bf16"), engine.fitting_plans
    for choose in (lambda plan: plan.widen_on_use and not plan.streamed_head, lambda plan: plan.streamed_layers == 2):
        monkeypatch.setattr(
            engine, "fitting_plans", lambda *given, c=choose: list(filter(c, plans(*given)))[:1] or plans(*given)
        )
        assert token_losses(folder, weights=name) == each_token_of(expected)
        assert np.abs(token_losses(folder, weights=name, dtype="bf16") - mixed).mean() < 0.01


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("llama", {}, 2 * 128 * 2),
        ("llama", {"cache": "q4_0"}, 2 * 128 * 4.5 / 8),
        ("llama", {"cache": "kivi"}, 2 * 128 * (3 + 13 * 32 / 128) / 8),
        # The four targets stay, and so does the token before them.
        ("llama", {"cache": "knorm:keep=0.25", "extend": "streaming:window=28"}, 2 * 128 * 2 * (27 / 4 + 5) / 128),
        ("gemma3_text", {"cache": "knorm:keep=0.25"}, 128 * 2 * (123 / 4 + 5 + 12) / 128),
        ("mistral", {"extend": "rerope"}, 2 * 128 * 2),
        ("mamba", {}, np.nan),
    ],
)
def test_rows_give_the_caches_bytes_a_token(model_type, options, expected):
    spans = {"data": [" ".join(TEXTS)], "ctx": "8,128", "spans": 1, "out": None}
    table = evalkit.table([evalkit.curve(tiny_model(model_type), tiny_tokenizer(), **spans, **options)])
    assert table["cache_bytes_per_token"].iloc[-1] == pytest.approx(expected, nan_ok=True)


def test_what_cannot_be_rounded_is_refused():
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    latent = tiny_model("deepseek_v3", **sizes, head_dim=16, num_key_value_heads=4)
    for model, cache, cause in [
        (latent, "q8_0", "latent"),
        (tiny_model("mamba"), "q8_0", "evalkit's attention"),
        (tiny_model("bloom"), "q8_0", "evalkit's attention"),
        (tiny_model("llama4_text", attention_chunk_size=40), "kivi", "distance alone"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.score(model, tiny_tokenizer(), data=TEXTS, ctx=48, cache=cache)
    with pytest.raises(EvalkitError, match="Did you mean q4_0"):
        parse_cache("q4")


@pytest.mark.parametrize(
    ("width", "cache", "warns"), [(32, "q4_0", True), (32, "q4_0:rotate=no", False), (64, "q8_0", False)]
)
def test_a_run_says_if_its_heads_cannot_be_rotated(width, cache, warns, caplog):
    evalkit.score(tiny_model(head_dim=width), tiny_tokenizer(), data=TEXTS[1:2], ctx=48, cache=cache, out=None)
    assert ("32 channels are not rotated" in caplog.text) == ("not rotated" in caplog.text) == warns
