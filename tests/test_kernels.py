"""Each fast kernel against a plain form."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from evalkit.backends.local.head import LogitTransform, TiledHead
from evalkit.backends.local.memory.plan import Plan
from evalkit.kernels import attention, operators
from evalkit.kernels.attention import CausalWindow
from evalkit.kernels.banded import attend_in_bands
from evalkit.kernels.bands import AttentionCall, Band
from evalkit.kernels.cache import KeyValueCache
from evalkit.kernels.masks import Mask


def dense_attention(query, key, value, scale, visible, cap):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query.double() @ key.double().mT * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    distance = torch.arange(query.shape[2])[:, None] + visible.offset - torch.arange(key.shape[2])
    scores = scores.masked_fill((distance < 0) | (distance >= (visible.window or 10**9)), -torch.inf)
    return scores.softmax(-1) @ value.double(), scores.logsumexp(-1)


ROUTES = {
    "chosen": attention.attend,
    "fused": lambda query, key, value, scale, visible, cap: attention._attend_fused(query, key, value, scale, visible),
    "by head": lambda *arguments: attention._attend_explicitly(*arguments, by_head=True),
    "portable": lambda *arguments: attention._attend_explicitly(*arguments, by_head=False),
}


@pytest.mark.parametrize("route", ROUTES)
@given(
    queries=st.sampled_from([1, 2, 37, 130, 600]),
    offset=st.sampled_from([0, 1, 50, 300, 1900, 4096]),
    window=st.sampled_from([None, 1, 2, 40, 128, 300, 5000]),
    key_heads=st.sampled_from([1, 2]),
    cap=st.sampled_from([None, 4.0]),
    unused_keys=st.sampled_from([0, 3]),
)
def test_attention_equals_the_dense_form(route, queries, offset, window, key_heads, cap, unused_keys):
    torch.manual_seed(0)
    cap = None if route == "fused" else cap
    query = 3 * torch.randn(2, 2, queries, 16)
    key, value = torch.randn(2, 2, key_heads, offset + queries + unused_keys, 16)
    arguments = query, key, value, 0.25, CausalWindow(offset, window), cap
    for got, expected in zip(ROUTES[route](*arguments), dense_attention(*arguments), strict=True):
        torch.testing.assert_close(got.double(), expected, atol=2e-5, rtol=1e-5)


def test_the_private_attention_operator_works_here():
    assert attention.has_fused(torch.device("cpu"), torch.float32, 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, *operators.ACTIVATIONS])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512"])
def test_the_fused_linear_equals_the_portable_one(dtype, activation, gated, instructions, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 37, 48).to(dtype), (torch.randn(80, 48) / 7).to(dtype), torch.randn(80)
    times = torch.randn(2, 37, 80).to(dtype) if gated else None
    expected = operators.portable_linear(x, weight, bias, activation, times)
    tolerance = 1e-5 if dtype == torch.float32 else 0.04
    for form in [weight, *([operators.pack(weight)] if operators.has_onednn(x.device, dtype) else [])]:
        got = operators.linear(x, form, bias, activation, times)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@given(
    rows=st.integers(1, 40),
    tile=st.tuples(st.integers(1, 50), st.integers(7, 120)),
    finish=st.sampled_from([LogitTransform(), LogitTransform(0.3), LogitTransform(2.0, 5.0)]),
    offset=st.sampled_from([0.0, 900.0]),
)
def test_the_tiled_head_equals_cross_entropy(rows, tile, finish, offset):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(rows, 16), 2 * torch.randn(101, 16), torch.randint(101, (rows,))
    bias = torch.randn(101) + offset
    head = TiledHead(weight.detach, bias, finish, Plan(head_rows=tile[0], head_columns=tile[1]))
    expected = F.cross_entropy(finish.apply_(F.linear(hidden, weight, bias).double()), targets, reduction="none")
    np.testing.assert_allclose(head.losses(hidden, targets), expected, atol=2e-4 if offset else 2e-5)


@pytest.mark.parametrize(("queries", "keys", "cap"), [(1, 1, None), (3, 50, 4.0), (600, 2048, 4.0), (130, 4500, None)])
@pytest.mark.parametrize("by_head", [False, True])
def test_attention_to_all_keys_equals_the_dense_form(queries, keys, cap, by_head, monkeypatch):
    monkeypatch.setattr(attention, "_by_head_is_faster", lambda *_: by_head)
    torch.manual_seed(0)
    query, (key, value) = 3 * torch.randn(1, 4, queries, 16), torch.randn(2, 1, 2, keys, 16)
    expected = dense_attention(query, key, value, 0.25, CausalWindow(keys), cap)
    for got, wanted in zip(attention.attend_to_all(query, key, value, 0.25, cap), expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cached", [False, True])
def test_bands_whose_keys_have_different_centres_merge_as_under_one_softmax(cached):
    """The far band's keys are all moved by one vector, which changes its share of the softmax and nothing within it."""
    torch.manual_seed(0)
    query, (key, value), moved = torch.randn(1, 4, 40, 16), torch.randn(2, 1, 2, 40, 16), torch.randn(16)
    key += 20 * torch.randn(16)  # Rounded as they are, such keys would lose their digits.
    bands = [Band(0, 8), Band(8, move_keys=lambda keys, positions: keys + moved)]
    call = AttentionCall(query, key, value, 0.25, Mask(CausalWindow()), None)
    cache = KeyValueCache(40, 40).next_layer(0) if cached else None
    output, log_sum = attend_in_bands(call, lambda *_: bands, torch.bfloat16, cache, wants_log_sum=True)

    distance = torch.arange(40)[:, None] - torch.arange(40)
    scores = 0.25 * (query @ key.repeat_interleave(2, 1).mT + (query @ moved)[..., None] * (distance >= 8))
    scores = scores.masked_fill(distance < 0, -torch.inf)
    torch.testing.assert_close(output, scores.softmax(-1) @ value.repeat_interleave(2, 1), atol=0.03, rtol=0)
    torch.testing.assert_close(log_sum, scores.logsumexp(-1), atol=0.03, rtol=0)
