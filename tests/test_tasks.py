"""`evalkit tasks`: its replies, its goals, what it keeps from earlier runs, and how it reports."""

import json
import shlex
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import evalkit
from benchmarks.tasks import MODELS, covered, simulated_run
from evalkit import EvalkitError
from evalkit.backends.local import generator
from evalkit.backends.local.body import Body
from evalkit.measures import task_run, tasks
from evalkit.records.statistics import wilson_interval
from evalkit.records.task_scores import Marks, mean_of
from evalkit.report import describe
from evalkit.suite.entries import read_suite
from tests.copying_backend import Copying
from tests.dense_rules import dense_self_extend
from tests.readers import Reader
from tests.tiny import TRAINED, plain_losses, tiny_model, tiny_tokenizer


def trials(cell):
    return [trial for haystack in cell.haystacks for trial in haystack.trials]


class Stored(Reader):
    """Its results can be reused. It misses whatever lies over 700 tokens back."""

    is_reproducible = True

    def __init__(self, sees=700):
        super().__init__(tiny_tokenizer(), sees)


@pytest.mark.parametrize(
    ("model_type", "extend", "dropped"),
    [
        *(("llama", "none", ""), ("gemma3_text", "none", ""), ("llama", "self-extend", "")),
        *(("lfm2", "none", "rewinding the cache"), ("mamba", "none", "rewinding the cache")),
    ],
)
@torch.no_grad()
def test_replies_and_losses_equal_those_of_one_plain_pass_for_each_token(model_type, extend, dropped, monkeypatch):
    model, tokenizer, read, hidden = tiny_model(model_type), tiny_tokenizer(), [], Body.hidden
    options = {"task": "dense-keys,copying", "ctx": 512, "samples": 5, "max_new_tokens": 5}
    options |= {"task": "dense-keys"} if dropped else {}
    with monkeypatch.context() as patch:
        patch.setattr(Body, "hidden", lambda body, ids, *a, **k: read.append(ids.numel()) or hidden(body, ids, *a, **k))
        record = evalkit.tasks(model, tokenizer, extend=extend, out=None, **options)
    assert [reason.partition(":")[0] for reason in record.run.dropped] == [dropped] * bool(dropped)
    assert not dropped or sum(read) < 4 * 512  # The haystack is read once, and not for each question.
    method = record.settings.extension
    with dense_self_extend(model, method.group, method.window, TRAINED) if method.group else nullcontext():
        for cell in record.cells:
            for number, trial in list(enumerate(trials(cell), 1))[:: 4 if model_type == "mamba" else 2]:
                prompt = evalkit.task_prompt(Reader(tokenizer), at=(cell.task, 512, number), **options)
                assert_plain(trial, model, tokenizer, tokenizer(prompt)["input_ids"], cell.task == "copying")


def assert_plain(trial, model, tokenizer, ids, is_teacher_forced):
    right, said = tokenizer(" " + trial.expected[0])["input_ids"][: None if is_teacher_forced else 5], []
    assert trial.answer_loss == pytest.approx(float(plain_losses(model, ids + right)[-len(right) :].sum()), abs=3e-3)
    if is_teacher_forced:
        said = model(torch.tensor([ids + right[:-1]])).logits[0, -len(right) :].argmax(-1).tolist()
        assert trial.score == np.mean(np.equal(said, right))
    while len(said) < 5 and tokenizer.decode(said) != trial.answer:
        said.append(int(model(torch.tensor([ids + said])).logits[0, -1].argmax()))
    assert tokenizer.decode(said) == trial.answer


def test_a_haystacks_questions_share_their_passes(monkeypatch):
    rows, read_together = [], generator.read_together
    monkeypatch.setattr(
        generator, "read_together", lambda body, reads: rows.append(len(reads)) or read_together(body, reads)
    )
    record = evalkit.tasks(tiny_model(), tiny_tokenizer(), task="dense-keys", ctx=512, samples=10, out=None)
    assert record.samples == 10 and max(rows) == 10 and len(rows) < 60  # Five questions and five controls.


def test_a_tighter_goal_adds_to_the_samples_that_exist():
    options = {"ctx": "1k", "task": "dense-keys,stories,copying"}
    loose = evalkit.tasks(first := Stored(), within=10, **options)
    tight, fresh = (
        evalkit.tasks(second := Stored(), within=3, **options),
        evalkit.tasks(Stored(), within=3, out=None, **options),
    )
    assert 0.025 < tight.lengths[0].margin <= 0.03 < loose.lengths[0].margin <= 0.1
    assert (tight.cells, tight.lengths) == (fresh.cells, fresh.lengths)
    assert not {request.id for request in first.asked} & {request.id for request in second.asked}
    assert len(second.asked) == tight.samples - loose.samples
    assert all(trials(b)[: a.samples] == trials(a) for a, b in zip(loose.cells, tight.cells, strict=True))

    # Fewer tasks, or a fixed number that those hold, take nothing new. And the table has the set-up once.
    fixed = evalkit.tasks(third := Stored(), ctx="1k", task="stories", samples=7)
    assert (
        not third.asked and fixed.cells == evalkit.tasks(Stored(), ctx="1k", task="stories", samples=7, out=None).cells
    )
    assert sorted(row["Samples"] for table in evalkit.leaderboard().others for row in table.rows) == [7, tight.samples]
    for change in ({"seed": 1}, {"max_new_tokens": 20}, {"force": True}):
        evalkit.tasks(other := Stored(), ctx="1k", task="stories", samples=7, **change)
        assert len(other.asked) == 14, change


def test_samples_go_to_the_tasks_that_need_them():
    counts = [len(tally.marks) for tally in simulated_run((0.5, 0.5, 0.001, 0.001), 0.02, 2, np.random.default_rng(0))]
    assert (
        counts[0] > 1.4 * counts[1] > 1.4 * 0.9 * counts[2]
    )  # The first has 8 questions a haystack, and the second 32.


@pytest.mark.parametrize(
    ("model", "correlation", "within", "runs"),
    # The last is the hardest case. It lies so near the bound that fewer runs could not tell.
    [("mixed", 0.15, 5, 150), ("strong", 0.4, 5, 150), pytest.param("even", 0.8, 10, 1000, marks=pytest.mark.slow)],
)
def test_the_interval_covers_with_shared_haystacks_and_stopping_by_the_data(model, correlation, within, runs):
    mean, cells, _ = covered(MODELS[model], correlation, within, runs)
    assert mean >= 0.92 and cells >= 0.92


@pytest.mark.parametrize(("right", "samples"), [(50, 100), (90, 100), (300, 1000)])
def test_samples_that_stand_alone_get_about_wilsons_interval(right, samples):
    low, high = wilson_interval(right, samples)
    margin = mean_of([[Marks.of([float(at < right)]) for at in range(samples)]]).margin
    assert 1 <= margin / ((high - low) / 2) < 1.15


@pytest.fixture
def clock(monkeypatch):
    """It stands still, except that each haystack of 1k takes a second, and one of 2k two."""
    now, ask = [0.0], task_run.Runner.generate

    def timed(runner, requests, share):
        now[0] += sum({each.tokens[:200].tobytes(): round(len(each.tokens) / 1024) for each in requests}.values())
        return ask(runner, requests, share)

    monkeypatch.setattr(task_run.Runner, "generate", timed)
    for module in (task_run, tasks):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


@pytest.mark.slow
def test_a_time_is_used_and_kept(clock):
    options = {"ctx": "1k,2k", "task": "dense-keys,graph", "out": None}
    record = evalkit.tasks(Stored(), time="1m", **options)
    assert 57 <= clock[0] <= 60 and len(record.lengths) == 2
    clock[0] = 0
    assert len(evalkit.tasks([Stored(), Stored(900)], time=40, **options)) == 2 and 35 <= clock[0] <= 40
    clock[0] = 0
    assert [length.ctx for length in evalkit.tasks(Stored(), time=5, **options).lengths] == [1024] and clock[0] == 5


@pytest.mark.slow
def test_a_margin_that_the_time_cut_short_is_taken_up_again(clock):
    runs = (evalkit.tasks(Stored(), ctx="1k", task="dense-keys", within=4, time=12) for _ in count())
    first, last = next(runs), next(record for record in runs if not record.metrics.ran_out_of_time)
    assert (
        first.metrics.ran_out_of_time
        and last.cells == evalkit.tasks(Stored(), ctx="1k", task="dense-keys", within=4, out=None).cells
    )


def test_the_command_prints_and_publishes_what_it_found(checkpoint, cli):
    words = [
        "tasks",
        "--model",
        checkpoint,
        "--ctx",
        "512,600",
        "--task",
        "memory",
        "--task",
        "many-shot",
        "--samples",
        2,
    ]
    status, out, _ = cli(*words, "--extend", "none", "--extend", "yarn")
    assert status == 0 and all(
        part in out for part in ("no context", "learning", "Effective length", "tiny against unchanged")
    )
    plain = next(record for record in evalkit.load(kind="tasks") if record.settings.extension.is_unpatched)
    assert [(cell.task, cell.ctx, cell.samples) for cell in plain.cells[:2]] == [
        ("copying", 512, 2),
        ("many-shot", 512, 2),
    ]
    assert plain.lengths[0].score == pytest.approx(np.mean([cell.score for cell in plain.cells[:2]]))
    assert evalkit.table(plain).score_margin.tolist() == [cell.margin for cell in plain.cells]

    Path("suite.toml").write_text(
        f'tasks = [{{ model = "{checkpoint}", ctx = 512, task = ["memory", "graph"], samples = 1 }}]'
    )
    (entry,) = read_suite(Path("suite.toml")).entries
    assert cli(*entry.arguments())[0] == 0
    site = evalkit.leaderboard()
    assert f"{100 * plain.lengths[0].score:.1f}" in site.others[0].to_markdown() and Path("results/tasks.csv").exists()
    assert "score_at_512" in Path("model_cards/tiny.md").read_text()
    again = cli(*shlex.split(describe.command(plain).replace("--model tiny", f"--model {checkpoint}"))[1:], "--json")
    assert json.loads(again[1])["key"] == plain.key


def test_a_method_is_measured_against_the_unpatched_model(checkpoint):
    record = evalkit.tasks(checkpoint, ctx="512,600", task="copying", samples=2, extend="yarn")
    baseline = next(each for each in evalkit.load() if each.settings.extension.is_unpatched)
    assert [record.metrics.baseline] == baseline.lengths != record.lengths[:1]


def test_a_plan_counts_the_tokens_that_are_read(checkpoint, monkeypatch):
    options, read, hidden = (
        {"ctx": 600, "task": "dense-keys,stories", "samples": 10, "max_new_tokens": 1},
        [],
        Body.hidden,
    )
    planned = evalkit.plan(checkpoint, for_="tasks", **options)
    monkeypatch.setattr(
        Body, "hidden", lambda body, ids, *a, **k: read.append(ids.numel()) or hidden(body, ids, *a, **k)
    )
    evalkit.tasks(checkpoint, **options)
    assert planned.tokens == pytest.approx(sum(read), rel=0.2)
    assert "depends on the replies" in evalkit.plan(checkpoint, for_="tasks", ctx=512, task="memory").notes[0]


class Riddles(evalkit.Task):
    """Three questions on each of four contexts."""

    family = "riddles"

    def samples(self, cell):
        for number in range(4):
            context = f"{number}. {cell.haystack[: cell.ctx]}"
            while cell.tokens(evalkit.Sample(context, ["x"])) < 0.85 * cell.ctx:
                context += " So it went on."
            for value in (cell.draws.number() for _ in range(3)):
                yield evalkit.Sample(f"{context} The seat is {value}. ", [value], "The seat is", context=context)

    def grade(self, sample, reply):
        return float(sample.references[0] in reply)


def test_a_users_task_shares_haystacks_gets_controls_and_may_run_out():
    record = evalkit.tasks(Stored(), ctx=512, task=[Riddles(), "passkey"], within=1, time=2)
    riddles, passkey = record.cells
    assert [len(haystack.trials) for haystack in riddles.haystacks] == [3] * 4 and riddles.control == 1
    assert (passkey.score, passkey.control, list(record.lengths[0].families)) == (1, 0, ["riddles", "retrieval"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ctx": None}, "--ctx is needed"),
        ({"ctx": 256}, "at least 512"),
        ({"samples": 5, "within": 3}, "--within does nothing with --samples"),
        ({"within": 0.03}, "points out of 100"),
        ({"time": "20"}, "a number and a unit"),
        ({"task": "storys"}, "Did you mean stories"),
        ({"task": "stories,grap"}, "Did you mean graph"),
        ({"task": "gone.jsonl"}, "names no file"),
        ({"task": "graph", "data": ["Some text."]}, "--data does nothing"),
        ({"task": "copying", "max_new_tokens": 9}, "writes no reply"),
        ({"think": 9}, "without a chat template"),
        ({"max_new_tokens": 400}, "too many for --ctx"),
        ({"task": "copying"}, "cannot give the likeliest token"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.tasks(Copying(tiny_tokenizer()), **{"ctx": 512} | options)
