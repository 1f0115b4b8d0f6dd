"""Every measure on a simulated GPU: the numbers are the CPU's, and the counts are those that speed needs."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import evalkit
from benchmarks.simulated_gpu import CARD_24_GB, hollow_model, observe, token_ids, traffic_ratio
from evalkit import EvalkitError
from evalkit.backends.local import devices, engine
from evalkit.backends.local.memory import estimate
from evalkit.backends.local.memory.planner import fitting_plans
from evalkit.kernels import attention, cache
from evalkit.kernels.attention import CausalWindow
from evalkit.units import GIB, MIB, parse_size
from tests.simulated_cuda import simulated
from tests.test_kernels import dense_attention
from tests.tiny import TEXTS, assert_close_in_bf16, save, tiny_model, tiny_tokenizer, token_losses

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux, and no real GPU"
)

CARDS = {"A100": {}, "T4": {"capability": (7, 5)}, "GTX 1080": {"capability": (6, 1)}, "Mac": {"kind": "mps"}}
GRID = {"ctx": 200, "depths": 60, "trials": 2, "max_new_tokens": 3, "out": None}


def planned(monkeypatch, **changes):
    monkeypatch.setattr(engine, "fitting_plans", lambda *given: [replace(fitting_plans(*given)[0], **changes)])


def trials_of(record):
    trials = [trial for cell in record.cells + record.controls for trial in cell.trials]
    return [trial.answer for trial in trials], np.array([trial.answer_loss for trial in trials])


def test_the_simulation_refuses_what_a_gpu_refuses():
    with simulated(capability=(7, 5), memory=GIB, cards=2) as gpu:
        here, there = torch.ones(1, 1, 8, 8, device="cuda:0"), torch.ones(8, device="cuda:1")
        for other in (there, torch.ones(8)):
            with pytest.raises(RuntimeError, match="same device"):
                here + other
        with pytest.raises(RuntimeError, match="no kernel"):
            attention._attend_fused(*[here.bfloat16()] * 3, 1.0, CausalWindow())
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB, dtype=torch.uint8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            there.copy_(torch.zeros(8), non_blocking=True)
        with pytest.raises(RuntimeError, match="may not have arrived"):
            there.sum()
        with gpu.counting() as counts:
            assert float((here * 2).sum()) == 128
    assert (counts["launches"], counts["syncs"]) == (3, 1)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("visible", [CausalWindow(), CausalWindow(77), CausalWindow(0, 30), CausalWindow(77, 30)])
@pytest.mark.parametrize("queries", [1, 90])
def test_attention_equals_the_dense_form(card, visible, queries):
    dtype = {"A100": torch.bfloat16, "T4": torch.float16}.get(card, torch.float32)
    torch.manual_seed(0)
    parts = [part.to(dtype) for part in (torch.randn(2, 4, queries, 16), *torch.randn(2, 2, 2, 170, 16))]
    expected = dense_attention(*parts, 0.25, visible, None)
    with simulated(**CARDS[card]) as gpu:
        arguments = *(part.to(f"{gpu.kind}:0") for part in parts), 0.25, visible
        got = [part.cpu() for part in (*attention.attend(*arguments), attention.attend_for_output(*arguments))]
        assert gpu.counts["launches"] and not attention.failed_kernels
    for ours, wanted in zip(got, (*expected, expected[0]), strict=True):
        torch.testing.assert_close(ours.double(), wanted, atol=1e-5 if dtype == torch.float32 else 2e-2, rtol=0)


@pytest.mark.parametrize(
    ("card", "model_type"),
    [("A100", name) for name in ("gpt2", "gemma2", "gpt_oss", "llama4_text", "gptj")]
    + [("T4", "mistral"), ("GTX 1080", "gpt_neox"), ("Mac", "mistral")],
)
def test_each_tokens_loss_is_the_cpus(card, model_type):
    expected = token_losses(model := tiny_model(model_type))
    # In 16 bits, over 2% of tiny gpt-oss's tokens go to another expert. With all four in use, none can.
    steady = tiny_model(model_type, num_experts_per_tok=4) if model_type == "gpt_oss" else model
    with simulated(**CARDS[card]) as gpu:
        exact = token_losses(model, device=gpu.kind, dtype="f32", out="f32")
        mixed = token_losses(steady, device=gpu.kind, dtype="bf16", out="bf16")
    assert exact == pytest.approx(expected, abs=1e-4)
    assert_close_in_bf16(mixed, expected if steady is model else token_losses(steady))
    runs = [evalkit.load(folder)[0].run for folder in ("f32", "bf16")]
    assert all("GPU" in run.device and not any("kernel" in note for note in run.dropped) for run in runs)
    halves = {kind for kind in ("bfloat16", "float16") if gpu.counts[f"products in torch.{kind}"]}
    assert halves == {"T4": {"float16"}, "GTX 1080": set()}.get(card, {"bfloat16"})


@pytest.mark.parametrize("dtype", ["bf16", "bf16-native"])
def test_a_t4_has_fused_attention_and_never_multiplies_in_bf16(dtype, tmp_path):
    model = hollow_model("mistral-7b", tmp_path, num_hidden_layers=1)
    seen = observe("score", model, CARDS["T4"], data=token_ids(tmp_path, 8192), ctx="8k", dtype=dtype)
    assert seen.batches[0]["products in torch.float16"] and not seen.total["products in torch.bfloat16"]
    assert seen.batches[0]["launches"] < 300 and not seen.engine.dropped


def too_large_for_fp16():
    """Only one token of the text makes them so, which the check at loading does not meet."""
    model, rare = tiny_model(), tiny_tokenizer()(TEXTS[1])["input_ids"][9]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[rare, 0] = 100
        model.model.layers[0].input_layernorm.weight[0] = 1e5
        for projection in ("q_proj", "k_proj", "v_proj"):
            model.model.layers[0].self_attn.get_submodule(projection).weight[:, 0] *= 1e-5
    return model


def test_values_too_large_for_fp16_are_scored_with_f32_kernels(caplog):
    model = too_large_for_fp16()
    expected = pytest.approx(token_losses(model, data=TEXTS[1:2]), abs=0.08)
    with simulated(**CARDS["T4"]):
        assert token_losses(model, data=TEXTS[1:2], device="cuda", dtype="bf16", out="results") == expected
    assert "too large for FP16" in caplog.text and "too large for FP16" in evalkit.load()[0].run.dropped[0]


def test_a_prompt_without_a_right_answer_also_goes_on_with_f32_kernels(caplog):
    from lm_eval.api.instance import Instance

    from evalkit.integrations.lm_eval import EvalkitLM

    folder, requests = save("model", too_large_for_fp16()), [Instance("", {}, (TEXTS[1], {"max_gen_toks": 2}), 0)]
    with simulated(**CARDS["T4"]):
        (reply,) = EvalkitLM(folder, device="cuda", dtype="bf16").generate_until(requests)
    assert reply and "too large for FP16" in caplog.text


PLANS = [
    ("mistral", "none", {"batch_tokens": 70}),
    ("gemma2", "self-extend", {"batch_tokens": 100, "replies": 1, "offloaded_caches": (0, 1)}),
    ("llama", "self-extend", {"streamed_layers": 2, "streamed_head": True, "prefetch_bytes": 2**17}),
]


def check_needles_against_the_cpu(gpu, model_type, extend, plan, tmp_path, monkeypatch):
    """`gpu` is a context in which there is one. A real GPU's tests call this too."""
    folder = save(tmp_path / "model", tiny_model(model_type))
    answers, losses = trials_of(evalkit.needle(folder, extend=extend, device="cpu", **GRID))
    planned(monkeypatch, **plan)
    monkeypatch.setattr(cache, "_PAGE_BYTES", 2**13)
    with gpu as entered:
        exact, mixed = (evalkit.needle(folder, extend=extend, dtype=dtype, **GRID) for dtype in ("f32", "bf16"))
    assert trials_of(exact)[0] == answers and trials_of(exact)[1] == pytest.approx(losses, abs=1e-3)
    assert trials_of(mixed)[1] == pytest.approx(losses, rel=0.01) and not exact.run.dropped + mixed.run.dropped
    return entered


@pytest.mark.parametrize(("model_type", "extend", "plan"), PLANS)
def test_needles_are_the_cpus_under_every_kind_of_plan(model_type, extend, plan, tmp_path, monkeypatch):
    gpu = check_needles_against_the_cpu(simulated(), model_type, extend, plan, tmp_path, monkeypatch)
    assert bool(gpu.counts["pinned upload bytes"]) == (model_type != "mistral") and not gpu.freed_early


def check_branches_against_the_cpu(gpu, tmp_path):
    folder = save(tmp_path / "model", tiny_model("gemma2"))

    def trials(**changes):
        options = {"task": "dense-keys", "ctx": 512, "samples": 4, "max_new_tokens": 3, "out": None}
        records = evalkit.tasks(folder, extend=["none", "self-extend"], **options | changes)
        assert not any(record.run.dropped for record in records)
        return [trial for record in records for trial in record.cells[0].haystacks[0].trials]

    expected = trials(device="cpu")
    with gpu:
        exact, mixed = trials(dtype="f32"), trials(dtype="bf16")
    assert [trial.answer for trial in exact] == [trial.answer for trial in expected]
    for got, tolerance in (exact, 1e-4), (mixed, 0.01):
        assert [t.answer_loss for t in got] == pytest.approx([t.answer_loss for t in expected], rel=tolerance)


@pytest.mark.slow
def test_questions_on_one_haystack_are_the_cpus(tmp_path):
    check_branches_against_the_cpu(simulated(), tmp_path)


TREATMENTS = [
    {"extend": ["streaming:window=20", "leaky-rerope", "dual-chunk:chunk=30,window=7"]},
    {"cache": ["q8_0", "kivi:bits=8"], "weights": "q4_0"},
    {"cache": ["snapkv:keep=0.9", "recent"], "extend": "string"},
]


def check_treatments_against_the_cpu(gpu, options, checkpoint):
    """In one pass, and through the cache. A value that lies between two steps may be rounded either way."""

    def losses(**changes):
        given = options | changes | {"out": None}
        curves = evalkit.curve(checkpoint, data=[" ".join(TEXTS)], ctx="40,200", spans=1, targets=30, **given)
        grids = evalkit.needle(checkpoint, **GRID | {"trials": 1} | given)
        assert not any(record.run.dropped for record in curves + grids)
        return [each.points[1].span_nats[0] for each in curves] + [trials_of(each)[1][0] for each in grids]

    expected = losses(device="cpu")
    with gpu:
        assert losses(dtype="f32") == pytest.approx(expected, rel=1e-3 if "weights" in options else 1e-5)
        assert losses(dtype="bf16") == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("options", TREATMENTS)
@pytest.mark.slow
def test_rules_caches_and_rounded_weights_are_the_cpus(options, checkpoint):
    check_treatments_against_the_cpu(simulated(), options, checkpoint)


@pytest.mark.slow
def test_curves_comparisons_and_whole_documents_are_the_cpus(checkpoint, monkeypatch):
    def measured():
        text = {"data": [" ".join(TEXTS)], "out": None}
        curve = evalkit.curve(checkpoint, ctx="16,128", spans=2, extend="self-extend", **text)
        apart = evalkit.compare(checkpoint, ctx=128, against="extend=self-extend", **text).divergence
        whole = evalkit.score(checkpoint, ctx="full", stride=100, **text)
        return [*(point.loss.value for point in curve.points), apart.kl.value, apart.top1_agreement, whole.metrics.loss]

    expected = measured()
    planned(monkeypatch, head_columns=100)  # So that the likeliest token is looked for over several tiles.
    with simulated() as gpu:
        assert measured() == pytest.approx(expected, abs=1e-4) and gpu.counts["launches"]


@pytest.mark.slow
def test_over_two_gpus_the_stream_crosses_once_each_way_and_each_has_its_own_cache(tmp_path):
    folder = save(tmp_path / "model", tiny_model(num_hidden_layers=6))
    expected, two = token_losses(folder), {"device": "cuda:0,cuda:1"}
    with simulated(cards=2):
        assert token_losses(folder, **two) == pytest.approx(expected, abs=1e-4)
    seen = observe("score", folder, {"cards": 2, "hollow": False}, data=token_ids(tmp_path, 64), **two)
    stream, rope = 4 * 63 * 128, 4 * 2 * 63 * 32
    assert 2 * stream <= seen.batches[0]["crossing bytes"] < 2.2 * stream + 3 * 1.1 * rope

    big, whole = hollow_model("llama-3.1-8b", tmp_path, num_hidden_layers=4), {"ctx": "full", "stride": "8k"}
    seen = observe("score", big, {"cards": 2}, dtype="bf16", data=token_ids(tmp_path, 2**17), **whole, **two)
    one = evalkit.plan(big, dtype="bf16", data=token_ids(tmp_path, 2**17), device="cuda", memory="24GiB", **whole)
    assert seen.peak <= seen.first_prediction < one.predicted_peak_bytes - 1.5 * GIB  # Half the cache is 1 GiB.


@pytest.mark.parametrize(
    ("operator", "dtype", "runs_on", "words"),
    [
        ("mm", "bf16", "Simulated GPU", "16-bit kernels: its output differs from the CPU's"),
        ("_flash_attention_forward", "bf16", "Simulated GPU", "FlashAttention: torch's kernel disagrees"),
        ("rsqrt", "bf16", "threads", "Simulated GPU: its output differs from the CPU's"),
        ("silu", "f32", "threads", "Simulated GPU: the model fails its checks there"),
    ],
)
def test_a_device_that_computes_wrongly_is_not_believed(operator, dtype, runs_on, words, checkpoint, caplog):
    faults = {
        "mm": lambda result, first, *_: result.roll(1, 0) if first.dtype == torch.bfloat16 else result,
        "_flash_attention_forward": lambda result, *_: (result[0].flip(2), *result[1:]),
        "rsqrt": lambda result, *_: result * 1.5,
        "silu": lambda result, *_: result * torch.nan,
    }
    expected = token_losses(checkpoint)
    with simulated() as gpu:
        gpu.faults[operator] = faults[operator]
        assert_close_in_bf16(token_losses(checkpoint, dtype=dtype, out="results"), expected)
    run = evalkit.load()[0].run
    assert runs_on in run.device and words in run.dropped[0] and words in caplog.text


def test_a_mac_gets_a_cap_a_fused_kernel_and_only_matrices(checkpoint):
    with simulated(kind="mps") as gpu:
        caps = []
        gpu.faults["exp2_"] = lambda result, *_: caps.append(gpu.fraction[0]) or result
        evalkit.score(checkpoint, data=TEXTS, memory="3GiB", out=None)
    assert caps[-1] == 3 / 24 and gpu.fraction[0] > 1 and gpu.counts["scaled_dot_product_attention"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return hollow_model("mistral-7b", tmp_path_factory.mktemp("hollow"))


@pytest.fixture(scope="module")
def narrow_mistral(tmp_path_factory):
    """With few layers, for counts that each layer adds to alike."""
    return hollow_model("mistral-7b", tmp_path_factory.mktemp("hollow"), num_hidden_layers=4)


@pytest.mark.parametrize(("verb", "memory"), [("score", "8GiB"), ("needle", "16GiB")])
@pytest.mark.slow
def test_mistral_7b_keeps_to_its_budget_at_32k(verb, memory, mistral, tmp_path):
    options = (
        {"data": token_ids(tmp_path, 32768)} if verb == "score" else {"depths": 100, "trials": 1, "max_new_tokens": 2}
    )
    seen = observe(verb, mistral, {"memory": CARD_24_GB}, ctx="32k", memory=memory, **options)
    assert seen.peak <= seen.first_prediction <= min(1.15 * seen.peak, parse_size(memory))
    assert max(batch["syncs"] for batch in seen.batches) <= 4 or verb == "needle"
    if verb == "score":  # The streamed weights are all pinned, and come on a stream of their own.
        assert seen.batches[0]["upload bytes ahead"] > 0.99 * seen.batches[0]["upload bytes"] > 8 * GIB
        assert seen.batches[0]["pinned upload bytes"] == seen.batches[0]["upload bytes ahead"]
    else:
        assert not seen.engine.plan.streamed_head and seen.total["upload bytes"] < 2 * 7.25e9
        assert traffic_ratio(seen) < 1.3 and not seen.batches[0]["_scaled_dot_product_efficient_attention"]


@pytest.mark.parametrize("extend", ["none", "self-extend"])
@pytest.mark.slow
def test_new_tokens_are_decoded_together_and_move_little_more_than_weights_and_cache(extend, narrow_mistral):
    grid = {"ctx": "16k", "depths": 100, "trials": 2, "max_new_tokens": 3, "dtype": "bf16", "extend": extend}
    seen = observe("needle", narrow_mistral, {}, **grid)
    rows, counts = seen.new_tokens[-1]
    assert rows > 1 and counts["syncs"] <= 2 and counts["upload bytes"] < MIB and traffic_ratio(seen) < 1.3
    cached = [(track.width, track.reach < 2**20 and track.reach) for track in seen.engine.footprint.shape.tracks[:3]]
    assert cached == ([(1024, 4096)] * 3 if extend == "none" else [(1024, 1024), (1024, False), (1024, False)])
    assert counts["_flash_attention_forward"] == rows * 4 * (1 + (extend != "none"))


@pytest.mark.slow
def test_a_cache_that_does_not_fit_moves_to_the_host_as_far_as_that_has_room(tmp_path):
    model = hollow_model("llama-3.1-8b", tmp_path, num_hidden_layers=4, num_key_value_heads=32)
    grid = {"ctx": "32k", "depths": 100, "trials": 1, "max_new_tokens": 2, "dtype": "bf16", "memory": "5.25GiB"}
    roomy, cramped = (observe("needle", model, {}, host_memory=room, **grid) for room in (64 * GIB, 0.75 * GIB))
    assert len(roomy.first_plan.offloaded_caches) > 1 and not roomy.first_plan.streamed_head
    assert len(cramped.first_plan.offloaded_caches) == 1 and cramped.first_plan.streamed_head
    assert "too little memory to pin" in cramped.engine.dropped[0] and roomy.peak < 5.25 * GIB


def test_a_comparison_costs_little_more_than_two_scorings(tmp_path):
    model = hollow_model("llama-3.2-1b", tmp_path, num_hidden_layers=2)
    options = {"data": token_ids(tmp_path, 8192), "dtype": "bf16"}
    (score,), (compare,) = (
        observe(verb, model, {}, **options, **more).batches
        for verb, more in (("score", {}), ("compare", {"against": "bos=no"}))
    )
    assert compare["launches"] < 1.5 * 2 * score["launches"] and compare["syncs"] <= 2 * score["syncs"] <= 8


def test_two_models_that_fit_together_are_both_kept_on_the_device(narrow_mistral, tmp_path):
    options = {"data": token_ids(tmp_path, 2048), "dtype": "bf16", "against": "bos=no", "memory": "8.5GiB"}
    assert observe("compare", narrow_mistral, {}, **options).batches[0]["upload bytes"] < 32 * MIB


@pytest.mark.slow
def test_an_estimate_that_is_too_high_is_corrected_by_the_first_batch(narrow_mistral, tmp_path, monkeypatch):
    live_working = estimate.Footprint.live_working
    monkeypatch.setattr(estimate.Footprint, "live_working", lambda *given: 4 * live_working(*given))
    seen = observe(
        "score", narrow_mistral, {}, data=token_ids(tmp_path, 40_000), ctx="16k", dtype="bf16", memory="11GiB"
    )
    assert seen.first_plan.streamed_layers and not seen.engine.plan.streamed_head
    assert seen.engine.footprint.learnt == pytest.approx(1 / 4, rel=0.15)


def test_a_step_down_uploads_no_layer_again(narrow_mistral, tmp_path, monkeypatch, caplog):
    live_working = estimate.Footprint.live_working
    monkeypatch.setattr(estimate.Footprint, "live_working", lambda *given: live_working(*given) * 7 // 10)
    seen = observe("score", narrow_mistral, {}, data=token_ids(tmp_path, 20_000), dtype="bf16", memory="6GiB")
    shape = seen.engine.footprint.shape
    assert "ran out of memory" in caplog.text and seen.engine.plan.batch_tokens < seen.first_plan.batch_tokens
    assert seen.total["upload bytes"] - seen.loading["upload bytes"] < 1.1 * 2 * shape.head < 2 * shape.layers[0]


def test_the_callers_cuda_settings_are_put_back(checkpoint):
    settings, during = torch.backends.cuda.matmul, []
    with simulated() as gpu:
        gpu.faults["exp2_"] = lambda result, *_: (
            during.append(settings.allow_bf16_reduced_precision_reduction) or result
        )
        evalkit.score(checkpoint, data=TEXTS, memory="2GiB", out=None)
    assert during and not any(during) and settings.allow_bf16_reduced_precision_reduction and gpu.fraction[0] == 1


def test_cublas_running_out_counts_as_running_out():
    assert devices.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"))


def test_a_full_device_does_not_make_a_kernel_fail_for_good():
    with simulated(memory=401 * MIB) as gpu:
        with pytest.raises(torch.OutOfMemoryError):
            attention.has_fused(torch.device("cuda", 0), torch.float32, 256)
        gpu.memory = GIB
        assert attention.has_fused(torch.device("cuda", 0), torch.float32, 256)


def test_a_quantised_model_is_not_spread_over_gpus():
    model = tiny_model()
    model.model.layers[1].register_parameter("codes", torch.nn.Parameter(torch.zeros(4, dtype=torch.uint8), False))
    with simulated(cards=2), pytest.raises(EvalkitError, match="quantised model's layers"):
        token_losses(model, device="cuda:0,cuda:1")
