"""A model that the caller has already built."""

from typing import Any

import torch
import xxhash
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from evalkit.errors import EvalkitError
from evalkit.models.adapted import unwrap
from evalkit.models.weights import Loaded, Storage, from_module

# Settings that say how a model was saved or loaded, and not what it computes.
_NOT_HASHED = ("_name_or_path", "transformers_version", "use_cache", "architectures", "dtype")


class LiveModel:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise EvalkitError(f"A {type(model).__name__} is no model. Give a name, a folder or an nn.Module.")
        self.structure = unwrap(model)
        self._weights = from_module(self.structure)

    def storage(self, fetch: bool) -> Storage:
        largest = max(self.structure.parameters(), key=torch.numel, default=torch.empty(0))
        return Storage(largest.dtype, on_disk=largest.is_meta, loaded_on=largest.device)

    def load(self, native: bool, device: torch.device) -> Loaded:
        return Loaded(self.structure, self._weights, is_users=True)

    def new_model(self, config: Any, dtype: torch.dtype) -> Any:
        """With fresh weights."""
        return AutoModelForCausalLM.from_config(config, dtype=dtype)

    def fingerprint(self) -> str:
        """Tells one live model's record from another's. It is no cache key: code can differ too."""
        config = getattr(self.structure, "config", None)
        settings = config.to_dict() if isinstance(config, PreTrainedConfig) else {}
        described = {name: value for name, value in settings.items() if name not in _NOT_HASHED}
        hasher = xxhash.xxh3_64(repr(described).encode())
        for fetch in self._weights.values():
            hasher.update(fetch().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hasher.hexdigest()
