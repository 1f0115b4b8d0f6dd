"""Measures need nothing of a back end but its interface."""

import json
import math

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.backends.requests import Scores
from tests.conftest import ROOT, run_python
from tests.copying_backend import Copying
from tests.tiny import TEXTS, VOCABULARY, tiny_tokenizer

WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None  # Any import of it now fails.
import evalkit, numpy as np
from transformers import AutoTokenizer
from tests.copying_backend import Copying
backend = Copying(AutoTokenizer.from_pretrained("tokenizer"))
np.save("ids.npy", np.tile([5, 6, 7, 8], 10))
loss = evalkit.score(backend, data="ids.npy", ctx=64).metrics.loss
found = evalkit.needle(backend, ctx="300,400", depths="0,100", trials=2).metrics
print(json.dumps([loss, found.accuracy, found.control_accuracy, len(evalkit.leaderboard().rankings)]))
"""


@pytest.mark.slow
def test_a_back_end_of_40_lines_runs_score_and_needle_without_torch():
    assert len((ROOT / "tests/copying_backend.py").read_text().splitlines()) <= 40
    tiny_tokenizer().save_pretrained("tokenizer")
    done = run_python(WITHOUT_TORCH, PYTHONPATH=str(ROOT))
    missed, guessed = -math.log(0.5 / VOCABULARY), -math.log(0.5 + 0.5 / VOCABULARY)
    # The first token is not scored, and the next five follow a pair that has not been seen before.
    assert json.loads(done.stdout or "0") == pytest.approx([(5 * missed + 34 * guessed) / 39, 1, 0, 1]), done.stderr


def test_curve_and_compare_run_on_it_too(checkpoint):
    backend = Copying(tiny_tokenizer())
    curve = evalkit.curve(backend, data=[TEXTS[1] * 9], ctx="8,128", spans=4)
    assert curve.points[1].gain.value > 3
    found = evalkit.compare(backend, data=TEXTS, ctx=48, against={"model": checkpoint})
    assert found.second.loss == evalkit.score(checkpoint, data=TEXTS, ctx=48).metrics.loss and not found.divergence


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ctx": "full"}, "cannot read a document in pieces"),
        ({"extend": f"{ROOT}/tests/test_crossed.py:halve_frequencies"}, "cannot change its model"),
        ({"dtype": "bf16"}, "--dtype does nothing"),
        ({"tokenizer": "gpt2"}, "--tokenizer does nothing"),
    ],
)
def test_what_it_cannot_do_is_refused(options, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(Copying(tiny_tokenizer()), data=TEXTS, **options)


def test_a_back_end_that_drops_losses_gives_no_record():
    class Short(Copying):
        def score(self, requests):
            return [Scores(scores.losses[1:]) for scores in super().score(requests)]

    with pytest.raises(EvalkitError, match="one loss for each target"):
        evalkit.score(Short(tiny_tokenizer()), data=TEXTS)
