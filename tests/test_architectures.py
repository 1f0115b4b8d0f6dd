"""The engine against each model's own forward."""

import copy
from functools import partial
from types import MethodType
from unittest.mock import patch

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from transformers import AutoModelForCausalLM
from transformers.models.mistral import modeling_mistral

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.body import CacheSupport
from evalkit.backends.local.head import LogitTransform
from evalkit.backends.local.verify import Verifier
from evalkit.kernels import banded
from evalkit.methods import NoMethod
from evalkit.models.live import LiveModel
from tests.conftest import ROOT
from tests.tiny import (
    ARCHITECTURES,
    TEXTS,
    VOCABULARY,
    assert_close_in_bf16,
    each_token_of,
    save,
    tiny_model,
    tiny_tokenizer,
    token_losses,
)

CPU = torch.device("cpu")


def fast_paths_of(model):
    return Verifier(LiveModel(model).load(False, CPU), CPU, VOCABULARY, None).verify(NoMethod(), wants_cache=True)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_checkpoint_equals_its_own_forward(model_type, tmp_path):
    """Saved in BF16, so F32 must not come from the checkpoint's dtype, nor from buffers made in it."""
    folder = save(tmp_path / "model", tiny_model(model_type).bfloat16())
    own = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if model_type == "rwkv":  # It would divide its weights to suit FP16, which its norms' epsilon makes inexact.
        own.config.rescale_every = 0
    tokenizer = save(tmp_path / "tokenizer")  # Some model types insist on a tokenizer class of their own.
    expected = each_token_of(own)
    assert token_losses(folder, tokenizer) == expected
    assert_close_in_bf16(token_losses(folder, tokenizer, dtype="bf16"), expected.expected)


@pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2", "llama", "gemma2", "phi3", "cohere", "gpt_oss"])
def test_common_architectures_get_every_fast_path(model_type):
    """Otherwise the test above would only show that falling back works."""
    fast_paths = fast_paths_of(tiny_model(model_type))
    assert (
        fast_paths.transform
        and fast_paths.attention
        and fast_paths.fuses
        and fast_paths.skips_unscored
        and fast_paths.pads
    )
    assert fast_paths.reads_rows and fast_paths.cache is CacheSupport.REWINDS


def test_only_the_last_layer_skips_the_positions_that_are_not_scored():
    """Their number reaches attention as a keyword. If transformers stopped passing it on, only speed would show it."""
    model, texts = tiny_model(), [" ".join(TEXTS) * 2]  # Enough windows for a batch without the first.
    with patch.object(banded, "attend_for_output", side_effect=banded.attend_for_output) as attend:
        assert token_losses(model, data=texts, stride=8) == each_token_of(model, texts=texts, stride=8)
    queries = [call.args[0].shape[2] for call in attend.call_args_list if call.args[1].shape[2] > 40]
    assert min(queries[::2]) > 40 and min(queries[1::2]) <= 9


def test_a_cap_is_found_even_where_the_logits_are_too_small_to_show_it():
    assert fast_paths_of(tiny_model("gemma2", final_logit_softcapping=90.0)).transform == LogitTransform(1.0, 90.0)


def test_an_unknown_step_after_the_head_falls_back_to_the_models_own():
    model = tiny_model()

    def bend(module, inputs, output):
        output.logits = output.logits + output.logits.sin()

    model.register_forward_hook(bend)
    assert fast_paths_of(model).transform is None
    assert token_losses(model) == each_token_of(model)


@pytest.mark.parametrize("part", ["lm_head", "model.layers.0.mlp", "model.layers.1.mlp.up_proj"])
def test_hooks_on_a_live_model_still_act(part):
    model = tiny_model()
    model.get_submodule(part).register_forward_hook(lambda module, inputs, output: output * 1.5)
    assert token_losses(model) == each_token_of(model)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bf16"}, {"extend": "self-extend", "ctx": 100}, {"extend": "yarn", "ctx": 100}]
)
def test_a_live_model_is_handed_back_as_it_came(options):
    model = tiny_model(tie_word_embeddings=True, attention_dropout=0.5).train()
    before, modules, config = copy.deepcopy(model), list(model.modules()), model.config.to_dict()
    attributes = [set(vars(module)) for module in modules]
    random_state = torch.get_rng_state()
    assert (token_losses(model, **options) == token_losses(model, **options)).all()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(model.modules()) == modules and all(module.training for module in modules)
    assert [set(vars(module)) for module in modules] == attributes
    assert model.config.to_dict() == config and model.config._attn_implementation == "eager"
    for now, then in zip(
        [*model.parameters(), *model.buffers()], [*before.parameters(), *before.buffers()], strict=True
    ):
        assert now.dtype == then.dtype and torch.equal(now, then)


def test_f32_is_f32_under_the_callers_autocast_and_matmul_precision():
    model = tiny_model()
    expected = token_losses(model)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert (token_losses(model) == expected).all()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_rope_frequencies_that_were_cast_to_bf16_are_restored():
    cast = tiny_model(max_position_embeddings=512).bfloat16()
    exact = tiny_model(max_position_embeddings=512)
    exact.load_state_dict(cast.state_dict())
    assert token_losses(cast, ctx=200) == each_token_of(exact, 200)


@pytest.mark.parametrize("dtype", ["bf16", "bf16-native"])
def test_log_softmax_is_never_in_half_precision(dtype):
    model = tiny_model(vocab_size=50257)
    model.lm_head.weight.data.zero_()
    assert token_losses(model, dtype=dtype) == pytest.approx(10.8249, abs=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_mixed_bf16_survives_logits_with_a_large_shared_offset(model_type):
    capped = {"final_logit_softcapping": 2000.0} if model_type == "gemma2" else {}
    model = tiny_model(model_type, tie_word_embeddings=False, **capped)
    model.lm_head.weight.data += 30 * torch.randn(128)
    exact = token_losses(model)
    assert_close_in_bf16(token_losses(model, dtype="bf16"), exact)
    assert abs(token_losses(model, dtype="bf16-native") - exact).mean() > 0.3


def test_native_bf16_is_the_plain_cast(tmp_path):
    folder = save(tmp_path, tiny_model("gpt_neox"))
    cast = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert_close_in_bf16(token_losses(folder, dtype="bf16-native"), each_token_of(cast).expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 16,
            "long_factor": [3.0] * 16,
            "original_max_position_embeddings": 50,
        },
    ],
)
def test_length_dependent_rope_does_not_depend_on_what_ran_before_or_beside(rope):
    model = tiny_model(rope_parameters={"rope_theta": 1e4, **rope})

    def afresh(ids):
        return copy.deepcopy(model)(ids)

    expected = [each_token_of(afresh, ctx) for ctx in (48, 100)]
    model(torch.zeros(1, 300, dtype=torch.long))
    records = evalkit.score(model, tiny_tokenizer(), data=TEXTS, ctx=[48, 100])
    assert [np.load(f"results/.local/{record.key}.npy") for record in records] == expected


def test_a_live_encoder_is_refused():
    with pytest.raises(EvalkitError, match="sees the future"):
        token_losses(tiny_model("bert"))


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_forward_that_a_user_bound_to_a_module_still_acts(offloaded):
    model = tiny_model()
    mlp = model.model.layers[0].mlp
    mlp.forward = MethodType(lambda self, x: 2 * type(self).forward(self, x), mlp)
    expected = each_token_of(model)
    assert token_losses(cpu_offload(model, CPU) if offloaded else model) == expected


def test_a_forward_that_runs_the_original_cannot_pass_for_another_dtype_or_extension():
    model = tiny_model()
    expected, own = token_losses(model), model.forward
    model.forward = lambda *given, **more: own(*given, **more)
    assert token_losses(model) == pytest.approx(expected, abs=1e-4)
    for options in (
        {"dtype": "bf16"},
        {"extend": "yarn:factor=2"},
        {"extend": f"{ROOT}/tests/test_crossed.py:halve_frequencies"},
    ):
        with pytest.raises(EvalkitError, match="plain function"):
            token_losses(model, **options)


def test_quantised_weights_reach_their_own_kernel_unchanged():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.float().T * (0.5 if self.weight.element_size() == 1 else 1)

    model, layer = tiny_model(), Scaled(128, 256, bias=False)
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    model.model.layers[0].mlp.up_proj = layer.eval()
    assert token_losses(model) == each_token_of(model)


def test_attention_that_picks_among_keys_gets_each_window_alone():
    model = tiny_model("doge", keep_window_size=24)  # Equal tokens tie, and which one wins depends on the length.
    texts = [TEXTS[2][:220], TEXTS[1]]
    assert token_losses(model, data=texts) == each_token_of(model, texts=texts)


def test_a_mask_that_shows_keys_outside_its_window(monkeypatch):
    """The window is longer than the check at loading sees."""

    def first_tokens(batch, head, query, key):
        return (key < 4) & (key <= query)

    model = tiny_model("mistral", sliding_window=24)
    windowed = each_token_of(model)
    wider = partial(modeling_mistral.create_sliding_window_causal_mask, or_mask_function=first_tokens)
    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", wider)
    assert windowed != token_losses(model) == each_token_of(model)
