"""Holds an accelerator to the CPU on a few tokens: the guard for hardware and drivers that evalkit has never met."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from evalkit.backends.local.body import Body
from evalkit.backends.local.devices import is_out_of_memory
from evalkit.backends.local.head import Head
from evalkit.backends.local.memory.plan import Plan
from evalkit.errors import first_line

log = logging.getLogger(__name__)

# As shares of how much the logits differ between positions. Rounding alone reaches 1e-3 in F32, and 0.03 in BF16.
_TOLERANCE = {"f32": 5e-3, "bf16": 0.06, "bf16-native": 0.06}
_TIMES_THE_CPUS_ERROR = 3
# What has passed in this process. A pass of a large model on the CPU takes some seconds, so it is made once.
passed: set[object] = set()


class WrongDeviceError(Exception):
    """The device cannot run this model rightly with any kernels. It holds the reason."""


def fault_of_device(
    body: Body, head: Head, build: Callable[[Plan], tuple[Body, Head]], tokens: int, model: object
) -> str | None:
    """How the model that is to run differs from the same on the CPU. None if it does not.

    `build` makes it under another plan. Token ids are below `tokens`, and `model` tells it from others.
    """
    plan, ids = (
        body.plan,
        torch.randint(tokens, (1 + body.fast_paths.batches, 16), generator=torch.Generator().manual_seed(0)),
    )
    if (key := (model, plan.device, plan.layer_devices, plan.dtype, plan.kernel_dtype)) in passed:
        return None
    streamed = Plan(streamed_layers=len(body.layers), streamed_head=True)
    try:
        expected = _logits(*build(streamed), ids)
    except Exception as error:  # Such as quantised layers, or users' code that holds tensors on the device.
        log.warning("The model does not run on the CPU (%s), so the device is not held to it.", first_line(error))
        return None
    try:
        apart = _apart(_logits(body, head, ids), expected)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("The device failed.", exc_info=error)
        return f"it raised {type(error.__cause__ or error).__name__}"
    is_close = apart <= _TOLERANCE[plan.dtype]
    if not is_close and plan.dtype != "f32":  # Some models lose much in 16 bits on any device.
        is_close = apart <= _TIMES_THE_CPUS_ERROR * _apart(
            _logits(*build(replace(streamed, dtype=plan.dtype)), ids), expected
        )
    log.debug("The device's logits lie %.2g of their spread from the CPU's.", apart)
    passed.update([key] if is_close else [])
    return None if is_close else "its output differs from the CPU's"


def _logits(body: Body, head: Head, ids: Tensor) -> Tensor:
    """[positions, vocabulary], on the CPU, and without the offset that softmax ignores."""
    logits = head.logits(body.hidden(ids).flatten(0, 1)).cpu()
    return logits - logits.mean(-1, keepdim=True)


def _apart(got: Tensor, expected: Tensor) -> float:
    """By the median position: where rounding makes a router pick another expert, one position moves by far more."""
    spread = (expected - expected.mean(0)).norm(dim=-1).median()
    return float((got - expected).norm(dim=-1).median() / spread.clamp_min(1e-30))
