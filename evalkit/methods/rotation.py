"""Finds out how each attention layer of a model rotates its queries and keys, by watching it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError
from evalkit.kernels import interface
from evalkit.kernels.attention import Attended
from evalkit.kernels.bands import AttentionCall
from evalkit.kernels.operators import upload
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
        angles = (new[:, None] * frequencies).double() - (old[:, None] * frequencies).double()
        return torch.stack([angles.cos(), angles.sin()]).float()


def move_to_groups(rotation: Rotation, group: int, shift: int, vectors: Tensor, positions: Sequence[int]) -> Tensor:
    """Rotate each of the vectors from its position i on to i // group + shift."""
    turns = _turns_of_few if len(positions) <= 64 else _turns_of_many
    return rotation.turn(vectors, turns(rotation, positions, group, shift, vectors.device))


def _turns(rotation: Rotation, positions: Sequence[int], group: int, shift: int, device: torch.device) -> Tensor:
    old = torch.tensor(positions, device="cpu")  # The angles need F64, which a Mac's GPU lacks.
    return upload(rotation.between(old, old // group + shift), device)


# Every layer asks for the same. A prompt's turns are large, and those of new tokens come from many replies in turn.
_turns_of_many, _turns_of_few = lru_cache(maxsize=4)(_turns), lru_cache(maxsize=256)(_turns)


def find_rotations(model: nn.Module, forward: Callable[..., Any], trained: int) -> dict[str, Rotation]:
    """Each RoPE layer's rotation, by module name. `model` must be on evalkit's attention.

    A lone token attends only to itself, so every layer gets the same input wherever the token stands,
    and its queries and keys differ between positions by exactly the rotation.
    """
    positions = torch.tensor([0, 1, 7, trained // 3, trained - 1], device="cpu")
    device = next(model.parameters()).device
    seen = _watch(model, forward, positions if device.type == "meta" else positions.to(device))
    buffers = (named for module in rotary_modules(model) for named in module.named_buffers())
    frequencies = (buffer for name, buffer in buffers if name.endswith("inv_freq") and "original" not in name)
    candidates = [tuple(buffer.float().tolist()) for buffer in frequencies]
    rotations = {}
    for name, call in seen.items():
        # Rounding in 16 bits adds up from layer to layer.
        tolerance = 2e-3 if call.key.dtype == torch.float32 else 0.1
        query, key = (part[:, :, 0].transpose(0, 1).float().cpu() for part in call[:2])  # [heads, positions, width]
        options = [None, *_options(candidates, key.shape[-1])]
        errors = [_misfit(option, key, positions) for option in options]
        best = options[errors.index(min(errors))]
        if min(errors) > tolerance or (best and _misfit(best, query, positions) > tolerance):
            raise EvalkitError(
                f"Self-Extend cannot be applied: positions do more than rotate the queries and keys of {name}."
            )
        if best:
            rotations[name] = best
    if not rotations:
        raise EvalkitError(f"Self-Extend cannot be applied: no layer of {type(model).__name__} shows RoPE.")
    if all(0 < (seen[name].mask.visible.window or 0) <= trained for name in rotations):
        raise EvalkitError(
            f"Self-Extend would change no layer of {type(model).__name__}: those with RoPE see only nearby tokens, "
            "and those that see far have no positions."
        )
    return rotations


def _watch(model: nn.Module, forward: Callable[..., Any], positions: Tensor) -> dict[str, AttentionCall]:
    """What each attention layer is given, for a batch that has one token at each of these positions."""
    seen: dict[str, AttentionCall] = {}

    def record(name: str, call: AttentionCall) -> Attended:
        seen[name] = call
        return call.plainly()

    for name, module in model.named_modules():
        interface.configure(module, attender=partial(record, name))
    config = text_config(model)
    token = config.vocab_size // 3
    token += token == getattr(config, "pad_token_id", None)  # Any token but padding, whose embedding may be zero.
    ids = torch.full((len(positions), 1), token, device=positions.device)
    try:
        with torch.no_grad():
            forward(ids, position_ids=positions[:, None], use_cache=False)
    finally:
        interface.unconfigure(model)
    return seen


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
