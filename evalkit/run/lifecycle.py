"""The one lifecycle of every measure: key, look up, run what is missing, save."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from evalkit.backends.interface import SetUp, Workload
from evalkit.errors import BudgetError
from evalkit.records.privacy import AnyRecord
from evalkit.records.schema import FIRST_VERSION, Run, Settings, digest
from evalkit.run.session import Session

AnySettings = TypeVar("AnySettings", bound=Settings)


class Measure(ABC, Generic[AnySettings, AnyRecord]):
    """One command on one model and text. It gives a record for each of its `wanted` set-ups."""

    kind: ClassVar[str]
    session: Session
    wanted: list[SetUp[AnySettings]]

    def run(self) -> list[AnyRecord]:
        session = self.session
        self.records: dict[SetUp[AnySettings], AnyRecord] = {}
        set_ups = list(self.wanted)
        self._look_up(set_ups)
        if len(self.records) < len(set_ups):
            self._look_up(needed := self.prerequisites())
            set_ups = needed + set_ups

        # A run is one loading of the model. The journal keeps its finished work under the keys of all its records.
        runs = [([s for s in run if s not in self.records], [*map(self.key, run)]) for run in self.runs(set_ups)]
        require_budget([pair for missing, _ in runs if missing for pair in self.workloads(missing)])
        for missing, scope in runs:
            for set_up, record in zip(missing, self.measure(missing, scope) if missing else [], strict=True):
                self.records[set_up] = session.save(record, set_up.method)
                self.saved(set_up)
            session.forget_work(scope)
        for scope in self.shared_scopes() if any(missing for missing, _ in runs) else []:
            session.forget_work(scope)
        return [self.records[set_up] for set_up in self.wanted]

    def _look_up(self, set_ups: list[SetUp[AnySettings]]) -> None:
        for set_up in set_ups:
            if record := self.session.stored(self.key(set_up), set_up.method, self.renamed):
                self.records[set_up] = record

    def key(self, set_up: SetUp[Any]) -> str:
        """A hash of all that can change the number."""
        session = self.session
        return digest(FIRST_VERSION, self.kind, session.backend.info.fingerprint, session.text.sha256, set_up.settings)

    def header(self, set_up: SetUp[AnySettings], run: Run) -> dict[str, Any]:
        """The fields that every record has."""
        return {"key": self.key(set_up), "model": self.session.backend.info, "text": self.session.text, "run": run}

    @abstractmethod
    def workloads(self, run: list[SetUp[AnySettings]]) -> list[tuple[Session, Workload]]:
        """All that `measure` may ask of back ends for these set-ups."""

    @abstractmethod
    def measure(self, run: list[SetUp[AnySettings]], scope: list[str]) -> list[AnyRecord]:
        """A record for each set-up of one run. Those of earlier runs are in `records`."""

    def runs(self, set_ups: list[SetUp[AnySettings]]) -> list[list[SetUp[AnySettings]]]:
        """By default each has its own run. The unpatched model goes first, because the others are measured by it."""
        return [[set_up] for set_up in sorted(set_ups, key=lambda set_up: not set_up.settings.extension.is_unpatched)]

    def prerequisites(self) -> list[SetUp[AnySettings]]:
        """Set-ups that were not asked for, but whose records the wanted ones need."""
        return []

    def shared_scopes(self) -> list[list[str]]:
        """Where the journal keeps work that several runs use. It is forgotten after the last of them."""
        return []

    def renamed(self, stored: AnyRecord) -> dict[str, Any]:
        """A stored record may be of the same content under other names. These changes give it the present ones."""
        return {}

    def saved(self, set_up: SetUp[AnySettings]) -> None:
        """Called once the set-up's record is in `records`, under its final key."""


def require_budget(workloads: list[tuple[Session, Workload]]) -> None:
    """Refuse before any of a command's runs starts, and name a budget that will do for all of them."""
    refusals = []
    for session, workload in workloads:
        try:
            session.backend.check(workload)
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.enough)
