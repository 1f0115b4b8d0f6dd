"""The usual loop, after transformers' perplexity guide, on evalkit's `sliding` windows. Prints one JSON line."""

import argparse
import json
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalkit.corpus.sources import open_corpus
from evalkit.measures.protocols import sliding
from evalkit.models.names import hub_id
from evalkit.options import TextOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "tokenizer", "data", "device", "dtype", "ctx", "limit"):
        parser.add_argument(f"--{name}", type=int if name in ("ctx", "limit") else str)
    given = parser.parse_args()
    texts = list(open_corpus(TextOptions(data=given.data, limit=given.limit)).texts())
    tokenizer = AutoTokenizer.from_pretrained(hub_id(given.tokenizer or given.model))
    model = AutoModelForCausalLM.from_pretrained(
        hub_id(given.model), dtype=given.dtype or "float32", device_map=given.device, use_kernels=False
    )
    with torch.no_grad():
        model(torch.ones(1, 16, dtype=torch.long, device=given.device))  # As evalkit's checks warm it up.
        start, nats, tokens = time.perf_counter(), 0.0, 0
        for text in texts:
            ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
            for window in sliding(ids.shape[1], given.ctx, given.ctx // 2, bos=False):
                inputs = ids[:, window.start : window.stop].to(given.device)
                labels = inputs.clone()
                labels[:, : -len(window.scored)] = -100
                nats += model(inputs, labels=labels).loss.item() * len(window.scored)
                tokens += len(window.scored)
    on_gpu = torch.cuda.max_memory_reserved() if given.device.startswith("cuda") else None
    print(
        json.dumps(
            {
                "loss": nats / tokens,
                "tokens": tokens,
                "seconds": time.perf_counter() - start,
                "gpu_bytes": on_gpu,
            }
        )
    )


if __name__ == "__main__":
    main()
