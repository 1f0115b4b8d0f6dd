"""What every measure does around its own jobs: look for a record, start the engine, and store the result."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar, cast

from evalkit import __version__
from evalkit.corpus.documents import Corpus
from evalkit.engine import ranks
from evalkit.engine.jobs import Worker
from evalkit.engine.journal import Journal
from evalkit.errors import EvalkitError
from evalkit.measures.subject import DEFAULT_CTX, Subject
from evalkit.options import OF_ONE_MODEL, MeasureOptions
from evalkit.records.schema import SCORING_VERSION, BaseRecord, Extension, Run, Settings, TextInfo, digest
from evalkit.records.store import Store
from evalkit.usercode import without_folders

if TYPE_CHECKING:
    import torch

    from evalkit.engine.engine import Engine, Request
    from evalkit.engine.runner import Runner

log = logging.getLogger(__name__)
_MOST_BYTES_A_TOKEN = 6
_BYTES_A_TEXT_BYTE = 48  # Memory that a document takes while it is tokenised and tallied.
AnyRecord = TypeVar("AnyRecord", bound=BaseRecord)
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

    def for_other_model(self, model: str) -> "Session":
        """The same text, budget and folder, without the options that describe this model."""
        own = (*OF_ONE_MODEL, "tokenizer", "bos")
        options = self.options.model_copy(update={name: MeasureOptions.model_fields[name].default for name in own})
        return Session(model, None, options, self.corpus)

    def key(self, kind: str, settings: Settings) -> str:
        """All that can change the number."""
        return digest(SCORING_VERSION, kind, self.subject.info.fingerprint, self.text.sha256, settings)

    def stored(self, kind: type[AnyRecord], key: str, settings: Settings) -> AnyRecord | None:
        if len(set(self.ranks.gather(key))) > 1:
            raise EvalkitError("The ranks do not have the same model, text and options. Give each the same.")
        found = self.store.find(key) if self.store and self.can_reuse(settings) and not self.options.force else None
        record = cast(AnyRecord | None, self.ranks.from_leader(found))
        if record is None:
            return None
        log.info("Using the stored record of %s; --force measures again.", self.subject.info.name)
        model = self.subject.info.model_copy(update={"asked_revision": record.model.asked_revision})
        if (record.model, record.text) != (model, self.text):  # The same content by another name.
            record = record.model_copy(update={"model": model, "text": self.text})
            self.save(record)
        return record

    def longest_window(self, ctx: int) -> int:
        """A context longer than every document needs only the memory of the longest."""
        if ctx <= DEFAULT_CTX or self.corpus.longest_bytes > _MOST_BYTES_A_TOKEN * ctx:
            return min(ctx, self.corpus.longest_bytes + 2)
        return min(ctx, self.longest_document + 1)

    @cached_property
    def longest_document(self) -> int:
        """In tokens."""
        encode = self.subject.tokenizer.encode
        return max(len(one.ids) for chunk in self.corpus.chunks(2**18) for one in encode(chunk))

    def save(self, record: BaseRecord) -> None:
        if self.store:
            self.store.save(record)

    def _journal(self, keys: list[str], kept: bool) -> Journal:
        path = self.store.local("journal.sqlite") if self.store else None
        return Journal(path if kept else None, digest(keys))

    def request(
        self,
        settings: Settings,
        ctx: int,
        longest: int | None = None,
        cached_tokens: int = 0,
        reserved: int = 0,
    ) -> "Request":
        from evalkit.engine.devices import choose_devices
        from evalkit.engine.engine import Request

        chosen = choose_devices(self.options.device, self.subject.source.storage(fetch=False).loaded_on)
        reserved += _BYTES_A_TEXT_BYTE * self.corpus.longest_bytes if chosen[0].type == "cpu" else 0
        return Request(settings, ctx, longest or ctx, chosen, self.options.memory, cached_tokens, reserved)

    def engine(self, request: "Request") -> "Engine":
        from evalkit.engine.engine import Engine

        engine = Engine(self.subject.source, request, len(self.subject.tokenizer.inner))
        if self.options.progress:
            engine.announce()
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
        from evalkit.engine.peak import PeakMeter
        from evalkit.engine.progress import Progress
        from evalkit.engine.runner import Runner

        journal = self._journal(keys, resumable and self.can_reuse(request.settings))
        devices.release(request.devices[0])
        with ExitStack() as stack:
            stack.enter_context(devices.exact_arithmetic(request.devices[0]))
            stack.enter_context(devices.bounded(request.devices, request.budget))
            peak = stack.enter_context(PeakMeter(request.devices))
            its_worker = worker(self.engine(request))
            label = f"{self.subject.info.name}, {for_record(request.settings).extension}".removesuffix(", none")
            progress = stack.enter_context(Progress(label, self.options.progress and self.ranks.leads))
            yield Runner(its_worker, journal, self.ranks, progress, peak)

    def finish(self, keys: list[str]) -> None:
        if self.store and (self.store.folder / ".local").exists():
            self._journal(keys, kept=True).clear()

    def describe_run(self, runner: "Runner", share: float = 1.0) -> Run:
        """`share` is one record's part of the time, where a run makes several."""
        engine = runner.worker.engine
        mine = finished_run(
            runner.seconds * share,
            max(self.ranks.gather(runner.peak.read())),
            engine.plan.device,
            predicted_peak_bytes=engine.predicted_peak,
            memory_budget_bytes=self.options.memory,
            plan=engine.plan.step,
            ranks=self.ranks.size,
        )
        return self.ranks.from_leader(mine)

    def can_reuse(self, settings: Settings) -> bool:
        return self.subject.can_be_keyed and not settings.extension.is_custom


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
    return settings.model_copy(update={"extension": Extension(method=without_folders(settings.extension.method))})
