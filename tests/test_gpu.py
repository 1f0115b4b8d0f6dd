"""CUDA against the CPU. They need no network."""

from contextlib import nullcontext

import pytest
import torch

import evalkit
from evalkit.kernels import attention, operators
from evalkit.kernels.attention import CausalWindow
from tests.test_kernels import dense_attention
from tests.test_simulated_gpu import (
    PLANS,
    TREATMENTS,
    check_branches_against_the_cpu,
    check_needles_against_the_cpu,
    check_treatments_against_the_cpu,
)
from tests.tiny import ARCHITECTURES, TEXTS, assert_close_in_bf16, tiny_model, token_losses

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sight", [CausalWindow(), CausalWindow(77), CausalWindow(0, 300), CausalWindow(77, 300)])
def test_attention_equals_the_dense_form(dtype, sight):
    device = torch.device("cuda", 0)
    if dtype == torch.bfloat16 and not operators.has_bf16_products(device):
        pytest.skip("this card has no BF16")
    assert attention.has_fused(device, dtype, 64)
    assert attention.has_flash(device, dtype, 64) == (dtype != torch.float32 and operators.has_bf16_products(device))
    query, (key, value) = (
        torch.randn(2, 4, 1500, 64).to(dtype),
        torch.randn(2, 2, 2, 1500 + sight.offset, 64).to(dtype),
    )
    got = attention.attend(query.cuda(), key.cuda(), value.cuda(), 0.125, sight)
    for part, expected in zip(got, dense_attention(query, key, value, 0.125, sight, None), strict=True):
        torch.testing.assert_close(part.cpu().double(), expected, atol=1e-4 if dtype == torch.float32 else 3e-2, rtol=0)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_losses_equal_the_cpus(model_type):
    expected = token_losses(model := tiny_model(model_type), device="cpu")
    assert token_losses(model, device="cuda", out="results") == pytest.approx(expected, abs=1e-4)
    assert_close_in_bf16(token_losses(model, device="cuda", dtype="bf16", out="results"), expected)
    for record in evalkit.load():  # Falling back would give the right numbers too.
        assert record.run.device == torch.cuda.get_device_name() and "16-bit kernels" not in str(record.run.dropped)


@pytest.mark.parametrize(("model_type", "extend", "plan"), PLANS)
def test_needles_equal_the_cpus(model_type, extend, plan, tmp_path, monkeypatch):
    check_needles_against_the_cpu(nullcontext(), model_type, extend, plan, tmp_path, monkeypatch)


def test_questions_on_one_haystack_equal_the_cpus(tmp_path):
    check_branches_against_the_cpu(nullcontext(), tmp_path)


@pytest.mark.parametrize("options", TREATMENTS)
def test_rules_caches_and_rounded_weights_equal_the_cpus(options, checkpoint):
    check_treatments_against_the_cpu(nullcontext(), options, checkpoint)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_model_over_two_gpus(checkpoint):
    one, two = (evalkit.score(checkpoint, data=TEXTS, device=device, out=None) for device in ("cpu", "cuda:0,cuda:1"))
    assert two.metrics.loss == pytest.approx(one.metrics.loss, abs=1e-4)
