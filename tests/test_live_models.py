"""What a user has put on a model still acts, and a fast path that is dropped is named."""

import logging
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local import feedforward
from evalkit.records.store import Store
from tests.conftest import COMMAND
from tests.tiny import TEXTS, each_token_of, tiny_model, tiny_tokenizer, token_losses


def score(model, **options):
    return evalkit.score(model, tiny_tokenizer(), **{"data": TEXTS, "ctx": 48, "out": None} | options)


def sharper_when_long(module, query, *rest, **more):
    return sdpa_attention_forward(module, query * (3 if query.shape[2] > 30 else 1), *rest, **more)


@pytest.mark.parametrize("name", ["my_sdpa", "eager_v2", "sdpa"])
def test_a_users_attention_is_kept_whatever_its_name(name, monkeypatch):
    model, stock = tiny_model(), each_token_of(tiny_model())
    monkeypatch.setitem(AttentionInterface._global_mapping, name, sharper_when_long)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, name, sdpa_mask)
    model.config._attn_implementation_internal = name
    assert stock != token_losses(model) == each_token_of(model)


def test_a_change_that_only_the_original_shows_is_found_by_running_it(monkeypatch):
    model, sdpa = tiny_model(), torch.nn.functional.scaled_dot_product_attention
    model.set_attn_implementation("sdpa")
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *a, **k: sdpa(3 * q, *a, **k))
    assert each_token_of(tiny_model()) != token_losses(model) == each_token_of(model)


@pytest.mark.parametrize("has_run", [False, True])
def test_rwkvs_weights_are_left_as_they_were_whether_or_not_it_has_rescaled_them(has_run):
    model = tiny_model("rwkv").eval()
    if has_run:
        model(torch.ones(1, 4, dtype=torch.long))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    losses = token_losses(model)
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())
    assert (model.rwkv.layers_are_rescaled, model.config.rescale_every) == (has_run, 1)
    assert losses == pytest.approx(token_losses(tiny_model("rwkv")), abs=2e-2)  # Rescaling meets the norms' epsilon.


def test_code_that_does_not_carry_over_to_the_copy_is_refused():
    model = tiny_model()
    norm = model.model.norm
    norm.register_forward_hook(lambda module, inputs, output: output * (2 if module is norm else 1))
    with pytest.raises(EvalkitError, match="does not give what the model itself gives"):
        score(model)


@pytest.mark.parametrize("extend", ["none", "linear:factor=1"])
def test_a_hook_on_rope_outlives_a_cast_and_a_scaling(extend):
    cast, exact = tiny_model().bfloat16(), tiny_model()
    exact.load_state_dict(cast.state_dict())
    for model in (cast, exact):
        model.model.rotary_emb.register_forward_hook(lambda module, inputs, output: (output[0], -output[1]))
    assert token_losses(cast, extend=extend) == each_token_of(exact)


def hooked():
    model = tiny_model()
    model.model.layers[0].register_forward_hook(lambda _, inputs, output: output * (2 if output.shape[1] > 40 else 1))
    return model


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny_model()

    def forward(self, ids):
        return self.inner(ids, use_cache=False).logits * (2 if ids.shape[1] > 40 else 1)


@pytest.mark.parametrize("make", [hooked, Wrapped])
def test_code_that_acts_only_on_long_inputs_sees_each_window_at_its_own_length(make):
    records = score(make(), ctx="32,64", out="results")
    assert [np.load(f"results/.local/{record.key}.npy") for record in records] == [
        each_token_of(make(), ctx) for ctx in (32, 64)
    ]
    assert "may depend on the length" in " ".join(records[0].run.dropped)


def test_under_such_code_a_needle_cell_does_not_depend_on_the_rest_of_the_grid():
    options = {"ctx": 200, "trials": 1, "max_new_tokens": 2, "out": None}
    whole, alone = (evalkit.needle(hooked(), tiny_tokenizer(), depths=depths, **options) for depths in ("95,100", 100))
    assert whole.cells[-1].answer_loss == pytest.approx(alone.cells[0].answer_loss, abs=1e-4)
    assert whole.controls[0].answer_loss == pytest.approx(alone.controls[0].answer_loss, abs=1e-4)


@pytest.mark.parametrize("ctx", [148, 150])
def test_answers_across_longropes_switch_equal_those_without_a_cache(ctx):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [9.0] * 16, "rope_theta": 1e4}
    model = tiny_model(rope_parameters=rope | {"original_max_position_embeddings": 150}, max_position_embeddings=512)
    tokenizer, options = tiny_tokenizer(), {"ctx": ctx, "depths": 50, "trials": 1, "max_new_tokens": 8}
    trial = evalkit.needle(model, tokenizer, **options).cells[0].trials[0]
    text = evalkit.needle_prompt(model, tokenizer, at=(ctx, 50, 1), **options)
    ids, right = (tokenizer(text + more)["input_ids"] for more in ("", " " + trial.expected[0]))
    with torch.no_grad():
        last = [model(torch.tensor([right[:n]])).logits[0, -1].log_softmax(0) for n in range(ctx, len(right))]
        for _ in range(8):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert trial.answer_loss == pytest.approx(
        -sum(float(row[id]) for row, id in zip(last, right[ctx:], strict=True)), abs=1e-3
    )
    assert trial.answer and tokenizer.decode(ids[ctx:]).startswith(trial.answer)


def test_an_edit_to_a_live_model_or_a_method_never_replaces_the_earlier_result(checkpoint):
    model = tiny_model()
    records = [score(model, out="results"), score(model, out="results")]
    model.config.rms_norm_eps = model.model.norm.variance_epsilon = 9.0
    records.append(score(model, out="results"))
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    records.append(score(model, out="results"))
    for factor in (2, 4):
        Path("mine.py").write_text(f"def slow(model, *_):\n    model.model.rotary_emb.inv_freq /= {factor}\n")
        records.append(evalkit.score(checkpoint, data=TEXTS, ctx=48, extend="mine.py:slow"))
    stored = Store(Path("results")).records()
    assert sorted(one.metrics.loss for one in stored) == sorted(one.metrics.loss for one in records[1:])
    assert len({(row["Model"], row["Notes"]) for row in evalkit.leaderboard().rankings[0].rows}) == 5


def test_a_fast_path_that_fails_is_named_and_recorded(monkeypatch, caplog):
    assert score(tiny_model()).run.dropped == []
    monkeypatch.setattr(feedforward, "fuse", lambda *_: {}["a private word"])
    with caplog.at_level(logging.INFO, "evalkit"):
        record = score(tiny_model())
    assert token_losses(tiny_model()) == each_token_of(tiny_model())
    assert record.run.dropped == ["fused feed-forward blocks: it raised KeyError"]
    assert record.run.dropped[0] in caplog.text and "full speed" not in caplog.text + record.run.plan


@pytest.mark.slow
def test_an_error_inside_a_model_is_not_blamed_on_the_context_and_debug_shows_where(checkpoint, texts_file):
    Path("broken.py").write_text(
        "import torch\nclass Broken(torch.nn.Module):\n    def forward(self, ids):\n"
        "        raise RuntimeError('no kernel')\n"
    )
    words = ["score", "--model", "broken.py:Broken", "--tokenizer", checkpoint, "--data", texts_file, "--debug"]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
    message = done.stderr.splitlines()[-1]
    assert done.returncode == 2 and 'broken.py", line 4' in done.stderr
    assert "RuntimeError: no kernel" in message and "--ctx" not in message
