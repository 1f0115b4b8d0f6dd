"""A researcher's own extension: `--extend file.py:function`."""

import torch
from torch import nn

from evalkit.errors import EvalkitError, first_line
from evalkit.models.weights import Loaded, from_module, materialise
from evalkit.records.schema import Settings
from evalkit.usercode import load_function


def apply_custom(loaded: Loaded, settings: Settings, ctx: int, device: torch.device) -> Loaded:
    """Call `function(model, ctx, trained_ctx)` on an ordinary F32 copy of the model, which it may change at will."""
    reference = settings.extension.method
    function = load_function(reference)
    model = materialise(loaded, device).eval()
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
    return Loaded(model, from_module(model), is_users=True)
