"""What every measure does around its own jobs: look for a record, start the engine, and store the result."""

import logging
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar, cast

from evalkit import __version__
from evalkit.corpus.documents import Corpus
from evalkit.engine import ranks
from evalkit.engine.jobs import Worker
from evalkit.engine.journal import Journal
from evalkit.errors import BudgetError, EvalkitError
from evalkit.measures.budget import CHUNK_BYTES
from evalkit.measures.recheck import fault_of
from evalkit.measures.subject import DEFAULT_CTX, Subject
from evalkit.models.tokens import Reading
from evalkit.options import OF_ONE_MODEL, MeasureOptions
from evalkit.records.privacy import AnyRecord, is_withheld
from evalkit.records.schema import (
    SCORING_VERSION,
    CompareRecord,
    CurveRecord,
    Run,
    ScoreRecord,
    Settings,
    TextInfo,
    digest,
)
from evalkit.records.store import LOCAL, Store
from evalkit.records.versions import FIRST_VERSION
from evalkit.usercode import without_folders

if TYPE_CHECKING:
    import torch

    from evalkit.engine.engine import Engine, Request
    from evalkit.engine.runner import Runner

log = logging.getLogger(__name__)
_MOST_BYTES_A_TOKEN = 6
_JOURNAL = "journal.sqlite"
AnySettings = TypeVar("AnySettings", bound=Settings)


class Session:
    """One model on one text."""

    def __init__(self, model: Any, tokenizer: Any, options: MeasureOptions, corpus: Corpus) -> None:
        self.options, self.corpus = options, corpus
        self.text = TextInfo.of(corpus)
        store = Store(options.out.expanduser()) if options.out else None
        self.subject = Subject(model, tokenizer, options, store)
        # A live model is often scored by one rank of a training run, while the others wait elsewhere.
        self.ranks = ranks.Ranks() if self.subject.is_callers else ranks.join()
        self.store = store if self.ranks.leads else None
        self.has_public_text = corpus.origin == "built in"
        self._longest: dict[Reading, int] = {}
        self.companions: list[Session] = []  # Other models that its records depend on.

    def for_other_model(self, model: str) -> "Session":
        """The same text, budget and folder, without the options that describe this model."""
        own = (*OF_ONE_MODEL, "tokenizer", "bos")
        options = self.options.model_copy(update={name: MeasureOptions.model_fields[name].default for name in own})
        self.companions.append(other := Session(model, None, options, self.corpus))
        return other

    def key(self, kind: str, settings: Settings) -> str:
        """All that can change the number."""
        return digest(FIRST_VERSION, kind, self.subject.info.fingerprint, self.text.sha256, settings)

    def can_reuse(self, settings: Settings) -> bool:
        keyed = all(session.subject.can_be_keyed for session in (self, *self.companions))
        return keyed and not settings.extension.is_custom

    def stored(self, kind: type[AnyRecord], key: str, *set_ups: Settings) -> AnyRecord | None:
        if len(set(self.ranks.gather(key))) > 1:
            raise EvalkitError("The ranks do not have the same model, text and options. Give each the same.")
        may_reuse = all(map(self.can_reuse, set_ups)) and not self.options.force
        found = self.store.find(key) if self.store and may_reuse else None
        record = cast(AnyRecord | None, self.ranks.from_leader(found))
        if record is None:
            return None
        if fault := fault_of(record, [one.subject for one in (self, *self.companions)], self.corpus):
            log.info("The stored record of %s is outdated: %s. Measuring again.", self.subject.info.name, fault)
            return None
        if self.options.publish_text and is_withheld(record):
            log.info("The stored record of %s has lost its text. Measuring again.", self.subject.info.name)
            return None
        log.info("Using the stored record of %s; --force measures again.", self.subject.info.name)
        current = self._as_named_now(record)
        if self.store and not (current == record and self.store.has(current, self._quotes_text)):
            with suppress(OSError):  # A read-only folder still answers.
                self.save(current, *set_ups)
        return current

    def _as_named_now(self, record: AnyRecord) -> AnyRecord:
        """It may be of the same content by another name, or of an older version whose faults it is free of."""
        model = self.subject.info.model_copy(update={"asked_revision": record.model.asked_revision})
        changes: dict[str, Any] = {"model": model, "text": self.text, "scoring_version": SCORING_VERSION}
        if isinstance(record, ScoreRecord):
            changes["document_names"] = self.corpus.names
        elif isinstance(record, CurveRecord) and self.companions:
            changes["metrics"] = record.metrics.model_copy(update={"key_model": self.companions[0].subject.argument})
        elif isinstance(record, CompareRecord):
            sides = {
                side: getattr(record.comparison, side).model_copy(update={"name": session.subject.info.name})
                for side, session in zip(("first", "second"), (self, *self.companions), strict=True)
            }
            changes["comparison"] = record.comparison.model_copy(update=sides | {"text": self.text})
        return record.model_copy(update=changes)

    @property
    def _quotes_text(self) -> bool:
        return self.has_public_text or self.options.publish_text

    def save(self, record: AnyRecord, *set_ups: Settings) -> AnyRecord:
        """Returns it as it was stored."""
        if self.store:
            record = record if all(map(self.can_reuse, set_ups)) else self.store.beside_earlier(record)
            self.store.save(record, self._quotes_text)
        return record

    def finish(self, keys: list[str]) -> None:
        """Forget the run's finished jobs, now that its records are saved."""
        if self.store:
            with suppress(EvalkitError):  # The result stands, whatever state the journal is in.
                Journal(self.store.folder / LOCAL / _JOURNAL, digest(SCORING_VERSION, keys)).clear()

    def longest_window(self, ctx: int, reading: Reading) -> int:
        """A context longer than every document needs only the memory of the longest."""
        if ctx <= DEFAULT_CTX or self.corpus.longest_bytes > _MOST_BYTES_A_TOKEN * ctx:
            # A template adds tokens to a chat, so that may have more of them than bytes.
            return ctx if "chats" in self.corpus.kinds else min(ctx, self.corpus.longest_bytes + 2)
        return min(ctx, self.longest_document(reading) + 1)

    def longest_document(self, reading: Reading) -> int:
        """In tokens."""
        if reading not in self._longest:
            counts = (self.subject.tokenizer.count(chunk, reading) for chunk in self.corpus.chunks(CHUNK_BYTES))
            self._longest[reading] = max(map(max, counts))
        return self._longest[reading]

    @cached_property
    def devices(self) -> tuple["torch.device", ...]:
        from evalkit.engine.devices import choose_devices

        return choose_devices(self.options.device, self.subject.source.storage(fetch=False).loaded_on)

    @cached_property
    def baseline(self) -> int:
        """What the process holds before the first run. All of a command's runs are planned from this one figure."""
        from evalkit.engine import devices

        for session in (self, *self.companions):
            _ = session.subject.source.structure, session.subject.tokenizer, session.devices
        devices.release(self.devices[0])
        return devices.used_bytes(self.devices[0])

    def request(
        self, settings: Settings, ctx: int, host_bytes: int, longest: int | None = None, cached_tokens: int = 0
    ) -> "Request":
        """`host_bytes` is what the measure needs for its text and results. Only a budget for the CPU covers that."""
        from evalkit.engine.engine import Request

        reserved = host_bytes if self.devices[0].type == "cpu" else 0
        budget, baseline = self.options.memory, self.baseline
        return Request(settings, ctx, longest or ctx, self.devices, budget, baseline, cached_tokens, reserved)

    def engine(self, request: "Request") -> "Engine":
        from evalkit.engine.engine import Engine

        engine = Engine(self.subject.source, request, len(self.subject.tokenizer.inner))
        if self.options.progress:
            engine.announce()
            for dropped in engine.dropped:
                log.warning("Slower, without %s.", dropped)
        return engine

    @contextmanager
    def running(
        self,
        request: "Request",
        keys: list[str],
        worker: Callable[["Engine"], Worker[Any]],
        resumable: bool = True,
    ) -> Iterator["Runner"]:
        """A runner for the records with these keys. Call `finish` once they are saved."""
        from evalkit.engine import devices
        from evalkit.engine.engine import out_of_memory
        from evalkit.engine.peak import PeakMeter
        from evalkit.engine.progress import Progress
        from evalkit.engine.runner import Runner

        path = self.store.local(_JOURNAL) if self.store else None
        is_kept = resumable and self.can_reuse(request.settings)
        journal = Journal(path if is_kept else None, digest(SCORING_VERSION, keys))
        devices.release(request.devices[0])
        with ExitStack() as stack:
            stack.enter_context(devices.exact_arithmetic(request.devices[0]))
            stack.enter_context(devices.bounded(request.devices, request.budget))
            peak = stack.enter_context(PeakMeter(request.devices))
            try:
                its_worker = worker(self.engine(request))
                label = f"{self.subject.info.name}, {for_record(request.settings).extension}".removesuffix(", none")
                progress = stack.enter_context(Progress(label, self.options.progress and self.ranks.leads))
                runner = Runner(its_worker, journal, self.ranks, progress, peak, self._require_unchanged)
                yield runner
            except Exception as error:
                self._require_unchanged()  # A file that is being written breaks in many ways, and that is the cause.
                if devices.is_out_of_memory(error) and not isinstance(error, EvalkitError):
                    raise out_of_memory(request, "outside the model's passes") from error
                raise
        del runner.worker  # The caller's name for the runner must not keep the weights in memory.

    def _require_unchanged(self) -> None:
        for session in (self, *self.companions):
            session.subject.require_unchanged()

    def describe_run(self, runner: "Runner", share: float = 1.0) -> Run:
        """`share` is one record's part of the time, where a run makes several."""
        engine = runner.worker.engine
        mine = finished_run(
            runner.seconds * share,
            max(self.ranks.gather(runner.peak.read())),
            engine.plan.device,
            predicted_peak_bytes=engine.predicted_peak,
            memory_budget_bytes=self.options.memory,
            plan=engine.step,
            dropped=engine.dropped,
            ranks=self.ranks.size,
        )
        return self.ranks.from_leader(mine)


def require_budget(runs: Iterable[tuple[Session, "Request"]]) -> None:
    """Refuse before any of a command's runs starts, and name a budget that will do for all of them."""
    from evalkit.engine import engine

    refusals = []
    for session, request in runs:
        try:
            engine.require_budget(session.subject.source, request)
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.enough)


def finished_run(seconds: float, peak: int, device: "torch.device", **details: Any) -> Run:
    from evalkit.engine.devices import describe

    versions = {"evalkit": __version__, "python": platform.python_version()}
    return Run(
        seconds=round(seconds, 4),
        peak_memory_bytes=peak,
        device=describe(device),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=versions | {package: version(package) for package in ("torch", "transformers")},
        **details,
    )


def for_record(settings: AnySettings) -> AnySettings:
    """Without the path of a user's extension, which belongs to this machine."""
    if not settings.extension.is_custom:
        return settings
    extension = settings.extension.model_copy(update={"method": without_folders(settings.extension.method)})
    return settings.model_copy(update={"extension": extension})
