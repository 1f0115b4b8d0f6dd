"""kvpress's side of `benchmarks.methods evictions`. It runs in an environment of its own, which has no evalkit.

Its arguments are a model, a JSON file with the job, and the file to write.
"""

import json
import sys
import time

import kvpress
import torch
from transformers import pipeline

PRESSES = {
    "random": kvpress.RandomPress,
    "recent": kvpress.StreamingLLMPress,
    "knorm": kvpress.KnormPress,
    "keydiff": kvpress.KeyDiffPress,
    "snapkv": kvpress.SnapKVPress,
    "tova": kvpress.TOVAPress,
}


def kept_keys(ask, press):
    """[layers, key heads, tokens], found by looking for each key among those that are left."""
    kept, compress = [], press.compress

    def watched(module, hidden_states, keys, *rest):
        left = compress(module, hidden_states, keys, *rest)
        before, after = (part[0].contiguous().view(torch.int32).long().sum(-1) for part in (keys, left[0]))
        kept.append(torch.stack([torch.isin(*pair) for pair in zip(before, after, strict=True)]))
        return left

    press.compress = watched
    ask(press, 1)
    del press.compress
    return torch.stack(kept)


def main(model, job_file, out):
    with open(job_file) as file:
        job = json.load(file)
    pipe, found = pipeline("kv-press-text-generation", model=model, device=job["device"], dtype=torch.float32), {}

    def ask(press, count):
        return pipe(job["context"], questions=job["questions"][:count], press=press, max_new_tokens=job["tokens"])

    for name, kind in PRESSES.items():
        found[name] = {"kept": kept_keys(ask, press := kind(compression_ratio=1 - job["keep"])).cpu()}
        for count in (1, len(job["questions"])):
            start = time.perf_counter()
            found[name]["replies"] = ask(press, count)["answers"]
            found[name][count] = time.perf_counter() - start
    torch.save(found, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
