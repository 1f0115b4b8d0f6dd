"""A model's structure, and a way to get each of its weights as it is stored."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.models.internals import offloaded_weights, own_buffers, own_parameters

Fetch = Callable[[], Tensor]


@dataclass(frozen=True)
class Storage:
    """How a model's weights are held before evalkit touches them."""

    dtype: torch.dtype
    on_disk: bool  # Each can be read from its file and let go again.
    loaded_on: torch.device | None = None  # Where a live model's already are.


@dataclass(frozen=True)
class Loaded:
    """`structure` is never changed, and its own parameters may be empty."""

    structure: nn.Module
    weights: dict[str, Fetch]
    is_users: bool = False  # A user built or changed it, so it can run, and it is the authority on what it does.
    # By a weight's name: what rounds it as `--weights` asks, to a tensor of the given dtype.
    quantisers: Mapping[str, Callable[[Tensor, torch.dtype], Tensor]] = field(default_factory=dict)


def from_file(path: Path, key: str) -> Fetch:
    """The tensor is a view of a fresh mapping of the file, so its pages leave memory when it does."""

    def fetch() -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    return fetch


def from_module(model: nn.Module) -> dict[str, Fetch]:
    """A live model's parameters and buffers, also those that accelerate has offloaded."""
    weights: dict[str, Fetch] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        offloaded = offloaded_weights(module)
        for name, tensor in chain(own_parameters(module).items(), own_buffers(module).items()):
            if tensor is None:
                continue
            full_name = f"{prefix}.{name}" if prefix else name
            if not tensor.is_meta:
                weights[full_name] = tensor.detach
            elif offloaded is not None:
                weights[full_name] = partial(offloaded.__getitem__, name)
            else:
                raise EvalkitError(f"{full_name} has no values: it is on the meta device. Load the weights first.")
    return weights


def materialise(loaded: Loaded, device: torch.device) -> nn.Module:
    """An ordinary F32 model with weights of its own, for code that will change them."""
    copies: dict[int, object] = {}
    for name, tensor in chain(loaded.structure.named_parameters(), loaded.structure.named_buffers()):
        stored = loaded.weights[name]()
        own = stored.to(device, torch.float32 if stored.is_floating_point() else None, copy=True)
        copies[id(tensor)] = nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own
    return copy.deepcopy(loaded.structure, copies)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a moment. Each module gets its own mode back, which `model.train()` would not give it."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
