"""Which back end a `model` argument means."""

from typing import Any

from evalkit.backends.interface import Backend
from evalkit.backends.local.backend import LocalBackend
from evalkit.models.spec import ModelSpec
from evalkit.options import MeasureOptions
from evalkit.records.store import Store

_FOR_LOCAL_MODELS = ("revision", "trust_remote_code", "dtype", "memory", "device", "tokenizer", "name", "model_arg")


def open_backend(model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None) -> Backend:
    if not isinstance(model, Backend):
        return LocalBackend(ModelSpec(model, tokenizer, options, store), options)
    given = options.model_copy(update={"tokenizer": options.tokenizer if tokenizer is None else tokenizer})
    given.refuse(_FOR_LOCAL_MODELS, "for a back end that is already set up")
    return model
