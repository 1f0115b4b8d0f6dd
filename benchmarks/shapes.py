"""Checkpoints of random weights in the shapes of well-known models, for measuring memory and speed offline."""

import json
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

_SIZES = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "max_position_embeddings",
    "dtype",
)


def _shape(*sizes: object, **more: object) -> dict:
    return dict(zip(_SIZES, sizes, strict=True)) | more


SHAPES = {
    "one-layer": _shape("gpt_neox", 16, 16, 1, 1, 50304, 2048, "float16"),
    "pythia-160m": _shape("gpt_neox", 768, 3072, 12, 12, 50304, 2048, "float16"),
    "pythia-1b": _shape("gpt_neox", 2048, 8192, 16, 8, 50304, 2048, "float16"),
    "llama-3.2-1b": _shape(
        "llama",
        2048,
        8192,
        16,
        32,
        128256,
        131072,
        "bfloat16",
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "llama-3.1-8b": _shape("llama", 4096, 14336, 32, 32, 128256, 131072, "bfloat16", num_key_value_heads=8),
    "mistral-7b": _shape(
        "mistral", 4096, 14336, 32, 32, 32000, 32768, "bfloat16", num_key_value_heads=8, sliding_window=4096
    ),
}
_SHARD_BYTES = 2**30


def _save_config(shape: str, folder: Path, **changes: object) -> tuple:
    """Gives it, and the model's parameters without their values."""
    config = AutoConfig.for_model(**SHAPES[shape] | changes)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    config.save_pretrained(folder)
    return config, list(model.named_parameters())


def write_hollow_checkpoint(shape: str, folder: Path, **changes: object) -> Path:
    """All its weights are 0, and take no room on a disk that allows holes in files. It has no tokenizer."""
    config, parameters = _save_config(shape, folder, **changes)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, parameter in parameters:
        place = [end, end := end + parameter.numel() * config.dtype.itemsize]
        dtype = "BF16" if config.dtype == torch.bfloat16 else "F16"
        header[name] = {"dtype": dtype, "shape": list(parameter.shape), "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


def write_checkpoint(shape: str, folder: Path, device: str = "cpu") -> Path:
    """Written a shard at a time, so that it takes little memory. It has no tokenizer."""
    config, parameters = _save_config(shape, folder)
    random, shard, placed = torch.Generator(device).manual_seed(0), {}, {}
    for index, (name, parameter) in enumerate(parameters, 1):
        values = 0.02 * torch.randn(parameter.shape, generator=random, device=device)
        shard[name] = (values + ("norm" in name and name.endswith("weight"))).to("cpu", config.dtype)
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES or index == len(parameters):
            save_file(shard, folder / f"{index}.safetensors", {"format": "pt"})
            placed, shard = placed | dict.fromkeys(shard, f"{index}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": placed}))
    return folder
