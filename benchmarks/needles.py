"""A needle grid beside one `generate` call for each prompt, under the same stopping rule."""

import time
from argparse import Namespace

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import show
from benchmarks.processes import run_evalkit
from evalkit.measures.needle import Needle
from evalkit.models.names import hub_id
from evalkit.options import NeedleOptions

_GRID = {"ctx": "512,1024,2000", "trials": 3}


def needles(given: Namespace) -> None:
    """evalkit also runs the controls and finds each right answer's loss; the plain loop does neither."""
    name = (given.models or ["pythia-160m"])[0]
    (record,) = run_evalkit("needle", given.scratch, model=name, device=given.device, **_GRID).records
    measure = Needle(name, None, NeedleOptions.parse(_GRID | {"out": None}))
    settings, asker = measure.wanted[0].settings, measure.grid.asker
    questions = [question for question in measure.questions if question.depth is not None]
    model = AutoModelForCausalLM.from_pretrained(hub_id(name), dtype=torch.float32).to(given.device)
    start, answers = time.perf_counter(), []
    for asked in questions:

        def is_settled(ids: torch.Tensor, _: object, asked=asked) -> torch.Tensor:
            return torch.tensor([asker.is_settled(asked.question, ids[0, asked.ctx :].tolist())], device=ids.device)

        ids = torch.tensor(asked.question.ids, dtype=torch.long, device=given.device)[None]
        generated = model.generate(
            ids, do_sample=False, max_new_tokens=settings.max_new_tokens, stopping_criteria=[is_settled]
        )
        answers.append(asker.replies.read(generated[0, asked.ctx :].tolist())[0])
    plain, ours = time.perf_counter() - start, record["run"]["seconds"]
    same = sum(
        answer == trial["answer"]
        for answer, trial in zip(answers, (t for cell in record["cells"] for t in cell["trials"]), strict=True)
    )
    row = {
        "generate, s": f"{plain:.1f}",
        "evalkit, s": f"{ours:.1f}",
        "Share of the time": f"{ours / plain:.2f}",
        "Same answers": f"{same} of {len(answers)}",
    }
    show(f"{name}: 3 lengths, 5 depths and 3 trials", [row])
