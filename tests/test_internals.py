"""The private attributes that evalkit reads are still there. Most are read with a default, which hides a change."""

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState

from evalkit.models import internals
from tests.tiny import tiny_model


def test_the_attention_of_a_model_can_be_read_and_set():
    model = tiny_model()
    assert internals.takes_custom_attention(model) and not internals.takes_custom_attention(tiny_model("bloom"))
    (config,) = internals.configs_of(model)
    model.set_attn_implementation("sdpa")
    assert internals.attention_name(config) == "sdpa"
    internals.set_attention_name(config, "no such attention")
    with pytest.raises(KeyError, match="no such attention"):
        model(torch.ones(1, 2, dtype=torch.long))


def test_experts_can_be_grouped_or_not():
    config = tiny_model("mixtral").config
    for grouped, name in ((True, "grouped_mm"), (False, "eager")):
        internals.choose_experts(config, grouped)
        assert config._experts_implementation == name


@pytest.mark.parametrize("wrapper", ["offload", "mixed precision", "compile"])
def test_wrappers_are_not_taken_for_a_users_forward(wrapper):
    model = tiny_model()
    layer = model.lm_head if wrapper == "offload" else model
    before = set(vars(layer))
    if wrapper == "offload":
        weight = layer.weight.clone()
        cpu_offload(model, torch.device("cpu"))
        assert torch.equal(internals.offloaded_weights(layer)["weight"], weight)
    elif wrapper == "compile":
        layer.forward = torch.compile(layer.forward)
        assert internals.without_compile(torch.compile(layer)) is layer
    else:
        AcceleratorState._reset_state(reset_partial_state=True)
        Accelerator(mixed_precision="bf16", cpu=True).prepare_model(layer)
        AcceleratorState._reset_state(reset_partial_state=True)
    added = {name for name in set(vars(layer)) - before if callable(vars(layer)[name]) and "forward" in name}
    assert added and added <= set(internals.FORWARD_WRAPPERS) and internals.users_forward(layer) is None


def test_hooks_are_found():
    layer = torch.nn.Linear(2, 2)
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    with torch.nn.modules.module.register_module_forward_hook(len):
        assert internals.forward_hooks(layer) == [print, repr] and internals.global_forward_hooks() == [len]
