"""What a model's structure says about its size and the lengths it can take."""

from typing import Any

from torch import nn

_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


def text_config(model: nn.Module) -> Any:
    """The language model's config, which multimodal models nest."""
    config: Any = model.config
    return config.get_text_config(decoder=True)


def trained_length(model: nn.Module) -> int | None:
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


def length_with_own_frequencies(model: nn.Module, length: int) -> int:
    """Inputs that give the same value here get the same RoPE frequencies, and may share a pass."""
    config = text_config(model)
    for settings in rope_settings(config):
        if settings.get("rope_type") == "dynamic" and length > config.max_position_embeddings:
            return length
        if settings.get("rope_type") == "longrope" and length > settings["original_max_position_embeddings"]:
            return settings["original_max_position_embeddings"] + 1
    return 0


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The stack of layers: the list of modules with the most parameters."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=parameter_count, default=[]))


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
