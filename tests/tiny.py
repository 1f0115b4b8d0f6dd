"""Tiny random models and tokenizers, and the plain forms that the fast paths are held to."""

import math
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import evalkit

VOCABULARY = 512
TRAINED = 64
TEXTS = [topics["assert"][:420], topics["if"][:90], topics["while"][:260]]

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": TRAINED,
    "ffn_dim": 256,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "word_embed_proj_dim": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_MIXED_LAYERS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "gpt_neox": {},
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {**_MIXED_LAYERS, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _MIXED_LAYERS,
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "cohere": {"logit_scale": 0.4},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gptj": {"rotary_dim": 16},
    "opt": {},
    "bloom": {},
    "falcon": {},
    "mixtral": {},
    "gpt_oss": {**_MIXED_LAYERS, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "llama4_text": {"attention_chunk_size": 12, "intermediate_size_mlp": 256, "no_rope_layers": [1, 0]},
    "mamba": {"state_size": 4},
    "rwkv": {"rescale_every": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tiny_config(model_type, **changes):
    default = AutoConfig.for_model(model_type)
    settable = {
        name: value
        for name, value in _SIZES.items()
        if (name in (default.per_layer_attributes or ()) or hasattr(default, name))
        and not isinstance(getattr(type(default), name, None), property)
    }
    return AutoConfig.for_model(model_type, **(settable | ARCHITECTURES.get(model_type, {}) | changes))


def tiny_model(model_type="llama", seed=0, **changes):
    return randomised(tiny_config(model_type, **changes), seed)


def randomised(config, seed=0, auto=AutoModelForCausalLM):
    """Weights large enough that logits are far from flat, with norms and biases that matter."""
    torch.manual_seed(seed)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and "A_log" not in name:
                parameter.normal_(0, 1.5 / math.sqrt(max(parameter.shape[-1], 128)))
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@cache
def _trained(size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([topics["types"], topics["execmodel"]], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(adds_bos=False, size=VOCABULARY, **settings):
    tokenizer = Tokenizer.from_str(_trained(size))
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **settings)


def save(folder, model=None, tokenizer=None):
    (model or tiny_model()).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_losses(model, ids):
    """The loss of each token after the first, by the model's own forward."""
    ids = torch.tensor([list(ids)])
    output = model(ids)
    logits = output if isinstance(output, torch.Tensor) else output.logits
    return F.cross_entropy(logits[0, :-1].double(), ids[0, 1:], reduction="none")


def plain_loss(*given, **more):
    return float(plain_token_losses(*given, **more).mean())


def token_losses(model, tokenizer=None, **options):
    """evalkit's loss for each token. A mean would let errors cancel."""
    tokenizer = tokenizer or (None if isinstance(model, str | Path) else tiny_tokenizer())
    options = {"data": TEXTS, "ctx": 48, "out": None} | options
    return evalkit.token_losses(model, tokenizer, **options)["loss"].to_numpy(float)


def each_token_of(model, ctx=48, texts=TEXTS, **more):
    """To compare with `token_losses`, within the 1e-4 nats that the docs promise in F32."""
    return pytest.approx(plain_token_losses(model, tiny_tokenizer(), texts, ctx, **more), abs=1e-4)


def assert_close_in_bf16(got, expected):
    """The mean is within the docs' 0.003 nats, and each token is near.

    The worst 2% of tokens are left out: where rounding makes a router pick another expert, a token moves by far more.
    """
    errors = np.asarray(got) - np.asarray(expected)
    errors = errors[np.abs(errors) <= np.quantile(np.abs(errors), 0.98)]
    assert abs(errors.mean()) < 0.003 and np.abs(errors).max() < 0.08


def plain_token_losses(model, tokenizer, texts, ctx, stride=None, bos=False):
    """The sliding protocol, one window at a time."""
    step, losses = min(stride or ctx // 2, ctx - 1), []
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        scored_to = 0 if bos else 1
        for start in range(0, len(ids), step):
            piece = ids[start : start + ctx - bos]
            if new := start + len(piece) - scored_to:
                losses += plain_losses(model, [tokenizer.bos_token_id] * bos + piece)[-new:].tolist()
                scored_to += new
    return np.array(losses)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
