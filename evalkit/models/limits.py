"""What a model's structure says about its size and the lengths it can take."""

from typing import Any

from torch import nn

from evalkit.models.tokens import Tokenizer
from evalkit.records.schema import ModelFacts
from evalkit.units import LONGEST_CONTEXT

_LENGTH_FIELDS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
)
_KEYS_KEPT_FIELDS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")
# transformers' types of layer whose attention slides, or that have none.
_NEVER_SEE_FAR = {"sliding_attention", "hybrid_sliding", "linear_attention", "conv", "moe", "mlp"}


def text_config(model: nn.Module) -> Any:
    """The language model's config, which multimodal models nest."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def trained_length(model: nn.Module) -> int | None:
    """`evalkit train` notes the context that it really used."""
    return getattr(text_config(model), "trained_ctx", None) or _configured_length(model)


def _configured_length(model: nn.Module) -> int | None:
    lengths = (getattr(text_config(model), field, None) for field in _LENGTH_FIELDS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def rotary_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The language model's modules that hold RoPE frequencies, by name."""
    config = text_config(model)
    return {
        name: module
        for name, module in model.named_modules()
        if any(buffer.endswith("inv_freq") for buffer in module._buffers)
        and isinstance(getattr(module, "config", config), type(config))
    }


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """A config's RoPE settings: one dictionary, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return by_layer_type or ([parameters] if parameters else [])


def rope_type(model: nn.Module) -> str | None:
    """`default`, the scaling that the model already has, or None without RoPE."""
    if not rotary_modules(model) or getattr(text_config(model), "alibi", False):
        return None
    types = {settings.get("rope_type", "default") for settings in rope_settings(text_config(model))}
    return min(types - {"default"}, default="default")


def frequency_class(model: nn.Module, length: int) -> int:
    """Inputs that give the same value here get the same RoPE frequencies, and may share a pass."""
    config = text_config(model)
    is_dynamic = any(settings.get("rope_type") == "dynamic" for settings in rope_settings(config))
    return length if is_dynamic and length > config.max_position_embeddings else int(uses_long_factors(model, length))


def uses_long_factors(model: nn.Module, length: int) -> bool:
    """LongRoPE has one set of frequencies for inputs up to its original length, and another for longer ones."""
    return any(
        settings.get("rope_type") == "longrope" and length > settings["original_max_position_embeddings"]
        for settings in rope_settings(text_config(model))
    )


def sliding_window(model: nn.Module) -> int | None:
    """The window, if every attention layer has it, as in Mistral-7B."""
    config = text_config(model)
    # A config may carry settings that its architecture never reads.
    window = getattr(config, "sliding_window", None) if hasattr(type(config), "sliding_window") else None
    all_slide = _NEVER_SEE_FAR.issuperset(getattr(config, "layer_types", None) or ())
    return window if isinstance(window, int) and window > 0 and all_slide else None


def lift_sliding_window(model: nn.Module, trained: int) -> int:
    """Let a model whose layers all slide see the whole input, as Self-Extend's authors do for Mistral.

    Returns the longest distance that the model was trained on. The model must be the caller's to change.
    """
    window = sliding_window(model)
    if window is None or window > trained:
        return trained
    change_sliding_window(model, window, LONGEST_CONTEXT)  # Not None, which a layer that is typed as sliding refuses.
    return window


def change_sliding_window(model: nn.Module, old: int, new: int) -> None:
    """Some architectures read the config at each call, and others keep a copy in each layer."""
    for holder in (text_config(model), *model.modules()):
        if getattr(holder, "sliding_window", None) == old:
            holder.sliding_window = new


def picks_keys(model: nn.Module) -> bool:
    """Whether its attention is sparse, and keeps the keys that score highest."""
    return any(getattr(text_config(model), field, None) for field in _KEYS_KEPT_FIELDS)


def idle_modules(model: nn.Module) -> list[nn.Module]:
    """The parts of a multimodal model that read pictures or sound, and that text never reaches."""
    config = getattr(model, "config", None)
    kinds = tuple(
        type(part)
        for name in ("vision_config", "audio_config")
        if hasattr(part := getattr(config, name, None), "model_type")
    )
    if not kinds or isinstance(text_config(model), kinds):
        return []
    towers = (module for module in model.modules() if isinstance(vars(module).get("config"), kinds))
    return list(dict.fromkeys(module for tower in towers for module in tower.modules()))


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The stack of layers: the list of modules with the most parameters."""
    idle = set(map(id, idle_modules(model)))
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and id(module) not in idle]
    return list(max(stacks, key=parameter_count, default=[]))


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def read_facts(model: nn.Module, tokenizer: Tokenizer | None) -> ModelFacts:
    rope, positions = rope_type(model), _configured_length(model)
    return ModelFacts(
        architecture=type(model).__name__,
        parameters=parameter_count(model),
        trained_ctx=trained_length(model),
        max_ctx=positions if rope is None and _has_position_table(model, positions) else None,
        rope=rope,
        sliding_window=sliding_window(model),
        remote_code=type(model).__module__.startswith("transformers_modules."),
        uses_bos=tokenizer is not None and tokenizer.uses_bos(),
        adds_bos=tokenizer is not None and tokenizer.adds_bos(),
        template_has_bos=tokenizer is not None and tokenizer.template_has_bos,
        quantization=_quantization(model),
        trained_on=getattr(text_config(model), "trained_on", None),
        has_chat_template=tokenizer is not None and bool(tokenizer.inner.chat_template),
    )


def _quantization(model: nn.Module) -> str | None:
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if settings is None:
        return None
    described = settings if isinstance(settings, dict) else settings.to_dict()
    method = described.get("quant_method", "quantized")
    bits = 4 if described.get("load_in_4bit") else 8 if described.get("load_in_8bit") else described.get("bits")
    return f"{getattr(method, 'value', method)}" + (f" {bits}-bit" if bits else "")


def _has_position_table(model: nn.Module, length: int | None) -> bool:
    """A learned or precomputed table with a row for each position. Some keep a few spare rows."""
    if length is None:
        return False
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)] + list(model.buffers())
    sized_by_config = hasattr(text_config(model), "max_seq_len")  # MPT builds its ALiBi table on each call.
    return sized_by_config or any(0 <= size - length <= 4 for table in tables for size in table.shape)
