"""Runs a user's model itself on a few tokens, as the reference for the copy that evalkit rebuilds from it."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from evalkit.engine.model import logits_of, restorer, without_cache
from evalkit.models.limits import rotary_modules

_HALVES = (torch.bfloat16, torch.float16)


class _InFloat32(TorchDispatchMode):
    """Widens 16-bit tensors as each operator takes them, so that a cast model computes in F32 and is not copied."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.ops.aten.embedding.default:  # Only the rows that are looked up.
            return _widened(function(*args, **kwargs or {}))
        if function.is_view or function._schema.is_mutable:
            return function(*args, **kwargs or {})
        return function(*tree_map(_widened, args), **tree_map(_widened, kwargs or {}))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


class _AtHeadError(Exception):
    """Stops a forward pass at the head."""


def own_output(model: nn.Module, head: str | None, ids: Tensor) -> Tensor:
    """What the module named `head` is given; without a name, the logits. The model is left as it was."""
    caught: list[Tensor] = []

    def catch(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        caught.append(inputs[0])
        raise _AtHeadError

    devices = (weight.device for weight in model.parameters() if not weight.is_meta)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(vars(module).__setitem__, "training", module.training)
            module.training = False
        for module in rotary_modules(model).values():  # Some change their frequencies with the input's length.
            stack.callback(restorer(module))
        if head:
            stack.enter_context(model.get_submodule(head).register_forward_pre_hook(catch, prepend=True))
        with _InFloat32(), suppress(_AtHeadError):
            caught.append(logits_of(model(ids.to(next(devices, ids.device)), **without_cache(model))))
    return caught[0]
