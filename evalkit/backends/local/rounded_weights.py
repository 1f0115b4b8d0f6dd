"""`--weights`: which of a model's weights are rounded, and how."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from evalkit.errors import EvalkitError
from evalkit.kernels.rounding import GGML_TYPES, Round
from evalkit.models.limits import decoder_layers, idle_modules, text_config

# Takes a weight as it is stored, and the dtype that is wanted.
RoundWeight = Callable[[Tensor, torch.dtype], Tensor]
_VALUES_AT_ONCE = 2**18  # So that a large weight needs no large temporaries.
_LEAST_SHARE = 0.8  # Of the layers' matrices. Convolutions and a state-space layer's own are far less than the rest.
_STAYS_EXACT = re.compile(r"(^|[._])(?<!up_)(gate|router)(\.|$)|lora_")


def roundings(model: nn.Module, kind: str) -> dict[str, RoundWeight]:
    """By name: the matrices of the decoder layers, with their experts. As in GPTQ, the tables and the head stay.

    So do routers and adapters, which quantisers leave too.
    """
    kinds, idle = set(map(type, decoder_layers(model))), set(idle_modules(model))  # HRM has two stacks of one kind.
    layers = (module for stack in model.modules() if isinstance(stack, nn.ModuleList) for module in stack)
    inside = {module for layer in layers if type(layer) in kinds and layer not in idle for module in layer.modules()}
    found: dict[str, RoundWeight] = {}
    sizes: dict[str, int] = {}
    for prefix, module in model.named_modules():
        if module in inside and not _STAYS_EXACT.search(prefix):
            axes = _input_axes(module, getattr(text_config(model), "hidden_size", None)).items()
            found |= {f"{prefix}.{name}": partial(_rounded, GGML_TYPES[kind], axis) for name, axis in axes}
            sizes |= {name: each.numel() for name, each in module.named_parameters(prefix, False) if each.ndim > 1}
    if not found:
        raise EvalkitError(f"--weights would change nothing: {type(model).__name__} has no layers of linear weights.")
    if (share := sum(sizes.get(name, 0) for name in found) / sum(sizes.values())) < _LEAST_SHARE:
        raise EvalkitError(
            f"--weights knows the layout of only {share:.0%} of {type(model).__name__}'s layers' weights."
        )
    return found


def _input_axes(module: nn.Module, width: int | None) -> dict[str, int]:
    """Blocks run along the axis that a product sums over."""
    if isinstance(module, nn.Linear | Conv1D):
        return {"weight": -2 if isinstance(module, Conv1D) else -1}
    if hasattr(module, "moe_num_experts") and hasattr(module, "v1"):  # DBRX lays its experts end to end.
        return {"w1": -1, "v1": -1, "w2": -2}
    stacks = {name: weight.shape for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3}
    if not hasattr(module, "num_experts"):
        return {}
    # Most stacks of experts are [experts, out, in]. The residual stream's width shows those that are not.
    is_usual = all(shape[1 if "down" in name else 2] == width for name, shape in stacks.items())
    is_turned = all(shape[2 if "down" in name else 1] == width for name, shape in stacks.items())
    return dict.fromkeys(stacks, -2 if getattr(module, "is_transposed", is_turned and not is_usual) else -1)


def _rounded(rounded: Round, axis: int, weight: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    rows = max(1, _VALUES_AT_ONCE * (1 if weight.is_cpu else 16) // weight.shape[axis])
    stacks = (
        each.transpose(axis, -1) if each.ndim == 3 else each.transpose(axis, -1)[None] for each in (weight, result)
    )
    for matrix, into in zip(*stacks, strict=True):
        for part, place in zip(matrix.split(rows), into.split(rows), strict=True):
            place.copy_(rounded(part.float()))
    return result
