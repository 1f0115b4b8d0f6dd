"""One measure on each of a command's models: running them in turn, or rehearsing them without their weights."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from evalkit.backends.interface import Backend
from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import BudgetError, EvalkitError
from evalkit.options import MeasureOptions, TextOptions
from evalkit.records.store import Store
from evalkit.run import budget
from evalkit.run.lifecycle import Job, Measure
from evalkit.run.remedies import Remedies
from evalkit.run.session import Rehearsed

AnyMeasure = Measure[Any, Any]

_LOOK_AHEAD_SECONDS = 1.0  # Before a model's first window, to learn what the later models have to do.


class Command:
    def __init__(
        self,
        measure: Callable[..., AnyMeasure],
        models: list[tuple[Any, Any]],
        tokenizer: Any,
        open_rehearsal: Callable[..., Backend],
    ) -> None:
        """`models` has each with its options. `open_rehearsal` opens a back end that never reads the weights."""
        self._measure, self.models, self._tokenizer, self._open_rehearsal = measure, models, tokenizer, open_rehearsal
        self._corpus: Corpus | None = None  # All the models read the same text.
        self._costs: dict[int, list[float]] = {}  # Of each job of the models that were looked ahead at.
        # The rehearsal back ends of one model and its key model. Keeping more would count against the memory budget.
        self._backends: dict[Any, Backend] = {}
        self._open_model = self._running_model = 0

    def measure(self, number: int) -> AnyMeasure:
        model, options = self.models[number]
        measure = self._measure(model, self._tokenizer, options, self._corpus)
        self._corpus = measure.session.corpus
        return measure

    def run(self) -> Iterator[list[Any]]:
        """Each model's records."""
        return map(self._run, range(len(self.models)))

    def _run(self, number: int) -> list[Any]:
        measure = self.measure(number)
        try:
            return measure.run(partial(self._later_costs, number, measure))
        except BudgetError as refusal:
            self._open_model = self._running_model = number
            self._backends = {_identity(*self.models[number]): measure.session.backend}
            self._advise(refusal, number)
            raise

    def rehearse(self, inspect: Callable[[AnyMeasure, int], Any], admit: bool = True) -> list[Any]:
        """What `inspect` makes of each model's measure, and of the bytes that earlier models will have left behind.

        With `admit`, it is refused as `run` would refuse it. Without, it is a silent second look.
        """
        found = []
        for number in range(len(self.models)):
            try:
                measure = self._admitted(number, {}) if admit else self.rehearsed(number, progress=False)
                found.append(inspect(measure, self._left_behind(number)))
            except BudgetError as refusal:
                self._advise(refusal, number)
                raise
            del measure
        return found

    def rehearsed(self, number: int, **changes: Any) -> AnyMeasure:
        if number != self._open_model:
            self._open_model, self._backends = number, {}
        model, options = self.models[number]
        options = options.model_copy(update=changes)
        make = partial(self._measure, Rehearsed(model, self._reopen), self._tokenizer, options)
        try:
            measure = make(self._corpus)
        except EvalkitError:
            if self._corpus or not _lacks_default_text(options):
                raise
            measure = make(budget.TYPICAL_TEXT)
        self._corpus = measure.session.corpus
        measure.look_up()
        return measure

    def _reopen(self, model: Any, tokenizer: Any, options: MeasureOptions, store: Store | None) -> Backend:
        if (key := _identity(model, options)) not in self._backends:
            self._backends[key] = self._open_rehearsal(model, tokenizer, options, store)
        return self._backends[key].with_options(options)

    def _left_behind(self, number: int) -> int:
        return budget.LEFT_BY_A_RUN * (number > self._running_model)

    def _admitted(self, number: int, changes: dict[str, Any], spare_bytes: int = 0) -> AnyMeasure:
        measure = self.rehearsed(number, **changes)
        measure.require_budget(spare_bytes + self._left_behind(number))
        return measure

    def _advise(self, refusal: BudgetError, refused: int) -> None:
        """Make the refusal name a budget, and other options, that will do for this model and for all after it."""
        remedies = None
        for number in range(refused, len(self.models)):
            try:
                self._admitted(number, {"progress": False})
            except BudgetError as own:
                refusal.enough = max(refusal.enough, own.enough)
                # Remedies are tried by rehearsal, so they are sought only if a rehearsal refuses this model too.
                # Otherwise its need showed only at loading, and no rehearsal could vouch for a remedy.
                if number == refused:
                    remedies = Remedies(self.models[number][1].ctx, own.longest)
            except EvalkitError:  # Its own turn will report that. Until then no remedy is sure to work.
                remedies = None
            if remedies:
                remedies.narrow(partial(self._admitted, number))
        refusal.would_fit = remedies.as_flags() if remedies else []

    def _later_costs(self, current: int, measure: AnyMeasure) -> list[float]:
        """A model that cannot be looked at in time is taken to cost what the current one does."""
        deadline, later = time.monotonic() + _LOOK_AHEAD_SECONDS, range(current + 1, len(self.models))
        for number in later:
            if number not in self._costs and time.monotonic() < deadline:
                with suppress(EvalkitError):  # Its own turn will report whatever is wrong with it.
                    self._costs[number] = [job.cost_left for job in self._glance(number)]
        unknown = [number for number in later if number not in self._costs]
        alike = [job.cost for job in measure.jobs()] if unknown else []
        return [cost for number in later for cost in self._costs.get(number, alike)]

    def _glance(self, number: int) -> list[Job]:
        model, options = self.models[number]
        glanced = Rehearsed(model, partial(self._open_rehearsal, at_a_glance=True))
        measure = self._measure(glanced, self._tokenizer, options.model_copy(update={"progress": False}), self._corpus)
        measure.look_up()
        return measure.jobs()


def _identity(model: Any, options: MeasureOptions) -> Any:
    """A key model may have the main model's name, and differ in its revision or tokenizer."""
    return model if isinstance(model, str) else id(model), options.revision, options.tokenizer, options.name


def _lacks_default_text(options: MeasureOptions) -> bool:
    """Any other text that cannot be opened is a mistake, which the command itself would report."""
    default = TextOptions()
    if any(getattr(options, name) != getattr(default, name) for name in TextOptions.model_fields):
        return False
    try:
        open_corpus(default)
    except EvalkitError:
        return True
    return False
