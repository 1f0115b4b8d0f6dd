"""`make bench`: evalkit beside its peers, alternating on the same work, each in a fresh process."""

import json
import sys
from argparse import Namespace
from random import Random
from statistics import geometric_mean, median

import torch

from benchmarks.ceiling import needed_flops, product_rate
from benchmarks.common import FIVE_MODELS, run_parts, show
from benchmarks.harness import lm_eval_requests
from benchmarks.methods import evictions, rounded_cache, rules
from benchmarks.needles import needles
from benchmarks.peers import llama_perplexity, lm_eval
from benchmarks.processes import run_evalkit, run_measured
from benchmarks.tasks import tasks
from evalkit.backends.local.memory.plan import Plan
from evalkit.corpus import wikitext
from evalkit.models.checkpoint import load_tokenizer
from evalkit.models.location import locate
from evalkit.units import MIB


def scored(given: Namespace, **options: object) -> list[dict]:
    return run_evalkit("score", given.scratch, device=given.device, **{"limit": given.articles} | options).records


def rate(record: dict) -> float:
    return record["metrics"]["tokens_scored"] / record["run"]["seconds"]


def beside_the_guide(
    given: Namespace, model: str, dtypes: list[str], guide_dtype: str = "float32", **options: object
) -> list[dict]:
    options = {
        "model": model,
        "data": "wikitext-103",
        "limit": given.articles,
        "device": given.device,
    } | options
    guide = [
        sys.executable,
        "-m",
        "benchmarks.guide_loop",
        f"--dtype={guide_dtype}",
        *(f"--{k}={v}" for k, v in options.items()),
    ]
    theirs, ours = [], {dtype: [] for dtype in dtypes}
    for _ in range(given.rounds):
        theirs.append(run_measured(guide))
        for dtype in dtypes:
            ours[dtype] += run_evalkit("score", given.scratch, dtype=dtype, bos="no", **options).records
    loop = theirs[0].records[0]
    loop_rate = loop["tokens"] / median(one.records[0]["seconds"] for one in theirs)
    rows = []
    for dtype, records in ours.items():
        speed, record = median(map(rate, records)), records[0]
        ceiling = product_rate(given.device, Plan(dtype, torch.device(given.device)).kernel_dtype)
        share = needed_flops(model, record) * speed / record["metrics"]["tokens_scored"] / ceiling
        rows.append(
            {
                "Model": record["model"]["name"],
                "dtype": dtype,
                "Loop tokens/s": f"{loop_rate:,.0f}",
                "evalkit tokens/s": f"{speed:,.0f}",
                "Ratio": f"{speed / loop_rate:.2f}",
                "Loop MiB": f"{(loop['gpu_bytes'] or theirs[0].peak_bytes) / MIB:,.0f}",
                "evalkit MiB": f"{record['run']['peak_memory_bytes'] / MIB:,.0f}",
                "Loss difference": f"{record['metrics']['loss'] - loop['loss']:+.6f}",
                "Share of ceiling": f"{share:.0%} of {ceiling / 1e9:,.0f} GFLOP/s",
            }
        )
    return rows


def guide(given: Namespace) -> None:
    models = {model: FIVE_MODELS.get(model, 2048) for model in given.models or FIVE_MODELS}
    rows = [row for model, ctx in models.items() for row in beside_the_guide(given, model, ["f32", "bf16"], ctx=ctx)]
    show(
        f"Beside the guide's F32 loop, on {given.articles} articles",
        sorted(rows, key=lambda row: row["dtype"] != "f32"),
    )
    for dtype in ("f32", "bf16"):
        ratios = [float(row["Ratio"]) for row in rows if row["dtype"] == dtype]
        print(f"Geometric mean, {dtype}: {geometric_mean(ratios):.2f}; first four, {geometric_mean(ratios[:4]):.2f}")


def sweep(given: Namespace) -> None:
    contexts, model = (512, 1024, 2048), (given.models or ["pythia-160m"])[0]
    apart = [scored(given, model=model, ctx=ctx)[0] for ctx in contexts]
    together = scored(given, model=model, ctx=",".join(map(str, contexts)))
    one, three = (sum(record["run"]["seconds"] for record in records) for records in (together, apart))
    gap = max(abs(a["metrics"]["loss"] - b["metrics"]["loss"]) for a, b in zip(apart, together, strict=True))
    row = {
        "Three runs, s": f"{three:.1f}",
        "One sweep, s": f"{one:.1f}",
        "Ratio": f"{one / three:.2f}",
        "Loss difference": f"{gap:.1e}",
    }
    show(f"{model} at 512, 1024 and 2048", [row])


def short_documents(given: Namespace) -> None:
    model, random = (given.models or ["pythia-14m"])[0], Random(0)
    tokenizer = load_tokenizer(locate(model), False)
    (text,) = tokenizer.encode(["".join(wikitext.articles("validation"))])
    starts = (random.randrange(len(text.ids) - 200) for _ in range(10_000))
    path = given.scratch / "short.json"
    path.write_text(json.dumps([tokenizer.decode(text.ids[at : at + random.randint(20, 200)]) for at in starts]))
    (short,), (long,) = (
        scored(given, model=model, data=path, limit=None),
        scored(given, model=model, stride=2048, limit=None),
    )
    row = {
        "10,000 short, tokens/s": f"{rate(short):,.0f}",
        "Articles, tokens/s": f"{rate(long):,.0f}",
        "Ratio": f"{rate(short) / rate(long):.2f}",
    }
    show(f"{model} on documents of 20 to 200 tokens, and on articles at stride = ctx", [row])


if __name__ == "__main__":
    scoring = [guide, llama_perplexity, lm_eval, sweep, short_documents]
    run_parts([*scoring, needles, tasks, rules, rounded_cache, evictions, lm_eval_requests], __doc__)
