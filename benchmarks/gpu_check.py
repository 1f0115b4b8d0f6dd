"""`make gpu-check`: agreement with the CPU, budgets and speed, on random weights and with no network."""

import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit
from benchmarks.shapes import write_checkpoint
from benchmarks.speed import beside_the_guide
from evalkit.kernels.operators import has_bf16_products
from evalkit.units import MIB, parse_size
from tests.tiny import tiny_tokenizer

failures: list[str] = []


@cache
def _checkpoint(shape: str, scratch: Path, device: str) -> str:
    folder = write_checkpoint(shape, scratch / shape, device)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def _text(given: Namespace, tokens: int) -> Path:
    path = given.scratch / f"{tokens}.txt"
    path.write_text("".join(topics.values())[: 5 * tokens // 2])
    return path


def _score(given: Namespace, shape: str, tokens: int, **options: object) -> dict:
    model = _checkpoint(shape, given.scratch, given.device)
    return run_evalkit(
        "score", given.scratch, model=model, data=_text(given, tokens), **{"device": given.device} | options
    ).records[0]


def _verdict(holds: bool, what: str) -> str:
    if not holds:
        failures.append(what)
    return "ok" if holds else "FAILED"


def agreement(given: Namespace) -> None:
    rows = []
    for shape in given.models or ["pythia-160m", "llama-3.2-1b", "mistral-7b"]:
        exact = _score(given, shape, 400, ctx=512, dtype="f32", device="cpu")["metrics"]["loss"]
        for dtype, tolerance in (("f32", 1e-4), ("bf16", 3e-3)):
            record = _score(given, shape, 400, ctx=512, dtype=dtype)
            gap = record["metrics"]["loss"] - exact
            rows.append(
                {
                    "Shape": shape,
                    "dtype": dtype,
                    "Loss over the CPU's": f"{gap:+.6f}",
                    "": _verdict(abs(gap) < tolerance and not record["run"]["dropped"], f"{shape} {dtype}"),
                }
            )
    show("Against the CPU in F32", rows)


def _with_peak_of_card(device: str, run: Callable[[], dict]) -> tuple[dict, int]:
    """By the driver's own count, from outside the run. A record's peak only assumes the size of the CUDA context."""
    before = least_free = torch.cuda.mem_get_info(device)[0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not wait([running], timeout=0.005).done:
            least_free = min(least_free, torch.cuda.mem_get_info(device)[0])
    return running.result(), before - least_free


def budgets(given: Namespace) -> None:
    """Nothing else may use the card meanwhile."""
    rows, model = [], _checkpoint(shape := (given.models or ["mistral-7b"])[-1], given.scratch, given.device)
    torch.cuda.empty_cache()
    needle = {"depths": "0,100", "trials": 1, "max_new_tokens": 8}
    for verb, memory, options in (
        ("score", "8GiB", {"data": _text(given, 2 * 32768)}),
        ("needle", "16GiB", needle),
        ("needle", "12GiB", needle | {"extend": "self-extend"}),
    ):
        options |= {"model": model, "ctx": 32768, "dtype": "bf16", "memory": memory, "device": given.device}
        run = partial(run_evalkit, verb, given.scratch, **options)
        record, peak = _with_peak_of_card(given.device, lambda run=run: run().records[-1]["run"])
        row = {"Command": verb, "Budget": memory, "Plan": record["plan"], "Seconds": round(record["seconds"])}
        row |= {"Card's peak, MiB": peak // MIB, "Predicted": record["predicted_peak_bytes"] // MIB}
        rows.append(row | {"": _verdict(peak <= parse_size(memory) and not record["dropped"], f"{verb} in {memory}")})
    show(f"The {shape} shape in BF16, at 32,768 tokens", rows)


def speed(given: Namespace) -> None:
    half = "bfloat16" if has_bf16_products(torch.device(given.device)) else "float16"  # As a user of a T4 would choose.
    rows, data = [], _text(given, 6000 * given.articles)
    for shape in given.models or ["pythia-160m", "llama-3.2-1b", "mistral-7b"]:
        dtype, guide_dtype = ("f32", "float32") if shape == "pythia-160m" else ("bf16", half)
        rows += beside_the_guide(
            given, _checkpoint(shape, given.scratch, given.device), [dtype], guide_dtype, ctx=2048, data=data
        )
    show("Beside the guide's loop in the same dtype", rows)


if __name__ == "__main__":
    run_parts([agreement, budgets, speed], __doc__)
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)
