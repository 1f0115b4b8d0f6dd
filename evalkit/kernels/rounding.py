"""Quantisation, simulated: each function gives the values that a quantised tensor stands for, in the input's dtype."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

BLOCK = 32
_ROTATED_WIDTH = 64
Round = Callable[[Tensor], Tensor]


def _in_blocks(rounded: Round, x: Tensor) -> Tensor:
    """Along the last axis. A short last block is filled up with its own last value, which changes no scale."""
    width = x.shape[-1]
    filled = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -width % BLOCK)], -1) if width % BLOCK else x
    return rounded(filled.float().unflatten(-1, (-1, BLOCK))).flatten(-2)[..., :width].to(x.dtype)


def _steps(blocks: Tensor, scale: Tensor) -> Tensor:
    """ggml multiplies by the inverse. A division would round some values the other way."""
    return blocks * torch.where(scale == 0, 0, 1 / scale)


def _q8_0(blocks: Tensor) -> Tensor:
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    steps = _steps(blocks, scale)
    whole = steps.trunc()  # Halves go away from zero, where `round` would take them to the even number.
    return steps.sub_(whole).mul_(2).trunc_().add_(whole).mul_(scale.half())


def _q4_0(blocks: Tensor) -> Tensor:
    scale = blocks.gather(-1, blocks.abs().max(-1, keepdim=True).indices) / -8
    return _steps(blocks, scale).add_(8.5).trunc_().clamp_(0, 15).sub_(8).mul_(scale.half())


def _between_ends(bits: int, blocks: Tensor) -> Tensor:
    lowest = blocks.amin(-1, keepdim=True)
    scale = (blocks.amax(-1, keepdim=True) - lowest) / (2**bits - 1)
    return _steps(blocks - lowest, scale).round_().mul_(scale).add_(lowest)


GGML_TYPES: dict[str, Round] = {"q8_0": partial(_in_blocks, _q8_0), "q4_0": partial(_in_blocks, _q4_0)}


def by_token(bits: int, vectors: Tensor) -> Tensor:
    """Even steps from the least to the greatest of each block of a token's channels."""
    return _in_blocks(partial(_between_ends, bits), vectors)


def by_channel(bits: int, vectors: Tensor) -> Tensor:
    """The same for each block of one channel's tokens, in [..., tokens, channels] vectors."""
    return by_token(bits, vectors.mT).mT.contiguous()


def in_pairs(rounded: Round, keys: Tensor) -> Tensor:
    """RoPE turns each channel of a key's first half with one of its second. They are rounded as neighbours."""
    paired = keys.unflatten(-1, (2, -1)).mT.flatten(-2)
    return rounded(paired).unflatten(-1, (-1, 2)).mT.flatten(-2)


def can_rotate(width: int) -> bool:
    return width % _ROTATED_WIDTH == 0


def rotated(rounded: Round, is_keys: bool, vectors: Tensor) -> Tensor:
    """As llama.cpp does, a Hadamard matrix first spreads each large channel over many, so that it sets no scale alone.

    llama.cpp then turns the queries too. Turning the keys back gives the same scores.
    """
    if not can_rotate(width := vectors.shape[-1]):
        return rounded(vectors)
    matrix = _hadamard(width & -width if is_keys else _ROTATED_WIDTH, vectors.device)
    spread = vectors.float().reshape(-1, len(matrix)) @ matrix
    return (rounded(spread) @ matrix).view(vectors.shape).to(vectors.dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's, scaled so that it is its own inverse."""
    matrix = torch.ones(1, 1, device="cpu", dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (matrix / size**0.5).to(device)
