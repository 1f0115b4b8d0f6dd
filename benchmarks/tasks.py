"""`evalkit tasks` beside the usual way: a fresh prompt and a `generate` call a sample, equally many for each task."""

import math
import time
from argparse import Namespace
from itertools import accumulate
from statistics import NormalDist, fmean, variance

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import run_parts, show
from benchmarks.processes import run_evalkit
from evalkit.backends.requests import Reply
from evalkit.measures.asking import Asker, Question
from evalkit.measures.sampling import Sampler, Tally
from evalkit.measures.task_cells import TaskCells
from evalkit.models.names import hub_id
from evalkit.options import TasksOptions
from evalkit.records.task_scores import Marks, correlation_in, mean_of

_Z = NormalDist().inv_cdf(0.975)
_SAMPLES_A_ROUND = 8  # Of each task, in the usual way.


def plain_grade(model: torch.nn.Module, asker: Asker, question: Question, most: int) -> float:
    """It stops by evalkit's rule, which spares it most of its decoding. It finds no loss, and asks no control."""
    ids, start = torch.tensor(question.ids, dtype=torch.long, device=model.device)[None], len(question.ids)
    answer, nothing = question.answer_ids[0], np.empty(0, np.int32)

    def is_settled(ids: torch.Tensor, _: object) -> torch.Tensor:
        return torch.tensor([asker.is_settled(question, ids[0, start:].tolist())], device=ids.device)

    if question.sample.is_teacher_forced:
        whole = torch.cat([ids, torch.tensor(answer[:-1], device=model.device)[None]], 1)
        with torch.no_grad():
            likeliest = model(whole, logits_to_keep=len(answer)).logits[0].argmax(-1).cpu().numpy()
        reply = Reply(np.zeros(1, np.float32), nothing, nothing, likeliest)
    else:
        written = model.generate(ids, do_sample=False, max_new_tokens=most, stopping_criteria=[is_settled])
        reply = Reply(np.zeros(1, np.float32), written[0, start:].cpu().numpy(), nothing)
    return asker.trial(question, [reply]).score


def tasks(given: Namespace) -> None:
    """The usual way's time for a margin is worked out from its time for a sample, and the variance of single samples.

    That variance comes from evalkit's own samples, which are far more. The usual way draws others, from another seed.
    """
    name, options = (given.models or ["smollm2-135m-instruct"])[0], {"ctx": "2k", "device": given.device}
    # A tighter goal goes on from the looser one's samples, so its time is the sum.
    ours = [run_evalkit("tasks", given.scratch, n == 5, model=name, within=n, **options).records[0] for n in (5, 3, 2)]
    model = AutoModelForCausalLM.from_pretrained(hub_id(name), dtype=torch.float32).to(given.device)
    sources = TaskCells(name, None, TasksOptions.parse(options | {"seed": 1, "out": None})).all
    grades, seconds, count = {each: [] for each in sources}, 0.0, _SAMPLES_A_ROUND * given.rounds
    for place in range(count):
        for each in sources:
            question, start = each.asker.question(each.samples(each.new_cell(), place)[0]), time.perf_counter()
            grades[each].append(plain_grade(model, each.asker, question, each.facts.max_new_tokens))
            seconds += time.perf_counter() - start

    cells = ours[-1]["cells"]
    scores = [[trial["score"] for haystack in cell["haystacks"] for trial in haystack["trials"]] for cell in cells]
    one_of_each = sum(map(variance, scores)) / len(cells) ** 2  # The mean's variance, with one sample of each task.
    rows = []
    for record, took in zip(ours, accumulate(record["run"]["seconds"] for record in ours), strict=True):
        (mean,) = record["lengths"]
        usual = (_Z / mean["margin"]) ** 2 * one_of_each * seconds / count
        rows.append(
            {
                "Mean": f"{100 * mean['score']:.1f} ± {100 * mean['margin']:.1f}",
                "Samples": sum(cell["samples"] for cell in record["cells"]),
                "Haystacks": sum(len(cell["haystacks"]) for cell in record["cells"]),
                "evalkit, s": f"{took:.0f}",
                "The usual way, s": f"{usual:.0f}",
                "Share of the time": f"{took / usual:.2f}",
            }
        )
    show(f"{name} at 2k, with --within 5, 3 and 2", rows)
    rows = [
        {"Task": cell["task"], "evalkit": f"{100 * cell['score']:.0f} ± {100 * cell['margin']:.0f}"}
        | {"The usual way": f"{100 * fmean(own):.0f} ± {100 * mean_of([[Marks.of([g]) for g in own]]).margin:.0f}"}
        for cell, own in zip(cells, grades.values(), strict=True)
    ]
    margin = _Z * math.sqrt(sum(map(variance, grades.values())) / count) / len(cells)
    mean = f"{100 * fmean(map(fmean, grades.values())):.1f} ± {100 * margin:.1f}"
    show(f"The usual way, with {count} samples a task at {seconds / count / len(cells):.2f} s each: {mean}", rows)


# For each kind of model: its chance on each task. The tasks' questions a haystack and answers' parts are the suite's.
_QUESTIONS, _PARTS = (8, 32, 6, 6, 16, 14, 8, 18, 8, 1, 3, 32, 1), (1, 1, 4, 4, 1, 1, 4, 1, 3, 10, 3, 1, 160)
MODELS = {
    "weak": (0.5, 0.1, 0.02, 0.02, 0.03, 0.01, 0.01, 0.1, 0.02, 0.01, 0.1, 0.3, 0.6),
    "mixed": (0.95, 0.5, 0.3, 0.4, 0.2, 0.1, 0.1, 0.4, 0.1, 0.05, 0.4, 0.7, 0.95),
    "strong": (0.99, 0.97, 0.9, 0.95, 0.8, 0.7, 0.9, 0.8, 0.6, 0.8, 0.85, 0.97, 0.99),
    "even": (0.5,) * 13,
}


def simulated_run(
    chances: tuple[float, ...], correlation: float, within: float, random: np.random.Generator
) -> list[Tally]:
    """Each haystack has a chance of its own, from a beta distribution. Its answers' parts have that correlation."""
    sampler = Sampler([Tally(2048) for _ in chances], within=within / 100)
    kinds, strength = (
        dict(zip(sampler.tallies, zip(chances, _QUESTIONS, _PARTS, strict=False), strict=True)),
        1 / correlation - 1,
    )
    for wanted in sampler.rounds():
        for tally in wanted:
            chance, questions, parts = kinds[tally]
            own = random.beta(chance * strength, (1 - chance) * strength)
            tally.marks.append(Marks.of((random.binomial(parts, own, questions) / parts).tolist(), parts))
            tally.costs.append(2048 + 40 * questions)
    return sampler.tallies


def covered(chances: tuple[float, ...], correlation: float, within: float, runs: int) -> tuple[float, float, float]:
    """How often the mean's interval covers the truth, how often a task's does, and the haystacks of a run."""
    random, means, cells, haystacks = np.random.default_rng(0), [], [], []
    for _ in range(runs):
        marks = [tally.marks for tally in simulated_run(chances, correlation, within, random)]
        pooled = correlation_in(marks)
        for found, own, truth in (
            (means, marks, fmean(chances)),
            *((cells, [m], c) for m, c in zip(marks, chances, strict=True)),
        ):
            estimate = mean_of(own, pooled)
            found.append(abs(estimate.value - truth) <= estimate.margin)
        haystacks.append(sum(map(len, marks)))
    return fmean(means), fmean(cells), fmean(haystacks)


def coverage(given: Namespace) -> None:
    """The real sampler and intervals, on simulated grades. The last model has the first task alone."""
    rows, runs = [], 1000 * given.rounds
    for name, chances in (MODELS | {"one task": (0.85,)}).items():
        for correlation in (0.02, 0.15, 0.4, 0.8):
            found = {within: covered(chances, correlation, within, runs) for within in (10, 5, 3)}
            shown = {
                f"--within {n}": f"{mean:.1%}, {cell:.1%}, {count:.0f}" for n, (mean, cell, count) in found.items()
            }
            rows.append({"Model": name, "Correlation": correlation} | shown)
    show(f"Coverage of the mean and of single tasks, and the haystacks, over {runs:,} runs each", rows)


if __name__ == "__main__":
    run_parts([tasks, coverage], __doc__)
