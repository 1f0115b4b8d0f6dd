"""Every private torch operator that evalkit uses, each beside its portable equivalent."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from timeit import timeit
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # Each overwrites its input.
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "relu": torch.relu_,
    "silu": partial(F.silu, inplace=True),
}
_POST_OPS: dict[str | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "relu": ("relu", [], ""),
    "silu": ("swish", [], ""),
}
_HALVES = (torch.bfloat16, torch.float16)
_TYPICAL_ROWS = 1024
_BYTES_A_KERNEL = 480_000
# torch has two libraries for products on the CPU: MKL, which `F.linear` uses, and oneDNN, which takes `pack`ed weights.
# MKL lays a weight out anew for each product, which only large ones repay.
_MKL_FROM_ROWS, _MKL_FROM_WIDTH = 384, 256


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, cuBLAS, the CPU's allocator and a mapping of a file under a `ulimit` all raise a plain RuntimeError."""
    said = re.search("out of memory|(can't|cannot) allocate memory|bad_alloc|_ALLOC_FAILED", str(error), re.IGNORECASE)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which on CUDA would first wait for all the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _generation(device: torch.device) -> int:
    """A CUDA card's major compute capability. One that is planned for, and is not here, is taken to be recent."""
    return torch.cuda.get_device_capability(device)[0] if (device.index or 0) < torch.cuda.device_count() else 8


@cache
def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def has_bf16_products(device: torch.device) -> bool:
    """Whether it has instructions for them. A processor without is 3 to 6 times slower in BF16 than in F32."""
    if device.type != "cpu":  # torch also claims BF16 on older cards, where it is emulated.
        return device.type != "cuda" or _generation(device) >= 8
    # oneDNN also claims BF16 on plain AVX-512, where it converts each value as it goes.
    has_instructions = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return has_instructions and has_onednn(device, torch.bfloat16)


def has_fp16_products(device: torch.device) -> bool:
    """Whether it has tensor cores for them, as a T4 or a V100 has."""
    return device.type == "cuda" and _generation(device) >= 7


@cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `wide_linear` works here."""
    if device.type != "cuda" or dtype not in _HALVES:
        return False
    factor = torch.full((8, 16), 255.0, dtype=dtype, device=device)  # Their product is too fine for 16 bits.
    try:
        return bool((wide_linear(factor, factor) == 16 * 255**2).all())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The product of 16-bit factors as it is summed, in F32. That saves rounding it and widening it again."""
    return torch.mm(x.reshape(-1, x.shape[-1]), weight.t(), out_dtype=torch.float32).view(*x.shape[:-1], len(weight))


def kernel_cache_bytes(device: torch.device) -> int:
    """What oneDNN may come to hold: it generates code for each new shape, and keeps up to a set number."""
    if not has_onednn(device, torch.float32):
        return 0
    return int(os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY", 1024)) * _BYTES_A_KERNEL


def mkl_is_faster(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether MKL beats oneDNN here, given many rows of this width. MKL takes no packed weights."""
    return dtype == torch.float32 and width >= _MKL_FROM_WIDTH and has_onednn(device, dtype) and _mkl_wins_trial()


@cache
def _mkl_wins_trial() -> bool:
    """MKL is a fifth faster on some processors and half as fast on others, and that changes with its version."""
    x = torch.ones(_TYPICAL_ROWS, 768, dtype=torch.float32, device="cpu")
    mkl, onednn = fastest_times(partial(portable_linear, x, x), partial(linear, x, pack(x)), repeats=4)
    return mkl < 0.95 * onednn  # Where they are level, chance should not decide.


def fastest_times(*routes: Callable[[], object], repeats: int) -> list[float]:
    """Each one's best, which other programs disturbed least. They take turns, so that all meet the same load."""
    rounds = [[timeit(route, number=1) for route in routes] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def pack(weight: Tensor) -> Tensor:
    """A copy of an [out, in] weight in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, times: Tensor | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias) * times`, in one pass over the output where the machine can."""
    suits_mkl = x.numel() >= _MKL_FROM_ROWS * x.shape[-1] and not weight.is_mkldnn
    by_mkl = suits_mkl and mkl_is_faster(x.device, x.dtype, min(weight.shape))
    if by_mkl or not has_onednn(x.device, x.dtype) or x.numel() == 0:
        return portable_linear(x, weight.to_dense(), bias, activation, times)
    if times is not None and activation is None and times.dtype == x.dtype == (x if bias is None else bias).dtype:
        return torch.ops.mkldnn._linear_pointwise.binary(x, times, weight, bias, "mul")
    # With AVX2's 16 registers, an activation inside the product slows it by more than a second pass costs.
    folded = activation if activation is None or torch.backends.cpu.get_cpu_capability() == "AVX512" else None
    result = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_POST_OPS[folded])
    result = ACTIVATIONS[activation](result) if activation and not folded else result
    return result if times is None else result.mul_(times)


def portable_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, times: Tensor | None = None
) -> Tensor:
    # As a matrix, because some Macs give wrong BF16 products for an input with more axes.
    rows = x.reshape(-1, x.shape[-1])
    result = F.linear(rows, weight, None if bias is None else bias.to(x.dtype)).view(*x.shape[:-1], len(weight))
    if activation:
        result = ACTIVATIONS[activation](result)
    return result if times is None else result.mul_(times)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """torch's fused attention with each query's log-sum-exp, which its public function does not return."""
    batch, heads, queries, _ = query.shape
    if key.shape[1] != heads and not causal and bias is None:  # Heads that share keys are then just more queries.
        stacked = query.reshape(batch, key.shape[1], -1, query.shape[-1])
        output, log_sum = fused_attention(stacked, key, value, scale, causal)
        return output.reshape(batch, heads, queries, -1), log_sum.reshape(batch, heads, queries)
    if key.shape[1] != heads and not query.is_cpu:
        key, value = (part.repeat_interleave(heads // key.shape[1], dim=1) for part in (key, value))
    if query.is_cpu and causal:  # It goes over the keys once for each block of queries, and faster if they lie close.
        key, value = key.contiguous(), value.contiguous()
    query, key, value = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    if query.device.type == "cpu":
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=bias, scale=scale
        )
    if bias is not None:  # The CUDA kernel wants rows that start on multiples of 16.
        bias = F.pad(bias, (0, -bias.shape[-1] % 16))[..., : bias.shape[-1]].expand(batch, heads, -1, -1)
    output, log_sum, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, bias, True, 0.0, causal, scale=scale
    )
    return output, log_sum[..., :queries]


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """FlashAttention with its window and log-sum-exp, which are not public. The last query stands at the last key."""
    parts = [(part if part.stride(-1) == 1 else part.contiguous()).transpose(1, 2) for part in (query, key, value)]
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        *parts, None, None, query.shape[2], key.shape[2], 0.0, True, False, scale=scale, **sides
    )
    return output.transpose(1, 2), log_sum


class InFloat32(TorchDispatchMode):
    """Widens 16-bit tensors as each operator takes them, so that a cast model computes in F32 and is not copied."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.embedding.default:  # Only the rows that are looked up.
            return _widened(function(*args, **kwargs or {}))
        if function.is_view or function._schema.is_mutable:
            return function(*args, **kwargs or {})
        return function(*tree_map(_widened, args), **tree_map(_widened, kwargs or {}))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value
