"""Needle prompts under real families' templates, and models that think."""

from collections import deque

import pytest
import torch

import evalkit
from evalkit import EvalkitError
from tests.templates import TEMPLATES, tokenizer_of

CTX = 260
GRID = {"ctx": CTX, "depths": 50, "trials": 1, "out": None}


class Scripted(torch.nn.Module):
    """After a prompt it writes `thought`; and after the answer's opening words, `reply`. It keeps what it read."""

    def __init__(self, tokenizer, thought, reply):
        super().__init__()
        self.tokenizer, self.read = tokenizer, deque()
        self.thought, self.reply = (tokenizer(text)["input_ids"] + [1] * 99 for text in (thought, reply))

    def forward(self, ids):
        logits = torch.zeros(*ids.shape, len(self.tokenizer))
        written = ids[0, CTX:].tolist()
        texts = [self.tokenizer.decode(written[:length]) for length in range(len(written) + 1)]
        opened = next((n for n, text in enumerate(texts) if text.endswith("The pass key is")), None)
        self.read.append(texts[-1])
        for length in range(len(texts) if ids.shape[1] >= CTX else 0):
            is_reply = opened is not None and length >= opened
            logits[0, CTX - 1 + length, self.reply[length - opened] if is_reply else self.thought[length]] = 20
        return logits


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_answer_opens_where_the_family_answers(family):
    tokenizer = tokenizer_of(family)
    text = evalkit.needle_prompt(Scripted(tokenizer, "", ""), tokenizer, at=(CTX, 50, 1), **GRID)
    assert text.endswith(TEMPLATES[family][1] + "The pass key is")
    assert len(tokenizer(text, add_special_tokens=False)["input_ids"]) == CTX
    assert text.count("<s>") == ("bos_token" in tokenizer.chat_template)
    assert ("Today: 01 Jan 2025" in text) == ("strftime_now" in tokenizer.chat_template)


@pytest.mark.parametrize(
    ("family", "opening", "end", "then"),
    [
        ("qwen 3", "assistant\n<think>\n", "</think>", "\n\n"),
        ("deepseek's distillations", "<|assistant|><think>\n", "</think>", "\n\n"),
        (
            "gpt-oss",
            "assistant<|channel|>analysis<|message|>",
            "<|end|>",
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_model_thinks_when_asked_and_only_its_answer_is_graded(family, opening, end, then):
    tokenizer = tokenizer_of(family)
    prompt = evalkit.needle_prompt(Scripted(tokenizer, "", ""), tokenizer, at=(CTX, 50, 1), think=30, **GRID)
    key = prompt.split("The pass key is ")[1][:5]
    assert prompt.endswith(opening)
    for thought, reply, outcome in (("11111? No.", key, "right"), (f"{key}? No.", "11111", "wrong")):
        model = Scripted(tokenizer, thought + end, f" {reply}.")
        (trial,) = evalkit.needle(model, tokenizer, think=30, **GRID).cells[0].trials
        assert (trial.thought, trial.outcome, trial.thought_was_cut) == (thought, outcome, False)
        assert f"{thought}{end}{then}The pass key is" in model.read and (trial.answer_loss < 0.1) == (reply == key)


def test_a_thought_that_runs_out_of_tokens_is_ended_for_the_model():
    tokenizer = tokenizer_of("qwen 3")
    model = Scripted(tokenizer, "7" * 50, " 1.")
    (trial,) = evalkit.needle(model, tokenizer, think=5, **GRID).cells[0].trials
    assert (trial.thought, trial.thought_was_cut) == (
        "77777",
        True,
    ) and "77777</think>\n\nThe pass key is" in model.read


def test_a_task_that_writes_no_reply_takes_no_thinking():
    tokenizer = tokenizer_of("qwen 3")
    with pytest.raises(EvalkitError, match="--think does nothing for a task that writes no reply"):
        evalkit.needle(Scripted(tokenizer, "", ""), tokenizer, task="copying", ctx=512, trials=1, chat=True, think=2)


def test_a_model_without_marks_for_thinking_cannot_be_asked_to():
    with pytest.raises(EvalkitError, match="Leave out --think"):
        evalkit.needle(Scripted(tokenizer_of("gemma"), "", ""), tokenizer_of("gemma"), think=5, **GRID)
