"""A budget changes the plan, and never the number."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig

import evalkit
from benchmarks.shapes import SHAPES
from evalkit import EvalkitError, host
from evalkit.backends.local import engine
from evalkit.backends.local.devices import CUDA_OVERHEAD
from evalkit.backends.local.linear import Keep, Linear, Weight
from evalkit.backends.local.memory.estimate import Footprint
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.planner import fitting_plans
from evalkit.backends.local.scorer import Scorer
from evalkit.models.tokens import Tokenizer
from evalkit.records.store import Store
from evalkit.units import GIB, MIB, parse_size
from tests.tensor_meter import TensorMeter
from tests.tiny import TEXTS, assert_close_in_bf16, save, tiny_model, tiny_tokenizer, token_losses

STEPS = {
    "small batches": {"batch_tokens": 1},
    "small tiles": {"head_rows": 7, "head_columns": 100},
    "slices": {"slice_tokens": 5},
    "widened": {"widen_on_use": True, "slice_tokens": 5},
    "partly streamed": {"widen_on_use": True, "streamed_head": True, "streamed_layers": 1},
    "streamed": {"streamed_head": True, "streamed_layers": 2, "slice_tokens": 5},
    "placed by layer": {"layer_devices": (torch.device("cpu"), torch.device("cpu", 0))},
}


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "mixtral", "mamba"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_every_step_gives_the_same_loss(model_type, dtype, tmp_path, monkeypatch):
    folder = save(tmp_path / "model", tiny_model(model_type).half())
    options = {"data": TEXTS[1:], "dtype": dtype, "out": None, "tokenizer": save(tmp_path / "tokenizer")}
    expected = token_losses(folder, **options)
    for name, step in STEPS.items():
        plan = replace(Plan(dtype), step=name, **step)
        monkeypatch.setattr(engine, "fitting_plans", lambda *_, plan=plan: [plan])
        losses = token_losses(folder, **options | {"out": name})
        assert_close_in_bf16(losses, expected)
        assert dtype == "bf16" or losses == pytest.approx(expected, abs=1e-4)
        assert [record.run.plan for record in evalkit.load(name)] == [name]


def test_running_out_of_memory_steps_down_and_goes_on(checkpoint, monkeypatch):
    text = [" ".join(TEXTS) * 6]
    expected, run = token_losses(checkpoint, data=text, ctx=64), Scorer.run

    def cramped(self, jobs):
        if sum(len(job.tokens) for job in jobs) > 600:
            raise torch.OutOfMemoryError
        return run(self, jobs)

    monkeypatch.setattr(Scorer, "run", cramped)
    assert token_losses(checkpoint, data=text, ctx=64, out="results") == pytest.approx(expected, abs=1e-4)
    assert evalkit.load()[0].run.plan != "full speed"
    monkeypatch.setattr(Scorer, "run", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
    with pytest.raises(EvalkitError, match="smallest plan"):
        evalkit.score(checkpoint, data=text, out=None)


@pytest.mark.parametrize(
    ("model_type", "extend"),
    [("mistral", "none"), ("gemma2", "none"), ("llama4_text", "none"), ("gemma2", "self-extend")],
)
def test_nothing_is_length_by_length(model_type, extend):
    with TensorMeter() as meter:
        text = [" ".join(TEXTS) * 12]
        record = evalkit.score(tiny_model(model_type), tiny_tokenizer(), data=text, ctx=4096, extend=extend, out=None)
    assert record.metrics.tokens_in_full_windows and meter.largest_elements < 0.6 * 4096**2


@pytest.fixture
def config_only(tmp_path):
    def make(shape):
        AutoConfig.for_model(**SHAPES[shape]).save_pretrained(tmp_path / shape)
        return tmp_path / shape

    return make


@pytest.mark.parametrize(("ctx", "memory"), [("32k", "16GiB"), ("8k", "8GiB"), ("2k", "3GiB")])
def test_mistral_7b_is_planned_for_a_gpu_that_is_not_here(config_only, ctx, memory):
    """The planner only ever picks a prediction that fits, so this counts the bytes again from the model's shape."""
    report = evalkit.plan(config_only("mistral-7b"), ctx=ctx, memory=memory, device="cuda")
    layer = 2 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    # The stream before and after a layer, and its queries, keys and values, all in F32.
    activations = 4 * report.batch_tokens * (3 * 4096 + 2 * 1024)
    least = CUDA_OVERHEAD + (32 - report.streamed_layers + 1) * layer + activations
    assert report.dtype == "bf16" and report.streamed_layers
    assert least < report.predicted_peak_bytes < 6 * least


def test_smaller_budgets_give_up_speed_in_order(config_only):
    folder = config_only("llama-3.2-1b")
    reports = [evalkit.plan(folder, memory=f"{size}GiB", device="cuda", dtype="f32") for size in (40, 7, 4.5, 2)]
    assert [report.step for report in reports[:2]] == ["full speed", "smaller batches"]
    assert [(one.widen_on_use, one.streamed_layers > 0) for one in reports[2:]] == [
        (True, False),
        (True, True),
    ]
    assert all(more.predicted_peak_bytes > less.predicted_peak_bytes for more, less in pairwise(reports))


def test_two_gpus_hold_what_one_cannot(config_only):
    one, two = (evalkit.plan(config_only("mistral-7b"), memory="12GiB", device=d) for d in ("cuda", "cuda:0,cuda:1"))
    assert one.streamed_layers and not two.streamed_layers


@pytest.mark.slow
def test_an_impossible_budget_is_refused_before_the_weights_with_one_that_works(config_only):
    folder = config_only("mistral-7b")
    tiny_tokenizer().save_pretrained(folder)
    with pytest.raises(EvalkitError, match="smallest budget"):
        evalkit.score(folder, data=TEXTS, memory="300MiB")
    with pytest.raises(EvalkitError) as refusal:
        evalkit.plan(folder, ctx="8k", memory="1GiB", device="cuda")
    enough = re.search(r"--memory (\w+)", str(refusal.value))[1]
    assert evalkit.plan(folder, ctx="8k", memory=enough, device="cuda").predicted_peak_bytes > 0.85 * parse_size(enough)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from Linux")
@pytest.mark.slow
def test_pythia_160m_keeps_to_1_gib_in_f32(from_hub, tmp_path):
    from benchmarks.processes import for_this_torch, run_measured

    (tmp_path / "text.txt").write_text(" ".join(TEXTS) * 12)
    command = [
        sys.executable,
        "-m",
        "evalkit",
        "score",
        "--model",
        from_hub("pythia-160m"),
        "--data",
        "text.txt",
    ]
    budget = parse_size(for_this_torch("1GiB"))
    measured = run_measured([*command, "--memory", f"{budget // MIB}MiB", "--device", "cpu", "--json"])
    record = json.loads(measured.stdout)
    assert record["metrics"]["tokens_in_full_windows"] and measured.peak_bytes < budget
    assert record["run"]["predicted_peak_bytes"] == pytest.approx(measured.peak_bytes, rel=0.15)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from Linux")
@pytest.mark.slow
def test_the_exit_adds_nothing_to_a_commands_peak(from_hub, tmp_path):
    from benchmarks.processes import run_evalkit

    (text := tmp_path / "text.txt").write_text(" ".join(TEXTS) * 12)
    measured = run_evalkit("score", tmp_path, model=from_hub("pythia-14m"), data=text, device="cpu")
    assert measured.peak_bytes < measured.records[0]["run"]["peak_memory_bytes"] + 48 * MIB


def test_the_budget_that_is_named_holds_every_run_of_the_command(checkpoint, tmp_path, monkeypatch):
    """The process's size is held still, because this one has run other tests."""
    monkeypatch.setattr(host, "resident_bytes", lambda: GIB // 4)
    monkeypatch.setattr("evalkit.backends.local.memory.meter._high_water_mark", lambda: 0)
    wide = save(tmp_path / "wide", tiny_model(intermediate_size=2**14))
    grid = {"ctx": "150,9k", "depths": 100, "trials": 1, "max_new_tokens": 1, "extend": "self-extend"}
    for run in (partial(evalkit.needle, checkpoint, **grid), partial(evalkit.score, [checkpoint, wide], data=TEXTS)):
        with pytest.raises(EvalkitError) as refusal:
            run(memory="256MiB")
        assert run(memory=re.search(r"--memory (\w+)", str(refusal.value))[1], out=None)
    assert not Store(Path("results")).records()


@pytest.mark.parametrize("verb", ["score", "curve", "needle", "compare"])
def test_a_text_that_does_not_fit_is_refused_before_it_is_tokenised(verb, checkpoint, monkeypatch):
    tokenised, tokenise = [], Tokenizer._tokenise

    def counting(self, texts, **more):
        return tokenise(self, (tokenised.append(len(text)) or text for text in texts), **more)

    monkeypatch.setattr(Tokenizer, "_tokenise", counting)
    more = {"needle": {"ctx": "64k"}, "compare": {"against": "dtype=bf16"}, "curve": {"ctx": "16,32"}}.get(verb, {})
    with pytest.raises(EvalkitError, match="smallest budget"):
        getattr(evalkit, verb)(checkpoint, data=[TEXTS[0] * 9000], memory="400MiB", **more)
    assert sum(tokenised) < 10**5


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "900", "slurm/job/memory.stat": "anon 300"},
        ),
        ("0::/", {"memory.high": "700"}),
        (
            "5:cpu:/\n4:memory:/job/step\n0::/",
            {"memory/job/memory.limit_in_bytes": "700", "memory/memory.limit_in_bytes": "9" * 18},
        ),
    ],
    ids=["nested", "a container's", "version 1"],
)
def test_the_limits_of_control_groups_are_read(membership, files, tmp_path):
    for name, content in {"../../../proc/self/cgroup": membership, **files}.items():
        path = Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert min(host.cgroup_limits(held=100, root=tmp_path)).bytes == 700


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_ulimit_bounds_the_default_budget(config_only, monkeypatch):
    folder, process = config_only("llama-3.2-1b"), psutil.Process()
    tiny_tokenizer().save_pretrained(folder)
    limits = {psutil.RLIMIT_DATA: (process.memory_info().data + GIB // 8,) * 2}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: limits.get(kind, (psutil.RLIM_INFINITY,) * 2))
    with pytest.raises(EvalkitError, match=r"all that ulimit -d leaves.*--memory"):
        evalkit.score(folder, data=TEXTS)


def test_weights_that_stay_in_memory_are_not_views_of_their_file(tmp_path, monkeypatch):
    """Each view maps megabytes round its tensor, which took pythia-160m 200 MiB past its plan."""
    folder, mappings, run = save(tmp_path / "model", tiny_model().half()), [], Scorer.run

    def counting(*given):
        mappings.extend(one for one in psutil.Process().memory_maps() if one.path.startswith(folder))
        return run(*given)

    monkeypatch.setattr(Scorer, "run", counting)
    monkeypatch.setattr(engine, "fitting_plans", lambda *given: [p for p in fitting_plans(*given) if p.widen_on_use])
    assert "widened" in evalkit.score(folder, data=TEXTS).run.plan and not mappings


@pytest.mark.slow
def test_importing_evalkit_changes_no_global_state():
    code = """
import os, pkgutil, importlib, logging, torch, transformers, transformers.modeling_utils, accelerate, matplotlib.figure
def state():
    return dict(os.environ), torch.get_num_threads(), torch.is_grad_enabled(), logging.root.handlers[:], \
        list(transformers.AttentionInterface()), transformers.logging.get_verbosity(), dict(matplotlib.rcParams)
before = state()
import evalkit
for module in pkgutil.walk_packages(evalkit.__path__, "evalkit."):
    if module.name != "evalkit.__main__":
        importlib.import_module(module.name)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)


def test_each_part_of_a_batch_is_cut_again_after_a_further_step_down(checkpoint, monkeypatch):
    plans, run = [Plan(batch_tokens=size, step=str(size)) for size in (2048, 1024, 512)], Scorer.run

    def cramped(self, requests):
        if sum(len(request.tokens) for request in requests) > 512:
            raise torch.OutOfMemoryError
        return run(self, requests)

    monkeypatch.setattr(Scorer, "run", cramped)
    monkeypatch.setattr(engine, "fitting_plans", lambda *_: plans)
    monkeypatch.setattr(Footprint, "peak", lambda self, plan: plan.batch_tokens * 1000)
    assert evalkit.score(checkpoint, data=[TEXTS[0] * 12], ctx=64, stride=16, out=None).run.plan == "512"


def test_a_scored_model_is_not_kept_alive():
    alive = weakref.ref(model := tiny_model())
    gc.disable()
    try:
        evalkit.score(model, tiny_tokenizer(), data=TEXTS, out=None)
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.fixture
def bf16_products(monkeypatch):
    """Says whether the processor has instructions for them, whatever this one has."""
    return lambda has: monkeypatch.setattr("evalkit.backends.local.memory.plan.has_bf16_products", lambda _: has)


@pytest.mark.parametrize("keep", Keep)
def test_without_bf16_instructions_f32_kernels_give_the_bf16_product(keep, bf16_products):
    bf16_products(False)
    x, weight, bias = torch.randn(3, 50, 64), torch.randn(80, 64), 100 * torch.randn(80)
    matrix = Weight(weight.detach, Plan("bf16"), torch.device("cpu"), keep, pack=True)
    expected = (x.bfloat16().double() @ weight.bfloat16().double().T).bfloat16().float() + bias
    # A sum that falls just between two BF16 values may be rounded either way.
    assert (Linear(matrix, (80, 64), bias, torch.float32)(x) == expected).float().mean() > 0.995
    assert matrix.get().dtype == torch.float32


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gpt_oss"])
def test_without_bf16_instructions_both_kinds_of_bf16_keep_their_losses(model_type, bf16_products):
    model = tiny_model(model_type)
    for dtype in ("bf16", "bf16-native"):
        bf16_products(True)
        expected = token_losses(model, dtype=dtype)
        bf16_products(False)
        assert_close_in_bf16(got := token_losses(model, dtype=dtype), expected)
        assert np.abs(got - token_losses(model)).mean() > 1e-3


def test_without_bf16_instructions_the_plain_cast_still_rounds_its_logits(bf16_products):
    """A large bias that all logits share changes nothing in F32, and takes their digits in BF16."""
    model = tiny_model("phi")
    model.lm_head.bias.data.fill_(512)
    bf16_products(False)
    assert np.abs(token_losses(model, dtype="bf16-native") - token_losses(model)).mean() > 0.3


def test_without_bf16_instructions_a_budget_still_keeps_weights_in_16_bits(config_only, bf16_products):
    bf16_products(False)
    folder, options = config_only("mistral-7b"), {"device": "cpu", "ctx": 512}
    roomy, tight = (evalkit.plan(folder, memory=size, **options) for size in ("64GiB", "24GiB"))
    assert (roomy.step, tight.widen_on_use, tight.streamed_layers) == ("full speed", True, 0)
    assert roomy.predicted_peak_bytes > 4 * roomy.parameters * 0.95 > 1.5 * tight.predicted_peak_bytes


def test_in_f32_the_checks_and_the_run_read_each_layers_weights_once(checkpoint, monkeypatch):
    shapes, converted = [], Weight._converted
    monkeypatch.setattr(
        Weight, "_converted", lambda *given, **how: shapes.append((found := converted(*given, **how)).shape) or found
    )
    evalkit.needle(checkpoint, ctx=150, depths=50, trials=1, out=None)
    assert shapes.count((128, 256)) == 2  # Each layer's last matrix.
