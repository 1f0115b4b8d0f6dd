"""RoPE scaling, through transformers' own RoPE code."""

from typing import Any

import torch
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.models.limits import rope_settings, rope_type, rotary_modules, text_config
from evalkit.records.schema import Extension


def scale_rope(model: nn.Module, extension: Extension, trained: int) -> None:
    """Rewrite the RoPE settings of a model whose config and modules are its own to change."""
    config, factor = text_config(model), extension.factor
    assert factor is not None
    if not rope_settings(config):
        raise EvalkitError(f"{type(model).__name__} does not use transformers' RoPE code, so it cannot be scaled.")
    by_layer_type = (
        config.rope_parameters if "rope_theta" not in config.rope_parameters else {"": config.rope_parameters}
    )
    is_short = 0 < (getattr(config, "sliding_window", None) or 0) <= trained
    scaled = {
        layer_type: settings
        for layer_type, settings in by_layer_type.items()
        if isinstance(settings, dict) and not (is_short and layer_type == "sliding_attention")
    }
    if not scaled:
        raise EvalkitError(f"{extension.method} would change no layer: all that have RoPE see only a sliding window.")
    for layer_type, settings in scaled.items():
        if extension.method == "ntk":
            width = _rotary_width(model, layer_type)
            settings["rope_theta"] *= factor ** (width / (width - 2))
        else:
            settings.update(rope_type=extension.method, factor=factor)
        if extension.method == "yarn":
            settings["original_max_position_embeddings"] = trained
    config.max_position_embeddings = round(trained * factor) if extension.method == "yarn" else trained
    for module in rotary_modules(model).values():
        _adopt(module, _rebuilt(module))


def refresh_rope(model: nn.Module) -> None:
    """Undo what use does to a live model's frequencies: a cast to 16 bits, or a long input under dynamic RoPE.

    Frequencies that differ from the config's in any other way are their owner's choice, and stay.
    """
    for module in rotary_modules(model).values():
        if not hasattr(module, "rope_type"):
            continue
        fresh = _rebuilt(module)
        pairs = [(buffer, fresh.get_buffer(name)) for name, buffer in module.named_buffers() if name in fresh._buffers]
        rounded = any(
            all(torch.equal(old.float(), new.to(dtype).float()) for old, new in pairs)
            for dtype in (torch.bfloat16, torch.float16)
        )
        if rounded or rope_type(model) == "dynamic":
            _adopt(module, fresh)


def _rebuilt(module: Any) -> nn.Module:
    with torch.device("cpu"):
        fresh = type(module)(module.config)
    return fresh.to(next(module.buffers()).device).eval()


def _adopt(module: nn.Module, fresh: nn.Module) -> None:
    """Take the fresh module's frequencies and settings. Hooks, and whatever else its owner added, stay."""
    of_every_module = vars(nn.Module())
    vars(module).update({name: value for name, value in vars(fresh).items() if name not in of_every_module})
    module._buffers.update(fresh._buffers)


def _rotary_width(model: nn.Module, layer_type: str) -> int:
    name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
    return 2 * len(next(iter(rotary_modules(model).values())).get_buffer(name))
