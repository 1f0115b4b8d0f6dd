"""The machine's matrix-product rate, and the arithmetic that a scoring run cannot avoid."""

import time

import torch

from evalkit.backends.local.memory.shape import Shape
from evalkit.kernels import operators
from evalkit.measures.protocols import sliding
from evalkit.models.checkpoint import Checkpoint
from evalkit.models.saved import find_saved


def product_rate(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest large product: oneDNN's with packed weights, or torch's own."""
    rows, inner, columns = (2048, 768, 3072) if device == "cpu" else (16384, 4096, 8192)
    x, weight = (torch.randn(size, inner, device=device).to(dtype) for size in (rows, columns))
    packed = operators.pack(weight) if operators.has_onednn(x.device, dtype) else weight
    times = []
    for product in [lambda: operators.linear(x, packed), lambda: x @ weight.T] * 12:
        start = time.perf_counter()
        product()[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * rows * inner * columns / min(times)


def needed_flops(model: str, record: dict) -> float:
    """Every layer on every token, causal attention, and the head on scored tokens."""
    shape, settings = Shape.of(Checkpoint(find_saved(model, None), False).structure), record["settings"]
    lengths = [
        window.length
        for tokens in record["documents"]["tokens"]
        for window in sliding(tokens + 1, settings["ctx"], settings["stride"], bos=False)
    ]
    body = sum(length * (sum(shape.layers) + len(shape.layers) * shape.width * length) for length in lengths)
    return 2 * (body + record["metrics"]["tokens_scored"] * shape.head)
