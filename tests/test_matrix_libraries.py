"""On the CPU, large products go to MKL or to oneDNN, whichever wins a trial. The losses are the same."""

from unittest.mock import Mock

import pytest
import torch

import evalkit
from evalkit.kernels import operators
from tests.tiny import each_token_of, tiny_model, tiny_tokenizer, token_losses

pytestmark = pytest.mark.skipif(not operators.has_onednn(torch.device("cpu"), torch.float32), reason="needs oneDNN")


def decide_trial(monkeypatch, mkl_wins):
    """Also for a tiny model. Calls are noted: `portable_linear` is MKL's product, and `pack` is for oneDNN's."""
    monkeypatch.setattr(operators, "_mkl_wins_trial", lambda: mkl_wins)
    monkeypatch.setattr(operators, "_MKL_FROM_WIDTH", 1)
    monkeypatch.setattr(operators, "_MKL_FROM_ROWS", 40)
    for name in ("pack", "portable_linear"):
        monkeypatch.setattr(operators, name, Mock(wraps=getattr(operators, name)))


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("mkl_wins", [False, True])
def test_scoring_multiplies_with_the_faster_library_and_keeps_its_losses(model_type, mkl_wins, monkeypatch):
    decide_trial(monkeypatch, mkl_wins)
    model = tiny_model(model_type)
    assert token_losses(model) == each_token_of(model)
    assert (operators.portable_linear.called, operators.pack.called) == (mkl_wins, not mkl_wins)


@pytest.mark.parametrize("mkl_wins", [False, True])
def test_replies_are_written_with_packed_weights_whichever_wins(mkl_wins, monkeypatch):
    decide_trial(monkeypatch, mkl_wins)
    evalkit.needle(tiny_model(), tiny_tokenizer(), ctx=200, depths=50, trials=1, max_new_tokens=2, out=None)
    assert operators.pack.called


@pytest.mark.parametrize("slow", ["portable_linear", "linear"])
def test_the_trial_finds_the_faster_library(slow, monkeypatch):
    monkeypatch.setattr(operators, "pack", torch.clone)
    monkeypatch.setattr(operators, "timeit", lambda route, number: 1 + (route.func is getattr(operators, slow)))
    assert operators._mkl_wins_trial.__wrapped__() == (slow == "linear")
