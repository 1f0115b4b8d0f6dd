"""evalkit's cache against one plain pass over the whole sequence, however it is read, rewound and forked."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evalkit
from evalkit.backends.local import engine
from evalkit.backends.local.body import Body
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.shape import Shape
from evalkit.backends.local.prefix_cache import PrefixCache, read_together
from evalkit.backends.local.verify import Verifier
from evalkit.backends.prompt_order import reading_order, shared_length
from evalkit.methods import FullCache, NoMethod, parse_method
from evalkit.methods.interface import Target
from evalkit.methods.rope_scaling import DynamicNtk
from evalkit.models.live import LiveModel
from tests.tiny import TRAINED, VOCABULARY, each_token_of, save, tiny_model, token_losses

CPU, CAPACITY = torch.device("cpu"), 300
# Two windows that slide and one that does not; chunks; learnt sinks; near keys that slide beside far ones that do
# not; the first keys beside a window; and regions that go by chunks.
KINDS = [("gemma3_text", "none"), ("llama4_text", "none"), ("gpt_oss", "none"), ("llama", "self-extend:window=9")]
KINDS += [("gemma3_text", "streaming:sinks=3,window=9"), ("llama", "dual-chunk:chunk=14,window=3")]


@cache
@torch.no_grad()
def body_of(model_type, extend="none", kind=None):
    method = parse_method(extend).resolved_for(Target(CAPACITY, TRAINED, "default"))
    verifier = Verifier(LiveModel(tiny_model(model_type)).load(False, CPU), CPU, VOCABULARY, TRAINED)
    fast_paths = verifier.verify(method, wants_cache=True, generates=True, shares_haystacks=True)
    assert fast_paths.stores_keys and fast_paths.chunks
    body = Body(verifier.loaded, Plan(), fast_paths, verifier.method, TRAINED)
    verifier.layout.install(kind or FullCache(), body.module)
    return body


def plainly(body, tokens):
    return body.hidden(torch.from_numpy(tokens.astype(np.int64))[None])[0]


def went_on(tokens, kept, added, seed):
    return np.append(tokens[:kept], np.random.default_rng(seed).integers(2, VOCABULARY, added)).astype(np.int32)


@pytest.mark.parametrize(("model_type", "extend"), KINDS)
@settings(max_examples=6)
@given(
    chunk=st.sampled_from([16, 50]),
    steps=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 90), st.booleans()), min_size=3, max_size=6),
)
# A bookmark is set, used, passed by a later one, and then made stale by a rewind to before it.
@example(
    chunk=16, steps=[(0, 90, False), (70, 90, False), (75, 90, True), (140, 60, False), (30, 90, False), (70, 9, False)]
)
@torch.no_grad()
def test_any_order_of_reads_gives_the_plain_hidden_states(model_type, extend, chunk, steps):
    body, tokens = body_of(model_type, extend), np.empty(0, np.int32)
    cache = PrefixCache(body, body.fast_paths, CAPACITY, chunk)
    for seed, (kept, added, forks) in enumerate(steps):
        tokens = went_on(tokens, kept, added, seed)
        cache = cache.fork(tokens) if forks else cache
        first = max(0, len(tokens) - 3)
        torch.testing.assert_close(
            cache.read(tokens, first, (kept + 20) * (seed % 2)), plainly(body, tokens)[first:], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(("model_type", "extend"), [KINDS[0], *KINDS[2:]])
@torch.no_grad()
def test_rows_of_different_lengths_are_decoded_together(model_type, extend):
    body, start = body_of(model_type, extend), went_on(np.empty(0), 0, 70, seed=0)
    caches = [PrefixCache(body, body.fast_paths, CAPACITY, chunk=8)]
    caches[0].read(start, 69)
    sequences = [start, start[:5], went_on(start, 68, 30, seed=1)]
    caches += map(caches[0].fork, sequences[1:])
    for step in range(12):  # Long enough for the rooms that slide to fill, and to be moved up.
        sequences = [went_on(tokens, len(tokens), 1, seed=step) for tokens in sequences]
        together = read_together(body, [(c, ids, len(ids) - 1) for c, ids in zip(caches, sequences, strict=True)])
    expected = torch.stack([plainly(body, tokens)[-1] for tokens in sequences])
    assert body.fast_paths.decodes_together
    torch.testing.assert_close(together, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("trunk", [1, 9, 70])
@pytest.mark.parametrize(("model_type", "extend"), [KINDS[0], *KINDS[2:]])
@torch.no_grad()
def test_branches_of_a_trunk_give_the_plain_hidden_states(model_type, extend, trunk):
    """Beside a row with a cache of its own. They grow, go back and end, so that slots are also dropped."""
    body, start = body_of(model_type, extend), went_on(np.empty(0), 0, trunk, seed=0)
    cache, random = PrefixCache(body, body.fast_paths, CAPACITY, chunk=8), np.random.default_rng(trunk)
    cache.read(start, trunk - 1)
    alone, own = cache.fork(start), start
    rows = dict.fromkeys(cache.branches(4), start)
    for step in range(6):
        if step == 3:
            (ended := next(iter(rows))).forget()
            del rows[ended]
        own, reads = went_on(own, len(own), 1, seed=step), []
        for branch, tokens in rows.items():
            kept = int(random.integers(trunk, len(tokens) + 1)) if step % 2 else len(tokens)
            rows[branch] = tokens = went_on(tokens, kept, int(random.choice([1, 1, 3, 14])), int(random.integers(99)))
            reads.append((branch, tokens, max(trunk, len(tokens) - 2)))
        reads.insert(step % 2 * len(reads), (alone, own, len(own) - 1))
        expected = torch.cat([plainly(body, tokens)[first:] for _, tokens, first in reads])
        torch.testing.assert_close(read_together(body, reads), expected, atol=2e-4, rtol=0)
    assert body.fast_paths.branches


def test_a_model_that_asks_its_cache_for_the_length_is_not_decoded_in_batches():
    """Llama 4 scales its queries by that length, but only past 8,192 tokens, where no check would see it."""
    fast_paths = body_of("llama4_text").fast_paths
    assert not fast_paths.decodes_together and "decoding in batches" in fast_paths.dropped[0]


@torch.no_grad()
def test_a_sliding_layer_keeps_only_its_window_and_prompts_still_share_their_start():
    body, read = body_of("gemma3_text"), []
    cache, hidden, start = (
        PrefixCache(body, body.fast_paths, CAPACITY, chunk=16),
        body.hidden,
        went_on(np.empty(0), 0, 200, 0),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            body, "hidden", lambda ids, *more, **inputs: read.append(ids.shape[1]) or hidden(ids, *more, **inputs)
        )
        for seed in range(1, 6):
            cache.read(went_on(start, 200, 90, seed), 289)
    rooms = [track.between(track.start, 10**6).shape[2] for track in cache.keys.tracks.values()]
    assert rooms == [12 + 16, 12 + 16, CAPACITY, CAPACITY] and max(read) == 16
    assert sum(read) == 2 * 290 + 3 * (290 - 192)  # The second prompt reads the start again, and sets a bookmark.


def test_a_hybrid_model_keeps_its_other_state_beside_evalkits_keys():
    body, tokens = body_of("lfm2"), went_on(np.empty(0), 0, 60, seed=0)
    with torch.no_grad():
        cache = PrefixCache(body, body.fast_paths, CAPACITY, chunk=16)
        for length in (50, 60, 30):
            torch.testing.assert_close(
                cache.read(tokens[:length], length - 1)[0], plainly(body, tokens)[length - 1], atol=2e-4, rtol=0
            )


def test_batches_and_chunks_change_no_reply(tmp_path, monkeypatch):
    folder, plans = save(tmp_path / "model", tiny_model("mistral")), engine.fitting_plans
    grid = {"ctx": "150,260", "depths": "0,70", "trials": 2, "max_new_tokens": 6, "out": None}
    found = []
    for changes in ({"replies": 1}, {"replies": 5, "batch_tokens": 40}):
        monkeypatch.setattr(engine, "fitting_plans", lambda *given, own=changes: [replace(plans(*given)[0], **own)])
        found.append([trial for cell in evalkit.needle(folder, **grid).cells for trial in cell.trials])
    assert [trial.answer for trial in found[0]] == [trial.answer for trial in found[1]]
    assert [trial.answer_loss for trial in found[0]] == pytest.approx([t.answer_loss for t in found[1]], abs=1e-3)


def test_a_users_method_that_makes_rope_depend_on_the_length_is_read_in_one_pass(checkpoint, monkeypatch):
    class Rescaled(evalkit.Method):
        needs_weights = False

        def install(self, model, trained_ctx):
            DynamicNtk(factor=1).install(model, trained_ctx)

    plans = engine.fitting_plans
    monkeypatch.setattr(engine, "fitting_plans", lambda *given: [replace(plans(*given)[0], batch_tokens=40)])
    grid = {"ctx": 200, "depths": 50, "trials": 1, "max_new_tokens": 2, "out": None}
    own, built_in = (evalkit.needle(checkpoint, extend=method, **grid).cells[0] for method in (Rescaled(), "dynamic"))
    assert own.answer_loss == pytest.approx(built_in.answer_loss, abs=1e-4)


def test_latent_attention_keeps_its_own_small_cache():
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    model = tiny_model("deepseek_v3", **sizes, head_dim=16, num_key_value_heads=4)
    fast_paths = Verifier(LiveModel(model).load(False, CPU), CPU, VOCABULARY, None).verify(NoMethod(), True, True)
    assert fast_paths.chunks and not fast_paths.stores_keys and Shape.of(model).cached == 2 * (32 + 16)


def test_gemma_4_with_layers_of_two_widths_that_share_keys():
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 12}
    sizes = {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
    model = tiny_model("gemma4_text", num_kv_shared_layers=2, **kinds, **sizes)
    assert [track[1:3] for track in Shape.of(model).tracks[1:3]] == [(64, 12), (128, None)]
    assert token_losses(model, ctx="full", stride=20, out="results") == each_token_of(model, ctx=1000)
    assert not evalkit.load()[0].run.dropped


@pytest.mark.parametrize(("model_type", "extend"), [("mistral", "none"), ("llama", "self-extend")])
@pytest.mark.slow
def test_a_cache_that_slides_reads_about_as_little_as_a_whole_one(model_type, extend, tmp_path, monkeypatch):
    grid = {"ctx": "500,900", "trials": 2, "max_new_tokens": 1, "out": None, "extend": ["none", extend]}
    folder, plans, hidden, read = (
        save(tmp_path / "model", tiny_model(model_type)),
        engine.fitting_plans,
        Body.hidden,
        [],
    )
    whole = evalkit.plan(folder, for_="needle", **grid).tokens
    monkeypatch.setattr(engine, "fitting_plans", lambda *given: [replace(plans(*given)[0], batch_tokens=128)])
    monkeypatch.setattr(
        Body, "hidden", lambda body, ids, *a, **k: read.append(ids.numel()) or hidden(body, ids, *a, **k)
    )
    evalkit.needle(folder, **grid)
    assert whole <= sum(read) < 1.05 * whole


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=12))
def test_the_reading_order_computes_each_prefix_once(prompts):
    order = list(reading_order([np.array(prompt, np.int32) for prompt in prompts]))
    ordered = [np.array(prompts[index], np.int32) for index in order]
    read = sum(map(len, ordered)) - sum(shared_length(*pair) for pair in pairwise(ordered))
    assert sorted(order) == list(range(len(prompts)))
    assert read == len({tuple(prompt[: length + 1]) for prompt in prompts for length in range(len(prompt))})
