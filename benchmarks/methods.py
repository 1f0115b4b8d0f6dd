"""Position rules beside the stock model, rounded caches beside llama.cpp's, and evictions beside kvpress's."""

import json
import math
import os
import re
import shutil
import subprocess
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import evalkit
from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit, run_measured
from benchmarks.self_extend import tikal, timed
from evalkit.corpus import wikitext
from evalkit.kernels import banded
from evalkit.methods import RULES
from evalkit.models.names import hub_id
from tests.gguf_files import write_gguf

_LENGTH = 8192
_SMOLLM = "smollm2-135m-instruct"


def rules(given: Namespace) -> None:
    """With their defaults, on a model that was trained to 2,048 tokens. The two that forget also get twice as many."""
    name, names = (given.models or ["pythia-70m-deduped"])[0], ["none", *(rule.name for rule in RULES)]
    model = AutoModelForCausalLM.from_pretrained(hub_id(name), dtype=torch.float32).to(given.device)
    ids, path = tikal(_LENGTH).repeat(1, 2), given.scratch / "ids.npy"
    np.save(path, ids[0, :_LENGTH].numpy())

    def forward(rule: str, length: int) -> tuple[float, float]:
        block = nullcontext() if rule == "none" else evalkit.extend(model, rule, ctx=length, trained_ctx=2048)
        return timed(model, ids[:, :length], block, 1)

    options = {
        "data": path,
        "ctx": _LENGTH,
        "trained_ctx": 2048,
        "device": given.device,
        "out": None,
        "progress": False,
    }
    own, scored = dict.fromkeys(names, (math.inf, 0.0)), dict.fromkeys(names, math.inf)
    for _ in range(1 + given.rounds):
        own = {rule: min(own[rule], forward(rule, _LENGTH)) for rule in names}
        records = zip(names, evalkit.score(name, extend=names, **options), strict=True)
        scored = {rule: min(scored[rule], record.run.seconds) for rule, record in records}
    rows = []
    for rule, (seconds, loss) in own.items():
        row = {"Rule": rule, "Own forward, s": f"{seconds:.2f}", "Of stock": f"{seconds / own['none'][0]:.2f}"}
        row |= {"score, s": f"{scored[rule]:.2f}", "Of unchanged": f"{scored[rule] / scored['none']:.2f}"}
        twice = forward(rule, 2 * _LENGTH)[0] if rule in ("none", "window", "streaming") else None
        rows.append(row | {"Twice the tokens": twice and f"{twice / seconds:.2f}", "Loss, last 512": f"{loss:.4f}"})
    show(f"{name} on {_LENGTH:,} tokens of the article Tikal, best of {1 + given.rounds}", rows)


def rounded_cache(given: Namespace) -> None:
    if not shutil.which("llama-perplexity"):
        return print("\nllama-perplexity is not on PATH.")
    name, chunks, rows = (given.models or ["smollm2-135m"])[0], given.articles, []
    text, file = given.scratch / "wiki.raw", given.scratch / "model.gguf"
    text.write_text("".join(wikitext.lines("validation")))
    write_gguf(name, file)
    command = ["llama-perplexity", "-m", file, "-f", text, "-c", 1024, "--chunks", chunks, "-fa", "on"]
    command += ["-t", torch.get_num_threads(), "-ngl", 0 if given.device == "cpu" else 99]
    options = {"protocol": "llama-cpp", "split": "validation", "ctx": 1024, "limit": chunks, "device": given.device}
    plain: list[float] = []
    for cache in ("full", "q8_0", "q4_0", "q4_0:rotate=no"):
        kind = "f16" if cache == "full" else cache[:4]
        with patch.dict(os.environ, LLAMA_ATTN_ROT_DISABLE=str(int("rotate=no" in cache))):
            theirs = run_measured([*command, "-ctk", kind, "-ctv", kind])
        ours = run_evalkit("score", given.scratch, model=name, cache=cache, **options)
        losses = [math.log(float(re.findall(r"PPL = ([0-9.]+)", theirs.stdout + theirs.stderr)[-1]))]
        losses.append(ours.records[0]["metrics"]["loss"])
        plain = plain or losses
        row = {"Cache": cache, "llama.cpp": f"{losses[0]:.4f}", "evalkit": f"{losses[1]:.4f}"}
        row |= {"Its rise": f"{losses[0] - plain[0]:+.4f}", "evalkit's": f"{losses[1] - plain[1]:+.4f}"}
        rows.append(row | {"Its process, s": f"{theirs.seconds:.0f}", "evalkit's, s": f"{ours.seconds:.0f}"})
    return show(f"The loss of {name} on {chunks} chunks of 1,024 tokens, with F32 weights", rows)


def evictions(given: Namespace) -> None:
    """kvpress needs an older transformers, so KVPRESS_PYTHON names the Python of an environment that has it."""
    if not (python := os.environ.get("KVPRESS_PYTHON")):
        return print("\nKVPRESS_PYTHON is not set.")
    name, context = (given.models or [_SMOLLM])[0], next(wikitext.articles("validation"))[:9000].strip()
    subjects = ["it", "its colour", "its size", "its food", "its home", "its name", "its eggs", "its relatives"]
    job = {"context": context, "questions": [f"\nWhat does the text say of {each}?" for each in subjects]}
    job |= {"keep": 0.25, "tokens": 16, "device": given.device}
    (given.scratch / "job.json").write_text(json.dumps(job))
    files = [given.scratch / "job.json", given.scratch / "kvpress.pt"]
    subprocess.run([python, Path(__file__).with_name("kvpress_peer.py"), hub_id(name), *files], check=True)
    table, rows, choose, kept = given.scratch / "rows.json", [], banded.choose_keys, []
    asked = {"context": context, "answer": "?", "answer_prefix": "", "max_new_tokens": job["tokens"]}
    table.write_text(json.dumps([asked | {"question": question} for question in job["questions"]]))

    for cache, theirs in torch.load(files[1]).items():
        row = {"Cache": cache}
        for count in (1, len(subjects)):
            options = {"task": table, "samples": count, "device": given.device, "out": None, "progress": False}
            with patch.object(banded, "choose_keys", lambda *its: kept.append(choose(*its)) or kept[-1]):
                record = evalkit.tasks(name, cache=f"{cache}:keep={job['keep']}", **options)
            row |= {f"{count}: kvpress, s": f"{theirs[count]:.1f}", f"{count}: evalkit, s": f"{record.run.seconds:.1f}"}
        ours, trials = (
            torch.cat(kept[-len(theirs["kept"]) :]).cpu(),
            [t for h in record.cells[0].haystacks for t in h.trials],
        )
        row["Keys in common"] = f"{int((ours & theirs['kept']).sum()):,} of {int(ours.sum()):,}"
        same = sum(trial.answer == reply for trial, reply in zip(trials, theirs["replies"], strict=True))
        rows.append(row | {"Same replies": f"{same} of {len(trials)}"})
    return show(f"{name}: {ours.shape[-1]:,} tokens of context, a quarter kept, and 1 or 8 questions", rows)


if __name__ == "__main__":
    run_parts([rules, rounded_cache, evictions], __doc__)
