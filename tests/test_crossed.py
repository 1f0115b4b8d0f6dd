"""Each measure, in each dtype and under each extension, gives one result however the work is arranged."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import evalkit
from evalkit.engine import engine
from evalkit.engine.ranks import is_follower
from evalkit.engine.runner import Runner
from tests.conftest import ROOT, launcher
from tests.tiny import TEXTS

MEASURES = {
    "score": {"ctx": 100, "stride": 10, "data": TEXTS},
    "curve": {"ctx": "32,64,128", "spans": 12, "targets": 8, "data": [" ".join(TEXTS)]},
    "needle": {"ctx": "150,170", "depths": 50, "trials": 1, "max_new_tokens": 3},
    "compare": {"ctx": 100, "stride": 10, "data": TEXTS, "against": {"trained_ctx": 48, "dtype": "f32"}},
}
EXTENSIONS = ("none", "self-extend", "linear", "ntk", "dynamic", "yarn", f"{__file__}:halve_frequencies")
# How far a loss may move. In 16 bits the order of a sum shows.
TOLERANCES = {"f32": 1e-4, "bf16": 1e-2, "bf16-native": 5e-2}
SET_UPS = list(product(TOLERANCES, EXTENSIONS))


def halve_frequencies(model, ctx, trained_ctx):
    model.model.rotary_emb.inv_freq /= 2


def losses(measure, model, dtype, extend, **options):
    found = getattr(evalkit, measure)(model, dtype=dtype, extend=extend, progress=False, **MEASURES[measure] | options)
    if measure == "compare":
        return [found.first.loss, found.second.loss, found.divergence.kl.value]
    if measure == "needle":
        return [cell.answer_loss / MEASURES[measure]["max_new_tokens"] for cell in found.cells + found.controls]
    return [found.metrics.loss] if measure == "score" else [point.loss.value for point in found.points]


@pytest.mark.parametrize("measure", MEASURES)
def test_a_tight_budget_a_resume_and_two_ranks_agree_with_the_plain_run(measure, checkpoint, monkeypatch):
    plain = {set_up: losses(measure, checkpoint, *set_up, out=None) for set_up in SET_UPS}
    assert len({plain["f32", extend][-1] for extend in EXTENSIONS}) >= len(EXTENSIONS) - 1  # They act.
    arranged = {"in F32": [plain["f32", extend] for _, extend in SET_UPS]}

    with monkeypatch.context() as patch:  # A tiny model fits any budget, so the leanest plan is forced.
        fitting = engine.fitting_plans
        patch.setattr(engine, "fitting_plans", lambda needs, *rest: [min(fitting(needs, *rest), key=needs.peak)])
        arranged["tight"] = [losses(measure, checkpoint, *set_up, out=None) for set_up in SET_UPS]
        for set_up in SET_UPS:
            interrupt(patch, lambda set_up=set_up: losses(measure, checkpoint, *set_up))
    arranged["resumed"] = [losses(measure, checkpoint, *set_up) for set_up in SET_UPS]

    subprocess.run(
        [*launcher(2), "-m", __name__, measure, checkpoint, Path("ranks.json").resolve()], cwd=ROOT, check=True
    )
    arranged["two ranks"] = json.loads(Path("ranks.json").read_text())

    for how, results in arranged.items():
        for (dtype, extend), result in zip(SET_UPS, results, strict=True):
            assert result == pytest.approx(plain[dtype, extend], abs=TOLERANCES[dtype]), (how, dtype, extend)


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
    measure, model, path = sys.argv[1:]
    results = [losses(measure, model, *set_up, out=Path(path).parent / "ranks") for set_up in SET_UPS]
    if not is_follower():
        Path(path).write_text(json.dumps(results))
