"""Every private torch operator that evalkit uses, each beside its portable equivalent."""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

log = logging.getLogger(__name__)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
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
# Why `has_fused_attention` has said no, by the type of device and the dtype.
without_fused_attention: dict[tuple[str, torch.dtype], str] = {}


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
    if device.type != "cpu":
        return True
    # oneDNN also claims BF16 on plain AVX-512, where it converts each value as it goes.
    has_instructions = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return has_instructions and has_onednn(device, torch.bfloat16)


def kernel_cache_bytes(device: torch.device) -> int:
    """What oneDNN may come to hold: it generates code for each new shape, and keeps up to a set number."""
    if not has_onednn(device, torch.float32):
        return 0
    return int(os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY", 1024)) * _BYTES_A_KERNEL


def pack(weight: Tensor) -> Tensor:
    """A copy of an [out, in] weight in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, times: Tensor | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias) * times`, in one pass over the output where the machine can."""
    if not has_onednn(x.device, x.dtype) or x.numel() == 0:
        return portable_linear(x, weight.to_dense(), bias, activation, times)
    if times is not None and activation is None and times.dtype == x.dtype == (x if bias is None else bias).dtype:
        return torch.ops.mkldnn._linear_pointwise.binary(x, times, weight, bias, "mul")
    result = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_POST_OPS[activation])
    return result if times is None else result.mul_(times)


def portable_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, times: Tensor | None = None
) -> Tensor:
    result = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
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
    if key.shape[1] != heads:
        key, value = (part.repeat_interleave(heads // key.shape[1], dim=1) for part in (key, value))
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


def portable_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = query.float() @ key.float().mT * scale + bias
    return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


@cache
def has_fused_attention(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether the operator runs here and gives the portable form's result."""
    noise = torch.randn(3, 1, 2, 37, width, generator=torch.Generator().manual_seed(0), device="cpu")
    query, key, value = noise.to(device, dtype)
    bias = torch.full((37, 37), -torch.inf).triu(1).to(device, dtype)
    scale, tolerance = width**-0.5, 1e-4 if dtype == torch.float32 else 5e-2
    expected = portable_attention(query, key, value, scale, bias)
    try:
        results = [fused_attention(query, key, value, scale, *mask) for mask in ((True, None), (False, bias))]
    except (RuntimeError, NotImplementedError) as error:
        if isinstance(error, torch.OutOfMemoryError):  # That says nothing of the operator, and must not be remembered.
            raise
        log.debug("The fused attention operator failed.", exc_info=error)
        without_fused_attention[device.type, dtype] = f"torch's operator raised {type(error).__name__}"
        return False
    agrees = all(
        torch.allclose(got.float(), wanted, atol=tolerance, rtol=0)
        for result in results
        for got, wanted in zip(result, expected, strict=True)
    )
    if not agrees:
        without_fused_attention[device.type, dtype] = "torch's operator disagrees with the plain form"
    return agrees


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
