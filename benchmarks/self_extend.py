"""Self-Extend's time and memory beside stock attention and the dense form."""

import time
from argparse import Namespace
from contextlib import nullcontext
from itertools import islice

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalkit
from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit
from evalkit.corpus import wikitext
from evalkit.models.names import hub_id
from evalkit.units import MIB
from tests.dense_rules import dense_self_extend
from tests.tensor_meter import TensorMeter

_TRAINED = 2048


def tikal(length: int) -> torch.Tensor:
    text = next(islice(wikitext.articles("validation"), 25, None))
    return AutoTokenizer.from_pretrained(hub_id("pythia-14m"))(text, return_tensors="pt").input_ids[:, :length]


@torch.no_grad()
def timed(model, ids: torch.Tensor, patch, repeats: int) -> tuple[float, float]:
    """The best time of the model's own forward, and the loss of the last 512 tokens."""
    times, ids = [], ids.to(model.device)
    with patch:
        for _ in range(repeats):
            start = time.perf_counter()
            logits = model(ids, use_cache=False, logits_to_keep=513).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, ids[0, -512:]).item()
            times.append(time.perf_counter() - start)
    return min(times), loss


def speed(given: Namespace) -> None:
    rows = []
    for name, length, group in [
        ("pythia-160m", 4096, 8),
        ("pythia-70m-deduped", 4096, 8),
        ("pythia-70m-deduped", 8192, 16),
    ]:
        model, ids = (
            AutoModelForCausalLM.from_pretrained(hub_id(name), dtype=torch.float32).to(given.device),
            tikal(length),
        )
        stock, unpatched = timed(model, ids, nullcontext(), 1 + given.rounds)
        ours, loss = timed(model, ids, evalkit.self_extend(model, group, 512), 1 + given.rounds)
        row = {
            "Model": name,
            "Tokens": length,
            "Group": group,
            "Stock, s": f"{stock:.2f}",
            "Self-Extend, s": f"{ours:.2f}",
        }
        row |= {"Ratio": f"{ours / stock:.2f}", "Unpatched loss": f"{unpatched:.4f}", "Loss": f"{loss:.4f}"}
        row["Last 2,048 only"] = f"{timed(model, ids[:, -_TRAINED:], nullcontext(), 1)[1]:.4f}"
        if length == 8192:
            model.set_attn_implementation("eager")
            dense, dense_loss = timed(model, ids, dense_self_extend(model, group, 512, _TRAINED), 1)
            row |= {"Dense, s": f"{dense:.1f}", "Dense loss": f"{dense_loss:.4f}"}
        rows.append(row)
    show("The model's own forward on the article Tikal, window 512", rows)


@torch.no_grad()
def memory(given: Namespace) -> None:
    model, rows = AutoModelForCausalLM.from_pretrained(hub_id("pythia-14m"), dtype=torch.float32).to(given.device), []
    with evalkit.self_extend(model, 16, 512):
        for length in (4096, 8192, 16384):
            with TensorMeter() as meter:
                model(torch.ones(1, length, dtype=torch.long, device=given.device), use_cache=False, logits_to_keep=1)
            rows.append({"Tokens": length, "Peak of live tensors, MiB": f"{meter.peak_bytes / MIB:.1f}"})
    show("Working memory of pythia-14m's forward under Self-Extend", rows)


def budget(given: Namespace) -> None:
    rows, path = [], given.scratch / "ids.npy"
    np.save(path, tikal(8192)[0].numpy())
    shared = {"model": "pythia-70m-deduped", "ctx": 8192, "extend": "self-extend:group=16,window=512", "data": path}
    for dtype, size in [("f32", None), ("f32", "1152MiB"), ("bf16", "1152MiB")]:
        (record,) = run_evalkit("score", given.scratch, dtype=dtype, memory=size, device=given.device, **shared).records
        peak, loss = record["run"]["peak_memory_bytes"] / MIB, record["metrics"]["loss"]
        rows.append({"dtype": dtype, "Budget": size, "Peak MiB": f"{peak:.0f}", "Loss": f"{loss:.5f}"})
    show("One window of 8,192 tokens of pythia-70m-deduped through `evalkit score`", rows)


if __name__ == "__main__":
    run_parts([speed, memory, budget], __doc__)
