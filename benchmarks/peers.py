"""llama.cpp's and lm-eval's own programs, beside evalkit under their protocols. Each is skipped unless on PATH."""

import json
import math
import re
import shutil
from argparse import Namespace

import torch

from benchmarks.common import show
from benchmarks.processes import run_evalkit, run_measured
from evalkit.corpus import wikitext
from evalkit.models.names import hub_id
from evalkit.units import MIB
from tests.gguf_files import write_gguf

_CHUNKS_AN_ARTICLE = 4


def _row(model: str, theirs: tuple[float, int, float], ours: tuple[float, int, float]) -> dict:
    """Each side is its seconds, peak bytes and loss."""
    return {
        "Model": model,
        "Peer, s": f"{theirs[0]:.1f}",
        "evalkit, s": f"{ours[0]:.1f}",
        "Ratio": f"{theirs[0] / ours[0]:.2f}",
        "Peer MiB": f"{theirs[1] / MIB:,.0f}",
        "evalkit MiB": f"{ours[1] / MIB:,.0f}",
        "Peer's loss": f"{theirs[2]:.5f}",
        "Loss difference": f"{ours[2] - theirs[2]:+.6f}",
    }


def llama_perplexity(given: Namespace) -> None:
    if not shutil.which("llama-perplexity"):
        return print("\nllama-perplexity is not on PATH.")
    text, file, rows = given.scratch / "wiki.raw", given.scratch / "model.gguf", []
    text.write_text("".join(wikitext.lines("validation")))
    chunks = _CHUNKS_AN_ARTICLE * given.articles
    for model in given.models or ["gpt2"]:
        write_gguf(model, file)
        command = [
            "llama-perplexity",
            "-m",
            file,
            "-f",
            text,
            "-c",
            1024,
            "-t",
            torch.get_num_threads(),
            "-ngl",
            0 if given.device == "cpu" else 99,
        ]
        # Its loading and tokenising are timed by a run of two chunks, and taken off.
        few, many = (run_measured([*command, "--chunks", count]) for count in (2, chunks))
        seconds = (many.seconds - few.seconds) * chunks / (chunks - 2)
        loss = math.log(float(re.findall(r"PPL = ([0-9.]+)", many.stdout + many.stderr)[-1]))
        options = {
            "protocol": "llama-cpp",
            "split": "validation",
            "ctx": 1024,
            "limit": chunks,
            "device": given.device,
        }
        ours = run_evalkit("score", given.scratch, model=model, **options)
        (record,) = ours.records
        rows.append(
            _row(
                model,
                (seconds, many.peak_bytes, loss),
                (record["run"]["seconds"], ours.peak_bytes, record["metrics"]["loss"]),
            )
        )
    return show(f"Beside llama-perplexity in F32: {chunks} chunks of 1,024, loading aside", rows)


def lm_eval(given: Namespace) -> None:
    if not shutil.which("lm-eval"):
        return print("\nlm-eval is not on PATH.")
    pages, rows = given.scratch / "pages.jsonl", []
    pages.write_text(
        "".join(json.dumps({"page": page.raw}) + "\n" for page in wikitext.VIEWS["pages"]("test") if page.strip())
    )
    its_code = "lm_eval.tasks.wikitext.preprocess_wikitext"
    (given.scratch / "pages.yaml").write_text(
        f"task: pages\ndataset_path: json\ndataset_kwargs: {{data_files: {{test: {json.dumps(str(pages))}}}}}\n"
        "test_split: test\noutput_type: loglikelihood_rolling\ndoc_to_text: ''\n"
        f"doc_to_target: !function {its_code}.wikitext_detokenizer\n"
        f"process_results: !function {its_code}.process_results\n"
        "metric_list: [{metric: word_perplexity}, {metric: byte_perplexity}, {metric: bits_per_byte}]\n"
    )
    for model in given.models or ["pythia-14m"]:
        results = given.scratch / f"lm-eval-{len(rows)}"
        command = [
            "lm-eval",
            "--model",
            "hf",
            "--model_args",
            f"pretrained={hub_id(model)},dtype=float32",
            "--device",
            given.device,
        ]
        limit = given.articles if given.models else None  # Its own model gets the whole split.
        theirs = run_measured(
            [
                *command,
                "--tasks",
                given.scratch / "pages.yaml",
                "--output_path",
                results,
                *(["--limit", limit] if limit else []),
            ]
        )
        bits = json.loads(next(results.rglob("results*.json")).read_text())["results"]["pages"]["bits_per_byte,none"]
        ours = run_evalkit("score", given.scratch, model=model, protocol="lm-eval", limit=limit, device=given.device)
        metrics = ours.records[0]["metrics"]
        loss = bits * math.log(2) * metrics["bytes_scored"] / metrics["tokens_scored"]
        rows.append(
            _row(
                model,
                (theirs.seconds, theirs.peak_bytes, loss),
                (ours.seconds, ours.peak_bytes, metrics["loss"]),
            )
        )
    return show("Beside lm-eval's wikitext task in F32: whole processes", rows)
