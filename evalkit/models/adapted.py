"""PEFT adapters, and the wrappers that stand round a live model."""

import json
import re
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
lazy from peft import PeftModel, set_peft_model_state_dict
lazy from transformers.modeling_utils import load_state_dict

from evalkit.errors import EvalkitError
from evalkit.models.internals import without_compile
from evalkit.models.location import Location
from evalkit.models.saved import ADAPTER_CONFIG

_WRAPPERS_OF_A_TABLE = "", ".base_layer", ".token_adapter.base_layer"  # As PEFT's saved names have them.


def require_package(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise EvalkitError(f"{purpose} needs {package}. In evalkit's folder, run: pip install '.[{extra}]'")


def adapter_weights(adapter: Location) -> dict[str, Tensor]:
    file = adapter.file("adapter_model.safetensors") or adapter.file("adapter_model.bin")
    if file is None:
        raise EvalkitError(f"{adapter.public_name} is missing weights: it needs adapter_model.safetensors.")
    return load_state_dict(str(file), map_location="cpu", weights_only=True)


def needs_f32_base(adapter: Location) -> bool:
    """Whether it may be made from the base model's weights at loading, as PiSSA is. In 16 bits that would round."""
    file = adapter.file(ADAPTER_CONFIG)
    settings = json.loads(file.read_bytes()) if file else {}
    if (kind := settings.get("peft_type")) == "LORA":
        return settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal")
    return not re.search("IA3|ADALORA|LOHA|LOKR|VERA|(PROMPT|PREFIX|P|LN)_TUNING|TOKENS", str(kind))


def with_adapter(base: Any, adapter: Location, tokens: int) -> nn.Module:
    """`tokens` is the size of the adapter's own tokenizer, which may have added some; 0 if it has none."""
    require_package("peft", "adapters", "An adapter")
    saved = adapter_weights(adapter)
    embeddings = base.get_input_embeddings(), base.get_output_embeddings()
    ends = [name for name, module in base.named_modules() if module in embeddings]
    endings = tuple(f".{name}{wrapper}.weight" for name in ends for wrapper in _WRAPPERS_OF_A_TABLE)
    tables = [tensor for key, tensor in saved.items() if key.endswith(endings)]
    rows = base.get_input_embeddings().num_embeddings
    # A table may have been padded past the tokenizer's size, so the one that was saved decides.
    if (wanted := len(tables[0]) if tables else max(tokens, rows)) != rows:
        base.resize_token_embeddings(wanted, mean_resizing=not tables)
    frozen = {id(weight) for weight in base.parameters()}
    if tables:
        frozen -= {id(base.get_submodule(name).weight) for name in ends}
    with warnings.catch_warnings(record=True, action="always") as raised:
        model = PeftModel.from_pretrained(base, adapter.load_path, revision=adapter.commit)
    # PEFT only warns, and goes on with fresh weights.
    if missing := [str(warning.message) for warning in raised if "missing adapter keys" in str(warning.message)]:
        raise EvalkitError(f"{adapter.public_name} is incomplete. {missing[0][:300]}")
    # PEFT rounds some of what it loads to the base model's 16 bits, so those weights are widened and loaded again.
    for weight in model.parameters():
        if id(weight) not in frozen and weight.is_floating_point():
            weight.data = weight.data.float()
    left_over = set_peft_model_state_dict(model, saved).unexpected_keys
    # PEFT loads a prompt by other means, and saves a whole module under two names.
    if unused := [key for key in left_over if not re.search(r"^prompt_|\.(modules_to_save|original_module)\.", key)]:
        raise EvalkitError(
            f"{adapter.public_name} would be scored without the tensor {unused[0]}. "
            "Give it the base model and the adapter_config.json that it was trained with."
        )
    return unwrap(model.eval())


class WholePeftModel(nn.Module):
    """For an adapter that acts in PEFT's own forward: one that adds a prompt, or that is switched on by the input."""

    def __init__(self, peft_model: Any) -> None:
        super().__init__()
        self.peft_model, self.config = peft_model, peft_model.get_base_model().config

    def get_output_embeddings(self) -> nn.Module:
        return self.peft_model.get_base_model().get_output_embeddings()

    def forward(self, ids: Tensor) -> Tensor:
        """Without the logits of any virtual tokens, which come first."""
        mask = torch.ones_like(ids)
        return self.peft_model(input_ids=ids, attention_mask=mask, use_cache=False, logits_to_keep=ids.shape[1]).logits


def unwrap(model: Any) -> nn.Module:
    """The model inside torch.compile, a data-parallel wrapper or PEFT, with its adapter's layers in place."""
    model = without_compile(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if not hasattr(model, "active_peft_config"):
        return model
    settings = model.active_peft_config
    if settings.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING"):
        raise EvalkitError("This adapter needs a task's number with each input. Give a factory that supplies one.")
    in_forward = settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None)
    return WholePeftModel(model) if in_forward or settings.peft_type == "XLORA" else model.get_base_model()
