"""Finds out how each attention layer of a model rotates its queries and keys, by watching it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.kernels import interface
from evalkit.kernels.bands import AttentionCall
from evalkit.models.limits import text_config
from evalkit.models.rope import rotary_modules


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]  # Negative for a model that turns the other way.
    interleaved: bool  # Pairs are neighbours, not the two halves.
    start: int  # The first rotary dimension.

    def turn(self, vectors: Tensor, turns: Tensor) -> Tensor:
        """Rotate [..., positions, width] vectors further, by the cosines and sines in `turns`."""
        pairs = len(self.frequencies)
        stop = self.start + 2 * pairs
        if self.interleaved:
            first, second = slice(self.start, stop, 2), slice(self.start + 1, stop, 2)
        else:
            first, second = slice(self.start, self.start + pairs), slice(self.start + pairs, stop)
        cos, sin = turns
        x, y = vectors[..., first], vectors[..., second]
        turned = vectors.clone(memory_format=torch.contiguous_format)
        turned[..., first] = (x * cos).addcmul_(y, sin, value=-1)
        turned[..., second] = (y * cos).addcmul_(x, sin)
        return turned

    def between(self, old: Tensor, new: Tensor) -> Tensor:
        """The turns from one position to another. Each angle is first rounded as the model rounds it."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device="cpu")
        angles = (new[:, None].float() * frequencies).double() - (old[:, None] * frequencies).double()
        return torch.stack([angles.cos(), angles.sin()]).float()


class Layer(NamedTuple):
    rotation: Rotation | None  # None if it has no RoPE.
    window: int | None


def find_layers(
    model: nn.Module, forward: Callable[..., Any], trained: int, method: str, moves: bool
) -> dict[str, Layer]:
    """Each attention layer, by its name. `model` must be on evalkit's attention. Rotations are for a rule that `moves`.

    A lone token attends only to itself, so every layer gets the same input wherever the token stands,
    and its queries and keys differ between positions by exactly the rotation.
    """
    positions = torch.tensor([0, 1, 7, trained // 3, trained - 1], device="cpu")
    device = next(model.parameters()).device
    seen = _watch(model, forward, positions if device.type == "meta" else positions.to(device))
    if not seen:
        raise EvalkitError(f"{method} cannot be applied: {type(model).__name__} has no attention layer.")
    buffers = (named for module in rotary_modules(model) for named in module.named_buffers())
    frequencies = (buffer for name, buffer in buffers if name.endswith("inv_freq") and "original" not in name)
    candidates, layers = [tuple(buffer.float().tolist()) for buffer in frequencies], {}
    for name, call in seen.items():
        rotation, fits = _best_rotation(call, candidates, positions) if moves else (None, True)
        if not fits:
            raise EvalkitError(
                f"{method} cannot be applied: positions do more than rotate the queries and keys of {name}."
            )
        layers[name] = Layer(rotation, call.mask.visible.window)
    if moves and not any(layer.rotation for layer in layers.values()):
        raise EvalkitError(f"{method} cannot be applied: no layer of {type(model).__name__} shows RoPE.")
    return layers


def _best_rotation(
    call: AttentionCall, candidates: list[tuple[float, ...]], positions: Tensor
) -> tuple[Rotation | None, bool]:
    """The rotation that fits the keys best, or None if they do not move; and whether it explains the queries too."""
    tolerance = 2e-3 if call.key.dtype == torch.float32 else 0.1  # Rounding in 16 bits adds up from layer to layer.
    query, key = (part[:, :, 0].transpose(0, 1).float().cpu() for part in call[:2])  # [heads, positions, width]
    options = [None, *_options(candidates, key.shape[-1])]
    errors = [_misfit(option, key, positions) for option in options]
    best = options[errors.index(min(errors))]
    return best, min(errors) <= tolerance and not (best and _misfit(best, query, positions) > tolerance)


def _watch(model: nn.Module, forward: Callable[..., Any], positions: Tensor) -> dict[str, AttentionCall]:
    """What each attention layer is given, for a batch that has one token at each of these positions."""
    config, names = text_config(model), {module: name for name, module in model.named_modules()}
    token = config.vocab_size // 3
    token += token == getattr(config, "pad_token_id", None)  # Any token but padding, whose embedding may be zero.
    ids = torch.full((len(positions), 1), token, device=positions.device)
    with torch.no_grad(), interface.observing() as calls:
        forward(ids, position_ids=positions[:, None], use_cache=False)
    return {names[module]: call for module, call in calls}


def _options(candidates: list[tuple[float, ...]], width: int) -> list[Rotation]:
    return [
        Rotation(tuple(sign * frequency for frequency in frequencies), interleaved, start)
        for frequencies, interleaved, sign in product(dict.fromkeys(candidates), (False, True), (1, -1))
        for start in sorted({0, width - 2 * len(frequencies)})
        if 2 * len(frequencies) <= width
    ]


def _misfit(rotation: Rotation | None, vectors: Tensor, positions: Tensor) -> float:
    """The error of a rotation as a share of how far the vectors moved, which large fixed parts cannot hide."""
    unmoved = vectors[:, :1].expand_as(vectors)
    moved, size = (vectors - unmoved).norm(), vectors.norm().clamp_min(1e-30)
    if rotation is None:
        return 0.0 if moved < 1e-5 * size else 1.0
    predicted = rotation.turn(unmoved, rotation.between(torch.zeros_like(positions), positions))
    return float((predicted - vectors).norm() / moved.clamp_min(1e-30))
