"""A saved Hugging Face model, read in steps: config and tokenizer first, weights only when needed."""

import copy
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_utils import load_state_dict
from transformers.models.auto import modeling_auto
from transformers.utils.logging import set_tqdm_hook

from evalkit import host
from evalkit.errors import EvalkitError, NoTokenizerError, first_line
from evalkit.models.adapted import adapter_weights, needs_f32_base, require_package, with_adapter
from evalkit.models.internals import offloaded_weights, own_buffers
from evalkit.models.location import Location
from evalkit.models.saved import Saved
from evalkit.models.sentencepieces import true_to_sentencepiece
from evalkit.models.soundness import harmful_unused, require_one_rope
from evalkit.models.tokens import Tokenizer
from evalkit.models.weights import Fetch, Loaded, Storage, from_file, from_module

_MISSHAPEN = "has another shape than its config gives for"
_UNUSED = "would be scored without"
_GIVE_A_WHOLE_ONE = "Give a complete checkpoint of a causal language model, with its own config."
_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Libraries raise every kind of error for a bad file. Loading must also leave the random state alone."""
    noisy = logging.getLogger("accelerate.big_modeling")  # It warns of every model that is left on disk.
    noisy.addFilter(_is_error)
    # transformers' bar would count weights that are only indexed. Downloads have the Hub's own bars.
    hook = set_tqdm_hook(lambda bar, arguments, keywords: bar(*arguments, **keywords | {"disable": True}))
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    except EvalkitError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):  # The file is sound.
            raise host.ran_out("while the model was read") from error
        if "trust_remote_code" in str(error):
            raise EvalkitError(
                f"{what} needs the Python code that comes with it. Read that code, then add --trust-remote-code."
            ) from error
        raise EvalkitError(f"{what} cannot be loaded: {first_line(error)}.") from error
    finally:
        noisy.removeFilter(_is_error)
        set_tqdm_hook(hook)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _how_to_load(location: Location, trust_remote_code: bool, gguf: str | None) -> dict[str, Any]:
    if gguf:
        require_package("gguf", "gguf", "A GGUF file")
    return {"revision": location.commit, "trust_remote_code": trust_remote_code} | ({"gguf_file": gguf} if gguf else {})


def load_tokenizer(location: Location, trust_remote_code: bool, gguf: str | None = None) -> Tokenizer:
    lacking = f"{location.public_name} has no tokenizer. Name one with --tokenizer."
    folder = Path(location.path)
    if not (location.commit or gguf or any(re.search("token|vocab|piece", file.name) for file in folder.iterdir())):
        raise NoTokenizerError(lacking)
    with _explained(f"The tokenizer of {location.public_name}"):
        tokenizer = AutoTokenizer.from_pretrained(location.load_path, **_how_to_load(location, trust_remote_code, gguf))
        # For a folder without tokenizer files, transformers makes an empty tokenizer of the model's type.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise NoTokenizerError(lacking)
        saved = None if gguf else location.file("tokenizer_config.json")
        settings = json.loads(saved.read_bytes()) if saved else None
        if not gguf and not location.file("tokenizer.json") and (pieces := location.file("tokenizer.model")):
            tokenizer = true_to_sentencepiece(tokenizer, pieces)
        return Tokenizer(tokenizer, settings)


class Checkpoint:
    def __init__(self, saved: Saved, trust_remote_code: bool) -> None:
        self._saved, self._location, self._name = saved, saved.checkpoint, saved.public_name
        self._trust = trust_remote_code
        self._how = _how_to_load(saved.checkpoint, trust_remote_code, saved.gguf)
        with _explained(f"The config of {self._name}"):
            self._config = AutoConfig.from_pretrained(self._location.load_path, **self._how)
            if not saved.gguf and (file := self._location.file("config.json")):
                require_one_rope(json.loads(file.read_bytes()), self._name)
        self._quantized = getattr(self._config, "quantization_config", None) is not None
        self._is_widened = bool(saved.gguf or (saved.adapter and needs_f32_base(saved.adapter)))
        self._auto = _auto_class(self._config, self._name, saved.adapter)

    @cached_property
    def structure(self) -> nn.Module:
        return self._empty_model(torch.float32)

    def _empty_model(self, dtype: torch.dtype) -> nn.Module:
        """Buffers such as Gemma's embedding scale take `dtype` here, not the checkpoint's coarser one."""
        with _explained(self._name), init_empty_weights(include_buffers=False):
            model = self.new_model(copy.deepcopy(self._config), dtype)
        model.tie_weights()
        return model.eval()

    def new_model(self, config: Any, dtype: torch.dtype) -> Any:
        """With fresh weights. A config does not remember its commit, so the model's own code would come from main."""
        code = getattr(config, "auto_map", {}).get(self._auto.__name__)
        pinned = {"code_revision": self._location.commit} if self._trust and code and "--" not in code else {}
        return self._auto.from_config(config, dtype=dtype, trust_remote_code=self._trust, **pinned)

    def storage(self, fetch: bool) -> Storage:
        """How the weights are stored: by the files if they are here or `fetch` is set, else by the config."""
        if self._is_widened:
            return Storage(torch.float32, on_disk=False)
        converted = (
            self._quantized
            or self._saved.adapter is not None
            or any(isinstance(step, WeightConverter) for step in get_model_conversion_mapping(self.structure))
        )
        if fetch or (not self._location.commit and self._find_files()):
            on_disk = self._files[0].suffix == ".safetensors" and not converted
            return Storage(self._load_dtype(on_disk), on_disk)
        streams = not converted and (not self._location.commit or self._has_safetensors)
        return Storage(self._config.dtype or torch.float32, streams)

    @cached_property
    def _has_safetensors(self) -> bool:
        """Asked before the download, because other files must fit in memory and so need a larger budget."""
        return any(self._location.has(name) for name in (_SAFETENSORS, f"{_SAFETENSORS}.index.json"))

    @property
    def has_8_bit_floats(self) -> bool:
        return any(dtype.itemsize == 1 for dtype in self._stored_dtypes)

    def load(self, native: bool, device: torch.device) -> Loaded:
        on_disk = self.storage(fetch=True).on_disk
        with _explained(f"The weights of {self._name}"):
            model, report = self._auto.from_pretrained(
                self._location.load_path,
                dtype=torch.float32 if self._is_widened else self._load_dtype(on_disk),
                device_map={"": "disk"} if on_disk else {"": device} if self._quantized else None,
                weights_only=True,
                use_kernels=False,  # On a GPU it would download code from the Hub, and fail offline.
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                key_mapping=_wrapper_names(self._stored),
                **self._how,
            )
            self._require_complete(report)
        empty = self._empty_model(torch.bfloat16) if native else self.structure
        if not on_disk:  # Its modules may no longer be the config's.
            _take_computed_buffers(model, empty)
            if adapter := self._saved.adapter:
                tokens = len(load_tokenizer(adapter, self._trust).inner) if self._saved.tokenizer == adapter else 0
                with _explained(self._name):
                    model = with_adapter(model, adapter, tokens)
            return Loaded(model, from_module(model))
        weights = {name: buffer.detach for name, buffer in empty.named_buffers(remove_duplicate=False)}
        weights |= _offloaded(model)
        _fill_in_tied(empty, weights)
        # transformers does not check the shapes of weights that it leaves on disk.
        misshapen = [name for name, slot in empty.named_parameters() if weights[name]().shape != slot.shape]
        self._refuse(_MISSHAPEN, misshapen)
        return Loaded(empty, weights)

    def _require_complete(self, report: dict[str, Any]) -> None:
        self._refuse("lacks", sorted(report["missing_keys"]))
        self._refuse(_MISSHAPEN, sorted(name for name, *_ in report["mismatched_keys"]))
        unused = harmful_unused(report["unexpected_keys"], self._config)
        if any("scale" in name for name in unused):
            remedy = "It is quantised in a way that transformers does not read. Give a 16-bit copy."
            self._refuse(_UNUSED, unused, remedy)
        self._refuse(_UNUSED, unused, "Give it the config that it was trained with, or save it without them.")

    def _refuse(self, fault: str, tensors: list[str], remedy: str = _GIVE_A_WHOLE_ONE) -> None:
        if tensors:
            more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
            raise EvalkitError(f"{self._name} {fault} the tensor {tensors[0]}{more}. {remedy}")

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
            where = ", and the Hub does not serve it now. Fetch it with `hf download`" * self._location.is_offline
            raise EvalkitError(
                f"{self._name} is missing weights: it needs {_SAFETENSORS} or {_PICKLE}, or all their shards{where}."
            )
        return [file for file in files if file]

    @cached_property
    def _stored(self) -> dict[str, torch.Tensor]:
        """The files' tensors, without their values."""
        files = [] if self._saved.gguf else self._files
        with _explained(f"The weights of {self._name}"):
            parts = [load_state_dict(str(file), map_location="meta", weights_only=True) for file in files]
        return {name: tensor for part in parts for name, tensor in part.items()}

    @cached_property
    def _stored_dtypes(self) -> Counter[torch.dtype]:
        counts: Counter[torch.dtype] = Counter()
        for name, tensor in self._stored.items():
            if not isinstance(tensor, torch.Tensor):
                raise EvalkitError(
                    f"{self._name} has {name!r} among its weights, which is no tensor. Save only its `state_dict()`."
                )
            if tensor.is_floating_point():
                counts[tensor.dtype] += tensor.numel()
        return counts

    def _load_dtype(self, on_disk: bool) -> torch.dtype:
        """Offloaded weights are later read as they are; others need a dtype that holds each exactly."""
        dtypes = Counter({dtype: count for dtype, count in self._stored_dtypes.items() if dtype.itemsize > 1})
        dtypes = dtypes or Counter([torch.float32])
        return dtypes.most_common(1)[0][0] if on_disk else reduce(torch.promote_types, dtypes)


def _auto_class(config: Any, name: str, adapter: Location | None) -> Any:
    """The class of transformers' that builds the model with its head for the next token."""
    saved_as = config.architectures or []
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    # Given text alone, a model that also reads pictures or sound is its language model.
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    is_wrapper = is_multimodal and not config.is_encoder_decoder
    if is_wrapper and (
        causal is None or (adapter and any(".language_model." in key for key in adapter_weights(adapter)))
    ):
        return AutoModelForMultimodalLM
    if causal is None or config.is_encoder_decoder or (masked and causal not in saved_as):
        kind = "an encoder" if masked and not config.is_encoder_decoder else f"a {config.model_type} model"
        raise EvalkitError(
            f"{name} is {kind}, which does not predict the next token from those before it. "
            "Give a causal language model, such as pythia-160m."
        )
    return AutoModelForCausalLM


def _wrapper_names(stored: Collection[str]) -> dict[str, str] | None:
    """Renamings that undo what torch.compile, DDP, FSDP and activation checkpointing put into saved names."""
    inner = r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
    renamings = {inner: ""} if any(re.search(inner, name) for name in stored) else {}
    if stored and all(re.sub(inner, "", name).startswith("module.") for name in stored):
        renamings[r"^module\."] = ""
    return renamings or None


def _take_computed_buffers(model: nn.Module, empty: nn.Module) -> None:
    """Those that no file holds, such as Gemma's embedding scale. Loading made them in the checkpoint's dtype."""
    saved_names, modules = empty.state_dict().keys(), dict(model.named_modules(remove_duplicate=False))
    for name, buffer in empty.named_buffers(remove_duplicate=False):
        owner, _, own_name = name.rpartition(".")
        if name not in saved_names and owner in modules:
            own_buffers(modules[owner])[own_name] = buffer


def _offloaded(model: nn.Module) -> dict[str, Fetch]:
    """accelerate's index of where each weight lies in the checkpoint's files."""
    index = next(found for found in map(offloaded_weights, model.modules()) if found is not None).dataset.index
    return {name: from_file(Path(entry["safetensors_file"]), entry["weight_name"]) for name, entry in index.items()}


def _fill_in_tied(structure: nn.Module, weights: dict[str, Fetch]) -> None:
    """A checkpoint keeps tied weights once, under either name."""
    parameters = dict(structure.named_parameters(remove_duplicate=False))
    known = {id(parameter): weights[name] for name, parameter in parameters.items() if name in weights}
    for name, parameter in parameters.items():
        if id(parameter) not in known:
            raise EvalkitError(f"The checkpoint lacks the tensor {name}. Give a complete one.")
        weights.setdefault(name, known[id(parameter)])
