"""Caches that evict, against a real cache from which keys are taken out."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import evalkit
from evalkit import EvalkitError, Sample
from evalkit.backends.local.prefix_cache import PrefixCache, read_together
from evalkit.kernels.eviction import evicting_after
from evalkit.methods import parse_cache
from evalkit.methods.evictions import eviction_from_function
from tests.conftest import ROOT
from tests.test_cache import CAPACITY, body_of, plainly, went_on
from tests.tiny import TEXTS, tiny_model, tiny_tokenizer

EXAMPLE = f"{ROOT}/docs/examples/own_eviction.py:Weighted"


def plain_scores(name, keys, values, weights):
    """[key heads, tokens], from [key heads, tokens, width] and the attention's [key heads, sharers, tokens, tokens]."""
    heads, tokens, _ = keys.shape
    if name == "recent":
        return torch.cat([torch.full((4,), 1e9), torch.arange(4, tokens)]).expand(heads, -1)
    if name == "knorm":
        return -keys.norm(dim=-1)
    if name == "keydiff":
        return -F.cosine_similarity(keys, F.normalize(keys, dim=-1).mean(1, keepdim=True), dim=-1)
    if name == "snapkv":
        pooled = F.avg_pool1d(weights[:, :, -64:, :-64].mean(2), 5, stride=1, padding=2).mean(1)
        return F.pad(pooled, (0, 64), value=9)
    if name == "tova":
        return F.pad(weights[:, :, -1, :-1].mean((0, 1)), (0, 1), value=9).expand(heads, -1)
    return weights[:, :, -16:].mean((1, 2)) * values.norm(dim=-1)


@torch.no_grad()
def losses_after_eviction(model, name, keep, ids, context):
    """Of the tokens from `context + 1` on. The context is read whole, and then the cache really shrinks."""
    ids, cache = torch.tensor([list(ids)]), DynamicCache(config=model.config)
    attentions = model(ids[:, :context], cache=cache, output_attentions=True).attentions
    for layer, weights in zip(cache.layers, attentions, strict=True):
        keys, values = layer.keys[0], layer.values[0]
        scores = plain_scores(name, keys, values, weights[0].unflatten(0, (len(keys), -1)))
        kept = scores.topk(int(context * keep)).indices[None, :, :, None].expand(-1, -1, -1, keys.shape[-1])
        layer.keys, layer.values = layer.keys.gather(2, kept), layer.values.gather(2, kept)
    logits = model(ids[:, context:], cache=cache, position_ids=torch.arange(context, ids.shape[1])[None]).logits
    return F.cross_entropy(logits[0, :-1], ids[0, context + 1 :], reduction="none")


@pytest.mark.parametrize("name", ["recent", "knorm", "keydiff", "snapkv", "tova", EXAMPLE])
def test_a_curves_targets_see_only_what_is_kept(name):
    model, tokenizer, text = tiny_model("qwen3"), tiny_tokenizer(), " ".join(TEXTS)
    options = {"data": [text], "ctx": "200,260", "spans": 2, "targets": 9, "trained_ctx": 300, "out": None}
    full, record = evalkit.curve(model, tokenizer, cache=["full", f"{name}:keep=0.4"], **options)
    for point, without in zip(record.points, full.points, strict=True):
        windows = [tokenizer(text)["input_ids"][: start + 9][-point.ctx :] for start in record.span_starts]
        expected = [float(losses_after_eviction(model, name, 0.4, ids, point.ctx - 10).sum()) for ids in windows]
        assert point.span_nats == pytest.approx(expected, abs=1e-3) != without.span_nats


@pytest.mark.parametrize(("measure", "settings"), [("needle", ""), ("tasks", ""), ("tasks", ",question=yes")])
def test_the_right_answers_loss_is_read_after_the_eviction(measure, settings):
    model, tokenizer, common = tiny_model(), tiny_tokenizer(), {"ctx": 512, "max_new_tokens": 2, "out": None}
    if measure == "needle":
        options, places = common | {"depths": "20,80", "trials": 2}, [(512, d, t) for d in (20, 80) for t in (1, 2)]
    else:
        options, places = common | {"task": "dense-keys", "samples": 4}, [("dense-keys", 512, n) for n in (1, 2, 3, 4)]
    record = getattr(evalkit, measure)(model, tokenizer, cache=f"snapkv:keep=0.3{settings}", **options)
    trials = [trial for cell in record.cells for part in getattr(cell, "haystacks", [cell]) for trial in part.trials]
    for trial, place in zip(trials, places, strict=True):
        prompt = (evalkit.needle_prompt if measure == "needle" else evalkit.task_prompt)(
            model, tokenizer, at=place, **options
        )
        ids, right = tokenizer(prompt)["input_ids"], tokenizer(" " + trial.expected[0])["input_ids"][:2]
        context = len(ids) - 1 if settings else len(tokenizer(prompt.rpartition("\n\n")[0])["input_ids"])
        expected = losses_after_eviction(model, "snapkv", 0.3, ids + right, context)[-2:].sum()
        assert trial.answer_loss == pytest.approx(float(expected), abs=1e-3)
    assert not record.run.dropped


KINDS = [
    ("gemma3_text", "none"),
    ("mistral", "none"),
    ("llama", "self-extend:window=9"),
    ("llama", "streaming:window=40"),
]
KINDS += [("llama", "dual-chunk:chunk=14,window=3"), ("lfm2", "none")]


def in_one_pass(body, tokens, context):
    with evicting_after(context):
        return plainly(body, tokens)


@pytest.mark.parametrize(("model_type", "extend"), KINDS)
@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(2, 90), st.integers(0, 300)), min_size=3, max_size=5))
# The same context with another question, with other last tokens, a longer one, a shorter one, and none.
@example([(0, 170, 150), (155, 9, 150), (140, 30, 150), (170, 60, 210), (230, 5, 100), (235, 2, 0)])
@torch.no_grad()
def test_any_order_of_reads_evicts_as_one_pass_does(model_type, extend, steps):
    body, tokens = body_of(model_type, extend, parse_cache(f"{EXAMPLE}:keep=0.3,queries=64")), np.empty(0, np.int32)
    cache = PrefixCache(body, body.fast_paths, CAPACITY, 50)
    for seed, (kept, added, context) in enumerate(steps):
        tokens = went_on(tokens, kept, added, seed)
        context, cache = context % len(tokens), cache.fork(tokens) if seed % 2 and model_type != "lfm2" else cache
        cache.evict_after(context)
        got = cache.read(tokens, len(tokens) - 1, kept + 20)
        torch.testing.assert_close(got, in_one_pass(body, tokens, context)[-1:], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "extend"), KINDS[:-1])
@torch.no_grad()
def test_branches_see_only_what_is_kept(model_type, extend):
    body, start = body_of(model_type, extend, parse_cache("tova:keep=0.3")), went_on(np.empty(0), 0, 93, seed=0)
    cache, sequences = PrefixCache(body, body.fast_paths, CAPACITY, 100), [went_on(start, 93, n, n) for n in (1, 5, 14)]
    cache.evict_after(90)
    cache.read(start, 92)
    got = read_together(body, [(branch, ids, 93) for branch, ids in zip(cache.branches(3), sequences, strict=True)])
    torch.testing.assert_close(
        got, torch.cat([in_one_pass(body, ids, 90)[93:] for ids in sequences]), atol=2e-4, rtol=0
    )
    assert (got - torch.cat([plainly(body, ids)[93:] for ids in sequences])).abs().max() > 0.01


def test_a_score_sees_the_attention_that_a_position_rule_gives():
    """Those weights times the values are the layer's output, which its last projection gets."""
    model, seen = tiny_model(num_hidden_layers=1), []

    class Watching(evalkit.Eviction):
        def scores(self, context):
            seen.append((context.attention(3) @ context.values[:, None]).flatten(0, 1).transpose(0, 1).flatten(1))
            return context.keys[..., 0]

    rule, text = "dual-chunk:chunk=14,window=3", " ".join(TEXTS)
    record = evalkit.curve(
        model, tiny_tokenizer(), data=[text], ctx="20,99", spans=1, targets=4, extend=rule, cache=Watching()
    )
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0][0, -3:]))
    with torch.no_grad(), evalkit.extend(model, rule):
        model(torch.tensor([tiny_tokenizer()(text)["input_ids"][: record.span_starts[0] - 1][-94:]]))
    assert any(torch.allclose(seen[-1], each, atol=1e-4) for each in seen[:-1])


def test_random_keeps_its_share_and_the_same_keys_each_time(checkpoint):
    options = {"data": [" ".join(TEXTS)], "ctx": "40,60", "spans": 2, "out": None}
    caches = ["full", "random:keep=1", "random:keep=0.2"]
    full, whole, part = (record.points[1].span_nats for record in evalkit.curve(checkpoint, cache=caches, **options))
    assert whole == pytest.approx(full, abs=1e-3) != part
    assert evalkit.curve(checkpoint, cache=caches[-1], **options).points[1].span_nats == part


@pytest.mark.parametrize(
    ("sample", "question"),
    [
        (Sample("Read.\nA text.\nOne? \nTwo?", ["x"], context="A text."), "\nOne? \nTwo?"),
        (
            Sample("A long text.\nWhat is it?<|im_end|>\n<|im_start|>assistant\n", ["x"]),
            "What is it?<|im_end|>\n<|im_start|>assistant\n",
        ),
        (Sample([{"role": "assistant", "content": "A"}, {"role": "user", "content": "Why?"}], ["x"]), "Why?"),
        (Sample("A very long line. " * 100, ["x"]), None),
    ],
)
def test_where_a_samples_question_starts(sample, question):
    assert sample.question_length() == (question and len(question))


def test_an_eviction_is_refused_where_it_has_no_meaning(checkpoint, tmp_path):
    class OneLine(evalkit.ReadyTask):
        def read(self):
            yield Sample("A very long line. " * 60, ["x"])

        def grade(self, sample, reply):
            return 0

    (tmp_path / "mine.py").write_text("def wrong(context):\n    return context.keys\n")
    curve = {"data": [" ".join(TEXTS)], "ctx": "40,60", "spans": 1}
    for measure, options, cause in [
        ("score", {"data": TEXTS, "cache": "knorm"}, "no such place"),
        ("curve", curve | {"cache": "knorm:question=yes"}, "no question"),
        ("curve", curve | {"cache": "mine.py:wrong"}, "one for each key head"),
        ("needle", {"task": OneLine(), "cache": "knorm"}, "where a prompt's context ends"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            getattr(evalkit, measure)(checkpoint, **options)


def test_a_curve_counts_the_targets_that_stay_and_bins_only_what_the_eviction_touched(checkpoint):
    options = {"data": [" ".join(TEXTS)], "ctx": "32,128", "spans": 2, "targets": 15}
    full, evicted = evalkit.curve(checkpoint, cache=["full", "random:keep=0.25"], **options)
    shares = [evicted.run.cache_bytes_per_token(ctx) / full.run.cache_bytes_per_token(ctx) for ctx in (32, 128)]
    assert shares == pytest.approx([(16 + 16 / 4) / 32, (16 + 112 / 4) / 128])
    assert [(part.start, part.stop, part.loss) for part in evicted.positions] == [
        (113, 128, pytest.approx(evicted.points[-1].loss.value))
    ]


def test_snapkv_takes_a_layer_with_fewer_keys_than_it_has_queries(checkpoint):
    options = {"data": [" ".join(TEXTS)], "ctx": "96,160", "spans": 2, "targets": 16, "extend": "window:window=32"}
    # All that it sees are among the latest, so it keeps what a score by position does.
    latest = eviction_from_function(lambda context: torch.arange(context.keys.shape[1]))()
    snap, plain = evalkit.curve(checkpoint, cache=["snapkv", latest], **options)
    assert snap.points[-1].span_nats == pytest.approx(plain.points[-1].span_nats, abs=1e-4)


def test_a_prompt_of_one_line_is_never_left_whole_unseen(checkpoint, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"input": " ".join(TEXTS[1].split()), "outputs": ["x"]}))
    options = {"task": str(rows), "max_new_tokens": 2}
    with pytest.raises(EvalkitError, match="question=yes"):
        evalkit.tasks(checkpoint, cache="random:keep=0.1", **options)
    full, evicted = evalkit.tasks(checkpoint, cache=["full", "random:keep=0.1,question=yes"], **options)
    assert abs(full.cells[0].answer_loss - evicted.cells[0].answer_loss) > 1e-3
