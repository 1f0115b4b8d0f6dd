"""Every private attribute of transformers, accelerate and `torch.nn.Module` that evalkit reads or sets.

When one of them changes, this is the only file to mend. `tests/test_internals.py` checks each against its library.
"""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

# What accelerate (placement, mixed precision) and torch.compile set on a module to wrap its forward.
FORWARD_WRAPPERS = ("forward", "_hf_hook", "_old_forward", "_original_forward", "_compiled_call_impl")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary, to read or change. Unlike `named_parameters`, it has those that are None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def replace_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    module._parameters = parameters


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def output_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def global_forward_hooks() -> list[Any]:
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]


def users_forward(module: nn.Module) -> Any:
    """A forward that someone set on this one module, under any wrapper of accelerate's or torch.compile's."""
    attributes = vars(module)
    forward = attributes.get("_original_forward", attributes.get("forward"))
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if "_hf_hook" in attributes and isinstance(forward, partial):
        forward = attributes.get("_old_forward")
    is_stock = isinstance(forward, MethodType) and forward == MethodType(type(module).forward, module)
    return None if is_stock else forward


def without_compile(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def offloaded_weights(module: nn.Module) -> Any:
    """accelerate's mapping from the names of the module's weights to their values on disk. None if it has none."""
    return getattr(getattr(module, "_hf_hook", None), "weights_map", None)


def takes_custom_attention(model: nn.Module) -> bool:
    """Whether its layers look their attention function up by name, in transformers' `AttentionInterface`."""
    can_set = getattr(getattr(model, "peft_model", model), "_can_set_attn_implementation", None)
    return can_set is not None and can_set()


def configs_of(model: nn.Module) -> list[Any]:
    """Every config from which a module of the model reads the name of its attention function."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "_attn_implementation")}.values())


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str | None) -> None:
    """For this config alone. The public setter also changes the configs inside it, and may download kernels."""
    config._attn_implementation_internal = name
    if attention_name(config) != name:
        raise RuntimeError("transformers has changed where a config keeps the name of its attention function.")


def choose_experts(config: Any, grouped: bool) -> None:
    """Whether a layer's experts run as one grouped product, or one after another in a Python loop."""
    config._experts_implementation_internal = "grouped_mm" if grouped else "eager"
