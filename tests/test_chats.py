"""Chats, completions and labelled ids as data: only the assistant's tokens are scored."""

import csv
import json
from pathlib import Path

import numpy as np
import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalkit
from evalkit import EvalkitError
from evalkit.corpus.documents import Chat
from evalkit.corpus.sources import open_corpus
from evalkit.models.tokens import Tokenizer
from evalkit.options import TextOptions
from tests.templates import TEMPLATES, tokenizer_of
from tests.tiny import TEXTS, plain_losses, save, tiny_model, tiny_tokenizer

TURNS = [
    ("user", "Name a river."),
    ("assistant", "The Loire, in France."),
    ("user", "And in 中国?"),
    ("assistant", "长江"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
MODEL = tiny_model(vocab_size=540, max_position_embeddings=512)


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def score(rows, tokenizer=None, **options):
    data = rows if isinstance(rows, str) else write(rows)
    return evalkit.score(MODEL, tokenizer or tokenizer_of("qwen 2.5"), data=data, **{"out": None} | options)


def masked_losses(model, tokenizer, messages):
    """One forward pass. For ChatML, where a turn is what follows its prompt, less the newline after its end."""

    def ids_of(turns, **more):
        return tokenizer.apply_chat_template(turns, return_dict=False, **more)

    losses = plain_losses(model, ids_of(messages))
    turns = (n for n, message in enumerate(messages) if message["role"] == "assistant")
    return torch.cat(
        [
            losses[len(ids_of(messages[:n], add_generation_prompt=True)) - 1 : len(ids_of(messages[: n + 1])) - 2]
            for n in turns
        ]
    )


@pytest.mark.parametrize("options", [{}, {"ctx": "full", "stride": 16}], ids=str)
def test_the_loss_is_that_of_a_masked_forward_pass(options):
    expected, record = (
        masked_losses(MODEL, tokenizer_of("qwen 2.5"), MESSAGES),
        score([{"messages": MESSAGES}], **options),
    )
    assert (record.metrics.tokens_scored, record.metrics.loss) == (
        len(expected),
        pytest.approx(float(expected.mean()), abs=1e-5),
    )
    assert (record.metrics.bytes_scored, record.metrics.words_scored) == (len("The Loire, in France.长江".encode()), 5)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.slow
def test_smollm2s_loss_is_that_of_a_masked_forward_pass(with_lora, from_hub):
    name = from_hub("smollm2-135m-instruct")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    if with_lora:
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        (model := peft.get_peft_model(model, settings).eval()).save_pretrained(name := "adapter")
    chats = [MESSAGES, [{"role": "system", "content": "Be brief."}, *MESSAGES[:2]]]
    expected = torch.cat([masked_losses(model, tokenizer, messages) for messages in chats])
    metrics = evalkit.score(name, data=write([{"messages": messages} for messages in chats])).metrics
    assert (metrics.tokens_scored, metrics.loss) == (len(expected), pytest.approx(float(expected.mean()), abs=1e-4))


@pytest.mark.parametrize("family", TEMPLATES)
def test_under_each_family_the_scored_tokens_are_the_replies_and_the_marks_that_end_them(family):
    inner = tokenizer_of(family)
    (encoded,) = Tokenizer(inner).encode([Chat(MESSAGES)])
    end = inner.convert_ids_to_tokens(int(encoded.ids[encoded.is_scored][-1]))
    replies = [reply.strip() for reply in inner.decode(encoded.ids[encoded.is_scored]).split(end)]
    assert end in Tokenizer(inner).special_tokens().values() and replies == [TURNS[1][1], TURNS[3][1], ""]
    assert encoded.data.decode() == f"{TURNS[1][1]}\n{TURNS[3][1]}" and inner.bos_token_id not in encoded.ids


def test_a_call_to_a_tool_is_scored_and_its_answer_is_not():
    inner = tiny_tokenizer(
        chat_template="{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}</s>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
    (encoded,) = Tokenizer(inner).encode([Chat([MESSAGES[0], call, {"role": "tool", "content": "7"}, MESSAGES[1]])])
    assert inner.decode(encoded.ids[encoded.is_scored]) == f"look()</s>{TURNS[1][1]}</s>"


def test_a_template_with_a_bos_gives_exactly_one():
    tokenizer = tokenizer_of("gemma")
    ids = tokenizer.apply_chat_template(MESSAGES, return_dict=False)
    record = score([{"messages": MESSAGES}], tokenizer, score_on="all")
    assert ids[0] == 0 and record.metrics.loss == pytest.approx(float(plain_losses(MODEL, ids).mean()), abs=1e-5)


def test_a_chat_longer_than_the_context_has_each_of_its_replies_tokens_scored_once():
    rows = [{"messages": MESSAGES * 4}]
    short, long = (score(rows, ctx=ctx, out="results") for ctx in (24, 512))
    everything = score(rows, ctx=24, score_on="all", out="results")
    is_scored = Tokenizer(tokenizer_of("qwen 2.5")).encode([Chat(MESSAGES * 4)])[0].is_scored[1:]
    mine, all_losses = (np.load(f"results/.local/{one.key}.npy") for one in (short, everything))
    assert short.documents.tokens == long.documents.tokens and mine == pytest.approx(all_losses[is_scored], abs=1e-4)
    assert len(evalkit.leaderboard().rankings) == 3


ONE_TURN = MESSAGES[:2]
QUESTION, ANSWER = (message["content"] for message in ONE_TURN)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
        {
            "prompt": QUESTION,
            "id": 7,
            "Messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in ONE_TURN],
        },
        ONE_TURN,
        {"prompt": QUESTION, "completion": ANSWER},
        {"prompt": ONE_TURN[:1], "completion": ONE_TURN[1:]},
        {"instruction": QUESTION, "input": "", "output": ANSWER},
    ],
    ids=range(6),
)
def test_every_form_of_a_chat_gives_the_same_loss(row):
    expected = pytest.approx(float(masked_losses(MODEL, tokenizer_of("qwen 2.5"), ONE_TURN).mean()), abs=1e-5)
    assert score([row]).metrics.loss == expected


def test_chats_in_other_kinds_of_file():
    pyarrow.parquet.write_table(pyarrow.table({"messages": [[ONE_TURN[0] | {"name": None}, ONE_TURN[1]]]}), "a.parquet")
    for name, rows in {
        "a.csv": [["messages"], [json.dumps(ONE_TURN)]],
        "b.csv": [["Prompt", "Completion"], [QUESTION, ANSWER]],
    }.items():
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(rows)
    files = write([{"messages": ONE_TURN}]), write([{"messages": ONE_TURN}], "a.json"), "a.parquet", "a.csv", "b.csv"
    assert len({score(file).metrics.loss for file in files}) == 1


def test_only_the_completion_is_scored_and_no_turn_of_weight_0():
    last = pytest.approx(
        score([{"messages": MESSAGES}]).documents.nats[0] - score([{"messages": ONE_TURN}]).documents.nats[0], abs=1e-3
    )
    weighted = [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]
    for row in ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, {"messages": weighted}):
        assert score([row]).documents.nats[0] == last


def test_without_a_template_a_completion_follows_its_prompt():
    tokenizer = tiny_tokenizer()
    ids, prompt = (tokenizer(text)["input_ids"] for text in ("It is the type", "It is"))
    expected = pytest.approx(float(plain_losses(MODEL, ids)[len(prompt) - 1 :].mean()), abs=1e-5)
    rows = [{"prompt": "It is", "completion": " the type"}]
    assert score(rows, tokenizer).metrics.loss == score(rows, chat="no").metrics.loss == expected


def test_an_input_ids_column_is_ready_tokens_with_their_padding_and_labels():
    tokenizer = tiny_tokenizer()
    ids = tokenizer(TEXTS[1])["input_ids"]
    padded = {"input_ids": [1, 1, *ids], "attention_mask": [0, 0] + [1] * len(ids)}
    assert score([padded], tokenizer).metrics == score([{"text": TEXTS[1]}], tokenizer).metrics
    labelled = score([padded | {"labels": [-100] * 12 + ids[10:]}], tokenizer).metrics
    assert labelled.loss == pytest.approx(float(plain_losses(MODEL, ids)[9:].mean()), abs=1e-5)


def test_a_fine_tune_is_compared_on_the_replies_and_the_worst_chat_is_named(cli):
    first, second = (save(f"./{n}", tiny_model(seed=n, vocab_size=540), tokenizer_of("qwen 2.5")) for n in (0, 1))
    data = write([{"id": f"chat-{n}", "messages": MESSAGES[: 2 * n]} for n in (1, 2)])
    found = evalkit.compare(first, data=data, against={"model": second})
    assert found.second.loss == pytest.approx(evalkit.score(second, data=data).metrics.loss, abs=1e-5)
    assert (
        {gap.name for gap in found.documents}
        == {"chat-1", "chat-2"}
        >= {gap.document_name for gap in found.divergence.worst_tokens}
    )


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"messages": MESSAGES}, {"tokenizer": tiny_tokenizer()}, "need a chat template"),
        ({"messages": MESSAGES}, {"protocol": "gptq"}, "sliding"),
        ({"messages": MESSAGES[:1]}, {}, "--score-on all"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, {}, "row 1 has a message whose role is 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "picture"),
        ({"messages": ONE_TURN, "image": "cat.jpg"}, {}, "picture"),
        ({"messages": [{"role": "user", "utterance": "Hi"}]}, {}, "its text is in 'utterance'"),
        ({"messages": "[{'role': 'user', 'content': 'Hi'}\n {'role': 'assistant'}]"}, {}, "no list of messages"),
        ({"messages": [ONE_TURN[0], {"role": "assistant", "tool_calls": [{"name": "look"}]}]}, {}, "leaves out calls"),
        ({"input_ids": [5, 6], "labels": [5]}, {}, "different lengths"),
        ({"text": "Plain."}, {"score_on": "all"}, "--score-on does nothing"),
    ],
    ids=range(11),
)
def test_what_cannot_be_scored_is_refused_with_its_cause(row, options, cause):
    with pytest.raises(EvalkitError, match=cause):
        score([row], **options)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [{"role": "user", "parts": [{"text": QUESTION}]}, {"role": "model", "text": ANSWER}]}, None),
        ({"messages": ONE_TURN[:1], "completion": ANSWER}, None),
        ({"messages": repr(ONE_TURN), "source": "pandas"}, None),
        ({"prompt": json.dumps(ONE_TURN[:1]), "completion": json.dumps(ONE_TURN[1:])}, None),
        ({"dialog": json.dumps(ONE_TURN)}, "dialog"),
        ({"prompt": QUESTION, "chosen": ONE_TURN[1:]}, "chosen"),
        ({"prompt": QUESTION, "chosen": ONE_TURN}, "prompt,chosen"),
        ({"Question": QUESTION, "Answer": ANSWER, "text": "Both, rendered."}, "question, answer"),
    ],
    ids=range(8),
)
def test_rarer_forms_of_a_chat_give_the_same_loss(row, field):
    assert score([row], field=field).metrics.loss == score([{"messages": ONE_TURN}]).metrics.loss


def test_a_history_is_read_and_a_blank_turn_is_not_scored():
    expected = score([{"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}]).metrics.loss
    row = {"instruction": TURNS[2][1], "output": TURNS[3][1], "history": [[QUESTION, ANSWER]]}
    assert score([row, {"instruction": "Hi", "output": None}]).metrics.loss == expected


def scored_text(data, template):
    inner = tiny_tokenizer(chat_template=template)
    chats = list(open_corpus(TextOptions(data=data)).read())
    return [inner.decode(one.ids[one.is_scored]) for one in Tokenizer(inner).encode(chats)]


def with_calls(arguments):
    return (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        f"{{% for call in m.tool_calls %}}{{{{ call.function.name + {arguments} }}}}{{% endfor %}}</s>{{% endfor %}}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )


@pytest.mark.parametrize("arguments", ["call.function.arguments | tojson", "call.function.arguments"])
def test_every_form_of_a_call_is_rendered_alike(arguments):
    def row(**call):
        return {"messages": [ONE_TURN[0], {"role": "assistant", "content": None, **call}]}

    as_text, as_object = ({"name": "look", "arguments": given} for given in ('{"city": "Tours"}', {"city": "Tours"}))
    rows = [row(tool_calls=[{"function": as_text}]), row(function_call=as_text), row(tool_calls=[as_object])]
    assert set(scored_text(write(rows), with_calls(arguments))) == {'look{"city": "Tours"}</s>'}
    rows = [rows[2], row(tool_calls=[{"name": "add", "arguments": {"x": 1}}])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "calls.parquet")
    assert scored_text("calls.parquet", with_calls(arguments)) == ['look{"city": "Tours"}</s>', 'add{"x": 1}</s>']


def test_a_chat_with_reasoning_switches_thinking_on():
    template = "{% for m in messages %}{{ m.role }}:{{ m.reasoning if enable_thinking }}{{ m.content }}</s>{% endfor %}"
    data = write([{"messages": [ONE_TURN[0], ONE_TURN[1] | {"reasoning": "Rivers. "}]}])
    assert scored_text(data, template) == [f"Rivers. {ANSWER}</s>"]
