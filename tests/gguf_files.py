"""Writes a Hub model of the GPT-2 or SmolLM2 kind as a GGUF file, for llama.cpp's programs."""

import json

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalkit.models.names import hub_id
from tests.tiny import finish_gguf


def write_gguf(name, path, half=False):
    model = AutoModelForCausalLM.from_pretrained(hub_id(name), dtype="float32")
    tokenizer, config = AutoTokenizer.from_pretrained(hub_id(name)), model.config
    is_llama, special = config.model_type == "llama", set(tokenizer.added_tokens_decoder)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size if is_llama else 4 * config.hidden_size,
        "head_count": config.num_attention_heads,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm" if is_llama else "gpt-2",
        "token_list": tokenizer.convert_ids_to_tokens(range(config.vocab_size)),
        "token_types": [gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(config.vocab_size)],
        "token_merges": list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])),
        "bos_token_id": config.bos_token_id,
        "eos_token_id": config.eos_token_id,
    }
    if is_llama:
        settings |= {"head_count_kv": config.num_key_value_heads, "layer_norm_rms_eps": config.rms_norm_eps}
        settings |= {"rope_freq_base": config.rope_parameters["rope_theta"], "add_bos_token": False}
        settings |= {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    else:
        settings["layer_norm_eps"] = config.layer_norm_epsilon
    writer = gguf.GGUFWriter(path, config.model_type)
    for setting, value in settings.items():
        getattr(writer, f"add_{setting}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for its_name, weight in model.state_dict().items():
        if ".c_" in its_name and weight.ndim == 2:
            weight = weight.T
        if "q_proj" in its_name or "k_proj" in its_name:  # There, the two channels that RoPE turns are neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if half and weight.ndim == 2 else weight
        writer.add_tensor(names.get_name(its_name, [".weight", ".bias"]), weight.contiguous().numpy())
    finish_gguf(writer)
