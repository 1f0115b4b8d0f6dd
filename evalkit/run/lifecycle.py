"""The one lifecycle of every measure: key, look up, run what is missing, save."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from evalkit.backends.interface import SetUp, Work, Workload
from evalkit.backends.requests import ScoreRequest
from evalkit.errors import BudgetError, EvalkitError
from evalkit.methods.treatments import is_sweep
from evalkit.records.schema import FIRST_VERSION, BaseRecord, Run, Settings, digest
from evalkit.run.session import Session

log = logging.getLogger(__name__)


# The requests that go to a back end together, and their share of the whole job.
Round = tuple[list[ScoreRequest], float]


class Job(NamedTuple):
    """One loading of a model, as it is known beforehand."""

    session: Session
    workload: Workload
    scope: list[str]
    rough_work: Work  # From the sizes of the text and the options, with nothing tokenised.
    rounds: Callable[[], Iterable[Round]]  # The requests themselves, which takes the tokenizer and time.

    @property
    def cost(self) -> float:
        return self.session.backend.cost(self.workload, self.rough_work)

    @property
    def cost_left(self) -> float:
        """Without what an interrupted run has finished."""
        finished = self.session.journal(self.workload, self.scope).count()
        return self.cost * max(0, 1 - finished / max(1, self.rough_work.sequences))


class Measure[AnySettings: Settings, AnyRecord: BaseRecord](ABC):
    """One command on one model and text. It gives a record for each of its `wanted` set-ups."""

    kind: ClassVar[str]
    session: Session
    wanted: list[SetUp[AnySettings]]
    left_out: Sequence[str] = ()  # The values of a sweep that cannot work, each with the reason.

    def run(self, later_costs: Callable[[], list[float]] = list) -> list[AnyRecord]:
        """`later_costs` gives the cost of each job that the command has after this measure's, for the time left."""
        self.look_up()
        self.require_budget()
        session, runs = self.session, self._runs
        for reason in self.left_out:
            log.warning("%s", reason)
        if session.options.progress and session.ranks.leads and (jobs := self.jobs()):
            _tell_what_follows(jobs, later_costs())
        with session.backend.staying_loaded():
            faults = [fault for missing, scope in runs if (fault := self._run_one(missing, scope))]
        found = [self.records[set_up] for set_up in self.wanted if set_up in self.records]
        if faults and all(record.settings.is_unchanged for record in found):  # type: ignore[attr-defined]
            raise faults[0]
        for scope in self.shared_scopes() if any(missing for missing, _ in runs) else []:
            session.forget_work(scope)
        return found

    def _run_one(self, missing: list[SetUp[AnySettings]], scope: list[str]) -> EvalkitError | None:
        """Some values of a sweep are found not to work only with the model loaded. Gives the reason for such a one."""
        try:
            records = self.measure(missing, scope) if missing else []
        except EvalkitError as error:
            settings = missing[0].settings
            if settings.is_unchanged or isinstance(error, BudgetError) or not is_sweep(self.session.options):
                raise
            log.warning("Left out %s. %s", settings.changes(), error)
            return EvalkitError(*error.args)  # A new one, since the traceback would keep its model in memory.
        for set_up, record in zip(missing, records, strict=True):
            self.records[set_up] = self.session.save(record, set_up.treatment)
            self.saved(set_up)
        self.session.forget_work(scope)
        return None

    def look_up(self) -> None:
        """Put what is stored into `records`. What is missing goes into runs, for `require_budget` and `jobs`."""
        self.records: dict[SetUp[AnySettings], AnyRecord] = {}
        set_ups = list(self.wanted)
        self._look_up(set_ups)
        if len(self.records) < len(set_ups):
            self._look_up(needed := self.prerequisites())
            set_ups = needed + set_ups
        # A run is one loading of the model. The journal keeps its finished work under the keys of all its records.
        self._runs = [([s for s in run if s not in self.records], [*map(self.key, run)]) for run in self.runs(set_ups)]

    def require_budget(self, spare_bytes: int = 0) -> None:
        require_budget([pair for missing, _ in self._runs if missing for pair in self.workloads(missing)], spare_bytes)

    def jobs(self) -> list[Job]:
        """Every loading of a model that `run` will make, in order."""
        pending = [(missing, scope) for missing, scope in self._runs if missing]
        return [job for number, run in enumerate(pending) for job in self.jobs_of(*run, is_first=number == 0)]

    def _look_up(self, set_ups: list[SetUp[AnySettings]]) -> None:
        for set_up in set_ups:
            if record := self.session.stored(self.key(set_up), set_up.treatment, self.renamed, self.answers):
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

    def jobs_of(self, run: list[SetUp[AnySettings]], scope: list[str], is_first: bool) -> list[Job]:
        """What `measure` will send to back ends. A measure of one job, which is never rehearsed, need not say."""
        return []

    def runs(self, set_ups: list[SetUp[AnySettings]]) -> list[list[SetUp[AnySettings]]]:
        """By default each has its own run. The unpatched model goes first, because the others are measured by it."""
        return [[set_up] for set_up in sorted(set_ups, key=lambda set_up: not set_up.settings.is_unchanged)]

    def prerequisites(self) -> list[SetUp[AnySettings]]:
        """Set-ups that were not asked for, but whose records the wanted ones need."""
        return []

    def shared_scopes(self) -> list[list[str]]:
        """Where the journal keeps work that several runs use. It is forgotten after the last of them."""
        return []

    def answers(self, stored: AnyRecord) -> bool:
        """Whether a stored record with the right key is all that the command would give."""
        return True

    def caveats(self) -> list[str]:
        """What a reader must know of the work that `jobs` foresees."""
        return []

    def renamed(self, stored: AnyRecord) -> dict[str, Any]:
        """A stored record may be of the same content under other names. These changes give it the present ones."""
        return {}

    def saved(self, set_up: SetUp[AnySettings]) -> None:  # noqa: B027
        """Called once the set-up's record is in `records`, under its final key."""


def _tell_what_follows(jobs: list[Job], later_costs: list[float]) -> None:
    costs = [*(job.cost_left for job in jobs[1:]), *later_costs]
    for number, job in enumerate(jobs[: len(costs)]):
        own = job.cost or 1
        job.session.later_runs[tuple(job.scope)] = [cost / own for cost in costs[number:]]


def require_budget(workloads: list[tuple[Session, Workload]], spare_bytes: int = 0) -> None:
    """Refuse before any of a command's runs starts, and name a budget that will do for all of them."""
    refusals = []
    for session, workload in workloads:
        try:
            session.backend.check(replace(workload, spare_bytes=spare_bytes))
        except BudgetError as refusal:
            refusal.longest = workload.longest
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.enough)
