"""A model's rotary position embeddings (RoPE): their modules and settings, and how they depend on an input's length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.models.internals import own_buffers
from evalkit.models.limits import text_config


def rotary_modules(model: nn.Module) -> list[nn.Module]:
    """The language model's modules that hold RoPE frequencies. A vision tower's have another type of config."""
    config = text_config(model)
    holders = [module for module in model.modules() if any(name.endswith("inv_freq") for name in own_buffers(module))]
    return [module for module in holders if isinstance(getattr(module, "config", config), type(config))]


def _settings(model: nn.Module) -> dict[str, dict[str, Any]]:
    """The config's RoPE settings for each type of layer, or under "" if all layers share them."""
    parameters = getattr(text_config(model), "rope_parameters", None) or {}
    by_layer_type = {name: value for name, value in parameters.items() if isinstance(value, dict)}
    return by_layer_type or ({"": parameters} if parameters else {})


def rope_type(model: nn.Module) -> str | None:
    """`default`, the scaling that the model already has, or None without RoPE."""
    if not rotary_modules(model) or getattr(text_config(model), "alibi", False):
        return None
    types = {settings.get("rope_type", "default") for settings in _settings(model).values()}
    return min(types - {"default"}, default="default")


def frequency_class(model: nn.Module, length: int) -> int:
    """Inputs that give the same value here get the same RoPE frequencies, and may share a pass."""
    is_dynamic = any("dynamic" in settings.get("rope_type", "") for settings in _settings(model).values())
    is_rescaled = is_dynamic and length > text_config(model).max_position_embeddings
    return length if is_rescaled else int(uses_long_factors(model, length))


def uses_long_factors(model: nn.Module, length: int) -> bool:
    """LongRoPE has one set of frequencies for inputs up to its original length, and another for longer ones."""
    long_ropes = [settings for settings in _settings(model).values() if settings.get("rope_type") == "longrope"]
    return any(length > settings["original_max_position_embeddings"] for settings in long_ropes)


def far_seeing_settings(model: nn.Module, trained: int) -> list[tuple[dict[str, Any], int]]:
    """The settings of the layers that can meet a distance past `trained`, each with their rotary width."""
    if not (by_layer_type := _settings(model)):
        raise EvalkitError(f"{type(model).__name__} does not use transformers' RoPE code, so it cannot be scaled.")
    slides = 0 < (getattr(text_config(model), "sliding_window", None) or 0) <= trained
    frequencies = {name: buffer for module in rotary_modules(model)[::-1] for name, buffer in module.named_buffers()}
    return [
        (settings, 2 * len(frequencies.get(f"{layer_type}_inv_freq".lstrip("_"), ())))
        for layer_type, settings in by_layer_type.items()
        if not (slides and layer_type == "sliding_attention")
    ]


def apply_config(model: nn.Module, max_positions: int) -> None:
    """Compute the frequencies again, after the config's RoPE settings were changed."""
    text_config(model).max_position_embeddings = max_positions
    for module in rotary_modules(model):
        if _settings(module) != _settings(model):  # As in Granite SWA, whose layers' modules have copies of the config.
            raise EvalkitError(f"{type(model).__name__} keeps RoPE settings for each layer, so it cannot be scaled.")
        _adopt(module, _fresh(module))


def refresh(model: nn.Module) -> None:
    """Undo what use does to a live model's frequencies: a cast to 16 bits, or a long input under dynamic RoPE.

    Frequencies that differ from the config's in any other way are their owner's choice, and stay.
    """
    for module in (module for module in rotary_modules(model) if hasattr(module, "rope_type")):
        fresh = _fresh(module)
        computed = own_buffers(fresh)
        pairs = [(old, computed[name]) for name, old in module.named_buffers() if computed.get(name) is not None]
        rounded = any(
            all(torch.equal(old.float(), new.to(dtype).float()) for old, new in pairs)
            for dtype in (torch.bfloat16, torch.float16)
        )
        if rounded or rope_type(model) == "dynamic":
            _adopt(module, fresh)


def restorer(model: nn.Module) -> Callable[[], None]:
    """A function that puts the rotary modules back as they are now. Dynamic RoPE remembers its longest input."""
    tables = [table for module in rotary_modules(model) for table in (vars(module), own_buffers(module))]
    copies = [dict(table) for table in tables]

    def restore() -> None:
        for table, saved in zip(tables, copies, strict=True):
            table.clear()
            table.update(saved)

    return restore


def _fresh(module: Any) -> nn.Module:
    with torch.device("cpu"):
        fresh = type(module)(module.config)
    return fresh.to(next(module.buffers()).device).eval()


def _adopt(module: nn.Module, fresh: nn.Module) -> None:
    """Take the fresh module's frequencies and settings. Hooks, and whatever else its owner added, stay."""
    of_every_module = vars(nn.Module())
    vars(module).update({name: value for name, value in vars(fresh).items() if name not in of_every_module})
    own_buffers(module).update(own_buffers(fresh))
