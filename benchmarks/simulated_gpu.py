"""Whole commands on a simulated GPU, at real models' sizes. It gives plans, peaks and counts, and never times."""

from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np

import evalkit
from benchmarks.common import run_parts, show
from benchmarks.shapes import write_hollow_checkpoint
from evalkit.backends.local import devices
from evalkit.backends.local.engine import Engine
from evalkit.backends.local.generator import Generator
from evalkit.backends.local.memory.estimate import lasting_bytes
from evalkit.backends.local.worker import Worker
from evalkit.measures.asking import Asker
from evalkit.methods import rotation
from evalkit.models.saved import Saved
from evalkit.units import GIB
from tests.simulated_cuda import simulated
from tests.tiny import tiny_tokenizer

CARD_24_GB = 24 * 10**9


@dataclass
class Observed:
    engine: Engine = None
    first_plan: object = None
    first_prediction: int = 0  # Before any batch has run.
    peak: int = 0  # The live bytes on the fullest card, with the allowance for CUDA itself.
    loading: Counter = field(default_factory=Counter)
    batches: list[Counter] = field(default_factory=list)
    new_tokens: list[tuple[int, Counter]] = field(default_factory=list)  # For each step: its rows, and its counts.
    total: Counter = field(default_factory=Counter)


def hollow_model(shape: str, scratch: Path, **changes: object) -> str:
    folder = write_hollow_checkpoint(shape, scratch / shape, **changes)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def _rotation(call, *_):
    """Hollow keys do not show how they turn. These shapes all turn them as Llama does."""
    return rotation.Rotation(tuple(np.geomspace(1, 1e-4, call.key.shape[-1] // 2).tolist()), False, 0), True


def observe(verb: str, model: str, card: dict, host_memory: int = 64 * GIB, **options: object) -> Observed:
    """The command's last run. `card` has the keywords of `simulated`."""
    seen, run_batch, read_together = Observed(), Worker._attempt, Generator._read_together
    load_on_devices = Worker._load_on_devices

    def batch(worker, requests):
        if seen.engine is None:
            seen.engine, seen.loading, seen.batches = worker._engines[-1], gpu.counts.copy(), []
            seen.first_plan, seen.first_prediction = seen.engine.plan, seen.engine.predicted_peak
        with gpu.counting() as counts:
            seen.batches.append(counts)
            return run_batch(worker, requests)

    def load(worker, stack):
        seen.engine = None  # A method's needles come after the unpatched model's, whose weights must go.
        return load_on_devices(worker, stack)

    def step(generator, rows):
        with gpu.counting() as counts:
            seen.new_tokens.append((len(rows), counts))
            return read_together(generator, rows)

    with ExitStack() as stack:
        gpu = stack.enter_context(simulated(**{"hollow": True} | card))
        stack.enter_context(patch.multiple(Worker, _attempt=batch, _load_on_devices=load))
        stack.enter_context(patch.object(Generator, "_read_together", step))
        stack.enter_context(patch.object(devices, "host_room", lambda: host_memory))
        if gpu.hollow:
            stack.enter_context(patch.object(Saved, "fingerprint", lambda _: "hollow"))
            stack.enter_context(patch.object(Asker, "is_settled", lambda *_: False))
            stack.enter_context(patch.object(rotation, "_best_rotation", _rotation))
        getattr(evalkit, verb)(model, out=None, progress=False, **options)
        assert not gpu.freed_early
    seen.peak = max(gpu.peak.values()) + devices.CUDA_OVERHEAD + lasting_bytes(seen.engine.plan.device)
    seen.total = gpu.counts
    return seen


def token_ids(scratch: Path, count: int) -> str:
    np.save(path := scratch / f"{count}.npy", np.random.default_rng(0).integers(2, 500, count))
    return str(path)


def _gib(size: float) -> str:
    return f"{size / GIB:.2f}"


def budgets(given: Namespace) -> None:
    needle = {"depths": "0,50", "trials": 1, "max_new_tokens": 4}
    runs = [
        ("mistral-7b", "score", 32768, "8GiB", {}),
        ("mistral-7b", "score", 32768, None, {}),
        ("mistral-7b", "score", 2048, "16GiB", {}),
        ("mistral-7b", "needle", 32768, "16GiB", needle),
        ("mistral-7b", "needle", 32768, None, needle),
        ("mistral-7b", "needle", 32768, None, needle | {"extend": "self-extend"}),
        ("llama-3.1-8b", "needle", 131072, None, needle),
        ("llama-3.2-1b", "score", 8192, "4GiB", {}),
        ("pythia-160m", "score", 2048, None, {}),
    ]
    rows = []
    for shape, verb, ctx, memory, options in (run for run in runs if not given.models or run[0] in given.models):
        options = options or {"data": token_ids(given.scratch, max(2 * ctx, 40_000))}
        seen = observe(
            verb, hollow_model(shape, given.scratch), {"memory": CARD_24_GB}, ctx=ctx, memory=memory, **options
        )
        row = {"Shape": shape, "Command": " ".join([verb, options.get("extend", "")]), "Context": ctx}
        row |= {"Budget": memory or "24 GB", "Plan": seen.engine.step, "Peak GiB": _gib(seen.peak)}
        rows.append(row | {"Predicted": _gib(seen.first_prediction), "After a batch": _gib(seen.engine.predicted_peak)})
        print(rows[-1], flush=True)
    show("Peaks: live bytes, and the allowance for CUDA itself", rows)


def counts(given: Namespace) -> None:
    rows = []
    for shape in given.models or ["mistral-7b", "llama-3.2-1b"]:
        model, card = hollow_model(shape, given.scratch), {"memory": 80 * GIB}
        text = {"data": token_ids(given.scratch, 8192), "ctx": 2048, "dtype": "bf16"}
        score, compare = (
            observe("score", model, card, **text),
            observe("compare", model, card, against="bos=no", **text),
        )
        stored = (Path(model) / "model.safetensors").stat().st_size
        row = {"Shape": shape, "Syncs a batch": max(batch["syncs"] for batch in score.batches)}
        row["Uploads / weights"] = f"{score.total['upload bytes'] / stored:.2f}"
        row["compare / two scorings"] = f"{compare.batches[0]['launches'] / (2 * score.batches[0]['launches']):.2f}"
        for method in ("none", "self-extend"):
            grid = {"ctx": 32768, "depths": 100, "trials": 1, "max_new_tokens": 3, "dtype": "bf16", "trained_ctx": 8192}
            needle = observe("needle", model, card, extend=method, **grid)
            row[f"A token's traffic / weights and cache, {method}"] = f"{traffic_ratio(needle):.2f}"
        rows.append(row)
    show("Counts", rows)


def traffic_ratio(seen: Observed) -> float:
    """Of the last step of decoding, to the weights in 16 bits and to the keys and values that its tokens can see."""
    (rows, counts), footprint = seen.new_tokens[-1], seen.engine.footprint
    tracks = sorted(footprint.shape.tracks, key=lambda track: track.reach or footprint.longest)
    layers = {track.layer: track for track in tracks}.values()  # Of each, the one that reaches furthest.
    cache = sum(2 * track.width * min(track.reach or footprint.longest, footprint.longest) for track in layers)
    return counts["traffic bytes"] / (2 * (sum(footprint.shape.layers) + footprint.shape.head + rows * cache))


if __name__ == "__main__":
    run_parts([budgets, counts], __doc__)
