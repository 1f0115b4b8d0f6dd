"""The record: what was asked, what was found, and how it ran. `docs/records.md` describes each field."""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from operator import attrgetter
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evalkit import __version__
from evalkit.corpus.documents import Corpus, Origin
from evalkit.options import WHOLE_DOCUMENTS, Dtype, Weights

FORMAT = 1
# Raise this when a fix changes results, and say in `outdated.py` which records it outdates.
SCORING_VERSION = 2
# The oldest version whose records can still be right. It also seeds every key, so that a record which no fix has
# touched keeps answering its request, and one that is measured again is replaced.
FIRST_VERSION = 1

RULER = "RULER"  # As a task's `suite`, it brings that suite's rule for the effective length.
SERVED: Final = "served"  # As a dtype: whatever the server computes in.
RunDtype = Dtype | Literal["served"]
PRECISION_LABELS = {"f32": "F32", "bf16": "BF16 mixed", "bf16-native": "BF16 native", SERVED: "as served"}
Count = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Nats = Annotated[float, Field(gt=-1e100, lt=1e100)]  # So that their squares are finite too.


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def _require(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("its parts do not fit together")


def digest(*parts: Any) -> str:
    # Unset fields are left out, so that a new option leaves the keys of existing records alone.
    plain = [part.model_dump(exclude_none=True) if isinstance(part, BaseModel) else part for part in parts]
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


class ModelFacts(Part):
    """What the config and tokenizer say. A stored copy lets a request be resolved without loading them."""

    architecture: str
    parameters: Count  # 0 if a server does not say.
    trained_ctx: int | None = None
    max_ctx: int | None = None  # Set where positions are a table that ends.
    rope: str | None = None  # The RoPE type, if the model has RoPE.
    sliding_window: int | None = None  # Set where every attention layer has one.
    remote_code: bool = False  # It ran code that came with it.
    uses_bos: bool = False
    adds_bos: bool = False
    has_chat_template: bool = False
    template_has_bos: bool = False
    quantization: str | None = None
    trained_on: str | None = None  # For a model from `evalkit train`.


class ModelInfo(ModelFacts):
    name: str
    source: str  # A Hub id, a folder's last name or a class name.
    revision: str | None = None
    tokenizer: str | None = None  # Where it came from, if not from the model.
    fingerprint: str  # Covers weights, config, adapter and tokenizer.
    asked_revision: str | None = None  # Unless it was the main branch.
    adapter_of: str | None = None  # The base model, if `source` is an adapter.
    arguments: tuple[str, ...] = ()  # Given to a factory.
    live: bool = False  # The model or its tokenizer was an object in the caller's program.
    server: str | None = None  # The program that served it. Its address is never kept.


class TextInfo(Part):
    name: str
    split: str | None
    limit: int | None
    sha256: str
    documents: int
    bytes: int
    field: str | None = None
    encoding: str | None = None
    origin: Origin | None = None  # None in records of scoring version 1.

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        return cls(**{field: getattr(corpus, field) for field in cls.model_fields})

    @property
    def label(self) -> str:
        whole = f"{self.name} {self.split}" if self.split else self.name
        whole += f", column {self.field}" if self.field else ""
        return f"{whole}, first {self.limit:,} documents" if self.limit else whole


class Extension(Part):
    """A method or a cache, with every setting resolved. The default is the unpatched model."""

    method: str = "none"
    group: Count | None = None
    sinks: Count | None = None
    chunk: Count | None = None
    window: Count | None = None
    shift: Count | None = None
    factor: float | None = None
    bits: Count | None = None
    rotate: bool | None = None
    keep: float | None = None
    question: bool | None = None
    # These three are set only for a user's own method.
    code: str | None = None  # A hash of its file.
    settings: dict[str, bool | Count | float | str] | None = None
    label: str | None = None

    def __hash__(self) -> int:
        return hash(self.method)

    @property
    def is_unpatched(self) -> bool:
        return self == Extension()

    @property
    def is_custom(self) -> bool:
        return self.code is not None

    @property
    def title(self) -> str:
        """As tables and plots name it."""
        return self._with_settings(self.label or self.method)

    def __str__(self) -> str:
        """As `--extend` takes it."""
        return self._with_settings(self.method, label=self.label)

    def _with_settings(self, name: str, **more: str | None) -> str:
        settings = self.model_dump(exclude={"method", "code", "settings", "label"})
        settings |= {key: "yes" if value else "no" for key, value in settings.items() if isinstance(value, bool)}
        settings |= (self.settings or {}) | more
        given = {key: value for key, value in settings.items() if value is not None}
        items = [f"{key}={value:{'.12g' * isinstance(value, float)}}" for key, value in given.items()]
        return f"{name}:{','.join(items)}" if items else name


class Settings(Part):
    """How the model was run, in every measure."""

    dtype: RunDtype
    bos: bool
    trained_ctx: int | None
    extension: Extension
    cache: Extension | None = None  # None for the full cache.
    weights: Weights | None = None  # None for the weights as they were saved.

    @property
    def is_unchanged(self) -> bool:
        return self.extension.is_unpatched and not (self.cache or self.weights)

    def unchanged(self, **others: Any) -> Self:
        return self.model_copy(update={"extension": Extension(), "cache": None, "weights": None} | others)

    def changes(self, title: Callable[[Extension], str] = attrgetter("title")) -> str:
        """In words: all that was done to the model."""
        parts = [title(self.extension)] * (self.is_unchanged or not self.extension.is_unpatched)
        parts += [f"cache {title(self.cache)}"] if self.cache else []
        return ", ".join(parts + [f"weights {self.weights}"] * bool(self.weights))

    def is_unpatched_past_trained(self, ctx: int) -> bool:
        return self.extension.is_unpatched and self.trained_ctx is not None and ctx > self.trained_ctx


class CachePart(Part):
    """What some layers' real cache would take, if unrounded numbers have 16 bits."""

    bytes_a_token: Annotated[float, Field(ge=0, lt=1e15)]
    most_tokens: Count | None  # None if they keep all.


class Run(Part):
    seconds: float
    peak_memory_bytes: Count  # 0 for a server.
    predicted_peak_bytes: int | None = None
    memory_budget_bytes: int | None = None
    plan: str | None = None
    dropped: list[str] = []  # Fast paths that were not taken, each with the reason.
    device: str
    ranks: int = 1
    finished: str
    versions: dict[str, str]
    cache: list[CachePart] = []  # Empty where it is not known.

    def cache_bytes_per_token(self, ctx: int) -> float | None:
        """Of a cache that has read so many tokens."""
        total = sum(part.bytes_a_token * min(ctx, part.most_tokens or ctx) for part in self.cache)
        return total / max(1, ctx) if self.cache else None

    @classmethod
    def ending_now(cls, seconds: float, packages: tuple[str, ...] = (), **details: Any) -> Self:
        """`packages` are the libraries whose versions could matter to the result."""
        versions = {"evalkit": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in packages}
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(seconds=round(seconds, 4), finished=finished, versions=versions, **details)


class BaseRecord(Part):
    format: Literal[1] = 1
    scoring_version: int = SCORING_VERSION
    kind: str
    key: str
    variant: int = 1  # Counts the differing results of one request, which users' own code can give.
    model: ModelInfo
    text: TextInfo
    run: Run


class ScoreSettings(Settings):
    protocol: str
    ctx: int | Literal["full"]
    stride: int  # Under `full`, the length of the pieces.
    max_windows: int | None = None  # `--limit`, where the protocol makes the text one document.
    # These two are set only for chats and labelled ids.
    score_on: Literal["assistant", "all"] | None = None
    chat: bool | None = None

    @property
    def turns_label(self) -> str:
        """Follows the text's name."""
        return {None: "", "assistant": ", the assistant's tokens", "all": ", all tokens"}[self.score_on]

    @property
    def window(self) -> int | None:
        """The length of a window. None where whole documents were read, which the record writes as `full`."""
        return None if self.ctx == WHOLE_DOCUMENTS else int(self.ctx)


class ScoreMetrics(Part):
    loss: float
    window_mean_loss: float
    perplexity: float | None  # None where it is too large for a float.
    bits_per_byte: float
    word_perplexity: float | None
    tokens_scored: Count
    bytes_scored: int
    words_scored: int
    windows: int
    tokens_in_full_windows: int
    mean_context: float
    lossless: bool  # The tokens decode to the text.


class Sums(Part):
    """Loss summed over pieces of text, in order."""

    nats: list[Nats]
    tokens: list[Count]
    bytes: list[Count]

    @model_validator(mode="after")
    def _fit(self) -> Self:
        _require(len(self.nats) == len(self.tokens) == len(self.bytes))
        return self


class ScoreRecord(BaseRecord):
    kind: Literal["score"] = "score"
    settings: ScoreSettings
    metrics: ScoreMetrics
    documents: Sums
    document_names: list[str] = []  # Empty where they are private, and in records of scoring version 1.
    blocks: Sums  # Cut at the same bytes for every model: the units that are resampled.
    shared_with_ctx: list[int | str]  # Contexts scored in the same run, whose shared windows flatter `run.seconds`.

    @model_validator(mode="after")
    def _fit(self) -> Self:
        _require(len(self.documents.nats) == self.text.documents > 0, self.metrics.tokens_scored)
        _require(len(self.document_names) in (0, self.text.documents))
        return self

    @property
    def text_label(self) -> str:
        cut = f", first {self.metrics.windows:,} windows" if self.settings.max_windows else ""
        return self.text.label + self.settings.turns_label + cut

    @property
    def longest_context(self) -> int:
        return self.settings.window or max(self.documents.tokens)


class Estimate(Part):
    value: Nats
    margin: Annotated[Nats, Field(ge=0)] | None  # Half the 95% interval. None with too little text to resample.

    @property
    def is_significant(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}}" + ("" if self.margin is None else f" ± {self.margin:{spec.lstrip('+')}}")


class CurveSettings(Settings):
    ctx: tuple[int, ...]
    spans: int
    targets: Count
    key_model: str | None = None  # Its fingerprint, hashed with its dtype if that is not the model's.
    seed: int | None = None  # None for the default, 0.


class SpanLosses(Part):
    ctx: int
    span_nats: list[Nats]


class CurvePoint(SpanLosses):
    loss: Estimate
    gain: Estimate  # The shortest context's loss less this one's, paired.
    long_ppl: float | None


class PositionBin(Part):
    """Tokens with from `start` up to `stop` tokens before them, in the longest windows."""

    start: int
    stop: int
    loss: float
    tokens: int


class CurveMetrics(Part):
    saturation_ctx: int  # No longer context is significantly better.
    documents: int
    spans: int
    tokens_scored: Count  # Behind each point.
    key_model: str | None
    key_tokens: int | None


class CurveRecord(BaseRecord):
    kind: Literal["curve"] = "curve"
    settings: CurveSettings
    metrics: CurveMetrics
    points: list[CurvePoint]
    positions: list[PositionBin]
    span_documents: list[int]
    span_starts: list[int] = []  # Each span's first target, in tokens from its document's start.
    baseline: list[SpanLosses] = []  # The unpatched model's, at contexts within its trained length.

    @model_validator(mode="after")
    def _fit(self) -> Self:
        spans, metrics = {len(point.span_nats) for point in (*self.points, *self.baseline)}, self.metrics
        _require(self.settings.ctx == tuple(point.ctx for point in self.points), min(self.settings.ctx) > 0)
        _require(spans == {len(self.span_documents)}, self.positions)
        _require(all(part.start < part.stop for part in self.positions))
        _require((metrics.key_model is None) == (metrics.key_tokens is None))
        return self


class NeedleSettings(Settings):
    task: str
    task_sha256: str | None = None  # Of a task that came from a file.
    task_label: str | None = None  # What a user's own task is called in tables.
    ctx: tuple[int, ...]
    depths: tuple[float, ...]
    trials: int
    seed: int
    chat: bool
    max_new_tokens: int
    ruler_match: str | None = None
    think: int | None = None

    @property
    def task_title(self) -> str:
        return self.task_label or self.task


class Trial(Part):
    expected: list[str]
    answer: str
    outcome: Literal["right", "wrong", "cut off"]
    answer_loss: float | None  # Nats, summed over the right answer's tokens. None from a server.
    score: float | None = None  # The task's grade, from 0 to 1. None in records before version 0.4.
    ruler_score: float | None = None
    thought: str | None = None
    thought_was_cut: bool = False


def mean_answer_loss(trials: Sequence[Trial]) -> float | None:
    losses = [trial.answer_loss for trial in trials if trial.answer_loss is not None]
    return math.fsum(losses) / len(losses) if losses else None


class Cell(Part):
    ctx: int
    depth: float | None  # None for a control, and for ready-made samples.
    accuracy: float
    interval: tuple[float, float]
    answer_loss: float | None
    trials: list[Trial]


class NeedleMetrics(Part):
    accuracy: float
    accuracy_by_ctx: dict[int, float]
    control_accuracy: float | None
    baseline_accuracy: float | None  # The unpatched model's, at the shortest length.
    baseline_found: tuple[Count, Count] | None = None  # The same as right answers and prompts that need the needle.
    effective_ctx: int | None  # 0 if the shortest length falls short; None if undefined, or if nothing is shown.
    cut_off: int
    score: float | None = None  # The mean grade, which is above the accuracy where a task gives partial credit.
    ruler_score: float | None = None


class NeedleRecord(BaseRecord):
    kind: Literal["needle"] = "needle"
    settings: NeedleSettings
    metrics: NeedleMetrics
    cells: list[Cell]
    controls: list[Cell]

    @model_validator(mode="after")
    def _fit(self) -> Self:
        grid = [(ctx, depth) for ctx in self.settings.ctx for depth in self.settings.depths or [None]]
        _require(grid, grid == [(cell.ctx, cell.depth) for cell in self.cells])
        _require([cell.ctx for cell in self.controls] == (list(self.settings.ctx) if self.settings.depths else []))
        _require({len(cell.trials) for cell in (*self.cells, *self.controls)} == {self.settings.trials})
        right, prompts = self.metrics.baseline_found or (0, 0)
        _require(0 <= right <= prompts, 0 <= (self.metrics.baseline_accuracy or 0) <= 1)
        _require((self.settings.ruler_match is None) == (self.metrics.ruler_score is None))
        return self


class TaskFacts(Part):
    name: str
    source: str  # As `--task` takes it, without folders.
    sha256: str | None = None  # Of a task that came from a file.
    suite: str | None = None  # The suite that it is from.
    family: str
    ctx: Count | None = None  # The nominal length of ready samples.
    grader: str | None = None  # The named rule of a task that is data.
    max_new_tokens: Count
    chat: bool = False
    has_few_haystacks: bool = False  # Under three, so its intervals are over its questions instead.


class TasksSettings(Settings):
    tasks: tuple[TaskFacts, ...]
    suite_version: int | None  # Of the code that makes prompts. None where all samples were ready.
    ctx: tuple[Count, ...]
    seed: int
    think: int | None = None
    # These three are as the command gave them, and None if it did not. `tasks` and `ctx` have what they came to.
    given_ctx: tuple[Count, ...] | None = None
    chat: bool | None = None
    max_new_tokens: Count | None = None
    # The goal. With none of the three, every sample was taken.
    samples: int | None = None
    within: float | None = None  # In points, of 100.
    seconds: float | None = None


class Haystack(Part):
    number: Count  # The same number is the same haystack for every model.
    size: Annotated[Count, Field(gt=0)]  # How many samples it has. `trials` may be only the first few.
    parts: Annotated[Count, Field(gt=0)]  # Of an answer that earns partial credit.
    cost: Annotated[Count, Field(gt=0)]  # Its work, as a number of tokens.
    trials: Annotated[list[Trial], Field(min_length=1)]
    controls: list[Trial] | None  # Its first few questions without their context. None where they were not wanted.


Share = Annotated[float, Field(ge=0, le=1)]


class Mean(Part):
    score: Share
    margin: Share  # Half the 95% interval.
    control: Share | None  # The score without the context. None for samples that do not say which part that is.


class TaskCell(Mean):
    task: str
    family: str
    ctx: Count
    samples: Count
    answer_loss: float | None
    control_loss: float | None
    haystacks: Annotated[list[Haystack], Field(min_length=1)]


class TaskLength(Mean):
    ctx: Count
    families: dict[str, Mean]


class TasksMetrics(Part):
    effective_ctx: int | None = None  # 0 if the shortest length falls short; None if undefined, or if nothing is shown.
    fails_first: list[str] = []  # Families.
    baseline: TaskLength | None  # The unpatched model at the shortest length. None for samples of no nominal length.
    ran_out_of_time: bool


class TasksRecord(BaseRecord):
    kind: Literal["tasks"] = "tasks"
    settings: TasksSettings
    metrics: TasksMetrics
    lengths: list[TaskLength]  # Those of `settings.ctx` that there was time for.
    cells: list[TaskCell]

    @model_validator(mode="after")
    def _fit(self) -> Self:
        lengths, baseline = tuple(length.ctx for length in self.lengths), self.metrics.baseline
        _require(lengths, lengths == self.settings.ctx[: len(lengths)], {*lengths} == {cell.ctx for cell in self.cells})
        _require(*map(self.facts_of, self.cells))
        for each in self.lengths:
            _require(each.families.keys() == {cell.family for cell in self.cells if cell.ctx == each.ctx})
        _require(not baseline or baseline.families.keys() == self.lengths[0].families.keys())
        return self

    @property
    def samples(self) -> int:
        return sum(cell.samples for cell in self.cells)

    def facts_of(self, cell: TaskCell) -> Any:
        return next((t for t in self.settings.tasks if t.name == cell.task and t.ctx in (None, cell.ctx)), None)


class Side(Part):
    name: str
    key: str
    settings: ScoreSettings
    loss: float
    bits_per_byte: float


class DocumentGap(Part):
    number: int  # From 1, in the order of the text.
    name: str | None = None
    first: float
    second: float
    bytes: int


class TokenGap(Part):
    document: int
    document_name: str | None = None
    context: str
    token: str
    kl: float
    first: float  # The token's loss under each set-up.
    second: float


class PositionGap(Part):
    """Of the scored tokens with from `start` up to `stop` tokens before them."""

    start: int
    stop: int
    tokens: int
    kl: Estimate
    difference: Estimate  # The second's loss less the first's.


class Divergence(Part):
    kl: Estimate  # Of the second from the first, in nats a token.
    top1_agreement: float
    worst_tokens: list[TokenGap]
    by_position: list[PositionGap] = []  # Empty in records before version 0.4.


class Comparison(Part):
    first: Side
    second: Side
    text: TextInfo
    unit: Literal["nats a token", "bits a byte"]
    difference: Estimate  # The second less the first.
    resampled_units: int
    documents: list[DocumentGap]
    divergence: Divergence | None = None


class CompareRecord(BaseRecord):
    kind: Literal["compare"] = "compare"
    comparison: Comparison


class ConceptSettings(Part):
    encoder: str
    encoder_fingerprint: str
    ctx: int  # In sentences.
    stride: int


class ConceptMetrics(Part):
    loss: float
    mse: float
    cosine: float
    norm_error: float
    accuracy: float  # How often the true next sentence is the document's nearest to the prediction.
    mean_reciprocal_rank: float
    chance: float
    spread: float  # The variance of the predictions, over that of the true embeddings.
    collapsed: bool
    sentences_scored: int


class ConceptRecord(BaseRecord):
    kind: Literal["concepts"] = "concepts"
    settings: ConceptSettings
    metrics: ConceptMetrics
    baselines: dict[str, ConceptMetrics]


Record = Annotated[
    ScoreRecord | CurveRecord | NeedleRecord | TasksRecord | CompareRecord | ConceptRecord, Field(discriminator="kind")
]
