"""Shrinks any architecture's default config, keeping every kind of layer that it has."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig

from tests.tiny import TRAINED, VOCABULARY

# Windows and chunks are longer than the input of the checks at loading, as in real models. So the sweep also tests
# what those checks cannot see.
_LOCAL = 24
_LAYER_COUNTS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_blocks",
    "decoder_layers",
    "num_decoder_layers",
)
_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base
        encoder_hash_byte_group_vocab shape_vocab_size pronunciation_vocab_size""",
    256: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim dff dim_ff d_inner feed_forward_size
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        mamba_d_ssm""",
    128: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size input_embedding_size output_embedding_size hidden_size_global ple_embed_dim
        moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size out_hidden_size
        encoder_ffn_dim mlp_dim backbone_hidden_size adapter_in_dim adapter_out_dim adapter_input_size""",
    TRAINED: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    32: """head_dim global_head_dim swa_head_dim d_head dim_head kv_channels attention_head_size v_head_dim qk_head_dim
        kv_lora_rank q_lora_rank o_lora_rank linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim mamba_headdim index_head_dim indexer_head_dim query_pre_attn_scalar hc_lowrank
        hidden_size_per_layer_input""",
    _LOCAL: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention local_attention_window_len keep_window_size index_topk indexer_budget""",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size",
    8: """n_routed_experts num_experts num_local_experts moe_num_experts mamba_n_heads mamba_num_heads state_size
        mamba_d_state ssm_state_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads index_n_heads index_num_heads indexer_n_heads zero_expert_num num_query_groups""",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_topk
        moe_k n_groups mamba_n_groups""",
    1: "n_group topk_group depth encoder_layers num_encoder_layers conf_num_hidden_layers first_k_dense_replace",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# What the rules above do not give.
_HEAD = {"head_dim": 32}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": _LOCAL,
    "indexer_compress_ratio": 4,
}
_LATENT = {"num_key_value_heads": 4, "per_layer_config": {2: {"kv_lora_rank": 16}}}
_HYBRID = {
    "attention_hidden_size": 256,
    "attention_head_dim": 64,
    "kv_channels": 32,
    "layers_block_type": ["mamba", "hybrid"] * 2,
}


def _in_three_axes(*sections: int) -> dict[str, Any]:
    """Models that see pictures share RoPE's frequencies out among time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"text_config": {"rope_parameters": rope}}


_OWN: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("qwen2_5_vl", "qwen2_5_omni_thinker", "glm4v", "glm46v", "glm_ocr", "glmga"), _in_three_axes(4, 6, 6)
    ),
    "glm4v_moe": _in_three_axes(2, 3, 3),
    "qwen2_vl": _in_three_axes(4, 6, 6) | {"vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 128}},
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEAD),
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    },
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots3_note": {"text_config": _LATENT},
    "dots3_note_text": _LATENT,
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {
        "layer_types": None,
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "n_recurrent_loops": 2,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_num_heads": 2,
        "index_pool_size": 32,
        "index_compression": 4,
        "index_num_local_tokens": 8,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16, "num_key_value_heads": 4},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 8,
        "index_topk_blocks": 3,
    },
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 32, "use_mem_rope": True},
}


def tiny_configs(model_type: str) -> Iterator[dict[str, Any]]:
    """Candidates, the smallest first. Some architectures need all their layers, or a key head for each query head."""
    default = AutoConfig.for_model(model_type).to_dict()
    for layers in (4, None):
        for sizes in (_SIZES, _SIZES | {"num_key_value_heads": 4, "head_dim": None}):
            yield _merged(_shrunk(default, sizes, layers), _OWN.get(model_type, {})) | {"model_type": model_type}


def _shrunk(settings: dict[str, Any], sizes: dict[str, int | None], layers: int | None) -> dict[str, Any]:
    before = next((settings[name] for name in _LAYER_COUNTS if settings.get(name)), None)
    for_each_layer = [its for its in settings.values() if isinstance(its, list) and len(its) == before]
    kept = _of_every_kind(for_each_layer, before, layers) if before and layers else None
    shrunk = {}
    for name, value in settings.items():
        if kept and isinstance(value, list) and len(value) == before:
            value = [value[index] for index in kept]
        if name == "per_layer_config":
            by_place = {int(place): _shrunk(its, sizes, None) for place, its in (value or {}).items()}
            value = {new: by_place[old] for new, old in enumerate(kept or range(before)) if old in by_place}
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value, sizes, layers)
        elif name in sizes and sizes[name] is None:
            continue
        elif name in sizes and type(value) is int:
            value = min(value, sizes[name]) if sizes[name] <= 2 else sizes[name]  # Zero may mean none.
        elif name in sizes and isinstance(value, list):
            value = [sizes[name]] * len(value)
        elif name in _LAYER_COUNTS and kept and value:
            value = len(kept)
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            value = int(name != "bos_token_id")
        elif name == "is_decoder":
            value = True
        shrunk[name] = value
    return shrunk


def _of_every_kind(for_each_layer: list[list[Any]], before: int, wanted: int) -> list[int]:
    """The places of the layers to keep: the first of each kind, the last, and the earliest others."""
    firsts = {repr([its[index] for its in for_each_layer]): index for index in reversed(range(before))}
    order = dict.fromkeys([before - 1, *sorted(firsts.values()), *range(before)])
    return sorted(list(order)[:wanted])


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        name: _merged(settings[name], its) for name, its in changes.items() if name in ("text_config", "attn_config")
    }
    return settings | changes | nested
