"""What users and libraries have put on a live model's modules, and how that carries over to a copy."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.usercode import is_from_library

# accelerate's placement and mixed precision, which give way to the plan's.
WRAPPERS = ("forward", "_hf_hook", "_old_forward", "_original_forward")


def users_forward(module: nn.Module) -> Any:
    """A forward that someone set on this one module, under any wrapper of accelerate's or torch.compile's."""
    attributes = vars(module)
    forward = attributes.get("_original_forward", attributes.get("forward"))
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if "_hf_hook" in attributes and isinstance(forward, partial):
        forward = attributes.get("_old_forward")
    is_stock = (
        isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward
    )
    return None if is_stock else forward


def has_user_code(module: nn.Module) -> bool:
    return users_forward(module) is not None or bool(module._forward_hooks or module._forward_pre_hooks)


def foreign_code(model: nn.Module) -> str | None:
    """Names some code in the model that is not its libraries' own, if there is any.

    Such code may act only on long inputs, where no check on a few tokens would see it.
    """
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if users_forward(module) is not None:
            return "a replaced forward"
        if not is_from_library(type(module).forward) and not is_quantised(module):
            return "a module of its own"
    return None if all(map(is_from_library, hooks)) else "a hook"


def rebound(value: Any, module: nn.Module, copy: nn.Module) -> Any:
    """A method of `module` as the same method of `copy`. Anything else comes back as it is."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return MethodType(value.__func__, copy)
    if isinstance(value, partial) and value.args and value.args[0] is module:
        return partial(value.func, copy, *value.args[1:], **value.keywords)
    return value


def require_runs_as_it_is(module: nn.Module, dtype: str) -> None:
    """For a forward that is a closure over the module itself, and so runs that, whatever was planned."""
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    if dtype != "f32" or dtypes - {torch.float32} or module.training:
        raise EvalkitError(
            f"The forward of a {type(module).__name__} was replaced by a plain function, which evalkit can only run "
            "as it is: in F32, after `model.eval()`. Or bind the function with `types.MethodType`."
        )


def is_quantised(module: nn.Module) -> bool:
    """Its weights and their scales only make sense to its own kernels."""
    parameters = [parameter for parameter in module._parameters.values() if parameter is not None]
    packed = [
        buffer
        for buffer in module._buffers.values()
        if buffer is not None and buffer.ndim == 2 and min(buffer.shape) > 1
    ]
    return any(
        type(one) is not nn.Parameter or one.element_size() == 1 or not one.is_floating_point() for one in parameters
    ) or (not parameters and hasattr(module, "in_features") and any(not one.is_floating_point() for one in packed))
