"""Needle probes: exact prompts, strict grading, and answers equal to plain generation."""

import json
import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.body import Body
from evalkit.backends.local.generator import Generator
from evalkit.models.tokens import Tokenizer
from evalkit.task import TASKS, haystack
from evalkit.task.grading import NUMBER, Grader, whole_words
from evalkit.task.interface import Cell
from evalkit.task.prompts import Framer, PromptBuilder
from tests.dense_rules import dense_self_extend
from tests.stand_ins import Copier
from tests.tiny import TEXTS, TRAINED, plain_losses, tiny_model, tiny_tokenizer

CHAT = "{{ bos_token }}{% for m in messages %}User: {{ m.content }}\n{% endfor %}Assistant:{{ '\n' }}"


def needle(model, **options):
    return evalkit.needle(model, tiny_tokenizer(), **{"trials": 2, "out": None} | options)


@pytest.mark.parametrize("task", ["passkey", "catalogue", "multi-key"])
def test_a_model_that_copies_scores_100_percent(task):
    record = needle(Copier(), task=task, ctx="400,600")
    assert (record.metrics.accuracy, record.metrics.control_accuracy, record.metrics.baseline_found) == (1, 0, (10, 10))
    assert max(cell.answer_loss for cell in record.cells) < 0.1 < min(cell.answer_loss for cell in record.controls)
    assert len({trial.expected[0] for trial in record.cells[0].trials}) == 2


def test_a_model_with_a_short_window_fails_at_just_the_right_depths():
    options = {"ctx": "300,600,900", "trials": 1}
    record, tokenizer = needle(Copier(sees=330), **options), tiny_tokenizer()
    for cell in record.cells:
        text = evalkit.needle_prompt(Copier(), tokenizer, at=(cell.ctx, cell.depth, 1), **options)
        distance = len(tokenizer(text[text.index("the pass key is " + cell.trials[0].expected[0]) :])["input_ids"])
        assert abs(distance - 330) > 10 and cell.accuracy == (distance < 330)
    assert 0.4 < record.metrics.accuracy < 0.8


def test_a_model_that_copies_is_shown_to_reach_the_longest_length():
    assert needle(Copier(), ctx="150,170", trials=5).metrics.effective_ctx == 170


NEEDLE_TASKS = [name for name, kind in TASKS.items() if issubclass(kind, evalkit.NeedleTask)]
load_tokenizer = cache(AutoTokenizer.from_pretrained)


@cache
def builder(name, chat, task, source):
    inner = load_tokenizer(name)
    inner.chat_template = inner.chat_template or CHAT
    texts = {
        "generated": haystack.take(TASKS[task]().filler(0), 12_000),
        "docs": "\n\n".join(TEXTS) * 20,
        "unspaced": "語の森é。" * 900,
    }
    return inner, PromptBuilder(Framer(Tokenizer(inner), chat, bos=chat and "Smol" not in name), texts[source])


@pytest.mark.parametrize("name", ["gpt2", "pythia-14m", "smollm2-135m-instruct"])
@pytest.mark.parametrize("chat", [False, True])
@settings(max_examples=80)
@given(
    ctx=st.integers(220, 1500),
    depth=st.sampled_from([0, 100]) | st.floats(0, 100),
    setting=st.sampled_from(
        [*((task, "generated") for task in NEEDLE_TASKS), ("passkey", "docs"), ("multi-key", "unspaced")]
    ),
    seed=st.integers(0, 9),
)
def test_length_and_depth_are_exact_in_the_tokenizers_own_ids(name, chat, from_hub, ctx, depth, setting, seed):
    tokenizer, prompts = builder(from_hub(name), chat, *setting)
    task = TASKS[setting[0]]()
    puzzle, sample = (
        task.puzzle(Cell(ctx, depth, seed, prompts).draws),
        next(task.samples(Cell(ctx, depth, seed, prompts))),
    )
    prompt = prompts.framer.frame(sample.prompt, sample.opening)
    encoded = tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True)
    assert encoded["input_ids"] == prompt.ids.tolist() and len(prompt.ids) == ctx
    assert prompt.text.count(tokenizer.bos_token) == (0 if not chat else 3 if "smol" in name else 1)
    in_haystack = np.zeros(len(prompt.text) + 1, bool)
    start = prompt.text.index(TASKS[setting[0]].instruction) + len(TASKS[setting[0]].instruction) + 2
    in_haystack[start + 1 : prompt.text.rindex("\n\n" + puzzle.question) + 1] = True
    for text in puzzle.needles + puzzle.distractors:
        in_haystack[prompt.text.index(text) : prompt.text.index(text) + len(text) + 2] = False
    ends = np.array([end for _, end in encoded["offset_mapping"]])
    before = in_haystack[ends] & (ends < prompt.text.index(puzzle.needles[0]))
    assert before.sum() == round(in_haystack[ends].sum() * depth / 100)
    outside = re.sub("|".join(map(re.escape, puzzle.needles)), "", prompt.text)
    assert not any(answer in outside for answer in puzzle.answers)


@pytest.mark.parametrize(
    ("reply", "finished", "verdict"),
    [
        ("It is 4821.", True, True),
        (" 4821. The door is 1234", False, True),
        (" 4821", False, None),
        (" 48", False, None),
        (" 482", False, None),
        (" 4821.", False, None),
        (" 4821.5 ", False, False),
        (" 148210", True, False),
        (" 48210", False, False),
        (" 1111", False, False),
        (" 4821, 1234 or 5678.", True, False),
        (" 1234 or 4821.", True, False),
        (" unknown. It may be 4821.", True, False),
        (":\n\n4821\n", False, True),
        ("<think>It is 4821. Or", False, None),
        ("<think>It is 4821.</think>1234.", True, False),
        ("<think>1234? No.</think> 4821.", True, True),
    ],
)
def test_matching_is_strict(reply, finished, verdict):
    assert Grader(("4821",), NUMBER).verdict(reply, finished) is verdict


def test_several_answers_must_all_be_there_and_nothing_else():
    verdict = Grader(("111", "222"), NUMBER).verdict
    assert verdict(":\n1. 222\n2. 111\n", False) is True
    assert verdict(" 111.\n", False) is None
    assert verdict(" 111.", True) is verdict(" 111, 222 and 333.", True) is False


def test_a_full_stop_inside_the_answer_does_not_end_it():
    verdict = Grader(("Dr. Okafor",), whole_words(["Dr. Okafor"])).verdict
    assert (verdict(" Dr. Ok", False), verdict(" Dr. Okafor.\n", False), verdict(" Dr. No.\n", False)) == (
        None,
        True,
        False,
    )


@torch.no_grad()
def plain_answer(model, ids, length):
    for _ in range(length):
        ids = [*ids, int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())]
    return ids[-length:]


@pytest.mark.parametrize(
    ("model_type", "extend"),
    [
        ("llama", "none"),
        ("gemma2", "none"),
        ("mamba", "none"),
        ("lfm2", "none"),
        ("bloom", "none"),
        ("llama", "self-extend:group=8,window=16"),
    ],
)
def test_answers_and_losses_equal_plain_greedy_decoding(model_type, extend):
    model, tokenizer = tiny_model(model_type), tiny_tokenizer()
    model.generation_config.repetition_penalty = 5.0
    options = {"ctx": "150,200", "depths": "0,60", "max_new_tokens": 7, "trials": 2}
    record = needle(model, extend=extend, **options)
    with dense_self_extend(model, 8, 16, TRAINED) if extend != "none" else torch.no_grad():
        for cell in record.cells + record.controls:
            for number, trial in enumerate(cell.trials, 1):
                text = evalkit.needle_prompt(model, tokenizer, at=(cell.ctx, cell.depth, number), **options)
                ids, whole = (tokenizer(text + more)["input_ids"] for more in ("", " " + trial.expected[0]))
                assert tokenizer.decode(plain_answer(model, ids, 7)).startswith(trial.answer.rstrip("\ufffd"))
                assert trial.answer_loss == pytest.approx(
                    float(plain_losses(partial(model, use_cache=False), whole)[len(ids) - 1 :].sum()), abs=1e-3
                )
    assert record.metrics.cut_off and any(trial.answer for cell in record.cells for trial in cell.trials)


@pytest.mark.slow
def test_under_dynamic_rope_a_cell_does_not_depend_on_the_rest_of_the_grid():
    model = tiny_model()
    whole, alone = (
        needle(model, extend="dynamic", ctx=ctx, depths=depths) for ctx, depths in [("150,220", "50,100"), (220, 100)]
    )
    assert [one.answer for one in whole.cells[-1].trials] == [one.answer for one in alone.cells[0].trials]
    assert whole.cells[-1].answer_loss == pytest.approx(alone.cells[0].answer_loss, abs=1e-3)


def test_what_prompts_share_is_computed_once(monkeypatch):
    read, hidden = [], Body.hidden
    monkeypatch.setattr(
        Body,
        "hidden",
        lambda self, ids, *rest, **more: read.append(ids.numel()) or hidden(self, ids, *rest, **more),
    )
    needle(tiny_model(), ctx="500,1000", trials=3, max_new_tokens=2)
    assert sum(read) < 0.55 * 1500 * 5 * 3


def test_an_interrupted_grid_goes_on(checkpoint, monkeypatch):
    options, run, calls = {"ctx": 200, "trials": 4, "max_new_tokens": 4}, Generator.run, []
    expected = evalkit.needle(checkpoint, out=None, **options)

    def interrupted(self, jobs):
        calls.append(len(jobs))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run(self, jobs)

    monkeypatch.setattr(Generator, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evalkit.needle(checkpoint, **options)
    resumed = evalkit.needle(checkpoint, **options)
    answers = [[trial.answer for cell in record.cells for trial in cell.trials] for record in (resumed, expected)]
    assert sum(calls) == 6 * 4 + calls[1] and answers[0] == answers[1]


def test_the_command_prints_a_grid_for_each_method_and_saves_a_heat_map(cli, checkpoint):
    arguments = [
        "needle",
        "--model",
        checkpoint,
        "--ctx",
        "160,200",
        "--trials",
        "1",
        "--max-new-tokens",
        "2",
    ]
    status, out, _ = cli(*arguments, "--extend", "none", "--extend", "self-extend")
    assert status == 0 and out.count("no needle") == out.count("Effective length") == 2
    assert len(list(Path("results/plots").glob("tiny-needle-*.png"))) == 1
    assert len(tiny_tokenizer()(cli(*arguments, "--show-prompt", "200,25,1")[1])["input_ids"]) == 200


def test_a_chat_model_gets_its_template_one_bos_and_the_opening_words():
    tokenizer = tiny_tokenizer(adds_bos=True, chat_template=CHAT)
    text = evalkit.needle_prompt(Copier(), tokenizer, at=(200, 50, 1), ctx=200)
    assert text.startswith("<s>User: ") and text.endswith("Assistant:\nThe pass key is")
    assert len(tokenizer(text, add_special_tokens=False)["input_ids"]) == 200


def test_a_users_own_needles_in_their_own_haystack():
    Path("mine.csv").write_text(
        "Needle;Question;Answer;Opening\nThe cat is called Zorba.;Who is the cat?;Zorba;The cat is called\n"
        "The safe opens with {answer}.;What opens it?;;The safe opens with\n"
    )
    record = needle(Copier(), task="mine.csv", data=TEXTS * 3, ctx=300)
    assert record.metrics.accuracy == 1 and record.cells[0].trials[0].expected == ["Zorba"]
    with pytest.raises(EvalkitError, match="also occurs outside"):
        needle(Copier(), task="mine.csv", data=["Zorba dances. " * 200], ctx=300)


def test_a_needles_opening_that_pandas_left_empty_is_no_word_of_the_prompt(checkpoint):
    row = {"needle": "The cat is called Zorba.", "question": "Who is the cat?", "answer": "Zorba"}
    for name, more in (("gap", {"opening": float("nan")}), ("none", {})):
        Path(f"{name}.jsonl").write_text(json.dumps(row | more))
    gap, none = (
        evalkit.needle_prompt(checkpoint, at=(300, 50, 1), ctx=300, task=f"{n}.jsonl") for n in ("gap", "none")
    )
    assert gap == none


def test_rulers_samples_are_scored_by_its_rule_too():
    rows = [
        {
            "index": 0,
            "input": "The magic number is 148210. Again:",
            "answer_prefix": " The magic number is",
            "outputs": ["4821"],
        },
        {
            "index": 1,
            "input": "The words are Red and blue. Again: The words are",
            "outputs": ["red", "green"],
        },
        {"index": 2, "input": "The magic number is 77. Again: The magic number is", "outputs": ["77"]},
    ]
    Path("validation.jsonl").write_text("\n".join(map(json.dumps, rows)))
    record = needle(Copier(), task="validation.jsonl", trials=None, max_new_tokens=12)
    assert (record.metrics.ruler_score, record.metrics.accuracy) == pytest.approx((250 / 3, 1 / 3))
    as_aliases = needle(Copier(), task="validation.jsonl", trials=None, max_new_tokens=12, ruler_match="part")
    assert [trial.score for trial in as_aliases.cells[0].trials] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ctx": 20}, "without any haystack"),
        ({"ctx": 2000, "data": TEXTS}, "longer --data"),
        ({"ctx": 200, "task": "pass-key"}, "Did you mean passkey"),
        ({}, "--ctx is needed"),
        ({"ctx": 200, "depths": "0,150"}, "percentages"),
    ],
)
def test_a_grid_that_cannot_be_built_fails_at_once(options, cause):
    with pytest.raises(EvalkitError, match=cause):
        needle(Copier(), **options)


@pytest.mark.parametrize(
    ("answers", "reply", "verdict"),
    [
        (["Amara Voss"], " Dr. Amara Voss.", True),
        (["Amara Voss"], " Insp. Amara  Voss.", True),
        (["Amara Voss"], " Bob. They are kept by Amara Voss.", False),
        (["48213"], "\n\n1. 48213", True),
        (["48213"], " as follows:\n\n48,213.", True),
        (["48213"], " 48213,5.", False),
        (["48213"], "是４８２１３。", True),
        (["48213"], " ४८२१३ है।", True),
        (["1234567"], " 1,234,567.", True),
        (["48213"], " Flight 714 carried 48213.", True),
        (["48213"], " Flight 7145 carried 48213.", False),
        (["48213"], " Flight 714.", False),
        (["11111", "22222"], " 11111,22222", True),
        (["11111", "22222"], " 11111,22222,33333", False),
        (["Иван"], " ИВАН.", True),
        (["Иван"], " Иванов.", False),
        (["北京"], "在北京市。", True),
        (["北京"], "不知道。也许是北京。", False),
        (["서울"], " 서울입니다.", True),
        (["Café"], " Cafe\u0301.", True),
        (["Cafe"], " Cafe\u0301.", False),
        (["राम"], " रामा।", False),
    ],
)
def test_grading_in_any_script_also_while_the_reply_is_written(answers, reply, verdict):
    candidates = NUMBER if answers[0].isdigit() else whole_words(answers)
    grader, data = (
        Grader(tuple(answers), candidates, "The bees are kept by Insp. ", "What did 714 carry?"),
        reply.encode(),
    )
    so_far = (grader.verdict(data[:length].decode(errors="replace"), False) for length in range(1, len(data) + 1))
    assert grader.verdict(reply, True) is verdict and set(so_far) <= {None, verdict}


@pytest.mark.parametrize(
    ("text", "answer", "needle", "whole"),
    [
        ("The key is", "48213", "", "The key is 48213"),
        ("首都是", "北京", "", "首都是北京"),
        ("密码是", "48213", "密码是 48213。", "密码是 48213"),
        ('It is called "', "Zorba", "", 'It is called "Zorba'),
        ("It is th", "e", "It is the one.", "It is the"),
    ],
)
def test_the_answers_tokens_spell_the_answer_as_it_follows_the_prompt(text, answer, needle, whole):
    framer = Framer(Tokenizer(tiny_tokenizer()), chat=False, bos=False)
    assert text + tiny_tokenizer().decode(framer.answer_ids(text, (answer,), needle)) == whole


def test_the_outputs_of_a_qa_sample_are_aliases():
    row = {"input": "The town is called Bombay now. Again: The town is called", "outputs": ["Mumbai", "Bombay"]}
    Path("qa_1.jsonl").write_text(json.dumps(row))
    (trial,) = needle(Copier(), task="qa_1.jsonl", trials=None).cells[0].trials
    assert (trial.outcome, trial.ruler_score) == ("right", 1) and trial.answer_loss < 0.1


@pytest.mark.parametrize("options", [{"ctx": 150, "max_new_tokens": 300}, {"ctx": 250, "max_new_tokens": 20}])
def test_the_advice_for_a_reply_that_has_no_room_can_be_followed(options):
    model = tiny_model("gpt2", max_position_embeddings=256)
    with pytest.raises(EvalkitError) as refusal:
        needle(model, **options)
    flag, value = re.search(r"--([\w-]+) (\d+) or less", str(refusal.value)).groups()
    assert evalkit.needle_prompt(
        model,
        tiny_tokenizer(),
        at=(int(value) if flag == "ctx" else 150, 0, 1),
        **options | {flag.replace("-", "_"): value},
    )


def test_a_haystack_of_short_rows_is_read_as_far_as_it_is_needed():
    assert evalkit.needle_prompt(Copier(), tiny_tokenizer(), at=(9000, 0, 1), ctx=9000, data=["So"] * 9000)


def test_a_grouped_number_may_be_written_plain():
    assert Grader(("1,200",), whole_words(["1,200"])).verdict(" 1200 sheep.", True)
