"""Budgets on the CPU, with each peak measured from outside a fresh process."""

import json
from argparse import Namespace
from itertools import islice

from benchmarks.common import run_parts, show
from benchmarks.processes import for_this_torch, run_evalkit, smallest_budget
from benchmarks.shapes import write_checkpoint
from evalkit.corpus import wikitext
from evalkit.units import MIB, parse_size

_TIKAL = 25  # The validation split's longest article.
_MIXES = [
    ("pythia-14m", 8192, "f32"),
    ("pythia-70m-deduped", 512, "f32"),
    ("pythia-70m-deduped", 4096, "bf16"),
    ("pythia-160m", 1024, "f32"),
    ("gpt2", 1024, "f32"),
    ("distilgpt2", 256, "bf16-native"),
    ("smollm2-135m", 2048, "f32"),
]


def _run(given: Namespace, unbounded: dict | None, **options: object) -> tuple[dict, dict]:
    measured = run_evalkit("score", given.scratch, device="cpu", **options)
    (record,) = measured.records
    run, plain = record["run"], unbounded or record
    over = options.get("memory") and measured.peak_bytes > parse_size(options["memory"])
    return record, {
        "Model": record["model"]["name"],
        "Context": record["settings"]["ctx"],
        "dtype": record["settings"]["dtype"],
        "Budget": options.get("memory") or "none",
        "Plan": run["plan"],
        "Peak MiB": f"{measured.peak_bytes / MIB:,.0f}" + (" OVER" if over else ""),
        "Predicted": f"{run['predicted_peak_bytes'] / measured.peak_bytes - 1:+.0%}",
        "Speed": f"{plain['run']['seconds'] / run['seconds']:.0%}",
        "Loss difference": f"{record['metrics']['loss'] - plain['metrics']['loss']:+.0e}",
    }


def _with_and_without(given: Namespace, budgets: list[str], **options: object) -> list[dict]:
    unbounded, first = _run(given, None, **options)
    return [first, *(_run(given, unbounded, memory=for_this_torch(budget), **options)[1] for budget in budgets)]


def _text(given: Namespace, *sizes: int) -> str:
    """Documents of about these many tokens."""
    article = next(islice(wikitext.articles("validation"), _TIKAL, None))
    path = given.scratch / "text.json"
    path.write_text(json.dumps([article[index * 100 :][: int(4.6 * size)] for index, size in enumerate(sizes)]))
    return str(path)


def pythia_160m(given: Namespace) -> None:
    show("Three articles", _with_and_without(given, ["1GiB"], model="pythia-160m", ctx=2048, limit=3))


def smollm2(given: Namespace) -> None:
    rows = _with_and_without(given, ["1.5GiB"], model="smollm2-135m", ctx=8192, data=_text(given, 11_000))
    show("About 12,000 tokens", rows)


def pythia_1b(given: Namespace) -> None:
    folder, data = write_checkpoint("pythia-1b", given.scratch / "pythia-1b-shape"), _text(given, 2600)
    show("Random weights", _with_and_without(given, ["2GiB"], model=folder, tokenizer="pythia-14m", data=data))


def _smallest_budget(given: Namespace, **options: object) -> int:
    return smallest_budget(lambda memory: run_evalkit("score", given.scratch, device="cpu", memory=memory, **options))


def mixes(given: Namespace) -> None:
    """Each without a budget, with the smallest one, and with one halfway between."""
    rows = []
    for model, ctx, dtype in _MIXES:
        options = {"model": model, "ctx": ctx, "dtype": dtype, "data": _text(given, max(ctx * 5 // 4, 2500), 700, 300)}
        (unbounded, row), least = _run(given, None, **options), _smallest_budget(given, **options)
        between = (least + max(least, unbounded["run"]["predicted_peak_bytes"] // MIB)) // 2
        rows += [row, *(_run(given, unbounded, memory=f"{budget}MiB", **options)[1] for budget in (between, least))]
    show("Mixes of model, context, dtype and budget", rows)


def large_corpus(given: Namespace) -> None:
    articles, rows = list(wikitext.articles("validation")), []
    folder = write_checkpoint("one-layer", given.scratch / "one-layer")
    for copies in (1, 10):
        path = given.scratch / "corpus.jsonl"
        path.write_text("".join(json.dumps(f"{copy} {text}") + "\n" for copy in range(copies) for text in articles))
        measured = run_evalkit(
            "score", given.scratch, model=folder, tokenizer="pythia-14m", data=path, stride=2048, device="cpu"
        )
        tokens = measured.records[0]["metrics"]["tokens_scored"]
        rows.append({"Copies": copies, "Tokens": f"{tokens:,}", "Peak MiB": f"{measured.peak_bytes / MIB:,.0f}"})
    show("The validation split, and ten times as much, on a model too small to hide the difference", rows)


if __name__ == "__main__":
    run_parts([pythia_160m, smollm2, pythia_1b, mixes, large_corpus], __doc__)
