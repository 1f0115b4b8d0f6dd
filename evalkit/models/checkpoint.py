"""A saved Hugging Face model, read in steps: config and tokenizer first, weights only when needed."""

import copy
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import load_state_dict
from transformers.models.auto import modeling_auto

from evalkit.errors import EvalkitError, first_line
from evalkit.models.adapted import require_package, with_adapter
from evalkit.models.location import Location
from evalkit.models.saved import Saved
from evalkit.models.tokens import Tokenizer
from evalkit.models.weights import Fetch, Loaded, Storage, from_file, from_module

log = logging.getLogger(__name__)

_MISSHAPEN = "has another shape than its config gives for"
_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Libraries raise every kind of error for a bad file. Loading must also leave the random state alone."""
    noisy = logging.getLogger("accelerate.big_modeling")  # It warns of every model that is left on disk.
    noisy.addFilter(_is_error)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    except EvalkitError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise EvalkitError(
                f"{what} needs the Python code that comes with it. Read that code, then add --trust-remote-code."
            ) from error
        raise EvalkitError(f"{what} cannot be loaded: {first_line(error)}.") from error
    finally:
        noisy.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _how_to_load(location: Location, trust_remote_code: bool, gguf: str | None) -> dict[str, Any]:
    if gguf:
        require_package("gguf", "gguf", "A GGUF file")
    return {"revision": location.commit, "trust_remote_code": trust_remote_code} | ({"gguf_file": gguf} if gguf else {})


def load_tokenizer(location: Location, trust_remote_code: bool, gguf: str | None = None) -> Tokenizer:
    if not (
        location.commit
        or gguf
        or any(re.search("token|vocab|piece", file.name) for file in Path(location.path).iterdir())
    ):
        raise EvalkitError(f"{location.public_name} has no tokenizer. Name one with --tokenizer.")
    with _explained(f"The tokenizer of {location.public_name}"):
        tokenizer = AutoTokenizer.from_pretrained(location.path, **_how_to_load(location, trust_remote_code, gguf))
        # For a folder without tokenizer files, transformers makes an empty tokenizer of the model's type.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise EvalkitError(f"{location.public_name} has no tokenizer. Name one with --tokenizer.")
        saved = None if gguf else location.file("tokenizer_config.json")
        return Tokenizer(tokenizer, json.loads(saved.read_bytes()) if saved else None)


class Checkpoint:
    def __init__(self, saved: Saved, trust_remote_code: bool) -> None:
        self._saved, self._location, self._name = saved, saved.checkpoint, saved.public_name
        self._trust = trust_remote_code
        self._how = _how_to_load(saved.checkpoint, trust_remote_code, saved.gguf)
        with _explained(f"The config of {self._name}"):
            self._config = AutoConfig.from_pretrained(self._location.path, **self._how)
        self._quantized = getattr(self._config, "quantization_config", None) is not None
        _require_causal(self._config, self._name)

    @cached_property
    def structure(self) -> nn.Module:
        return self._empty_model(torch.float32)

    def _empty_model(self, dtype: torch.dtype) -> nn.Module:
        """Buffers such as Gemma's embedding scale take `dtype` here, not the checkpoint's coarser one."""
        with _explained(self._name), init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(self._config), dtype=dtype, trust_remote_code=self._trust
            )
        model.tie_weights()
        return model.eval()

    def storage(self, fetch: bool) -> Storage:
        """How the weights are stored: by the files if they are here or `fetch` is set, else by the config."""
        if self._saved.gguf:
            return Storage(torch.float32, on_disk=False)
        converted = (
            self._quantized
            or self._saved.adapter is not None
            or any(isinstance(step, WeightConverter) for step in get_model_conversion_mapping(self.structure))
        )
        if fetch or (not self._location.commit and self._find_files()):
            on_disk = self._files[0].suffix == ".safetensors" and not converted
            return Storage(self._load_dtype(on_disk), on_disk)
        return Storage(self._config.dtype or torch.float32, not converted)

    def load(self, native: bool, device: torch.device) -> Loaded:
        on_disk = self.storage(fetch=True).on_disk
        with _explained(f"The weights of {self._name}"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self._location.path,
                dtype=torch.float32 if self._saved.gguf else self._load_dtype(on_disk),
                device_map={"": "disk"} if on_disk else {"": device} if self._quantized else None,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._how,
            )
            self._require_complete(report)
            model = with_adapter(model, self._saved.adapter) if self._saved.adapter else model
        empty = self._empty_model(torch.bfloat16) if native else self.structure
        saved_names = empty.state_dict().keys()
        buffers = empty.named_buffers(remove_duplicate=False)
        computed: dict[str, Fetch] = {name: buffer.detach for name, buffer in buffers if name not in saved_names}
        if not on_disk:  # Its modules may no longer be the config's.
            return Loaded(model, from_module(model) | computed)
        weights = {name: buffer.detach for name, buffer in empty.named_buffers(remove_duplicate=False)} | _offloaded(
            model
        )
        _fill_in_tied(empty, weights)
        # transformers does not check the shapes of weights that it leaves on disk.
        self._refuse(_MISSHAPEN, [name for name, one in empty.named_parameters() if weights[name]().shape != one.shape])
        return Loaded(empty, weights)

    def _require_complete(self, report: dict[str, Any]) -> None:
        self._refuse("lacks", sorted(report["missing_keys"]))
        self._refuse(_MISSHAPEN, sorted(name for name, *_ in report["mismatched_keys"]))
        if unused := sorted(report["unexpected_keys"]):
            log.warning(
                "%s has %d tensors that its model does not use, such as %s.",
                self._name,
                len(unused),
                unused[0],
            )

    def _refuse(self, fault: str, tensors: list[str]) -> None:
        if tensors:
            more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
            raise EvalkitError(
                f"{self._name} {fault} the tensor {tensors[0]}{more}. "
                "Give a complete checkpoint of a causal language model, with its own config."
            )

    def _find_files(self) -> list[Path | None]:
        for name in (_SAFETENSORS, _PICKLE):
            if whole := self._location.file(name):
                return [whole]
            if index := self._location.file(f"{name}.index.json"):
                with _explained(index.name):
                    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [self._location.file(shard) for shard in shards]
        return []

    @cached_property
    def _files(self) -> list[Path]:
        files = self._find_files()
        if not files or None in files:
            raise EvalkitError(
                f"{self._name} is missing weights: it needs {_SAFETENSORS} or {_PICKLE}, or all their shards."
            )
        return [file for file in files if file]

    @cached_property
    def _stored_dtypes(self) -> Counter[torch.dtype]:
        counts: Counter[torch.dtype] = Counter()
        with _explained(f"The weights of {self._name}"):
            for file in self._files:
                for tensor in load_state_dict(str(file), map_location="meta", weights_only=True).values():
                    if tensor.is_floating_point() and tensor.element_size() > 1:
                        counts[tensor.dtype] += tensor.numel()
        return counts or Counter([torch.float32])

    def _load_dtype(self, on_disk: bool) -> torch.dtype:
        """Offloaded weights are later read as they are; others need a dtype that holds each exactly."""
        dtypes = self._stored_dtypes
        return dtypes.most_common(1)[0][0] if on_disk else reduce(torch.promote_types, dtypes)


def _require_causal(config: Any, name: str) -> None:
    saved_as = config.architectures or []
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return
    if causal is None or config.is_encoder_decoder or (masked and causal not in saved_as):
        kind = "an encoder" if masked and not config.is_encoder_decoder else f"a {config.model_type} model"
        raise EvalkitError(
            f"{name} is {kind}, which does not predict the next token from those before it. "
            "Give a causal language model, such as pythia-160m."
        )


def _offloaded(model: nn.Module) -> dict[str, Fetch]:
    """accelerate's index of where each weight lies in the checkpoint's files."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    index = next(found for found in maps if found is not None).dataset.index
    return {name: from_file(Path(entry["safetensors_file"]), entry["weight_name"]) for name, entry in index.items()}


def _fill_in_tied(structure: nn.Module, weights: dict[str, Fetch]) -> None:
    """A checkpoint keeps tied weights once, under either name."""
    parameters = dict(structure.named_parameters(remove_duplicate=False))
    known = {id(parameter): weights[name] for name, parameter in parameters.items() if name in weights}
    for name, parameter in parameters.items():
        if id(parameter) not in known:
            raise EvalkitError(f"The checkpoint lacks the tensor {name}. Give a complete one.")
        weights.setdefault(name, known[id(parameter)])
