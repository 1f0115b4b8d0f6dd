"""The record: what was asked, what was found, and how it ran. `docs/records.md` describes each field."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evalkit.options import Dtype
from evalkit.usercode import names_function

FORMAT = 1
# Raise this when a fix changes results: stored records then stop answering new requests.
SCORING_VERSION = 1

PRECISION_LABELS = {"f32": "F32", "bf16": "BF16 mixed", "bf16-native": "BF16 native"}


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def digest(*parts: Any) -> str:
    # Unset fields are left out, so that a new option leaves the keys of existing records alone.
    plain = [part.model_dump(exclude_none=True) if isinstance(part, BaseModel) else part for part in parts]
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


class ModelFacts(Part):
    """What the config and tokenizer say. A stored copy lets a request be resolved without loading them."""

    architecture: str
    parameters: int
    trained_ctx: int | None
    max_ctx: int | None  # Set where positions are a table that ends.
    rope: str | None  # The RoPE type, if the model has RoPE.
    uses_bos: bool


class ModelInfo(ModelFacts):
    name: str
    source: str  # A Hub id, a folder's last name or a class name.
    revision: str | None
    tokenizer: str | None  # Where it came from, if not from the model.
    fingerprint: str  # Covers weights, config and tokenizer.


class TextInfo(Part):
    name: str
    split: str | None
    limit: int | None
    sha256: str
    documents: int
    bytes: int

    @property
    def label(self) -> str:
        whole = f"{self.name} {self.split}" if self.split else self.name
        return f"{whole}, first {self.limit:,} documents" if self.limit else whole


class Extension(Part):
    """A context extension with every setting resolved."""

    method: str = "none"
    group: int | None = None
    window: int | None = None
    factor: float | None = None

    @property
    def is_custom(self) -> bool:
        return names_function(self.method)

    def __str__(self) -> str:
        """As `--extend` takes it."""
        settings = self.model_dump(exclude={"method"}, exclude_none=True)
        listed = ",".join(f"{name}={value:.12g}" for name, value in settings.items())
        return f"{self.method}:{listed}" if listed else self.method


class Settings(Part):
    """How the model was run, in every measure."""

    dtype: Dtype
    bos: bool
    trained_ctx: int | None
    extension: Extension


class Run(Part):
    seconds: float
    peak_memory_bytes: int
    predicted_peak_bytes: int
    memory_budget_bytes: int | None
    plan: str
    device: str
    ranks: int
    finished: str
    versions: dict[str, str]


class BaseRecord(Part):
    format: Literal[1] = 1
    scoring_version: int = SCORING_VERSION
    kind: str
    key: str
    model: ModelInfo
    text: TextInfo
    run: Run


class ScoreSettings(Settings):
    protocol: str
    ctx: int
    stride: int

    @property
    def past_trained_ctx(self) -> bool:
        return self.trained_ctx is not None and self.ctx > self.trained_ctx


class ScoreMetrics(Part):
    loss: float
    window_mean_loss: float
    perplexity: float | None  # None where it is too large for a float.
    bits_per_byte: float
    word_perplexity: float | None
    tokens_scored: int
    bytes_scored: int
    words_scored: int
    windows: int
    tokens_in_full_windows: int
    mean_context: float
    lossless: bool  # The tokens decode to the text.


class Sums(Part):
    """Loss summed over pieces of text, in order."""

    nats: list[float]
    tokens: list[int]
    bytes: list[int]


class ScoreRecord(BaseRecord):
    kind: Literal["score"] = "score"
    settings: ScoreSettings
    metrics: ScoreMetrics
    documents: Sums
    blocks: Sums  # Cut at the same bytes for every model: the units that are resampled.
    shared_with_ctx: list[int]  # Contexts scored in the same run, whose shared windows flatter `run.seconds`.


Record = Annotated[ScoreRecord, Field(discriminator="kind")]
