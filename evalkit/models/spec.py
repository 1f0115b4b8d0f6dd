"""The model under test. Whatever needs torch waits until it is asked for, so a stored record comes at once."""

import json
import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from evalkit.errors import EvalkitError, NoTokenizerError
from evalkit.models import names
from evalkit.models.factory import call_factory
from evalkit.models.location import Location, locate
from evalkit.models.saved import Saved, find_saved, name_of_folder
from evalkit.models.tokens import Tokenizer
from evalkit.options import MeasureOptions, ModelOptions
from evalkit.records.schema import ModelFacts, ModelInfo, digest
from evalkit.records.store import Store
from evalkit.usercode import code_hash, names_function, without_folders
lazy from evalkit.models.checkpoint import Checkpoint, load_tokenizer
lazy from evalkit.models.facts import read_facts
lazy from evalkit.models.live import LiveModel

log = logging.getLogger(__name__)

DEFAULT_CTX = 2048
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


class ModelSpec:
    """What `--model` and `--tokenizer` name: saved files, a factory, or objects in the caller's program."""

    tells_names = True

    def __init__(self, model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None) -> None:
        self._options, self._store = options, store
        self.is_callers = not isinstance(model, str | Path)
        self._factory = str(model) if not self.is_callers and names_function(str(model)) else None
        tokenizer = tokenizer if tokenizer is not None else options.tokenizer
        self._saved: Saved | None = None
        self._given = "" if self.is_callers else str(model)
        if self.is_callers or self._factory:
            options.refuse(["revision"], "for a factory or a live model")
        if self._factory:
            model, own_tokenizer = call_factory(self._factory, options.model_arg)
            tokenizer = tokenizer if tokenizer is not None else own_tokenizer
        elif options.model_arg:
            raise EvalkitError("--model-arg is for a factory: --model file.py:function.")
        elif not self.is_callers:
            self._saved = find_saved(str(model), options.revision)
        self.live: Any = None if self._saved else model
        if tokenizer is None and not self._saved:
            tokenizer = getattr(model, "name_or_path", None) or None
            if tokenizer is None:
                raise NoTokenizerError("This model does not say which tokenizer is its own. Name one with --tokenizer.")
        named = isinstance(tokenizer, str | Path)
        self._borrowed: Location | None = locate(str(tokenizer), None, _TOKENIZER_FILES) if named else None
        self._live_tokenizer = None if named else tokenizer
        if self._live_tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise EvalkitError(f"A {type(tokenizer).__name__} is no transformers tokenizer. Pass one, or its name.")
        self._has_callers_tokenizer = self._live_tokenizer is not None and not self._factory
        self._stamps = self._read_stamps()  # Before anything is hashed or loaded.

    def _read_stamps(self) -> dict[str, tuple[int, ...]]:
        saved, gguf = self._saved, self._saved.gguf if self._saved else None
        places = [place for place in (saved and saved.checkpoint, saved and saved.adapter, self._borrowed) if place]
        return {f"{place.public_name}/{file}": stamp for place in places for file, stamp in place.stamps(gguf).items()}

    def require_unchanged(self) -> None:
        """Weights are read long after they are hashed, and a result must not get the key of other weights."""
        if changed := self._read_stamps().items() ^ self._stamps.items():
            raise EvalkitError(f"{min(changed)[0]} changed while it was being scored. Score a copy of the model.")

    @cached_property
    def can_be_keyed(self) -> bool:
        """Users' own objects and code can change in ways that no hash shows."""
        if self._saved is None or self._live_tokenizer is not None:
            return False
        return not (self._options.trust_remote_code and self._saved.borrows_code())

    @cached_property
    def source(self) -> Checkpoint | LiveModel:
        if self._saved and self._options.progress:
            log.info("Loading %s.", self._saved.public_name)
        return Checkpoint(self._saved, self._options.trust_remote_code) if self._saved else LiveModel(self.live)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._live_tokenizer is not None:
            return Tokenizer(self._live_tokenizer)
        if self._borrowed:
            return load_tokenizer(self._borrowed, self._options.trust_remote_code)
        assert self._saved is not None
        return load_tokenizer(self._saved.tokenizer, self._options.trust_remote_code, self._saved.gguf)

    @cached_property
    def eos_ids(self) -> set[int]:
        """The tokens at which the model's own `generate` stops."""
        saved = self._saved.checkpoint.file("generation_config.json") if self._saved and not self._saved.gguf else None
        model = self.source.structure
        config = getattr(model, "generation_config", None) or getattr(model, "config", None)
        ids = json.loads(saved.read_bytes()).get("eos_token_id") if saved else getattr(config, "eos_token_id", None)
        return set(ids if isinstance(ids, list) else [] if ids is None else [ids])

    @cached_property
    def info(self) -> ModelInfo:
        saved, (borrowed, vocabulary) = self._saved, self._other_tokenizer()
        if saved:
            source = saved.public_name
        else:
            source = without_folders(self._factory) if self._factory else type(self.source.structure).__name__
        name = self._options.name or self._default_name(source)
        fingerprint = self._fingerprint(name, source, borrowed, vocabulary)
        facts = self._store.facts(fingerprint) if self._store and self.can_be_keyed else None
        return ModelInfo(
            **(facts or self._read_facts()).model_dump(),
            name=name,
            source=source,
            revision=saved.named.commit if saved else None,
            tokenizer=borrowed,
            fingerprint=fingerprint,
            asked_revision=None if self._options.revision == "main" else self._options.revision,
            adapter_of=saved.checkpoint.public_name if saved and saved.adapter else None,
            arguments=self._options.model_arg,
            live=self.is_callers or self._has_callers_tokenizer,
        )

    def _fingerprint(self, name: str, source: str, borrowed: str | None, vocabulary: str | None) -> str:
        """A hash of the weights and the tokenizer. The names are for a subclass that may not read the weights."""
        if self._saved:
            return digest(self._saved.fingerprint(), vocabulary)
        # Keeps it apart from a checkpoint's, and from another model's with the same weights.
        made_from = source, self._factory and code_hash(self._factory), self._options.model_arg
        weights = digest(made_from, self._options.name, self.source.fingerprint())  # type: ignore[union-attr]
        return digest(weights, vocabulary)

    def _default_name(self, source: str) -> str:
        if self._saved and not (self._saved.named.commit or self._saved.gguf):
            name = name_of_folder(self._given)
            if self.tells_names and not Path(self._given).resolve().as_posix().endswith(name):
                log.info("Records hold no folders, so they call %s %s. --name changes that.", self._given, name)
            return name
        revision = self._options.revision or "main"
        branch = "" if re.fullmatch("main|[0-9a-f]{7,40}", revision) else f"@{revision}"
        return source.replace(".py:", ".") if self._factory else names.short_name(source) + branch

    def _other_tokenizer(self) -> tuple[str | None, str | None]:
        """The name and the hash of a tokenizer that did not come with the model."""
        if self._live_tokenizer is not None:
            return type(self._live_tokenizer).__name__, digest(self._live_tokenizer.get_vocab())
        if self._borrowed and not (self._saved and self._borrowed == self._saved.checkpoint == self._saved.tokenizer):
            return _name_in_records(self._borrowed), self._borrowed.fingerprint(weights=False)
        return None, None

    def _read_facts(self) -> ModelFacts:
        facts = read_facts(self.source.structure, self.tokenizer)
        return facts.model_copy(update={"quantization": "gguf"}) if self._saved and self._saved.gguf else facts


def _name_in_records(tokenizer: Location) -> str:
    return tokenizer.public_name if tokenizer.commit else names.as_folder(tokenizer.public_name)


def named_tokenizer(name: str, trust_remote_code: bool) -> tuple[Tokenizer, str]:
    """With the name that a record may keep."""
    location = locate(name, None, _TOKENIZER_FILES)
    return load_tokenizer(location, trust_remote_code), _name_in_records(location)


def default_ctx(facts: ModelFacts, options: ModelOptions, largest: int | None = DEFAULT_CTX) -> int:
    trained = options.trained_ctx or facts.trained_ctx or DEFAULT_CTX
    return max(2, min(trained, largest or trained))
