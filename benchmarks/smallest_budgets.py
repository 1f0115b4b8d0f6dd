"""Each command under the smallest budget that it names, on texts of awkward shapes and on unusual architectures.

Peaks are measured from outside a fresh process. It fails if one is over its budget, or a named budget is refused.
"""

import json
import random
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.common import run_parts, show
from benchmarks.processes import EVALKIT, run_measured, smallest_budget
from evalkit.corpus import wikitext
from evalkit.units import MIB
from tests.tiny import save, tiny_model

_OVER: list[str] = []


def _row(given: Namespace, label: str, command: str) -> dict:
    words = [*EVALKIT, *command.split(), "--device=cpu", "--force", f"--out={given.scratch / 'out'}"]
    budget = smallest_budget(lambda memory: run_measured([*words, f"--memory={memory}"]))
    measured = run_measured([*words, f"--memory={budget}MiB"])
    if measured.peak_bytes > budget * MIB:
        _OVER.append(label)
    row = {
        "Run": label,
        "Budget MiB": budget,
        "Peak MiB": f"{measured.peak_bytes / MIB:.0f}",
        "Seconds": round(measured.seconds),
    }
    print(row, file=sys.stderr, flush=True)
    return row


def _smallest_model(given: Namespace) -> str:
    """Too small to hide what the text takes. Its vocabulary is so small that most bytes are a token each."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 512}
    return save(given.scratch / "smallest", tiny_model(**sizes, **heads))


def _write(given: Namespace, name: str, text: str) -> Path:
    (given.scratch / name).write_text(text, "utf-8")
    return given.scratch / name


def texts(given: Namespace) -> None:
    prose, draw = "\n".join(wikitext.articles("validation")), random.Random(0)
    words, chinese = prose.split(), "".join(chr(draw.randrange(0x4E00, 0x9FFF)) for _ in range(700_000))
    short = "".join(json.dumps(" ".join(draw.choices(words, k=4))) + "\n" for _ in range(100_000))
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [f"{n}{prose}" for n in range(60)]}), given.scratch / "a.parquet"
    )
    np.save(given.scratch / "ids.npy", np.random.default_rng(0).integers(2, 500, 4_000_000))
    shapes = {
        "8 MB of prose, with one emoji": f"{_write(given, 'prose.txt', prose * 7 + '🙂')}",
        "Two documents of Chinese, a token a byte": _write(given, "dense.json", json.dumps([chinese, chinese[::-1]])),
        "One sign, 4 million times": _write(given, "rule.txt", "x" + "=" * 4_000_000),
        "100,000 documents of four words": _write(given, "short.jsonl", short),
        "66 MB in one page of Parquet": f"{given.scratch / 'a.parquet'} --limit 1",
        "4 million ready ids": given.scratch / "ids.npy",
    }
    score = f"score --model {_smallest_model(given)} --ctx 512 --stride 512 --data"
    rows = [_row(given, label, f"{score} {data}") for label, data in shapes.items()]
    windows = (
        f"score --model {_smallest_model(given)} --ctx 8 --stride 1 --data {_write(given, 'a.txt', prose[:400_000])}"
    )
    show("Texts", [*rows, _row(given, "A window for each token", windows)])


def commands(given: Namespace) -> None:
    small, prose = _smallest_model(given), "\n".join(wikitext.articles("validation"))
    book, page = _write(given, "book.txt", prose * 4), _write(given, "page.txt", prose[:9000])
    methods = "--extend none --extend self-extend --extend yarn"
    smaller = "--weights q4_0 --cache kivi --cache snapkv"
    runs = {
        "score, two models": f"score --model {small} --model pythia-70m-deduped --data {page} {methods}",
        "curve": f"curve --model pythia-14m --data {book} --ctx 256,4k --spans 2 --extend yarn --key-model gpt2",
        "needle at 32k": f"needle --model {small} --ctx 1k,32k --depths 100 --trials 2 --max-new-tokens 2 {methods}",
        "tasks at 4k": "tasks --model pythia-14m --ctx 512,4k --within 10",
        "rounded and evicted": f"curve --model pythia-70m-deduped --data {book} --ctx 256,2k --spans 2 {smaller}",
        "compare by token": f"compare --model pythia-70m-deduped --data {page} --against dtype=bf16-native",
        "compare by byte": f"compare --model pythia-14m --ctx 512 --data {page} --against model=gpt2",
    }
    show("Commands", [_row(given, label, command) for label, command in runs.items()])


def architectures(given: Namespace) -> None:
    """Wide enough, and at a context long enough, that working memory is most of the peak."""
    page = _write(given, "page.txt", next(wikitext.articles("validation"))[:4500])
    sizes = {"hidden_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    changes = {"mamba2": {"num_heads": 16, "head_dim": 64, "n_groups": 1}, "mamba": {"state_size": 16}}
    changes |= {"qwen3_next": {"layer_types": ["linear_attention", "full_attention"]}}
    changes |= {
        "mixtral": {"intermediate_size": 2048},
        "falcon_h1": {},
        "bloom": {},
        "gptj": {},
        "gpt_oss": {},
        "lfm2": {},
    }
    rows = []
    for kind in given.models or changes:
        folder = save(given.scratch / kind, tiny_model(kind, **sizes | changes.get(kind, {})))
        rows.append(
            _row(given, kind, f"score --model {folder} --tokenizer {_smallest_model(given)} --ctx 2048 --data {page}")
        )
    show("Architectures", rows)


if __name__ == "__main__":
    run_parts([texts, commands, architectures], __doc__)
    sys.exit(f"Over the budget: {', '.join(_OVER)}" if _OVER else 0)
