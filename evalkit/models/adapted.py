"""Saved models that transformers or PEFT must build whole in memory: adapters, quantised checkpoints, GGUF."""

import warnings
from importlib.util import find_spec
from typing import Any

from torch import nn

from evalkit.errors import EvalkitError
from evalkit.models.location import Location


def require_package(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise EvalkitError(f"{purpose} needs {package}. In evalkit's folder, run: pip install '.[{extra}]'")


def with_adapter(base: nn.Module, adapter: Location) -> nn.Module:
    require_package("peft", "adapters", "An adapter")
    from peft import PeftModel

    with warnings.catch_warnings(record=True, action="always") as raised:
        model = PeftModel.from_pretrained(base, adapter.path, revision=adapter.commit)
    # PEFT only warns, and goes on with fresh weights.
    if missing := [str(warning.message) for warning in raised if "missing adapter keys" in str(warning.message)]:
        raise EvalkitError(f"{adapter.public_name} is incomplete. {missing[0][:300]}")
    return unwrap(model)


def unwrap(model: Any) -> nn.Module:
    """The model inside torch.compile, a data-parallel wrapper or PEFT, with its adapter's layers in place."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if not hasattr(model, "active_peft_config"):
        return model
    settings = model.active_peft_config
    if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
        raise EvalkitError("This adapter works through the prompt, which would shift every window. Give one like LoRA.")
    return model.get_base_model()
