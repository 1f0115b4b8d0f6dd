"""lm-eval's three kinds of request, through evalkit and through its own `hf` model. Loading is left out."""

import time
from argparse import Namespace
from random import Random

import numpy as np

from benchmarks.common import run_parts, show
from evalkit.corpus import wikitext
from evalkit.models.names import hub_id

_SHOTS, _QUESTIONS = 5, 24


def _workloads() -> dict[str, tuple[str, list[tuple]]]:
    """Which words come next in WikiText, asked in the shapes of MMLU and HellaSwag."""
    words, random = " ".join(wikitext.articles("validation")).split(), Random(0)

    def span(length: int, start: int | None = None) -> str:
        start = random.randrange(len(words) - length) if start is None else start
        return " ".join(words[start : start + length])

    items = [(span(30), [span(5) for _ in range(4)]) for _ in range(_SHOTS + _QUESTIONS)]
    lettered = [
        text + "".join(map("\n{}. {}".format, "ABCD", choices, strict=False)) + "\nAnswer:" for text, choices in items
    ]
    shots = "".join(f"{question} {random.choice('ABCD')}\n\n" for question in lettered[:_SHOTS])
    examples = "".join(f"{text} {choices[0]}\n\n" for text, choices in items[:_SHOTS])
    pairs = [(text, f" {choice}") for text, choices in items[_SHOTS:] for choice in choices]
    letters = [(shots + question, f" {letter}") for question in lettered[_SHOTS:] for letter in "ABCD"]
    rule = {"until": ["\n"], "max_gen_toks": 24}
    return {
        "Letters, after 5 shared examples": ("loglikelihood", letters),
        "Phrases, after 5 shared examples": ("loglikelihood", [(examples + text, choice) for text, choice in pairs]),
        "Phrases, without examples": ("loglikelihood", pairs),
        "Writing, after 5 shared examples": ("generate_until", [(examples + text, rule) for text, _ in items[_SHOTS:]]),
        "Perplexity": ("loglikelihood_rolling", [(span(700),) for _ in range(3)]),
    }


def lm_eval_requests(given: Namespace) -> None:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from evalkit.integrations.lm_eval import EvalkitLM

    name, rows = (given.models or ["smollm2-135m-instruct"])[0], []
    hf = HFLM(hub_id(name), device=given.device, dtype="float32", batch_size=8)
    ours = EvalkitLM(name, device=given.device, dtype="f32", progress=False)
    with ours.local.staying_loaded():
        ours.loglikelihood([Instance("", {}, ("A", " word"), 0)], disable_tqdm=True)
        for label, (kind, arguments) in _workloads().items():
            requests, seconds, found = [Instance(kind, {}, each, 0) for each in arguments], [], []
            for model in (hf, ours):
                start = time.perf_counter()
                found.append(getattr(model, kind)(requests, disable_tqdm=True))
                seconds.append(time.perf_counter() - start)
            if kind == "generate_until":
                agreement = f"{sum(map(str.__eq__, *found, strict=True))} of {len(requests)} texts"
            else:
                tokens = [len(ours.tok_encode(each[-1])) for each in arguments]
                gaps = np.abs(np.subtract(*np.array(found, float))).reshape(len(tokens), -1).max(1)
                agreement = f"{gaps.max():.0e} nats, {(gaps / tokens).max():.0e} a token"
            times = {"hf, s": f"{seconds[0]:.1f}", "evalkit, s": f"{seconds[1]:.1f}"}
            rows.append(
                {"Requests": label} | times | {"Ratio": f"{seconds[0] / seconds[1]:.1f}", "Agreement": agreement}
            )
    show(f"{name} in F32 on {_QUESTIONS} questions; hf has batches of 8", rows)


if __name__ == "__main__":
    run_parts([lm_eval_requests], __doc__)
