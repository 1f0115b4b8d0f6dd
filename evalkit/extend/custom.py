"""A researcher's own extension: `--extend file.py:function`."""

import copy

import torch
from torch import nn

from evalkit.errors import EvalkitError, first_line
from evalkit.models.weights import Loaded, from_module
from evalkit.records.schema import Settings
from evalkit.usercode import load_function


def apply_custom(loaded: Loaded, settings: Settings, ctx: int, device: torch.device) -> Loaded:
    """Call `function(model, ctx, trained_ctx)` on an ordinary F32 copy of the model, which it may change at will."""
    reference = settings.extension.method
    function = load_function(reference)
    copies: dict[int, object] = {}
    for name, tensor in (*loaded.structure.named_parameters(), *loaded.structure.named_buffers()):
        stored = loaded.weights[name]()
        own = stored.to(device, torch.float32 if stored.is_floating_point() else None, copy=True)
        copies[id(tensor)] = nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own
    model = copy.deepcopy(loaded.structure, copies).eval()
    try:
        returned = function(model, ctx, settings.trained_ctx)
    except Exception as error:
        raise EvalkitError(
            f"{reference}(model, ctx, trained_ctx) failed: {type(error).__name__}: {first_line(error)}."
        ) from error
    if returned is not None and not isinstance(returned, nn.Module):
        raise EvalkitError(
            f"{reference} must change the model in place or return a model, not a {type(returned).__name__}."
        )
    model = model if returned is None else returned
    return Loaded(model, from_module(model))
