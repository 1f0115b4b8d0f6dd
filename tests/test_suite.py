"""The built-in suite: its prompts can be answered, only from the whole context, and are the same for every model."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import evalkit
from evalkit.measures.task_cells import TaskCells
from evalkit.models.tokens import Tokenizer
from evalkit.options import TasksOptions
from evalkit.records.schema import digest
from evalkit.task import SUITE, SUITE_VERSION
from evalkit.task.grading import NUMBER, Grader
from evalkit.task.prompts import Framer
from tests.readers import Reader
from tests.tiny import TEXTS, tiny_tokenizer

CHAT = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}Assistant:{{ '\n' }}"
load_tokenizer = cache(AutoTokenizer.from_pretrained)


@pytest.fixture
def real_tokenizer(from_hub):
    return load_tokenizer(from_hub("pythia-14m"))


def scores(record, field="score"):
    return {(cell.task, cell.ctx): getattr(cell, field) for cell in record.cells}


@pytest.mark.parametrize("chat", [None, CHAT], ids=["completion", "chat"])
def test_a_perfect_reader_scores_100_percent_and_nothing_without_the_context(chat):
    """The tiny tokenizer needs twice the usual tokens, so at 512 the scenes shrink as far as they can."""
    reader = Reader(tiny_tokenizer(chat_template=chat))
    record = evalkit.tasks(reader, ctx="512,2k", within=50, out=None)
    assert scores(record) == {(task.name, ctx): 1 for task in SUITE for ctx in (512, 2048)}
    assert max(scores(record, "control").values()) < 0.1 and record.metrics.fails_first == []
    lengths = [len(each.tokens) + (each.max_new_tokens or len(each.targets)) for each in reader.asked]
    assert max(lengths) <= 2048 and sum(length > 2000 for length in lengths) > record.samples / 2


@pytest.mark.parametrize("flaw", [{"sees": 256}, {"lists_all": True}], ids=str)
def test_a_short_window_or_a_list_of_every_candidate_scores_near_the_control(flaw, real_tokenizer):
    record = evalkit.tasks(Reader(real_tokenizer, **flaw), ctx="1k,3k", within=50, out=None)
    gains = {place: score - scores(record, "control")[place] for place, score in scores(record).items()}
    assert max(gains.values()) < 0.15 and all(length.score < length.control + 0.03 for length in record.lengths), gains
    assert record.metrics.effective_ctx is None


@pytest.mark.slow
def test_a_window_shows_as_the_effective_length(real_tokenizer, cli):
    record = evalkit.tasks(Reader(real_tokenizer, sees=1100), ctx="512,1k,4k")
    assert (record.metrics.effective_ctx, [length.score for length in record.lengths][:2]) == (1024, [1, 1])
    assert {"retrieval", "tracing", "memory"} <= set(record.metrics.fails_first)
    assert "1024 | retrieval, tracing" in " ".join(evalkit.leaderboard().others[0].to_markdown().split())


@pytest.mark.slow
def test_every_tokenizer_and_length_gets_the_same_questions(real_tokenizer):
    def answers(tokenizer, ctx):
        record = evalkit.tasks(Reader(tokenizer), ctx=ctx, samples=6, out=None)
        return {cell.task: [t.expected for h in cell.haystacks for t in h.trials] for cell in record.cells}

    first, longer = answers(real_tokenizer, "2k"), answers(real_tokenizer, "3k")
    assert answers(tiny_tokenizer(chat_template=CHAT), "2k") == first and len(first["stories"]) == 6
    # These two ask more questions of a longer haystack.
    assert {task for task in first if first[task] != longer[task]} == {"dense-keys", "many-shot"}


def test_a_change_to_the_prompts_raises_the_suites_version(real_tokenizer):
    cells = TaskCells(Reader(real_tokenizer), None, TasksOptions.parse({"ctx": "512,1k", "out": None}))
    prompts = [(s.prompt, s.opening, s.references) for each in cells.all for s in each.samples(each.new_cell(), 1)]
    assert (SUITE_VERSION, digest(prompts)) == (1, "cf7824e795e85544")


@pytest.mark.parametrize("task", SUITE, ids=lambda task: task.name)
def test_needle_takes_the_same_tasks_at_its_depths(task, real_tokenizer):
    depths = {"depths": "0,100"} if task.has_depths else {}
    record = evalkit.needle(Reader(real_tokenizer), task=task.name, ctx=700, trials=2, out=None, **depths)
    assert record.metrics.accuracy == 1 and record.metrics.control_accuracy == (0 if depths else None)
    if depths:
        window = evalkit.needle(Reader(real_tokenizer, 350), task=task.name, ctx=900, trials=2, out=None, **depths)
        assert window.cells[0].accuracy == 0 and window.cells[1].accuracy == 1


def test_prose_can_be_the_users_own(real_tokenizer):
    options = {"task": "stories", "ctx": 1024, "samples": 5, "data": [" ".join(TEXTS) * 9], "out": None}
    assert evalkit.tasks(Reader(real_tokenizer), **options).lengths[0].score == 1
    assert "Assert statements" in evalkit.task_prompt(Reader(real_tokenizer), at=("stories", 1024, 1), **options)
    with pytest.raises(evalkit.EvalkitError, match="haystack is too short"):
        evalkit.tasks(Reader(real_tokenizer), **options | {"data": TEXTS})


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (" 111, 222 and 333.", 3, 0),
        (":\n\n1. 111\n2. 222\n\n3. 333\n\nOthers are 444 and 555.", 3, 0),
        (" as follows.\n- Ann: 111\n- Bob: 444\n- Cy: 333\n", 2, 1),
        (" 111 and 222. That is all. Then 333.", 2, 0),
        (" 111, 222, 333, 444, 555.", 3, 2),
        ("\n111\n222\n333\n444\n555\n666\n777\n", 3, 3),
        (" 111, 111, 111, 111, 111, 111, 222", 1, 0),
        (" not 999, but 1111 and 222", 1, 1),
        (" <think>333</think> unknown.", 0, 0),
    ],
)
def test_a_list_is_read_to_its_end_and_no_further(reply, right, wrong):
    grader = Grader(("111", "222", "333"), NUMBER, given="Which are like 999?")
    assert grader.listed(reply, finished=True)[:2] == (right, wrong)
    for stop in range(len(reply)):  # Stopping where it says that the list is over changes nothing.
        if grader.listed(reply[:stop], finished=False)[2]:
            assert grader.listed(reply[:stop], finished=True)[:2] == (right, wrong)


@given(endings=st.lists(st.text("ab 1.\n日", max_size=30), min_size=2, max_size=4), start=st.integers(0, 400))
def test_tokenising_only_a_prompts_new_ending_gives_the_plain_ids(endings, start):
    framer, context = Framer(tokenizer := Tokenizer(tiny_tokenizer()), False, False), (" ".join(TEXTS) * 2)[start:]
    for ending in endings:
        for got, expected in zip(
            framer.encode(context + ending), tokenizer.encode_prompt(context + ending), strict=True
        ):
            assert np.array_equal(got, expected)
    assert framer._with_new_ending(context + "?") and not framer._with_new_ending("?" + context)
