"""What a back end is: a model that scores tokens or continues prompts, and says which of these it can do."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Self

from evalkit import host
from evalkit.backends.requests import Batch, Divergences, GenerateRequest, Reply, ScoreRequest, Scores
from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError
from evalkit.methods.caches import FullCache
from evalkit.methods.interface import Method, Target
from evalkit.methods.treatments import Treatment
from evalkit.models.tokens import Tokenizer
from evalkit.options import MeasureOptions
from evalkit.outdated import why_outdated
from evalkit.records.schema import BaseRecord, ModelFacts, ModelInfo, Run, RunDtype, Settings


class Capability(Enum):
    """Each value ends the sentence "This back end cannot ..."."""

    SCORE = "give the losses of a text's tokens"
    GENERATE = "continue a prompt"
    PREDICT = "give the likeliest token at each place of a given answer, which the task `copying` needs"
    THINK = "let a model think first, which --think needs"
    PIECES = "read a document in pieces, which --ctx full needs"
    METHODS = "change its model, which --extend, --cache and --weights need"
    COMPARE = "give two models' whole distributions side by side"


@dataclass(frozen=True)
class SetUp[AnySettings: Settings]:
    """One way to run a model: the settings that its record keeps, and the objects that those settings name."""

    settings: AnySettings
    treatment: Treatment = field(default_factory=Treatment, hash=False)

    @property
    def method(self) -> Method:
        return self.treatment.method


@dataclass(frozen=True)
class Workload:
    """What one run will ask. It is known before the text is tokenised, so a run that cannot work fails at once."""

    set_up: SetUp[Any]
    needs: frozenset[Capability]
    longest: int  # The most tokens in one sequence, with any reply.
    memory: int | None  # The budget for the whole process, in bytes.
    host_bytes: int  # The part of it that the measure needs for its text and results.
    piece: int | None = None  # Read each sequence so many tokens at a time.
    second: tuple[Backend, Workload] | None = None  # What `compare` sets beside this model.
    shares_haystacks: bool = False  # Many prompts differ only in their last few tokens.
    after_context: int = 0  # So many of each sequence's last tokens are no context, where that is a fixed number.
    spare_bytes: int = 0  # Of the budget, to be left unused. Only a rehearsal of a run sets it.


@dataclass(frozen=True)
class Work:
    """How much a model has to compute. The counts may be estimates, so they need not be whole."""

    sequences: float = 0
    tokens: float = 0  # That go through the layers together: windows, prompts and right answers.
    pairs: float = 0  # Of such a token and one that it attends to.
    predictions: float = 0  # Positions that go through the head.
    reply_tokens: float = 0  # That are written one at a time, if every reply runs to its limit.
    reply_pairs: float = 0

    @classmethod
    def of(cls, length: float, predictions: float, known: float = 0, reply: float = 0) -> Self:
        """One sequence, whose first `known` tokens were read before."""
        return cls(1, length - known, (length**2 - known**2) / 2, predictions, reply, reply * (length + reply / 2))

    def __add__(self, other: Work) -> Work:
        return Work(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))

    def __mul__(self, times: float) -> Work:
        return Work(*(count * times for count in vars(self).values()))


class Backend:
    """A subclass sets the first three attributes, and writes the call for each capability. The rest is optional."""

    info: ModelInfo
    tokenizer: Tokenizer
    capabilities: frozenset[Capability]
    dtype: RunDtype = "f32"
    # Whether equal fingerprints mean equal results. Only then are stored records and unfinished runs used again.
    is_reproducible = False
    # Whether every process under `torchrun` makes the same call, so that they can share the work.
    spans_ranks = False

    @property
    def has_tokenizer(self) -> bool:
        """False only in a rehearsal, where `tokenizer` may be a stand-in that cannot tokenise."""
        return True

    def score(self, requests: Sequence[ScoreRequest]) -> Sequence[Scores]:
        raise NotImplementedError

    def generate(self, requests: Sequence[GenerateRequest]) -> Sequence[Reply]:
        raise NotImplementedError

    def compare(self, requests: Sequence[ScoreRequest]) -> Sequence[Divergences]:
        raise NotImplementedError

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        """Which requests go into one call, and in what order. Neighbouring batches should cost about the same."""
        return [Batch([index], len(request.tokens)) for index, request in enumerate(requests)]

    def set_up(self, options: MeasureOptions, treatment: Treatment, ctx: int, reply: int = 0) -> SetUp[Settings]:
        """Resolve what the options left open, for inputs of up to `ctx` tokens and a reply after them."""
        return resolve(self.info, self.target(options, ctx)._replace(reply=reply), treatment, self.dtype, options.bos)

    def target(self, options: MeasureOptions, ctx: int) -> Target:
        return Target(ctx, options.trained_ctx or self.info.trained_ctx, self.info.rope, self.info.sliding_window)

    def known_length(self, options: MeasureOptions) -> int | None:
        """The longest input on which the unpatched model is known to work."""
        return self.target(options, 0).trained_ctx

    def check(self, workload: Workload) -> None:
        """Refuse what cannot work. It is called for all of a command's runs before the first one starts."""
        changes_model = not workload.set_up.settings.is_unchanged
        needs = workload.needs | {Capability.METHODS} if changes_model else workload.needs
        if lacking := sorted(need.value for need in needs - self.capabilities):
            raise EvalkitError(f"The back end of {self.info.name} cannot {lacking[0]}.")

    def cost(self, workload: Workload, work: Work) -> float:
        """The time that the work takes, counted in multiplications. It weighs a command's runs against each other."""
        return (work.tokens + work.reply_tokens) * (self.info.parameters or 1)

    def with_options(self, options: MeasureOptions) -> Self:
        """The same model under other options, such as another dtype, to `check` whether those would work."""
        return self

    def load(self, workload: Workload) -> AbstractContextManager[Any]:
        """Gives what takes the requests: itself, or an object with the same calls, `batches` and `describe_run`."""
        return nullcontext(self)

    def staying_loaded(self) -> AbstractContextManager[None]:
        """It is entered once around all of a measure's runs. What one `load` has prepared may be kept for the next."""
        return nullcontext()

    def describe_run(self, seconds: float) -> Run:
        return Run.ending_now(seconds, device=type(self).__name__, peak_memory_bytes=host.resident_bytes())

    def require_unchanged(self) -> None:
        """Fail if the model is no longer the one that `info` describes. No result is kept before this has passed."""

    def why_outdated(self, record: BaseRecord, corpus: Corpus) -> str | None:
        """Why a stored record must be measured again. None if it is still right."""
        return why_outdated(record)


def resolve(facts: ModelFacts, target: Target, treatment: Treatment, dtype: RunDtype, bos: str) -> SetUp[Settings]:
    method, cache, longest = treatment.method.resolved_for(target), treatment.cache, target.ctx + target.reply
    if facts.max_ctx is not None and longest > facts.max_ctx:
        raise EvalkitError(
            f"This model has positions for {facts.max_ctx} tokens only, so it cannot read {longest}. "
            f"Use --ctx {facts.max_ctx} or less."
        )
    if treatment.weights and facts.quantization:
        raise EvalkitError(f"The model is quantised already ({facts.quantization}). Give --weights a 16-bit copy.")
    settings = Settings(
        dtype=dtype,
        bos=facts.uses_bos if bos == "auto" else bos == "yes",
        trained_ctx=target.trained_ctx,
        extension=method.describe(),
        cache=None if isinstance(cache, FullCache) else cache.describe(),
        weights=treatment.weights,
    )
    return SetUp(settings, replace(treatment, method=method))
