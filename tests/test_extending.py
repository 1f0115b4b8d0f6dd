"""Users' methods and tasks: the docs' examples, their speed, and the guards round them."""

import gc
import json
import math
import re
import shlex
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import pytest
import torch
from transformers.models.llama import modeling_llama

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.body import Body
from evalkit.backends.local.patches import calls_foreign_code
from evalkit.report.describe import caveat, command
from tests.conftest import ROOT
from tests.stand_ins import Copier
from tests.tiny import TEXTS, TRAINED, each_token_of, save, tiny_model, tiny_tokenizer, token_losses

METHOD, TASK = f"{ROOT}/docs/examples/own_method.py:SlowRope", f"{ROOT}/docs/examples/own_task.py:Parcels"
GRID = {"ctx": "200,260", "depths": "50,100", "trials": 2, "max_new_tokens": 4, "out": None}


def test_the_page_shows_the_examples_and_each_has_about_20_lines():
    shown = re.findall(r"```Python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    others = (f"{ROOT}/docs/examples/own_{name}.py" for name in ("rule", "eviction"))
    assert shown == [Path(reference.partition(":")[0]).read_text() for reference in (METHOD, *others, TASK)]
    assert all(len(code.splitlines()) <= 22 for code in shown)


def test_the_example_method_equals_the_same_change_made_by_hand(cli, checkpoint, texts_file):
    model = tiny_model()
    frequencies = model.model.rotary_emb.inv_freq
    frequencies[frequencies * TRAINED < 2 * math.pi * 3] /= 2.5
    assert token_losses(checkpoint, ctx=160, extend=f"{METHOD}:turns=3") == each_token_of(model, 160)
    words = ["score", "--model", checkpoint, "--data", texts_file, "--ctx", 160, "--extend"]
    assert "slow-rope:factor=2.5,turns=3" in cli(*words, f"{METHOD}:turns=3")[1]
    assert "Mine:factor=4,turns=2" in cli(*words, f"{METHOD}:factor=4,label=Mine")[1]
    assert all(label in cli("leaderboard")[1] for label in ("slow-rope", "Mine"))


def test_the_example_task_gives_partial_credit_and_its_command_repeats_it(cli):
    record = evalkit.needle(Copier(), tiny_tokenizer(), task=f"{TASK}:count=3", **GRID | {"max_new_tokens": 40})
    for trial in (trial for cell in record.cells for trial in cell.trials):
        assert trial.score == sum(number in trial.answer for number in trial.expected) / 3
    assert record.settings.task_title == "parcels:count=3" and len(trial.expected) == 3

    class Prompted(evalkit.NeedleTask):
        def puzzle(self, draws):
            return evalkit.Puzzle([f"The pair is {draws.letters()} and yes."], "What?", "The pair is", ["yes"])

        def grade(self, sample, reply):
            return 0.5 * ("yes" in reply)

    halves = evalkit.needle(Copier(), tiny_tokenizer(), task=Prompted(), **GRID | {"max_new_tokens": 12}).metrics
    assert (halves.score, halves.accuracy) == (0.5, 0)

    first = evalkit.needle(save("model"), task=TASK, extend=METHOD, **GRID)
    again = shlex.split(command(first).replace("own_", f"{ROOT}/docs/examples/own_"))[1:]
    assert json.loads(cli(*again, "--json")[1])["key"] == first.key


class Empty(evalkit.Method):
    def install(self, model, trained_ctx):
        pass


class Hooked(evalkit.Method):
    """Doubles a part of the first feed-forward block, which evalkit would otherwise fuse away."""

    needs_weights = False
    past: int = 0

    def install(self, model, trained_ctx):
        part = model.model.layers[0].mlp.act_fn
        part.register_forward_hook(lambda _, inputs, output: output * (2 if output.shape[-2] > self.past else 1))


class Promising(Hooked):
    supports_cache = supports_padding = True


def nothing(model, ctx, trained_ctx):
    pass


@pytest.mark.parametrize("method", [Empty(), Promising(), METHOD, f"{__file__}:nothing"], ids=str)
def test_a_users_method_keeps_the_cache_and_every_fast_path(method, checkpoint):
    def tokens_read(extend):
        with patch.object(Body, "hidden", autospec=True, side_effect=Body.hidden) as hidden:
            records = evalkit.needle(checkpoint, extend=["none", extend], **GRID)
        assert records[1].run.dropped == []
        return sum(call.args[1].numel() for call in hidden.call_args_list)

    assert tokens_read(method) < 1.1 * tokens_read("linear")


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "gpt2", "mamba"])
def test_an_empty_method_changes_no_loss(model_type, tmp_path):
    folder, tokenizer = save(tmp_path / "model", tiny_model(model_type)), save(tmp_path / "tokenizer")
    assert token_losses(folder, tokenizer, extend=Empty()) == each_token_of(tiny_model(model_type))


@pytest.mark.parametrize("needs_weights", [False, True])
def test_code_that_acts_only_on_long_inputs_gets_no_fast_path_that_it_has_not_promised(needs_weights):
    method, model, by_hand = (
        type("Mine", (Hooked,), {"needs_weights": needs_weights})(past=40),
        tiny_model(),
        tiny_model(),
    )
    method.install(by_hand, TRAINED)
    assert token_losses(model, extend=method) == each_token_of(by_hand) != token_losses(model)
    dropped = " ".join(evalkit.needle(model, tiny_tokenizer(), extend=method, **GRID).run.dropped)
    assert "supports_cache" in dropped and "supports_padding" in dropped


class Patching(evalkit.Method):
    def install(self, model, trained_ctx):
        turn = modeling_llama.rotate_half
        modeling_llama.rotate_half = lambda x: turn(x) * (-1 if x.shape[-2] > 40 else 1)


def test_a_patch_to_transformers_is_seen_and_ends_with_its_run(checkpoint):
    stock, turn = each_token_of(tiny_model()), modeling_llama.rotate_half
    patched, plain = evalkit.score(checkpoint, data=TEXTS, ctx=48, extend=[Patching(), "none"])
    assert plain.metrics.loss == pytest.approx(stock.expected.mean(), abs=1e-5) and modeling_llama.rotate_half is turn
    try:
        Patching().install(None, None)
        assert patched.metrics.loss == pytest.approx(each_token_of(tiny_model()).expected.mean(), abs=1e-5)
    finally:
        modeling_llama.rotate_half = turn
    with pytest.raises(EvalkitError, match="rotate_half for every model"):
        evalkit.compare(checkpoint, data=TEXTS, against={"extend": Patching()})
    with pytest.raises(EvalkitError, match="rotate_half for every model"):
        token_losses(checkpoint, extend=type("Lean", (Patching,), {"needs_weights": False})())


class Halving(evalkit.Method):
    def install(self, model, trained_ctx):
        model.model.layers[0].mlp.up_proj.weight.data /= 2


def test_weights_change_in_a_copy_or_not_at_all():
    model, by_hand = tiny_model(), tiny_model()
    Halving().install(by_hand, None)
    assert token_losses(model, extend=Halving()) == each_token_of(by_hand)
    with pytest.raises(EvalkitError, match="needs_weights = True"):
        token_losses(model, extend=type("Lean", (Halving,), {"needs_weights": False})())
    assert all(map(torch.equal, model.parameters(), tiny_model().parameters(), strict=True))


def test_settings_that_may_be_secret_are_not_published_and_still_tell_rows_apart(checkpoint):
    class Private(Empty):
        path: str
        mode: Literal["slow", "fast"] = "fast"

    records = evalkit.score(checkpoint, data=TEXTS, extend=[Private(path="secret/a"), Private(path="secret/b")])
    assert records[0].settings.extension.settings == {"path": "...", "mode": "fast"} and len(evalkit.load()) == 2
    assert "private settings" in caveat(records[0]) and "Python object" in caveat(records[0])
    assert len(set(evalkit.table(records)["method"])) == 2
    assert not any("secret" in path.read_text() for path in Path("results").glob("*.json"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extend": f"{METHOD}:turn=3"}, "which takes label, turns, factor"),
        ({"extend": f"{METHOD}:turns=many"}, "turns: Input should be a valid number"),
        ({"extend": TASK}, "no subclass of evalkit.Method"),
        ({"task": METHOD}, "no subclass of evalkit.Task"),
        ({"extend": Empty}, "not a class"),
        ({"extend": f"{__file__}:nothing:alpha=2"}, "unexpected keyword argument 'alpha'"),
        ({"extend": "yarn:label=mine"}, "which takes factor"),
        ({"task": f"{TASK}:count=0"}, "Parcels"),
    ],
    ids=str,
)
def test_a_mistake_gets_a_message(options, cause, checkpoint):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.needle(checkpoint, **GRID | options)


class Echo(evalkit.Task):
    """Whole prompts, cut to their length by the task itself."""

    share: float = 1
    mark: float = 1

    def samples(self, cell):
        for _ in count():
            code, size = cell.draws.number(), 0
            while True:
                sample = evalkit.Sample(f"Say it: {code}. {cell.haystack[:size]}\n", [code], "Say it:")
                if cell.tokens(sample) > self.share * cell.ctx - 20:
                    break
                size += 20
            yield sample

    def grade(self, sample, reply):
        return self.mark * reply.strip().startswith(sample.references[0])


def test_a_task_of_whole_prompts_runs_at_each_length(cli):
    options = {"ctx": "150,300", "trials": 2}
    record = evalkit.needle(Copier(sees=200), tiny_tokenizer(), task=Echo(), **options)
    assert record.metrics.accuracy_by_ctx == {150: 1, 300: 0} and evalkit.load() == [record]
    assert "Echo" in cli("leaderboard")[1] and "--depths" not in command(record)
    for changes, cause in [
        ({"task": Echo(share=0.5)}, "80%"),
        ({"task": Echo(mark=2)}, "0 to 1"),
        ({"depths": 5}, "--depths"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.needle(Copier(), tiny_tokenizer(), **{"task": Echo()} | options | changes)


def test_ready_samples_may_be_chats():
    class Chats(evalkit.ReadyTask):
        def read(self):
            turns = [("user", "The word is zebra."), ("assistant", "Noted."), ("user", "Again?")]
            yield evalkit.Sample([{"role": role, "content": text} for role, text in turns], ["zebra"], "The word is")

        def grade(self, sample, reply):
            return float("zebra" in reply)

    tokenizer = tiny_tokenizer(chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}A:\n\n")
    text = evalkit.needle_prompt(Copier(), tokenizer, at=(0, None, 1), task=Chats())
    assert text == "user: The word is zebra.\nassistant: Noted.\nuser: Again?\nA:\nThe word is"
    assert evalkit.needle(Copier(), tokenizer, task=Chats()).metrics.accuracy == 1
    with pytest.raises(EvalkitError, match="needs a chat template"):
        evalkit.needle(Copier(), tiny_tokenizer(), task=Chats())


def sharpened(module, inputs, output):
    logits = getattr(output, "logits", output)
    logits *= 2 if logits.shape[1] > 40 else 1


def halved_positions(module, inputs, keywords):
    return inputs, keywords | {"position_ids": torch.arange(inputs[0].shape[1])[None] / 2}


@pytest.mark.parametrize("needs_weights", [False, True, "live"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(sharpened),
        lambda model: model.lm_head.register_forward_hook(sharpened),
        lambda model: model.register_forward_pre_hook(halved_positions, with_kwargs=True),
    ],
    ids=["after the model", "after the head", "positions"],
)
def test_hooks_round_the_whole_model_act_as_in_its_own_forward(change, needs_weights):
    change(by_hand := tiny_model())
    method = type(
        "Mine", (Empty,), {"needs_weights": needs_weights, "install": lambda _, model, n: change(model) and None}
    )
    got = token_losses(by_hand) if needs_weights == "live" else token_losses(tiny_model(), extend=method())
    assert got == each_token_of(by_hand) != token_losses(tiny_model())


SHARPER = """
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as table
def sharper(stock, at):
    return lambda *a, **k: stock(*a[:at], a[at] * (3 if a[at].shape[2] > 40 else 1), *a[at + 1 :], **k)
def in_torch(*_):
    torch.nn.functional.scaled_dot_product_attention = sharper(torch.nn.functional.scaled_dot_product_attention, 0)
def assigned(*_):
    table["sdpa"] = sharper(table["sdpa"], 1)
def registered(*_):
    table.register("sdpa", sharper(table["sdpa"], 1))
def once(*_, done=[]):
    done or done.append(in_torch())
"""


def test_patches_to_attention_act_once_and_only_in_their_own_runs(checkpoint):
    Path("mine.py").write_text(SHARPER)
    methods = ["mine.py:in_torch", "mine.py:assigned", "mine.py:registered", "none", "mine.py:registered:label=again"]
    *patched, plain, again = (one.metrics.loss for one in evalkit.score(checkpoint, data=TEXTS, ctx=48, extend=methods))
    assert plain == pytest.approx(each_token_of(tiny_model()).expected.mean(), abs=1e-5)
    assert patched == pytest.approx([again] * 3, abs=1e-5) and abs(again - plain) > 0.001
    with pytest.raises(EvalkitError, match="at every call"):
        evalkit.score(checkpoint, data=TEXTS, ctx="48,64", extend="mine.py:once")


def test_a_patch_at_the_top_of_a_file_cannot_reach_the_record_of_the_unpatched_model(checkpoint, monkeypatch):
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
    )
    Path("top.py").write_text(SHARPER + "in_torch()")
    with pytest.raises(EvalkitError, match="has been patched in this process"):
        evalkit.score(checkpoint, data=TEXTS, extend=["none", "top.py:once"])
    assert not Path("results").exists() or not evalkit.load()


def test_a_method_that_changes_nothing_is_named(checkpoint, caplog):
    token_losses(checkpoint, ctx=100, extend=METHOD)
    assert "as it was" not in caplog.text
    token_losses(checkpoint, extend=Empty())
    assert "as it was" in caplog.text


def test_mistakes_in_python_get_a_message():
    for mistake, cause in [
        (lambda: Hooked().with_settings(passed=4), "passed"),
        (lambda: Hooked(past="many"), "past: Input should be"),
        (lambda: type("Named", (Empty,), {"__annotations__": {"name": str}, "name": "x"}), "without a type"),
        (lambda: token_losses(tiny_model(), extend=Hooked(), ctx="full"), "supports_cache"),
        (lambda: token_losses(tiny_model(), extend=nothing), "not a class or a function"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            mistake()


def test_a_garbage_collection_is_not_taken_for_code_in_the_forward_pass():
    gc.callbacks.append(callback := lambda *_: None)
    try:
        assert not calls_foreign_code(partial(json.loads, json.dumps([[]] * 100_000))) and gc.isenabled()
    finally:
        gc.callbacks.remove(callback)
