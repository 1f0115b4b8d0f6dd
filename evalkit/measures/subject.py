"""The model under test. Whatever needs torch waits until it is asked for, so a stored record comes at once."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.errors import EvalkitError
from evalkit.extend.choice import resolve_extension
from evalkit.models import names
from evalkit.models.location import Location, locate
from evalkit.models.tokens import Tokenizer
from evalkit.options import Dtype, MeasureOptions, ModelOptions
from evalkit.records.schema import Extension, ModelFacts, ModelInfo, Settings, digest
from evalkit.records.store import Store

if TYPE_CHECKING:
    from evalkit.models.checkpoint import Checkpoint
    from evalkit.models.live import LiveModel

DEFAULT_CTX = 2048
_BF16_FROM_PARAMETERS = 2_000_000_000


class Subject:
    def __init__(self, model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None) -> None:
        self._options, self._store = options, store
        self._live = None if isinstance(model, str | Path) else model
        self._location = None if self._live is not None else locate(str(model), options.revision)
        tokenizer = tokenizer if tokenizer is not None else options.tokenizer
        self._live_tokenizer = None if isinstance(tokenizer, str | Path | None) else tokenizer
        self._tokenizer_location = self._location
        if isinstance(tokenizer, str | Path):
            self._tokenizer_location = locate(str(tokenizer), needed_file="tokenizer_config.json")
        elif tokenizer is None and self._live is not None:
            self._tokenizer_location = _where_it_came_from(self._live)

    @property
    def is_live(self) -> bool:
        return self._live is not None

    @property
    def can_be_keyed(self) -> bool:
        """Users' own objects and code can change in ways that no hash shows."""
        return self._location is not None and self._live_tokenizer is None

    @cached_property
    def source(self) -> "Checkpoint | LiveModel":
        if self._location:
            from evalkit.models.checkpoint import Checkpoint

            return Checkpoint(self._location, self._options.trust_remote_code)
        from evalkit.models.live import LiveModel

        return LiveModel(self._live)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from evalkit.models.checkpoint import load_tokenizer

        if self._live_tokenizer is not None:
            return Tokenizer(self._live_tokenizer)
        assert self._tokenizer_location is not None
        return load_tokenizer(self._tokenizer_location, self._options.trust_remote_code)

    @cached_property
    def info(self) -> ModelInfo:
        location, borrowed = self._location, None
        if self._live_tokenizer is not None:
            borrowed, vocabulary = (
                type(self._live_tokenizer).__name__,
                digest(self._live_tokenizer.get_vocab()),
            )
        elif self._tokenizer_location and self._tokenizer_location != location:
            borrowed, vocabulary = (
                self._tokenizer_location.public_name,
                self._tokenizer_location.fingerprint(False),
            )
        else:
            vocabulary = None
        source = location.public_name if location else type(self.source.structure).__name__
        fingerprint = digest((location or self.source).fingerprint(), vocabulary)  # type: ignore[union-attr]
        facts = self._store.facts(fingerprint) if self._store and self.can_be_keyed else None
        return ModelInfo(
            **(facts or self._read_facts()).model_dump(),
            name=self._options.name or names.short_name(source),
            source=source,
            revision=location.commit if location else None,
            tokenizer=borrowed,
            fingerprint=fingerprint,
        )

    def _read_facts(self) -> ModelFacts:
        from evalkit.models.limits import read_facts

        return read_facts(self.source.structure, self.tokenizer.uses_bos())

    def settings(self, extension: Extension, ctx: int) -> Settings:
        """Resolve what was left open, for inputs of up to `ctx` tokens."""
        if active := getattr(self._live, "_evalkit_self_extend", None):
            if extension.method != "none":
                raise EvalkitError("The model is already under `self_extend`. Leave out `extend`.")
            extension = active
        return resolve_settings(self.info, self._options, extension, ctx, self._options.bos)


def default_ctx(facts: ModelFacts, options: ModelOptions) -> int:
    return min(options.trained_ctx or facts.trained_ctx or DEFAULT_CTX, DEFAULT_CTX)


def resolve_settings(
    facts: ModelFacts, options: ModelOptions, extension: Extension, ctx: int, bos: str
) -> Settings:
    trained = options.trained_ctx or facts.trained_ctx
    resolved = resolve_extension(extension, facts.rope, trained, ctx)
    if facts.max_ctx is not None and ctx > facts.max_ctx:
        raise EvalkitError(
            f"This model has positions for {facts.max_ctx} tokens only, so it cannot read {ctx}. "
            f"Use --ctx {facts.max_ctx} or less."
        )
    by_size: Dtype = "f32" if facts.parameters < _BF16_FROM_PARAMETERS else "bf16"
    return Settings(
        dtype=by_size if options.dtype == "auto" else options.dtype,
        bos=facts.uses_bos if bos == "auto" else bos == "yes",
        trained_ctx=trained,
        extension=resolved,
    )


def _where_it_came_from(model: Any) -> Location:
    if name := getattr(model, "name_or_path", None):
        return locate(name, needed_file="tokenizer_config.json")
    raise EvalkitError("This model does not say where its tokenizer is. Pass one as `tokenizer`.")
