"""PEFT's adapters, each against PEFT's own forward in F32, on a base model that is saved in BF16."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import evalkit
from evalkit import EvalkitError
from tests.tiny import TEXTS, VOCABULARY, plain_loss, save, tiny_model, tiny_tokenizer

QUERIES = {"target_modules": ["q_proj"]}
ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}
ADAPTERS = {
    "saved modules": peft.LoraConfig(**QUERIES, modules_to_save=["norm", "lm_head"]),
    "pissa": peft.LoraConfig(**QUERIES, init_lora_weights="pissa"),
    "dora": peft.LoraConfig(**QUERIES, use_dora=True),
    "on the table": peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "some tokens": peft.LoraConfig(**QUERIES, trainable_token_indices=list(range(200, 300))),
    "activated": peft.LoraConfig(**QUERIES, alora_invocation_tokens=tiny_tokenizer()(" the")["input_ids"]),
    "ia3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "lokr": peft.LoKrConfig(**QUERIES),
    "vera": peft.VeraConfig(**QUERIES, r=8),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=5),
    "p-tuning": peft.PromptEncoderConfig(num_virtual_tokens=5, encoder_hidden_size=128),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=5),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"), tiny_model().bfloat16())


def trained(base, settings, rows=None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(rows, mean_resizing=False)
    settings.task_type = "CAUSAL_LM"
    torch.manual_seed(0)
    model = peft.get_peft_model(model, settings).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained("adapter")
    return model


def own_loss(model, tokenizer, texts=TEXTS):
    loss = plain_loss(lambda ids: model(input_ids=ids).logits[:, -ids.shape[1] :], tokenizer, texts, 48)
    return pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_pefts_own_loss(kind, base):
    model, options = trained(base, ADAPTERS[kind]), {"data": TEXTS, "ctx": 48, "out": None}
    assert evalkit.score(base, **options).metrics.loss != (expected := own_loss(model, tiny_tokenizer()))
    assert evalkit.score("adapter", **options).metrics.loss == expected
    assert evalkit.score(model, tiny_tokenizer(), **options).metrics.loss == expected


@pytest.mark.parametrize("more", [ENDS, {}, {"trainable_token_indices": [VOCABULARY]}], ids=str)
@pytest.mark.parametrize("rows", [VOCABULARY + 1, VOCABULARY + 64], ids=["exact", "padded"])
def test_an_adapter_with_added_tokens(more, rows, base):
    model, tokenizer = trained(base, peft.LoraConfig(**QUERIES, **more), rows), tiny_tokenizer()
    tokenizer.add_tokens(["statement"])
    tokenizer.save_pretrained("adapter")
    assert evalkit.score("adapter", data=TEXTS, ctx=48).metrics.loss == own_loss(model, tokenizer)


def test_an_adapters_tensor_that_would_go_unused_is_refused(base):
    trained(base, peft.LoraConfig(**QUERIES))
    weights = {name: tensor.clone() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    others = {name.replace("q_proj", "o_proj"): tensor.clone() for name, tensor in weights.items()}
    save_file(weights | others, "adapter/adapter_model.safetensors")
    with pytest.raises(EvalkitError, match=r"scored without the tensor .*o_proj"):
        evalkit.score("adapter", data=TEXTS)
