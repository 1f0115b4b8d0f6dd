"""Each measure, in each dtype and under each extension, gives one result however the work is arranged.

`make sweep` runs every combination. Otherwise each measure gets each dtype once, and the extensions take turns.
Other position rules, smaller caches and rounded weights come in a few fixed mixtures, which `lm-eval` gets too.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit.backends.local import engine
from evalkit.backends.local.memory.planner import fitting_plans
from evalkit.run.ranks import is_follower
from evalkit.run.runner import Runner
from tests.conftest import ROOT, launcher
from tests.lm_eval_tasks import use_local_tasks
from tests.tiny import TEXTS

MEASURES = {
    "score": {"ctx": 100, "stride": 10, "data": TEXTS},
    "curve": {"ctx": "32,64,128", "spans": 12, "targets": 8, "data": [" ".join(TEXTS)]},
    "needle": {"ctx": "150,170", "depths": 50, "trials": 1, "max_new_tokens": 3},
    "tasks": {"ctx": 512, "task": "dense-keys,graph", "samples": 7, "max_new_tokens": 3},
    "compare": {"ctx": 100, "stride": 10, "data": TEXTS, "against": {"trained_ctx": 48, "dtype": "f32"}},
    "lm_eval": {"ctx": 200, "tasks": "choosing", "num_fewshot": 5},
}
EXTENSIONS = ("none", "self-extend", "linear", "ntk", "dynamic", "yarn", f"{__file__}:halve_frequencies")
# How far one loss may move with the arrangement. In 16 bits, the order of a sum decides how it is rounded.
TOLERANCES = {"f32": 1e-4, "bf16": 0.02, "bf16-native": 0.08}
_TURNS = cycle(EXTENSIONS)
_EXTENDED = {
    measure: [
        {"dtype": dtype, "extend": extend}
        for dtype, extend in (
            product(TOLERANCES, EXTENSIONS) if os.environ.get("CROSS_ALL") else zip(TOLERANCES, _TURNS, strict=False)
        )
    ]
    for measure in MEASURES
    if measure != "lm_eval"
}
# The last bit of a key can decide how it is rounded, or whether it is kept. So caches round finely and only in 16 bits,
# where the tolerance is wide, and keys are chosen by their values only in F32.
_ROUNDED = [
    {"dtype": "f32", "extend": "streaming", "weights": "q4_0"},
    {"dtype": "bf16", "extend": "rerope", "cache": "q8_0", "weights": "q8_0"},
    {"dtype": "bf16-native", "extend": "dual-chunk", "cache": "kivi:bits=8"},
]
_EVICTED = [
    {"dtype": "f32", "extend": "self-extend", "cache": "snapkv"},
    {"dtype": "bf16-native", "extend": "yarn", "cache": "recent"},
]
_SHRUNK = dict.fromkeys(("score", "compare"), _ROUNDED)
_SHRUNK |= dict.fromkeys(("curve", "needle", "tasks"), _ROUNDED + _EVICTED)
_SHRUNK["lm_eval"] = [*_ROUNDED, {"dtype": "f32", "cache": "snapkv:question=yes"}]
SET_UPS = {"extended": _EXTENDED, "shrunk": _SHRUNK}


def halve_frequencies(model, ctx, trained_ctx):
    model.model.rotary_emb.inv_freq /= 2


def losses(measure, model, **options):
    """In nats a token, and as finely as the measure gives them."""
    options = MEASURES[measure] | {"progress": False} | options
    if measure == "lm_eval":
        options.pop("out", None)
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            use_local_tasks(Path(folder), patch)
            found = evalkit.lm_eval(model, include_path=folder, **options)
        samples = [] if is_follower() else found["samples"]["choosing"]
        return [-nats / 3 for sample in samples for nats, _ in sample["filtered_resps"]]  # A choice has about 3 tokens.
    if measure == "score":
        return evalkit.token_losses(model, **options)["loss"].tolist()
    found = getattr(evalkit, measure)(model, **options)
    if measure == "compare":
        return [found.first.loss, found.second.loss, found.divergence.kl.value]
    if measure == "needle":
        return [cell.answer_loss / options["max_new_tokens"] for cell in found.cells + found.controls]
    if measure == "tasks":
        trials = [trial for cell in found.cells for haystack in cell.haystacks for trial in haystack.trials]
        return [trial.answer_loss / options["max_new_tokens"] for trial in trials]
    return [nats / options["targets"] for point in found.points for nats in point.span_nats]


def all_losses(measure, model, set_ups, **options):
    return [losses(measure, model, **set_up, **options) for set_up in set_ups]


@pytest.mark.slow
@pytest.mark.parametrize("group", SET_UPS)
def test_a_tight_budget_a_resume_and_two_ranks_agree_with_the_plain_run(group, checkpoint, monkeypatch, tmp_path):
    subprocess.run([*launcher(2), "-m", __name__, checkpoint, tmp_path, group], cwd=ROOT, check=True)
    for measure, set_ups in SET_UPS[group].items():
        plain = all_losses(measure, checkpoint, set_ups, out=None)
        arranged = {"two ranks": json.loads(Path(f"{measure}.json").read_text())}
        with monkeypatch.context() as patch:  # A tiny model fits any budget, so the leanest plan is forced.
            patch.setattr(
                engine, "fitting_plans", lambda needs, *rest: [min(fitting_plans(needs, *rest), key=needs.peak)]
            )
            arranged["tight"] = all_losses(measure, checkpoint, set_ups, out=None)
            for set_up in set_ups:
                interrupt(patch, partial(losses, measure, checkpoint, **set_up))
        arranged["resumed at full speed"] = all_losses(measure, checkpoint, set_ups)
        for how, results in arranged.items():
            for set_up, result, expected in zip(set_ups, results, plain, strict=True):
                case, tolerance = (measure, how, set_up), TOLERANCES[set_up["dtype"]]
                assert result == pytest.approx(expected, abs=tolerance), case
                share = 1 / 4 if measure in ("needle", "tasks", "lm_eval") else 1 / 20  # They average few tokens.
                assert abs(np.mean(result) - np.mean(expected)) < share * tolerance, case
        for set_up, result in zip(set_ups, plain, strict=True):
            # The docs' 0.003 nats are for a mean over many tokens, and the plain cast is promised nothing.
            if set_up["dtype"] == "bf16" and "cache" not in set_up:
                errors = np.subtract(result, losses(measure, checkpoint, **set_up | {"dtype": "f32"}, out=None))
                limit = 0.003 if measure in ("score", "compare") else 0.005 if measure == "curve" else 0.03
                assert abs(errors.mean()) < limit and np.abs(errors).max() < 0.12, (measure, set_up)


def interrupt(patch, run):
    """Press Ctrl-C once a batch is finished."""
    rounds, run_round = [], Runner._run_round

    def stopping(runner, dealt):
        rounds.append(dealt)
        if len(rounds) == 2:
            raise KeyboardInterrupt
        return run_round(runner, dealt)

    with patch.context() as inner, pytest.raises(KeyboardInterrupt):
        inner.setattr(Runner, "_run_round", stopping)
        run()


if __name__ == "__main__":
    model, folder, group = sys.argv[1:]
    for measure, set_ups in SET_UPS[group].items():
        results = all_losses(measure, model, set_ups, out=Path(folder, "ranks"))
        if not is_follower():
            Path(folder, f"{measure}.json").write_text(json.dumps(results))
