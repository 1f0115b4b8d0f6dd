"""Predicts a run's time from its work, the model's shape and a short trial of the device."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from evalkit.backends.interface import Capability, Work, Workload
from evalkit.backends.local import devices
from evalkit.backends.local.memory.expected import Source
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.shape import Shape
from evalkit.kernels import operators
from evalkit.kernels.bands import tokens_kept
from evalkit.models.limits import sliding_window, text_config
from evalkit.units import MIB

# A reply ends once its grade is settled, which no plan can foresee. This share of its limit is usual.
USUAL_REPLY = 0.2
# The next five are fitted to the runs of benchmarks/timing.py.
_STREAM_PASSES = 60  # How often a layer's norms, rotations and sums go over a tensor of the residual stream's size.
_CALLS_A_LAYER = 1200  # A layer's Python and the starts of its kernels, as a number of calls of a small operator.
_CALLS_A_ROW = 400  # The same for each reply in a batch, which attends to a cache of its own.
_REPLACED_ATTENTION = 1.2  # A method's own attention, against the fused kernel.
_FROM_A_FILE = 6  # On a processor: to map a weight from its file and convert it, against converting it alone.

_TRIAL_SECONDS = 0.15  # For each rate.
_BUFFER_BYTES = 128 * MIB  # More than a processor's caches hold.


class Rates(NamedTuple):
    """Each is for one second."""

    products: float  # Multiplications by a layer's weights.
    attention: float  # Multiplications in attention.
    head: float  # Multiplications by the head, with the softmax after them.
    bandwidth: float  # Bytes of weights that are read from the device's memory, to multiply one token.
    fetches: float  # Weights that come from host memory in 16 bits, and are converted.
    calls: float  # Of a small operator, from Python.


# Only their ratios matter, to weigh one run against another where there is no time for a trial.
_TYPICAL = Rates(products=1, attention=0.6, head=0.7, bandwidth=0.25, fetches=0.1, calls=2e-5)


def typical_cost(source: Source, workload: Workload, work: Work) -> float:
    return seconds(source.structure, Shape.of(source.structure), workload, work, Plan(), _TYPICAL)


def seconds(
    model: nn.Module, shape: Shape, workload: Workload, work: Work, plan: Plan, rates: Rates, reply: float = USUAL_REPLY
) -> float:
    """`reply` is the share of their limit that replies run to."""
    layers, steps, method = max(1, len(shape.layers)), reply * work.reply_tokens, workload.set_up.method
    weights = sum(shape.layers) + shape.other - _idle_experts(model)
    own_window = None if method.replaces_attention else sliding_window(model)
    window = tokens_kept(method.expected_bands(own_window, workload.set_up.settings.trained_ctx))
    pairs = min(work.pairs, work.tokens * window) if window else work.pairs
    # The last layer computes only the positions that are scored, apart from its keys and values.
    computed = 1 - 0.8 * (1 - work.predictions / max(1, work.tokens)) / layers

    products = work.tokens * weights / rates.products
    attention = pairs * layers * 2 * shape.width / rates.attention
    attention *= _REPLACED_ATTENTION if method.replaces_attention else 1
    between = work.tokens * layers * _STREAM_PASSES * shape.width * plan.stream_dtype.itemsize / rates.bandwidth
    head = work.predictions * shape.head / rates.head

    # However few its tokens, a pass runs the model's Python and reads every weight. That is all the time of decoding.
    passes = min(work.sequences, work.tokens / plan.batch_tokens + 1)
    if workload.piece:
        passes = work.sequences + work.tokens / workload.piece
    elif Capability.GENERATE in workload.needs:
        passes = work.sequences + max(0, work.tokens / plan.batch_tokens - work.sequences / 2)
    # Replies end at different tokens, so on average only half of a batch's are still being written.
    together = min(plan.replies, max(1, work.sequences))
    each_pass = layers * _CALLS_A_LAYER / rates.calls + _fetched(shape, plan) / rates.fetches
    each_pass += (weights + shape.head) * plan.kernel_dtype.itemsize / rates.bandwidth
    passes += steps / ((1 + together) / 2)
    rows = steps * layers * _CALLS_A_ROW / rates.calls

    each = (plan.attention_dtype or plan.stream_dtype).itemsize
    caches = reply * work.reply_pairs * shape.cached * each / rates.bandwidth
    offloaded = sum(track.width for track in shape.tracks if track.layer in plan.offloaded_caches) * each / 2
    caches += (reply * work.reply_pairs + work.pairs / plan.batch_tokens) * offloaded / rates.fetches
    return computed * (products + attention + between) + head + passes * each_pass + rows + caches


def _fetched(shape: Shape, plan: Plan) -> int:
    """The weights that each pass must upload or convert. On a GPU, widening is nothing beside an upload."""
    kept = len(shape.layers) - plan.streamed_layers
    streamed = sum(shape.layers[kept:]) + shape.head * plan.streamed_head
    if plan.device.type != "cpu":
        return streamed
    return _FROM_A_FILE * streamed + sum(shape.layers[:kept]) * plan.widen_on_use


def _idle_experts(model: nn.Module) -> float:
    """The weights of the experts that a token does not go to."""
    chosen = getattr(text_config(model), "num_experts_per_tok", None) or 0
    mixtures = [module for module in model.modules() if chosen and hasattr(module, "num_experts")]
    stacks = [weight for module in mixtures for weight in module.parameters(recurse=False) if weight.ndim == 3]
    return sum(stack.numel() * max(0, 1 - chosen / len(stack)) for stack in stacks)


def measure_rates(shape: Shape, plan: Plan) -> Rates:
    """At the model's own widths, because narrow products fall well short of a device's peak rate."""
    width = min(shape.width, 1024 if plan.device.type == "cpu" else 4096)
    attention_dtype, head_width = plan.attention_dtype or plan.stream_dtype, max(8, shape.width // shape.heads)
    with devices.exact_arithmetic(plan.device):
        return _trial(plan.device, plan.kernel_dtype, attention_dtype, width, head_width, plan.packs)


@cache
def _trial(
    device: torch.device, dtype: torch.dtype, attention_dtype: torch.dtype, width: int, head_width: int, packs: bool
) -> Rates:
    rows, columns, heads = (1024, 1024, 2) if device.type == "cpu" else (8192, 8192, 16)

    def random(*size: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(*size).to(device, dtype)

    def rate(amount: float, operation: Callable[[], object]) -> float:
        """By the fastest repeat, which other programs disturbed least. The first also compiles kernels."""
        times: list[float] = []
        while len(times) < 3 or sum(times[1:]) < _TRIAL_SECONDS:
            start = time.perf_counter()
            operation()
            if device.type != "cpu":
                torch.get_device_module(device).synchronize(*[device] * (device.type == "cuda"))
            times.append(time.perf_counter() - start)
        return amount / min(times)

    stream, weight, tile = random(rows, width), random(2 * width, width), random(columns, width)
    pack = operators.pack if packs and operators.has_onednn(device, dtype) else torch.clone
    packed, tile = pack(weight), pack(tile)
    query, small = random(1, heads, 2 * rows, head_width, dtype=attention_dtype), random(8)
    part = torch.ones(_BUFFER_BYTES // 8 // 4096 // dtype.itemsize, 4096, dtype=dtype, device=device)
    large, token = [pack(part) for _ in range(8)], random(1, 4096)
    stored = torch.ones(_BUFFER_BYTES // 32, dtype=torch.bfloat16)
    return Rates(
        products=rate(rows * weight.numel(), lambda: operators.linear(stream, packed)),
        attention=rate(
            query.numel() * 2 * rows, lambda: F.scaled_dot_product_attention(query, query, query, is_causal=True)
        ),
        head=rate(rows * tile.numel(), lambda: _softmax_terms(operators.linear(stream, tile).float())),
        bandwidth=rate(_BUFFER_BYTES, lambda: [operators.linear(token, matrix) for matrix in large]),
        fetches=rate(len(stored), lambda: stored.to(device).float()),
        calls=rate(200, lambda: [small + small for _ in range(200)]),
    )


def _softmax_terms(logits: torch.Tensor) -> torch.Tensor:
    return logits.sub_(logits.amax(1, keepdim=True)).exp2_().sum(1)
