"""Which back end a `model` argument means."""

from pathlib import Path
from typing import Any

from evalkit.backends.interface import Backend
from evalkit.backends.local.backend import LocalBackend
from evalkit.errors import EvalkitError
from evalkit.models.names import is_address, lacks_scheme
from evalkit.models.spec import ModelSpec
from evalkit.options import OF_A_SERVER, OF_THIS_MACHINE, MeasureOptions
from evalkit.records.store import Store
lazy from evalkit.backends.server.backend import ServerBackend

_OF_A_CHECKPOINT = ("revision", "model_arg", *OF_THIS_MACHINE)


def open_backend(model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None) -> Backend:
    given = options.model_copy(update={"tokenizer": options.tokenizer if tokenizer is None else tokenizer})
    if is_address(model):
        options.refuse(_OF_A_CHECKPOINT, "for a server")
        return ServerBackend(model, given.tokenizer, options)
    if lacks_scheme(model) and not Path(model).exists():
        raise EvalkitError("--model looks like a server's address. Put http:// or https:// before it.")
    options.refuse(OF_A_SERVER, "unless --model is a server's address")
    if not isinstance(model, Backend):
        return LocalBackend(ModelSpec(model, tokenizer, options, store), options)
    given.refuse([*_OF_A_CHECKPOINT, "trust_remote_code", "tokenizer", "name"], "for a back end that is already set up")
    return model
