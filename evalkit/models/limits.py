"""What a model's structure says about its size and the lengths it can take."""

from typing import Any

from torch import nn

from evalkit.units import LONGEST_CONTEXT

_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_KEYS_KEPT_FIELDS = ("index_topk", "index_topk_blocks", "indexer_budget", "keep_window_size")
# transformers' types of layer whose attention slides, or that have none.
_NEVER_SEE_FAR = {"sliding_attention", "hybrid_sliding", "linear_attention", "conv", "moe", "mlp"}


def text_config(model: nn.Module) -> Any:
    """The language model's config, which multimodal models nest."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def trained_length(model: nn.Module) -> int | None:
    """`evalkit train` notes the context that it really used."""
    return getattr(text_config(model), "trained_ctx", None) or configured_length(model)


def configured_length(model: nn.Module) -> int | None:
    lengths = (getattr(text_config(model), field, None) for field in _LENGTH_FIELDS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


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


def attends_in_chunks(model: nn.Module) -> bool:
    return bool(getattr(text_config(model), "attention_chunk_size", None))


def picks_keys(model: nn.Module) -> bool:
    """Whether its attention is sparse, and keeps the keys that score highest."""
    return any(getattr(text_config(model), field, None) for field in _KEYS_KEPT_FIELDS)


def idle_modules(model: nn.Module) -> list[nn.Module]:
    """The parts of a multimodal model that read pictures or sound, and that text never reaches."""
    config = getattr(model, "config", None)
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "perceiver_config")]
    kinds = tuple(type(part) for part in parts if hasattr(part, "model_type"))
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
