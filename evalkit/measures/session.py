"""What every measure does around its own jobs: look for a record, start the engine, and store the result."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar, cast

from evalkit import __version__
from evalkit.corpus.documents import Corpus
from evalkit.engine import ranks
from evalkit.engine.jobs import Worker
from evalkit.engine.journal import Journal
from evalkit.errors import EvalkitError
from evalkit.measures.subject import DEFAULT_CTX, Subject
from evalkit.options import MeasureOptions
from evalkit.records.schema import SCORING_VERSION, BaseRecord, Extension, Run, Settings, TextInfo, digest
from evalkit.records.store import Store
from evalkit.usercode import without_folders

if TYPE_CHECKING:
    from evalkit.engine.engine import Engine
    from evalkit.engine.runner import Runner

log = logging.getLogger(__name__)
_MOST_BYTES_A_TOKEN = 6
AnyRecord = TypeVar("AnyRecord", bound=BaseRecord)
AnySettings = TypeVar("AnySettings", bound=Settings)


class Session:
    """One model on one text."""

    def __init__(self, model: Any, tokenizer: Any, options: MeasureOptions, corpus: Corpus) -> None:
        self.options, self.corpus = options, corpus
        self.text = TextInfo(**{field: getattr(corpus, field) for field in TextInfo.model_fields})
        store = Store(options.out.expanduser()) if options.out else None
        self.subject = Subject(model, tokenizer, options, store)
        # A live model is often scored by one rank of a training run, while the others wait elsewhere.
        self.ranks = ranks.Ranks() if self.subject.is_live else ranks.join()
        self.store = store if self.ranks.leads else None

    def key(self, kind: str, settings: Settings) -> str:
        """All that can change the number."""
        return digest(SCORING_VERSION, kind, self.subject.info.fingerprint, self.text.sha256, settings)

    def stored(self, kind: type[AnyRecord], key: str, settings: Settings) -> AnyRecord | None:
        if len(set(self.ranks.gather(key))) > 1:
            raise EvalkitError("The ranks do not have the same model, text and options. Give each the same.")
        found = (
            self.store.find(key)
            if self.store and self._can_reuse(settings) and not self.options.force
            else None
        )
        record = cast(AnyRecord | None, self.ranks.from_leader(found))
        if record is None:
            return None
        log.info("Using the stored record of %s; --force measures again.", self.subject.info.name)
        if (record.model, record.text) != (self.subject.info, self.text):  # The same content by another name.
            record = record.model_copy(update={"model": self.subject.info, "text": self.text})
            self.save(record)
        return record

    def longest_window(self, ctx: int) -> int:
        """A context longer than every document needs only the memory of the longest."""
        if ctx <= DEFAULT_CTX or self.corpus.longest_bytes > _MOST_BYTES_A_TOKEN * ctx:
            return min(ctx, self.corpus.longest_bytes + 2)
        encode = self.subject.tokenizer.encode
        return min(ctx, 1 + max(len(one.ids) for texts in self.corpus.chunks(2**18) for one in encode(texts)))

    def save(self, record: BaseRecord) -> None:
        if self.store:
            self.store.save(record)

    def journal(self, keys: list[str], settings: Settings) -> Journal:
        path = self.store.local("journal.sqlite") if self.store else None
        return Journal(path if self._can_reuse(settings) else None, digest(keys))

    @contextmanager
    def running(
        self,
        settings: Settings,
        ctx: int,
        longest: int,
        keys: list[str],
        worker: Callable[["Engine"], Worker[Any]],
        caches: int = 0,
    ) -> Iterator["Runner"]:
        """A runner for the records with these keys. Save them inside the block: its end clears the journal."""
        from evalkit.engine import devices
        from evalkit.engine.engine import Engine, Request
        from evalkit.engine.peak import PeakMeter
        from evalkit.engine.progress import Progress
        from evalkit.engine.runner import Runner

        options, source = self.options, self.subject.source
        chosen = devices.choose_devices(options.device, source.storage(fetch=False).loaded_on)
        request = Request(settings, ctx, longest, chosen, options.memory, caches)
        journal, label = self.journal(keys, settings), self.subject.info.name
        with ExitStack() as stack:
            stack.enter_context(devices.exact_arithmetic(chosen[0]))
            stack.enter_context(devices.bounded(chosen, options.memory))
            peak = stack.enter_context(PeakMeter(chosen))
            its_worker = worker(Engine(source, request, len(self.subject.tokenizer.inner)))
            progress = stack.enter_context(Progress(label, options.progress and self.ranks.leads))
            yield Runner(its_worker, journal, self.ranks, progress, peak)
        journal.clear()

    def describe_run(self, runner: "Runner", share: float = 1.0) -> Run:
        """`share` is one record's part of the time, where a run makes several."""
        from evalkit.engine.devices import describe

        engine = runner.worker.engine
        mine = Run(
            seconds=round(runner.seconds * share, 4),
            peak_memory_bytes=max(self.ranks.gather(runner.peak.read())),
            predicted_peak_bytes=engine.predicted_peak,
            memory_budget_bytes=self.options.memory,
            plan=engine.plan.step,
            device=describe(engine.plan.device),
            ranks=self.ranks.size,
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={
                "evalkit": __version__,
                "python": platform.python_version(),
                **{package: version(package) for package in ("torch", "transformers")},
            },
        )
        return self.ranks.from_leader(mine)

    def _can_reuse(self, settings: Settings) -> bool:
        return self.subject.can_be_keyed and not settings.extension.is_custom


def for_record(settings: AnySettings) -> AnySettings:
    """Without the path of a user's extension, which belongs to this machine."""
    if not settings.extension.is_custom:
        return settings
    return settings.model_copy(
        update={"extension": Extension(method=without_folders(settings.extension.method))}
    )
