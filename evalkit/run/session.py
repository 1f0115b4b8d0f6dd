"""One model on one text: its back end, its stored records and its unfinished work."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.backends.choose import open_backend
from evalkit.backends.interface import Backend, Capability, SetUp, Workload
from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError
from evalkit.methods.treatments import Treatment
from evalkit.models.names import hub_id, is_address
from evalkit.options import OF_A_SERVER, OF_ONE_MODEL, OF_THIS_MACHINE, MeasureOptions
from evalkit.records.privacy import is_withheld
from evalkit.records.schema import SCORING_VERSION, BaseRecord, Settings, TextInfo, digest
from evalkit.records.store import LOCAL, Store
from evalkit.run import budget, ranks
from evalkit.run.journal import Journal
from evalkit.run.progress import Progress
from evalkit.run.runner import Runner
from evalkit.units import parse_path

log = logging.getLogger(__name__)

_JOURNAL = "journal.sqlite"


@dataclass(frozen=True)
class Rehearsed:
    """Given in a model's place, it makes a session that is only asked what it would do. Nothing is run or saved."""

    model: Any
    open_backend: Callable[[Any, Any, MeasureOptions, Store | None], Backend]


class Session:
    def __init__(self, model: Any, tokenizer: Any, options: MeasureOptions, corpus: Corpus) -> None:
        if is_address(model) and ranks.is_follower():  # Or every rank would send every request, and write a record.
            raise EvalkitError("A server is asked by one process. Run this without torchrun, and see --concurrency.")
        self.options, self.corpus, self.text = options, corpus, TextInfo.of(corpus)
        store = Store(parse_path(options.out)) if options.out else None
        self._rehearsed = model if isinstance(model, Rehearsed) else None
        if self._rehearsed:
            self.backend = self._rehearsed.open_backend(self._rehearsed.model, tokenizer, options, store)
        else:
            self.backend = open_backend(model, tokenizer, options, store)
        self.ranks = ranks.join() if self.backend.spans_ranks and not self._rehearsed else ranks.Ranks()
        self.store = store if self.ranks.leads else None
        self.has_public_text = corpus.origin == "built in"
        self.runs_users_code = False  # In something other than the model and its method, such as the task.
        self.companions: list[Session] = []  # Other models that its records depend on.
        self._given = {"model": model, "tokenizer": options.tokenizer if tokenizer is None else tokenizer}
        self.later_runs: dict[tuple[str, ...], list[float]] = {}  # By a run's scope, for its `Progress`.

    @property
    def has_text(self) -> bool:
        """A rehearsal goes on without the text, as it does without the tokenizer."""
        return self.corpus is not budget.TYPICAL_TEXT

    @property
    def can_tokenise(self) -> bool:
        return self.has_text and self.backend.has_tokenizer

    def for_other_model(self, model: str) -> Session:
        """The same text, budget and folder, without the options that describe this model."""
        own = (*OF_ONE_MODEL, *OF_A_SERVER, "tokenizer", "bos")
        options = self.options.without(own + OF_THIS_MACHINE * is_address(model))
        given = replace(self._rehearsed, model=model) if self._rehearsed else model
        self.companions.append(other := Session(given, None, options, self.corpus))
        return other

    def set_up(self, treatment: Treatment, ctx: int, reply: int = 0) -> SetUp[Settings]:
        return self.backend.set_up(self.options, treatment, ctx, reply)

    def workload(self, set_up: SetUp[Any], longest: int, host_bytes: int, *needs: Capability) -> Workload:
        return Workload(set_up, frozenset(needs or [Capability.SCORE]), longest, self.options.memory, host_bytes)

    def can_reuse(self, treatment: Treatment) -> bool:
        is_reproducible = all(session.backend.is_reproducible for session in (self, *self.companions))
        return is_reproducible and not (treatment.is_users or self.runs_users_code)

    def stored(
        self, key: str, treatment: Treatment, renamed: Callable[[Any], dict[str, Any]], answers: Callable[[Any], bool]
    ) -> Any:
        """The record with this key, if it is there and can be trusted."""
        if len(set(self.ranks.gather(key))) > 1:
            raise EvalkitError("The ranks do not have the same model, text and options. Give each the same.")
        may_reuse, info = self.can_reuse(treatment) and not self.options.force, self.backend.info
        if not (record := self.ranks.from_leader(self.store.find(key) if self.store and may_reuse else None)):
            return None
        if not answers(record):
            return None
        tell = log.debug if self._rehearsed else log.info
        for session in (self, *self.companions):
            if fault := session.backend.why_outdated(record, self.corpus):
                tell("The stored record of %s is outdated: %s. Measuring again.", info.name, fault)
                return None
        if self.options.publish_text and is_withheld(record):
            tell("The stored record of %s has lost its text. Measuring again.", info.name)
            return None
        if self._rehearsed:
            return record
        # It may be of the same content by another name, or of an older version whose faults it is free of.
        model = info.model_copy(update={"asked_revision": record.model.asked_revision})
        names = {"model": model, "text": self.text, "scoring_version": SCORING_VERSION}
        current = record.model_copy(update=names | renamed(record))
        if self.store and not (current == record and self.store.has(current, self._quotes_text)):
            with suppress(OSError):  # A read-only folder still answers.
                self._write(current)
        place = f", {self.store.path(current)}" if self.store else ""
        log.info("Using the stored record of %s%s; --force measures again.", info.name, place)
        return current

    @property
    def _quotes_text(self) -> bool:
        return self.has_public_text or self.options.publish_text

    def save[AnyRecord: BaseRecord](self, record: AnyRecord, treatment: Treatment) -> AnyRecord:
        """Returns it as it was stored."""
        if self.store:
            record = record if self.can_reuse(treatment) else self.store.beside_earlier(record)
            self._write(record)
            log.info("Record: %s", self.store.path(record))
        return record

    def _write(self, record: BaseRecord) -> None:
        assert self.store
        self.store.save(record, self._quotes_text)
        if record.kind in ("score", "curve") and (paths := self._paths()):
            self.store.note_paths(record, paths)

    def _paths(self) -> dict[str, str]:
        """For `evalkit show`, which reads the text again and may be run from another folder."""
        named = {name: os.path.expanduser(each) for name, each in self._given.items() if isinstance(each, str | Path)}
        paths = {name: path for name, path in named.items() if hub_id(path) == path and os.path.exists(path)}
        paths |= {"data": os.path.expanduser(str(self.options.data))} if self.corpus.origin == "path" else {}
        return {name: os.path.abspath(path) for name, path in paths.items()}

    @contextmanager
    def running(self, workload: Workload, scope: list[str]) -> Iterator[Runner]:
        """Load the model, and yield a runner. The journal keeps its work under `scope` until `forget_work`."""
        if self.store:
            self.store.local(_JOURNAL)  # Makes its folder.
        journal, settings = self.journal(workload, scope), workload.set_up.settings
        label = self.backend.info.name + ("" if settings.is_unchanged else f", {settings.changes()}")
        later = self.later_runs.get(tuple(scope), [])
        progress = Progress(label, self.options.progress and self.ranks.leads, later=later)
        try:
            with self.backend.load(workload) as loaded, progress:
                yield Runner(loaded, journal, self.ranks, progress, self._require_unchanged)
        except Exception:
            self._require_unchanged()  # A file that is being written breaks in many ways, and that is the cause.
            raise

    def journal(self, workload: Workload, scope: list[str]) -> Journal:
        path = (
            self.store.folder / LOCAL / _JOURNAL if self.store and self.can_reuse(workload.set_up.treatment) else None
        )
        return Journal(path, digest(SCORING_VERSION, scope))

    def forget_work(self, scope: list[str]) -> None:
        if self.store:
            with suppress(EvalkitError):  # The result stands, whatever state the journal is in.
                Journal(self.store.folder / LOCAL / _JOURNAL, digest(SCORING_VERSION, scope)).clear()

    def _require_unchanged(self) -> None:
        for session in (self, *self.companions):
            session.backend.require_unchanged()
