"""What users and libraries have put on a live model's modules, and how that carries over to a copy."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, MethodType
from typing import Any

import torch
from torch import nn

from evalkit.errors import EvalkitError
from evalkit.models import internals
from evalkit.models.internals import forward_hooks, output_hooks, own_buffers, own_parameters, users_forward
from evalkit.usercode import PACKAGES_IN_A_FORWARD, is_from_library


def has_user_code(module: nn.Module) -> bool:
    return users_forward(module) is not None or bool(forward_hooks(module))


def foreign_code(model: nn.Module) -> str | None:
    """Names some code in the model that is not its libraries' own, if there is any.

    Such code may act only on long inputs, where no check on a few tokens would see it.
    """
    hooks = internals.global_forward_hooks()
    for module in model.modules():
        hooks += forward_hooks(module)
        if users_forward(module) is not None:
            return "a replaced forward"
        if not is_from_library(type(module).forward) and not is_quantised(module):
            return "a module of its own"
    return None if all(map(is_from_library, hooks)) else "a hook"


def calls_foreign_code(forward: Callable[[], object]) -> bool:
    """Watches which functions are called, and so also finds those that were patched into transformers' own files."""
    packages, tracer_before = set(), sys.gettrace()

    def note(frame: FrameType, *_: object) -> None:
        # Generated code, such as a named tuple's, has no file and may have no module.
        if (name := frame.f_globals.get("__name__", "")) in sys.modules or frame.f_code.co_filename[:1] != "<":
            packages.add(name.partition(".")[0])

    collects = gc.isenabled()
    gc.disable()  # A collection calls other packages' finalizers and callbacks, which are no part of the model.
    sys.settrace(note)
    try:
        forward()
    finally:
        sys.settrace(tracer_before)
        if collects:
            gc.enable()
    return not packages <= PACKAGES_IN_A_FORWARD


def edits_logits(model: nn.Module, head: str) -> bool:
    """Whether users' code sees the logits: in the head, or on the way out of a module that holds the head."""
    path = head.split(".")
    holders = [model.get_submodule(".".join(path[:length])) for length in range(len(path))]
    hooks = [hook for module in holders for hook in output_hooks(module)]
    on_the_way_out = any(map(users_forward, holders)) or not all(map(is_from_library, hooks))
    return has_user_code(model.get_submodule(head)) or on_the_way_out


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
    parameters = [parameter for parameter in own_parameters(module).values() if parameter is not None]
    if parameters:
        are_plain = (type(p) is nn.Parameter and p.element_size() > 1 and p.is_floating_point() for p in parameters)
        return not all(are_plain)
    matrices = [b for b in own_buffers(module).values() if b is not None and b.ndim == 2 and min(b.shape) > 1]
    return hasattr(module, "in_features") and not all(matrix.is_floating_point() for matrix in matrices)
