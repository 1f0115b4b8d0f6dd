"""The local back end for a run that is only rehearsed. It never downloads, hashes or loads a saved model's weights."""

from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from huggingface_hub import try_to_load_from_cache

from evalkit.backends.choose import open_backend
from evalkit.backends.interface import Backend
from evalkit.backends.local.backend import LocalBackend
from evalkit.errors import EvalkitError, NoTokenizerError
from evalkit.host import Limit
from evalkit.models.names import is_address
from evalkit.models.spec import ModelSpec
from evalkit.models.tokens import Tokenizer
from evalkit.options import MeasureOptions
from evalkit.records.schema import ModelFacts, digest
from evalkit.records.store import Store, read_record, slug
from evalkit.units import parse_path
from evalkit.usercode import names_function
lazy from evalkit.backends.local import devices
lazy from evalkit.backends.local.memory.expected import Allowance
lazy from evalkit.models.facts import read_facts
lazy from evalkit.models.limits import text_config

_TOKENIZER_BYTES_EACH = 900  # A loaded tokenizer's memory for each entry of its vocabulary.


def open_rehearsal(
    model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None, at_a_glance: bool = False
) -> Backend:
    """`at_a_glance` does without the tokenizer, and refuses a model whose size takes long to learn."""
    if isinstance(model, Backend):
        return open_backend(model, tokenizer, options, store)
    if is_address(model):
        raise EvalkitError("A plan is of a model that evalkit runs itself, and this one is a server's.")
    name = str(model) if isinstance(model, str | Path) else ""
    is_gguf = name.lower().endswith(".gguf")
    if at_a_glance and (is_gguf or names_function(name)):
        raise EvalkitError(f"{name} has no config to glance at.")
    if is_gguf and not _is_here(name, options.revision):
        raise EvalkitError(f"The config of {name} is inside that file, and a plan downloads no weights.")
    return Rehearsal(UnhashedSpec(model, tokenizer, options, store, at_a_glance), options)


def _is_here(gguf: str, revision: str | None) -> bool:
    parts = Path(gguf).parts
    is_hub_file = len(parts) >= 3 and parts[0][0].isalnum() and not parse_path(gguf).exists()
    if not is_hub_file:  # A wrong path is refused when it is opened.
        return True
    return isinstance(try_to_load_from_cache("/".join(parts[:2]), "/".join(parts[2:]), revision=revision), str)


class _AbsentTokenizer(Tokenizer):
    """It tells the memory that a fast tokenizer works in. Any other use raises the reason why there is none."""

    def __init__(self, reason: NoTokenizerError) -> None:
        self._reason, self._gives_offsets = reason, True

    @property
    def inner(self) -> Any:
        raise self._reason


class UnhashedSpec(ModelSpec):
    tells_names = False
    is_presumed = False  # Whether its fingerprint was taken from a record with its name.

    def __init__(
        self, model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None, without_tokenizer: bool
    ) -> None:
        super().__init__(model, tokenizer, options, store)
        self._without_tokenizer = without_tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._without_tokenizer:
            return _AbsentTokenizer(NoTokenizerError("The tokenizer was not loaded."))
        try:
            return super().tokenizer
        except NoTokenizerError as reason:
            if self._borrowed:  # One that was asked for by name is not optional.
                raise
            return _AbsentTokenizer(reason)

    def _read_facts(self) -> ModelFacts:
        if isinstance(self.tokenizer, _AbsentTokenizer):  # Options that need a chat template are then let through.
            return read_facts(self.source.structure, None).model_copy(update={"has_chat_template": True})
        return super()._read_facts()

    def _fingerprint(self, name: str, source: str, borrowed: str | None, vocabulary: str | None) -> str:
        """A Hub model's is its commit. A folder's is that of a record with its name, if no file has changed since."""
        saved = self._saved
        if saved and saved.checkpoint.commit and saved.named.commit:
            return super()._fingerprint(name, source, borrowed, vocabulary)
        changed = max((stamp[-1] for stamp in self._stamps.values()), default=0) // 10**9
        for path in self._store.folder.glob(f"{slug(name)}-*.json") if saved and self._store else ():
            try:
                record = read_record(path)
            except EvalkitError:
                continue
            is_same = (record.model.name, record.model.source, record.model.tokenizer) == (name, source, borrowed)
            if is_same and datetime.fromisoformat(record.run.finished).timestamp() >= changed:
                self.is_presumed = True
                return record.model.fingerprint
        return digest("not hashed", name)


class Rehearsal(LocalBackend):
    """Given both `--device` and `--memory`, it plans for such a device, whatever this machine has."""

    spec: UnhashedSpec

    @property
    def has_tokenizer(self) -> bool:
        return not isinstance(self.tokenizer, _AbsentTokenizer)

    @cached_property
    def lacks_device(self) -> bool:
        try:
            devices.choose_devices(self.options.device)
        except EvalkitError:
            if not self.options.memory:
                raise
            return True
        return False

    @cached_property
    def allowance(self) -> Allowance:
        if self.lacks_device:
            chosen = devices.parse_devices(self.options.device or "")
            return Allowance(chosen, devices.CUDA_OVERHEAD if chosen[0].type == "cuda" else 0)
        measured = super().allowance
        if self.has_tokenizer or measured.devices[0].type != "cpu":
            return measured
        tokenizer_bytes = _TOKENIZER_BYTES_EACH * text_config(self.spec.source.structure).vocab_size
        return Allowance(measured.devices, measured.baseline + tokenizer_bytes)

    def memory_limit(self, budget: int | None) -> Limit:
        return Limit(budget, "--memory") if budget and self.options.device else super().memory_limit(budget)
