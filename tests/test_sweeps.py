"""Several methods in one command, and their paired differences."""

import json
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.linear import Keep, Weight
from evalkit.models.checkpoint import Checkpoint
from evalkit.report import describe
from tests.simulated_cuda import simulated
from tests.tiny import TEXTS, save, tiny_model

SPANS = {"data": [" ".join(TEXTS)], "ctx": "32,128", "spans": 6, "targets": 8}
GRID = {"ctx": "128,192", "depths": "0,60", "trials": 3, "max_new_tokens": 3}
TASKS = {"task": "dense-keys,copying", "ctx": 512, "samples": 6, "max_new_tokens": 2}


def test_a_flag_lists_values_and_those_that_cannot_work_are_named(checkpoint, caplog):
    options = {"data": TEXTS[1:2], "ctx": [100, 150], "out": None}
    records = evalkit.score(checkpoint, extend="self-extend:group=2,4,0,window=16,64", **options)
    assert [(r.settings.extension.group, r.settings.ctx) for r in records] == [(2, 100), (4, 100), (4, 150)]
    for cause in ("group=2,window=16. Self-Extend with group 2", "group=0,window=16.", "group=4,window=64."):
        assert f"Left out self-extend:{cause}" in caplog.text
    assert len(evalkit.score(checkpoint, extend="yarn:factor=0.5,2", **options | {"ctx": 100})) == 1
    assert any("group=2" in note for note in evalkit.plan(checkpoint, extend="self-extend:group=2,4", **options).notes)
    for extend, cause in [
        (["none", "self-extend:group=1,2"], "reaches"),
        (["none", "self-extend:group=2"], "reaches"),
        ("window:window=1,024", "Write 2048"),
        ("yarn:fator=1,2", "does not fit"),
        ("none,yran", "Did you mean yarn"),
        (f"streaming:window={','.join(map(str, range(1, 99)))},sinks=1,2,3", "at most 256"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.score(checkpoint, extend=extend, **options | {"ctx": 150})


def test_one_flag_is_one_method_in_every_command(checkpoint):
    options = {"extend": ["yarn", "self-extend", "leaky-rerope:window=61"], "out": None, "trained_ctx": 256}
    found = [
        evalkit.score(checkpoint, data=TEXTS[1:2], ctx=512, **options),
        evalkit.curve(checkpoint, data=[" ".join(TEXTS * 2)], ctx="64,512", spans=1, **options),
        evalkit.needle(checkpoint, ctx=512, depths=50, trials=1, max_new_tokens=2, **options),
        evalkit.tasks(checkpoint, task="dense-keys", ctx=512, samples=1, max_new_tokens=2, **options),
    ]
    assert len({tuple(record.settings.extension for record in records) for records in found}) == 1
    assert found[0][0].settings.extension.factor == 2


def test_the_model_is_loaded_and_converted_once_and_no_run_sees_anothers_change(checkpoint, monkeypatch):
    changes = {"extend": ["none", "yarn", "streaming:window=9"], "cache": "full,q8_0", "weights": ["saved", "q4_0"]}
    options, calls = {"data": TEXTS, "ctx": 100, "out": None}, Counter()
    load, convert = Checkpoint.load, Weight._converted
    monkeypatch.setattr(Checkpoint, "load", lambda *given: calls.update(["load"]) or load(*given))
    monkeypatch.setattr(
        Weight, "_converted", lambda w, **how: calls.update([(w.keep, bool(w._quantise))]) or convert(w, **how)
    )
    records = evalkit.score(checkpoint, **changes, **options)
    assert len(records) == 12 and (calls["load"], calls[Keep.READY, True]) == (1, 14)
    for record in records[2::3]:
        settings = record.settings
        alone = {
            "extend": str(settings.extension),
            "cache": str(settings.cache or "full"),
            "weights": settings.weights or "saved",
        }
        assert evalkit.score(checkpoint, **alone, **options).metrics.loss == record.metrics.loss


def test_a_gpu_gets_the_layers_once(checkpoint):
    uploaded, options = [], {"data": TEXTS[1:2], "dtype": "f32", "device": "cuda", "out": None}
    for extend in (["window:window=9"], ["window:window=9"], ["none", "rerope", "window:window=9"]):
        with simulated() as gpu:
            found = evalkit.score(checkpoint, extend=extend, **options)
        uploaded.append((gpu.counts["upload bytes"], (found if len(extend) == 1 else found[-1]).metrics.loss))
    layers = 2 * 4 * (3 * 128 * 256 + 3 * 128 * 128)
    assert uploaded[2][0] < 3 * uploaded[1][0] - 1.5 * layers and uploaded[2][1] == uploaded[1][1]


@pytest.mark.parametrize(("measure", "options"), [("curve", SPANS), ("needle", GRID), ("tasks", TASKS)])
def test_records_are_paired_at_each_length_and_their_commands_repeat_them(measure, options, checkpoint, cli):
    Path("book.txt").write_text(" ".join(TEXTS))
    options = options | ({"data": "book.txt"} if measure == "curve" else {})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    status, out, err = cli(measure, "--model", checkpoint, *flags, "--cache", "full", "--cache", "tova:keep=0.1,1")
    assert status == 0 and "against unchanged" in out and "cache tova:keep=0.1" in out.split("against")[-1], err
    full, evicted, whole = sorted(evalkit.load(), key=lambda record: describe.set_up_order(record.settings))
    found, same = evalkit.compare(full, evicted), evalkit.compare(full, whole)
    assert [gap.ctx for gap in found.lengths] == list(full.settings.ctx)
    kept = 0.1 + 0.9 * 9 / 128 if measure == "curve" else 0.1
    assert found.second.cache_bytes_per_token == pytest.approx(found.first.cache_bytes_per_token * kept)
    for gap, none in zip(found.lengths, same.lengths, strict=True):
        assert gap.difference.value == pytest.approx(gap.second - gap.first, abs=1e-5)
        assert abs((none.answer_loss_difference or none.difference).value) < 1e-3
        if measure != "curve":
            sides = [np.mean([c.answer_loss for c in record.cells if c.ctx == gap.ctx]) for record in (full, evicted)]
            assert gap.answer_loss_difference.value == pytest.approx(sides[1] - sides[0], abs=1e-4) != 0
    files = [next(Path("results").glob(f"*{record.key}.json")) for record in (full, evicted)]
    assert "B - A" in cli("compare", *files)[1] and json.loads(cli("compare", *files, "--json")[1])["kind"] == measure
    again = shlex.split(
        describe.command(evicted).replace("./tiny", "tiny").replace("--model tiny", f"--model {checkpoint}")
    )
    assert json.loads(cli(*again[1:], "--json")[1])["key"] == evicted.key
    assert cli("leaderboard")[0] == 0 and "Cache bytes a token" in Path("results/leaderboard.md").read_text()


def test_records_that_asked_other_things_are_not_paired(checkpoint):
    curve, grid = evalkit.curve(checkpoint, **SPANS), evalkit.needle(checkpoint, **GRID | {"ctx": 128})
    for first, second, cause in [
        (curve, grid, "one command"),
        (curve, evalkit.curve(checkpoint, seed=1, **SPANS), "their spans"),
        (grid, evalkit.needle(checkpoint, **GRID | {"ctx": 128, "seed": 1}), "their seed"),
        (grid, evalkit.needle(checkpoint, **GRID | {"ctx": 130}), "no length"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.compare(first, second)


def test_a_comparison_gives_the_divergence_by_position(checkpoint, cli):
    options = {"data": [text * 3 for text in TEXTS], "ctx": 400, "out": None}
    found = evalkit.compare(checkpoint, against={"extend": "window:window=127"}, **options)
    first, second = (evalkit.token_losses(checkpoint, extend=each, **options) for each in ("none", "window:window=127"))
    assert [(part.start, part.stop) for part in found.divergence.by_position] == [(1, 128), (128, 256), (256, 400)]
    for part in found.divergence.by_position:
        inside = first["context"].between(part.start, part.stop - 1)
        assert part.tokens == inside.sum() and (part.kl.value > 1e-5) == (part.start > 1)
        assert part.difference.value == pytest.approx((second["loss"] - first["loss"])[inside].mean(), abs=1e-5)
    weighted = sum(part.kl.value * part.tokens for part in found.divergence.by_position) / len(first)
    assert weighted == pytest.approx(found.divergence.kl.value)


def test_a_value_that_fails_only_once_the_model_is_loaded_is_left_out(caplog):
    model = save("chunked", tiny_model("llama4_text"))
    records = evalkit.score(model, data=TEXTS[1:2], ctx=64, extend=["window:window=8,32", "none"])
    assert [record.settings.extension.window for record in records] == [32, None]
    assert "Left out window:window=8." in caplog.text
    with pytest.raises(EvalkitError, match="in chunks"):
        evalkit.score(model, data=TEXTS[1:2], ctx=64, extend=["window:window=4,8", "none"])


def test_each_contexts_differences_stand_under_their_own_reference(checkpoint, texts_file, cli):
    out = cli("score", "--model", checkpoint, "--data", texts_file, "--ctx=64,128", "--extend=yarn,ntk")[1]
    assert out.count("against yarn:factor=1") == 1 == out.count("against yarn:factor=2")


def test_a_remark_allows_for_a_lifted_window_and_for_scaled_queries(checkpoint):
    def remark(model, ctx, extend):
        record = evalkit.score(model, data=TEXTS[1:2], ctx=ctx, extend=extend, out=None)
        return describe.extension(record.settings, record.model).partition(" (")[2].rstrip(")")

    sliding = save("sliding", tiny_model("mistral"))
    assert remark(checkpoint, 64, "window:window=64") == "no effect at this length"
    assert remark(sliding, 64, "window:window=64") == remark(checkpoint, 128, "rerope:window=128") == "past its reach"


def test_answers_that_were_cut_at_other_lengths_are_not_compared_by_their_loss(checkpoint):
    found = evalkit.compare(*(evalkit.needle(checkpoint, **GRID | {"max_new_tokens": most}) for most in (2, 8)))
    assert found.lengths[0].answer_loss_difference is None and found.second.asking == ["replies of up to 8 tokens"]


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [("granite_swa", {"extend": "yarn"}, "for each layer"), ("mistral", {"cache": "kivi"}, "no layer sees more")],
)
def test_a_change_that_would_be_idle_is_refused(model_type, options, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(save("model", tiny_model(model_type)), data=TEXTS[1:2], ctx=100, **options)
