"""Every command, through the CLI and the API, on a small job and a large one: whole processes, from start to end."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from itertools import batched
from pathlib import Path

from transformers import AutoConfig

from benchmarks.common import run_parts, show
from benchmarks.processes import EVALKIT, run_evalkit, run_measured
from benchmarks.shapes import SHAPES
from evalkit.corpus import wikitext
from evalkit.options import flag_of
from evalkit.records.schema import ScoreRecord
from evalkit.records.store import Store
from evalkit.training.concept_models.model import ConceptConfig, ConceptModel
from evalkit.units import MIB
from tests.gguf_files import write_gguf
from tests.llama_server import llama_server

_API = "import json, sys, evalkit; getattr(evalkit, sys.argv[1])(**json.loads(sys.argv[2]))"
_MODEL = {"model": "pythia-14m"}


def _cost(way: str, command: list) -> dict[str, str]:
    run = run_measured(command)
    return {f"{way}, s": f"{run.seconds:.1f}", f"{way}, MiB": f"{run.peak_bytes / MIB:,.0f}"}


def _time(
    given: Namespace, command: str, jobs: dict[str, dict], before: Callable[[Path, str], None] | None = None
) -> None:
    rows = []
    for size, options in jobs.items():
        row = {"Command": command, "Job": size}
        for way in ("CLI", "API"):
            out = given.scratch / "out"
            shutil.rmtree(out, ignore_errors=True)
            if before:
                before(out, size)
            its = options | ({} if command in ("plan", "lm-eval") else {"out": str(out)})
            its |= {"run_dir": str(out / "run")} if command == "train" else {}
            flags = [f"{flag_of(name)}={value}" for name, value in its.items()]
            keywords = {"first" if (command, name) == ("compare", "model") else name: its[name] for name in its}
            by_api = [sys.executable, "-c", _API, command.replace("-", "_"), json.dumps(keywords)]
            row |= _cost(way, [*EVALKIT, command, *flags] if way == "CLI" else by_api)
        rows.append(row)
    show(f"evalkit {command}", rows)


def _copies(given: Namespace, count: int) -> str:
    """Each starts a little later, so that no window comes twice."""
    path, articles = given.scratch / "copies.jsonl", list(wikitext.articles("validation"))
    path.write_text("".join(json.dumps(text[20 * copy :]) + "\n" for copy in range(count) for text in articles))
    return str(path)


def score(given: Namespace) -> None:
    _time(given, "score", {"1 article": _MODEL | {"limit": 1}, "600 articles": _MODEL | {"data": _copies(given, 10)}})


def curve(given: Namespace) -> None:
    jobs = {f"{spans} spans": _MODEL | {"ctx": "256,1k,2k", "spans": spans} for spans in (2, 240)}
    _time(given, "curve", jobs)


def needle(given: Namespace) -> None:
    _time(given, "needle", {f"{trials} trials": _MODEL | {"ctx": "1k,2k", "trials": trials} for trials in (1, 100)})


def tasks(given: Namespace) -> None:
    _time(given, "tasks", {f"within {points}": _MODEL | {"ctx": "1k", "within": points} for points in (5, 1)})


def compare(given: Namespace) -> None:
    shared = _MODEL | {"against": "dtype=bf16-native"}
    _time(given, "compare", {f"{limit} articles": shared | {"limit": limit} for limit in (1, 60)})


def served(given: Namespace) -> None:
    """The peaks are without the server's."""
    if not shutil.which("llama-server"):
        return print("\nllama-server is not on PATH.")
    write_gguf("smollm2-135m-instruct", file := given.scratch / "served.gguf", half=True)
    with llama_server(file, "--ctx-size", 1024, "--parallel", 1) as address:
        shared = {"model": address, "ctx": 256, "depths": "10,90"}
        return _time(given, "needle", {f"served, {trials} trials": shared | {"trials": trials} for trials in (1, 10)})


def lm_eval(given: Namespace) -> None:
    """Each question asks which of four stretches of WikiText follows another."""
    words, rows = "".join(wikitext.articles("validation")).split(), given.scratch / "questions.jsonl"
    # A question takes 12 phrases of 5 words: 8 for its text, then the right choice and three wrong ones.
    phrases = [" ".join(phrase) for phrase in batched(words[: 2000 * 12 * 5], 5, strict=True)]
    questions = ({"text": " ".join(own[:8]), "choices": own[8:]} for own in batched(phrases, 12, strict=True))
    rows.write_text("".join(json.dumps(question) + "\n" for question in questions))
    task = {"task": "following", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0}
    (given.scratch / "following.yaml").write_text(json.dumps(task))
    shared = _MODEL | {"tasks": "following", "include_path": str(given.scratch)}
    _time(given, "lm-eval", {f"{limit} questions": shared | {"limit": limit} for limit in (20, 2000)})


def show_worst(given: Namespace) -> None:
    """`show` takes its record as an argument, not as a flag."""
    rows = []
    for limit in (1, 60):
        run_evalkit("score", out := given.scratch / f"shown-{limit}", limit=limit, **_MODEL)
        (path,), html = out.glob("*.json"), given.scratch / "coloured.html"
        by_cli = [*EVALKIT, "show", path, f"--html={html}"]
        by_api = [sys.executable, "-c", _API, "show", json.dumps({"record": str(path), "html": str(html)})]
        rows.append({"Command": "show", "Job": f"{limit} articles"} | _cost("CLI", by_cli) | _cost("API", by_api))
    show("evalkit show", rows)


def plan(given: Namespace) -> None:
    AutoConfig.for_model(**SHAPES["mistral-7b"]).save_pretrained(folder := given.scratch / "mistral-7b-shape")
    large = {"model": str(folder), "ctx": "320k", "memory": "80GiB", "device": "cuda"}
    _time(given, "plan", {"pythia-14m": _MODEL, "Mistral-7B at 320k": large})


def leaderboard(given: Namespace) -> None:
    found = Store(Path(__file__).parent.parent / "results").records()
    record = next(one for one in found if isinstance(one, ScoreRecord))

    def write_records(out: Path, size: str) -> None:
        for number in range(int(size.split()[0])):
            model = record.model.model_copy(update={"name": f"model-{number}", "source": f"model-{number}"})
            Store(out).save(record.model_copy(update={"key": f"{number:016x}", "model": model}))

    _time(given, "leaderboard", {"3 records": {}, "1000 records": {}}, write_records)


def train(given: Namespace) -> None:
    shared = _MODEL | {"split": "test", "validation": str(held := given.scratch / "held.txt"), "eval_every": 100}
    held.write_text(next(iter(wikitext.articles("validation"))))
    _time(given, "train", {f"{steps} steps": shared | {"steps": steps} for steps in (2, 20)})


def concepts(given: Namespace) -> None:
    settings = ConceptConfig(encoder="all-MiniLM-L6-v2", embedding_width=384, ctx=32)
    ConceptModel(settings).save(folder := given.scratch / "concepts")
    _time(given, "concepts", {f"{limit} articles": {"model": str(folder), "limit": limit} for limit in (1, 60)})


if __name__ == "__main__":
    measures = [score, curve, needle, tasks, compare, served, lm_eval]
    run_parts([*measures, show_worst, plan, leaderboard, train, concepts], __doc__)
