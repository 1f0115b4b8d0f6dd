"""Devices: choosing them, what they have free, and the settings under which their arithmetic is exact."""

import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import ref

import torch

from evalkit import host
from evalkit.errors import EvalkitError
from evalkit.kernels.operators import is_out_of_memory as is_out_of_memory
from evalkit.records.schema import Run
from evalkit.units import MIB

# What a process holds on a GPU outside torch's allocator: the context, kernels and library workspaces.
CUDA_OVERHEAD = 768 * MIB
_MPS_DEFAULT_CAP = 1.7  # torch's own, as a share of the recommended memory. It has no call that reads the cap.
# Engines of large models. Parts of one are freed only by the garbage collector, and with torch loaded a collection
# takes longer than a small model's whole run. So `release` collects only while one of these may be left.
large_owners: list[ref[Any]] = []


def parse_devices(text: str) -> tuple[torch.device, ...]:
    names = [name.strip().lower() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", name) for name in names):
        raise EvalkitError(f"Unknown device {text!r}. Give cpu, cuda, cuda:1, cuda:0,cuda:1 or mps.")
    if len(names) > 1 and (len(set(names)) < len(names) or not all(name.startswith("cuda:") for name in names)):
        raise EvalkitError(f"{text!r} does not list different GPUs. Write them as in cuda:0,cuda:1.")
    return tuple(torch.device(name) for name in names)


def choose_devices(text: str | None, loaded_on: torch.device | None = None) -> tuple[torch.device, ...]:
    """The devices asked for; else where a live model is; else the best. A rank takes its own GPU."""
    if text is None and loaded_on is not None and loaded_on.type != "meta":
        return (loaded_on,)
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    devices = parse_devices(text or best)
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    for device in devices:
        if (device.index or 0) >= counts[device.type]:
            raise EvalkitError(f"This machine has no {device} that torch can use. Leave out --device.")
    if devices == (torch.device("cuda"),):
        return (torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % counts["cuda"]),)
    return (torch.device("mps", 0),) if devices[0].type == "mps" else devices  # As its tensors name it.


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"


def describe_run(seconds: float, device: torch.device, **details: Any) -> Run:
    return Run.ending_now(seconds, ("torch", "transformers"), device=describe(device), **details)


def used_bytes(device: torch.device) -> int:
    """What the budget bounds, right now."""
    if device.type == "cuda":
        return CUDA_OVERHEAD + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return host.resident_bytes()


def release(device: torch.device) -> None:
    """Give back what is no longer in use, so that it does not count as used."""
    if large_owners:
        gc.collect()
        large_owners[:] = [owner for owner in large_owners if owner() is not None]
    if device.type == "cpu":
        host.trim_heap()
    else:
        torch.get_device_module(device).empty_cache()
    if device.type == "cuda":  # torch also keeps pinned host memory, which would not count as free for the next run.
        torch.cuda.synchronize(device)
        torch.accelerator.empty_host_cache()


def memory_limit(devices: tuple[torch.device, ...], budget: int | None) -> host.Limit:
    """The most that this process could hold on each device: the budget, or what it has and what is free."""
    return min([*([host.Limit(budget, "--memory")] if budget else []), *map(_usable, devices)])


def host_room() -> int:
    """How much more host memory this process could take."""
    return _usable(torch.device("cpu")).bytes - host.resident_bytes()


def _usable(device: torch.device) -> host.Limit:
    if device.type == "mps":
        shared = used_bytes(device) + host_room()  # A Mac's GPU has no memory of its own.
        return host.Limit(min(torch.mps.recommended_max_memory(), shared), "the device's free memory")
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] - CUDA_OVERHEAD
        return host.Limit(used_bytes(device) + free, "the device's free memory")
    return host.tightest_limit(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """No gradients, and F32 is F32: no autocast or TF32, whatever the caller has set. All is put back."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for family in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            if family.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, family, "fp32_precision", family.fp32_precision)
                family.fp32_precision = "ieee"
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton's kernels run on the current one.
            # By default, cuBLAS may add up partial sums in 16 bits.
            for flag in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"):
                stack.callback(setattr, backends.cuda.matmul, flag, getattr(backends.cuda.matmul, flag))
                setattr(backends.cuda.matmul, flag, False)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.random.fork_rng(devices=[]):
            yield


@contextmanager
def bounded(devices: tuple[torch.device, ...], budget: int | None) -> Iterator[None]:
    """Make a GPU's allocator fail rather than pass the budget, so that the run can step down."""
    with ExitStack() as stack:
        for device in devices:
            if device.type == "cuda" and budget:
                before = torch.cuda.get_per_process_memory_fraction(device)
                stack.callback(torch.cuda.set_per_process_memory_fraction, before, device)
                share = (budget - CUDA_OVERHEAD) / torch.cuda.get_device_properties(device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
            elif device.type == "mps":  # Without a cap it would not fail, but make the whole Mac swap.
                before = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _MPS_DEFAULT_CAP))
                stack.callback(torch.mps.set_per_process_memory_fraction, before)
                share = memory_limit(devices, budget).bytes / torch.mps.recommended_max_memory()
                torch.mps.set_per_process_memory_fraction(share)
        yield
