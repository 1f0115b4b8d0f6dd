"""`plan` agrees with the command that it plans, a refusal's remedies work, and the time left is the command's."""

import json
import re
from itertools import count
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

import evalkit
from benchmarks.shapes import SHAPES
from evalkit import EvalkitError, host
from evalkit.backends.local.body import Body
from evalkit.backends.local.memory import preview, timing
from evalkit.backends.local.worker import Worker
from evalkit.errors import BudgetError
from evalkit.models.checkpoint import Checkpoint
from evalkit.options import PLANNED, flag_of
from evalkit.run import command, progress
from evalkit.units import GIB, MIB, parse_length
from tests.copying_backend import Copying
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

BOOK = ["\n".join(f"{number}. {TEXTS[0]}" for number in range(start, start + 30)) for start in (0, 30)]
GRID = {"trials": 2, "depths": "0,50,100", "max_new_tokens": 1}
SMALL = {
    "score": {"data": BOOK[:1], "ctx": "32,64"},
    "curve": {"data": BOOK, "ctx": "16,48,128", "spans": 3},
    "needle": {"ctx": "200,300", **GRID},
    "tasks": {"ctx": "512,600", "task": "dense-keys", "samples": 2},
}
LONG = {
    "score": {"data": BOOK[:1], "ctx": "4k", "stride": 256, "limit": 1, "protocol": "hf-guide"},
    "curve": {"data": BOOK, "ctx": "64,4k", "spans": 1},
    "needle": {"ctx": "4k", **GRID, "trials": 1, "depths": 100},
    "tasks": {"ctx": "4k", "task": "dense-keys", "samples": 2, "max_new_tokens": 1},
}
RATES = timing.Rates(products=5e10, attention=3e10, head=4e10, bandwidth=1e10, fetches=5e9, calls=1e6)


@pytest.fixture(autouse=True)
def steady_machine(monkeypatch):
    """The process's size is held still, because this one has run other tests. So are the device's rates."""
    monkeypatch.setattr(host, "resident_bytes", lambda: GIB // 4)
    monkeypatch.setattr("evalkit.backends.local.memory.meter._high_water_mark", lambda: 0)
    monkeypatch.setattr(timing, "measure_rates", lambda *_: RATES)


@pytest.fixture
def tokens_read(monkeypatch):
    """The length of each input that a run's batches give the model, without the padding, which is token 0."""
    lengths, hidden, run = [], Body.hidden, Worker.run

    def counting(self, requests):
        with monkeypatch.context() as patch:
            patch.setattr(Body, "hidden", lambda *a, **k: lengths.append(int(a[1].count_nonzero())) or hidden(*a, **k))
            return run(self, requests)

    for call in ("score", "generate"):
        monkeypatch.setattr(Worker, call, counting)
    return lengths


@pytest.fixture
def config_only(tmp_path):
    AutoConfig.for_model(**SHAPES["mistral-7b"]).save_pretrained(tmp_path / "config")
    return tmp_path / "config"


def refusal_of(call, *given, **options):
    with pytest.raises(BudgetError) as refusal:
        call(*given, **options)
    return refusal.value


def interrupt(monkeypatch, after, call, *given, **options):
    batches, run = count(), Worker.score

    def failing(self, requests):
        if next(batches) == after:
            raise KeyboardInterrupt
        return run(self, requests)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worker, "score", failing)
        call(*given, **options)


@pytest.mark.parametrize("verb", PLANNED)
def test_plan_and_the_command_refuse_the_same_budgets_and_take_the_same_step(verb, checkpoint):
    run, options = getattr(evalkit, verb), LONG[verb] | {"out": None}
    refusal = refusal_of(evalkit.plan, checkpoint, for_=verb, memory="1MiB", **options)
    tight = refusal.enough - 33 * MIB  # The budget that is named has up to 32 MiB to spare.
    assert str(refusal_of(run, checkpoint, memory="1MiB", **options)) == str(refusal)
    planned = refusal_of(evalkit.plan, checkpoint, for_=verb, memory=tight, **options)
    assert planned.would_fit and str(refusal_of(run, checkpoint, memory=tight, **options)) == str(planned)
    report = evalkit.plan(checkpoint, for_=verb, memory=refusal.enough, **options)
    ran = run(checkpoint, memory=refusal.enough, **options).run
    assert (report.step, report.predicted_peak_bytes) == (ran.plan, ran.predicted_peak_bytes)


@pytest.mark.parametrize(
    ("verb", "more"),
    [
        ("score", {"extend": ["none", "yarn:factor=2"]}),
        ("score", {"ctx": "64,96,128", "extend": "dynamic", "data": TEXTS}),
        ("score", {"ctx": "full", "stride": 50, "data": TEXTS}),
        ("score", {"protocol": "lm-eval", "data": TEXTS}),
        ("curve", {"extend": ["self-extend", "linear"], "key_model": "key"}),
        ("curve", {"extend": ["linear", "none"]}),
        ("needle", {}),
        ("needle", {"extend": ["yarn", "self-extend"], "task": "multi-key", "ctx": "400,500"}),
    ],
    ids=str,
)
def test_the_tokens_are_those_that_the_command_reads(verb, more, checkpoint, tokens_read):
    save("key", tiny_model(seed=1), tiny_tokenizer(size=300))
    options = SMALL[verb] | more | ({"bos": "no"} if "protocol" in more else {})
    report = evalkit.plan(checkpoint, for_=verb, **options)
    assert not Path("results").exists()
    getattr(evalkit, verb)(checkpoint, **options)
    assert report.tokens_are_counted and report.tokens == sum(tokens_read) == sum(run.tokens for run in report.runs)


def test_a_huge_text_is_judged_by_its_start(checkpoint, monkeypatch, cli):
    texts = [" ".join(Random(seed).choices(TEXTS[0].split(), k=60)) for seed in range(300)]
    Path("many.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    whole = evalkit.plan(checkpoint, data="many.jsonl")
    monkeypatch.setattr("evalkit.run.budget.CHUNK_BYTES", 5000)
    monkeypatch.setattr(preview, "_ENOUGH_TOKENS", whole.tokens // 10)
    sampled = evalkit.plan(checkpoint, data="many.jsonl")
    assert sampled.tokens == pytest.approx(whole.tokens, rel=0.05) and not sampled.tokens_are_counted
    assert "reads about" in cli("plan", "--model", checkpoint, "--data", "many.jsonl")[1]


def test_stored_and_finished_work_is_not_planned(checkpoint, monkeypatch, tokens_read):
    options = {"data": BOOK[:1], "ctx": 64, "extend": ["none", "yarn:factor=2"]}
    whole = evalkit.plan(checkpoint, **options)
    evalkit.score(checkpoint, data=BOOK[:1], ctx=64)
    interrupt(monkeypatch, 2, evalkit.score, checkpoint, **options)
    tokens_read.clear()
    rest = evalkit.plan(checkpoint, **options)
    evalkit.score(checkpoint, **options)
    assert 0 < rest.tokens == sum(tokens_read) < whole.tokens / 2 and "1 stored record" in rest.notes[0]
    done = evalkit.plan(checkpoint, memory="1MiB", **options)
    assert (done.tokens, done.seconds, done.runs) == (0, 0, [])
    assert evalkit.plan(checkpoint, force=True, **options).tokens == whole.tokens


def test_a_record_from_before_the_weights_changed_does_not_count():
    evalkit.score(folder := save("model"), data=TEXTS)
    (path,) = Path("results").glob("*.json")
    assert not evalkit.plan(folder, data=TEXTS).runs
    path.write_text(re.sub(r'"finished": "\d+', '"finished": "2001', path.read_text()))
    assert evalkit.plan(folder, data=TEXTS).runs


@pytest.mark.parametrize("verb", PLANNED)
def test_no_weights_are_hashed_fetched_or_loaded(verb, checkpoint, monkeypatch):
    storage = Checkpoint.storage
    monkeypatch.setattr("evalkit.models.location.hash_file", pytest.fail)
    monkeypatch.setattr(Checkpoint, "load", pytest.fail)
    monkeypatch.setattr(Checkpoint, "storage", lambda self, fetch: pytest.fail() if fetch else storage(self, fetch))
    assert len(evalkit.plan([checkpoint, save("other")], for_=verb, **SMALL[verb]).runs) == 2
    monkeypatch.setattr("evalkit.hub.fetch", pytest.fail)
    with pytest.raises(EvalkitError, match="downloads no weights"):
        evalkit.plan("nobody/nothing/model.gguf", for_=verb, **SMALL[verb])


def test_a_gguf_file_in_the_home_of_no_user_is_a_wrong_path():
    with pytest.raises(EvalkitError):
        evalkit.plan("~nobody-at-all/model.gguf")


@pytest.mark.parametrize("verb", PLANNED)
def test_a_config_alone_will_do_and_what_was_assumed_is_said(verb, config_only, monkeypatch):
    monkeypatch.setenv("EVALKIT_DATA_DIR", "nowhere")
    report = evalkit.plan(config_only, for_=verb, ctx="2k,32k", memory="40GiB", device="cuda:63")
    assert report.ctx == 32768 and report.tokens > 32768 and report.seconds is None and not report.tokens_are_counted
    notes = " ".join(report.notes)
    assert "no tokenizer" in notes and "no cuda:63" in notes and ("WikiText" in notes) == (verb in ("score", "curve"))
    for wrong, complaint in (({"data": "absent.txt"}, "no file"), ({"device": "cuda:63"}, "no cuda:63")):
        with pytest.raises(EvalkitError, match=complaint):
            evalkit.plan(config_only, for_=verb, ctx="2k,32k", **wrong)


@pytest.mark.parametrize("verb", PLANNED)
@pytest.mark.slow
def test_the_rough_count_is_near_the_real_one(verb, from_hub, wikitext, monkeypatch):
    options = {"for_": verb, "ctx": "512,2k"} | {"needle": {"trials": 3}, "tasks": {}}.get(verb, {"limit": 9})
    counted = evalkit.plan(from_hub("pythia-14m"), **options)
    monkeypatch.setattr(preview, "_count", lambda job: (job.rough_work, False))
    assert evalkit.plan(from_hub("pythia-14m"), **options).tokens == pytest.approx(counted.tokens, rel=0.2)


def test_plan_takes_exactly_its_commands_options(cli, checkpoint):
    for verb, options in PLANNED.items():
        flags = set(re.findall(r"^  (--[\w-]+)", cli("plan", "--for", verb, "--help")[1], re.MULTILINE))
        assert flags == {*map(flag_of, options.model_fields), "--for", "--model", "--json", "--debug", "--help"}
    status, out, _ = cli("plan", "--model", checkpoint, "--ctx=200", "--trials=1", "--for=needle", "--json")
    assert status == 0 and json.loads(out)["reply_tokens"] == 6 * 24
    assert "--trials" in cli("plan", "--model", checkpoint, "--trials", 1)[2]
    assert "one of score, curve" in cli("plan", "--for", "train", "--model", checkpoint, "--steps", 1)[2]
    assert "--think does nothing" in cli("plan", "--for", "needle", "--model", checkpoint, "--ctx=200", "--think=9")[2]
    with pytest.raises(EvalkitError, match="back end"):
        evalkit.plan(Copying(tiny_tokenizer()), data=TEXTS)


def test_the_time_follows_the_work_and_the_plan(config_only, checkpoint, monkeypatch):
    tiny_tokenizer().save_pretrained(config_only)
    options = {"for_": "needle", "ctx": 256, "trials": 1, "device": "cpu", "dtype": "f32"}
    roomy, tight = (evalkit.plan(config_only, memory=size, **options) for size in ("640GiB", "4GiB"))
    assert "would keep to that" in roomy.notes[0] and tight.streamed_layers and tight.seconds > 2 * roomy.seconds
    # At these rates, each prompt token multiplies by the layers' weights, and each step of decoding reads them.
    steps = timing.USUAL_REPLY * 144 / ((1 + min(6, roomy.replies)) / 2)
    assert roomy.replies > 1
    assert 0.9 < roomy.seconds / (roomy.tokens * 7e9 / RATES.products + steps * 4 * 7e9 / RATES.bandwidth) < 1.3
    assert roomy.longest_seconds > roomy.seconds
    monkeypatch.undo()  # The real trial.
    assert 0 < evalkit.plan(checkpoint, data=BOOK, out=None).seconds < 60


@pytest.mark.parametrize("verb", [*PLANNED, "compare"])
@pytest.mark.slow
def test_the_context_that_a_refusal_names_is_the_longest_round_one_that_is_accepted(verb, checkpoint):
    run, options = getattr(evalkit, verb), LONG.get(verb, LONG["score"] | {"against": "dtype=bf16"}) | {"out": None}
    options["memory"] = refusal_of(run, checkpoint, memory="1MiB", **options).enough - 33 * MIB
    named = re.search(r"--ctx (\S+)", str(refusal_of(run, checkpoint, **options)))[1]
    assert run(checkpoint, **options | {"ctx": named})
    # A remedy leaves 16 MiB to spare, and the next round length is at most a quarter longer.
    *shorter, longest = map(parse_length, named.split(","))
    refusal_of(
        run, checkpoint, **options | {"ctx": [*shorter, longest * 5 // 4], "memory": options["memory"] - 18 * MIB}
    )


@pytest.mark.slow
def test_a_remedy_holds_for_every_model_of_the_command(checkpoint):
    models, options = (
        [checkpoint, save("wide", tiny_model(intermediate_size=256, num_hidden_layers=3))],
        LONG["needle"],
    )
    options = options | {"ctx": "128k"}
    options["memory"] = refusal_of(evalkit.needle, checkpoint, **options | {"memory": 1}).enough - 33 * MIB
    alone, both = (refusal_of(evalkit.needle, given, **options) for given in (checkpoint, models))
    assert both.enough > alone.enough and both.would_fit[0] != alone.would_fit[0]
    assert str(refusal_of(evalkit.plan, models, for_="needle", **options)) == str(both)
    assert evalkit.plan(models, for_="needle", **options | {"ctx": both.would_fit[0].split()[1]})


def test_a_refusal_names_a_dtype_that_fits(config_only):
    options = {"ctx": "32k", "device": "cuda:63", "dtype": "f32", "data": TEXTS}
    options["memory"] = refusal_of(evalkit.plan, config_only, memory="1GiB", **options).enough - 200 * MIB
    dtype = re.search(r"--dtype (\S+) would fit", str(refusal_of(evalkit.plan, config_only, **options)))[1]
    assert evalkit.plan(config_only, **options | {"dtype": dtype}).dtype == dtype != "f32"


@pytest.fixture
def later_runs(monkeypatch):
    """For each run that starts, the work of those that are to follow it, as multiples of its own."""
    told, enter = [], progress.Progress.__enter__
    monkeypatch.setattr(progress.Progress, "__enter__", lambda self: told.append(list(self._later)) or enter(self))
    monkeypatch.setattr(command, "_LOOK_AHEAD_SECONDS", 60)
    return told


def test_the_time_left_covers_methods_and_models_but_not_stored_records(checkpoint, later_runs, monkeypatch):
    stored, deep = save("stored", tiny_model(seed=1)), save("deep", tiny_model(num_hidden_layers=8))
    options = {"data": TEXTS, "ctx": 64, "extend": ["none", "yarn:factor=2"]}
    evalkit.score(stored, **options)
    evalkit.score([checkpoint, stored, deep], **options)
    assert [len(later) for later in later_runs] == [1, 0, 3, 2, 1, 0]
    assert later_runs[2] == pytest.approx([1, 4, 4], rel=0.25)
    monkeypatch.setattr(command, "_LOOK_AHEAD_SECONDS", 0)
    evalkit.score([checkpoint, deep], force=True, **options)
    assert later_runs[6] == [1, 1, 1]


def test_the_time_left_covers_a_curves_baseline_and_key_model(checkpoint, later_runs):
    evalkit.curve(checkpoint, extend=["linear", "yarn"], key_model=save("key"), **SMALL["curve"])
    assert [len(later) for later in later_runs] == [3, 2, 1, 0] and later_runs[0][0] < 1 < later_runs[0][1]


def test_the_time_left_leaves_out_what_a_later_run_has_finished(checkpoint, later_runs, monkeypatch):
    options = {"data": BOOK[:1], "ctx": 64}
    interrupt(monkeypatch, 3, evalkit.score, checkpoint, extend="yarn:factor=2", **options)
    evalkit.score(checkpoint, extend=["none", "yarn:factor=2"], **options)
    assert later_runs[1][0] < 0.9


def test_the_time_left_is_printed_for_the_whole_command(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.Progress("model", shown=True, later=[1, 0.5]) as shown:
        shown.advance(0.5, 100, resumed=True)
        clock.monotonic = lambda: 10
        shown.advance(0.25, 50)
    assert "75%, about 70 s left with 2 more runs" in capsys.readouterr().err
