"""`make gpu-check`: agreement with the CPU, budgets and speed, on random weights and with no network."""

import sys
from argparse import Namespace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit
from benchmarks.shapes import write_checkpoint
from benchmarks.speed import beside_the_guide, rate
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
            gap = _score(given, shape, 400, ctx=512, dtype=dtype)["metrics"]["loss"] - exact
            rows.append(
                {
                    "Shape": shape,
                    "dtype": dtype,
                    "Loss over the CPU's": f"{gap:+.6f}",
                    "": _verdict(abs(gap) < tolerance, f"{shape} {dtype}"),
                }
            )
    show("Against the CPU in F32", rows)


def budgets(given: Namespace) -> None:
    rows, shape = [], (given.models or ["mistral-7b"])[-1]
    for ctx, memory in ((32768, "16GiB"), (8192, "8GiB")):
        record = _score(given, shape, 2 * ctx, ctx=ctx, dtype="bf16", memory=memory)
        peak, predicted = (record["run"][name] for name in ("peak_memory_bytes", "predicted_peak_bytes"))
        row = {
            "Context": ctx,
            "Budget": memory,
            "Plan": record["run"]["plan"],
            "Peak MiB": peak // MIB,
            "Predicted MiB": predicted // MIB,
        }
        rows.append(
            row
            | {
                "Tokens/s": f"{rate(record):,.0f}",
                "": _verdict(peak <= parse_size(memory), f"{ctx} tokens in {memory}"),
            }
        )
    show(f"The {shape} shape in BF16", rows)


def speed(given: Namespace) -> None:
    rows, data = [], _text(given, 6000 * given.articles)
    for shape in given.models or ["pythia-160m", "llama-3.2-1b", "mistral-7b"]:
        dtype, guide_dtype = ("f32", "float32") if shape == "pythia-160m" else ("bf16", "bfloat16")
        rows += beside_the_guide(
            given, _checkpoint(shape, given.scratch, given.device), [dtype], guide_dtype, ctx=2048, data=data
        )
    show("Beside the guide's loop in the same dtype", rows)


if __name__ == "__main__":
    run_parts([agreement, budgets, speed], __doc__)
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)
