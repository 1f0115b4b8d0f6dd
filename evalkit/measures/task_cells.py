"""What a run of `tasks` can ask: each task at each of its lengths, from the options alone and the same each time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from evalkit.backends.interface import SetUp
from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import BUILT_IN
from evalkit.errors import EvalkitError
from evalkit.measures.asking import Asker, Question, reply_tokens, require_length
from evalkit.measures.sampling import SAMPLES_A_HAYSTACK
from evalkit.methods.treatments import Treatment
from evalkit.options import DEFAULT_WITHIN, TasksOptions
from evalkit.records.schema import TaskFacts, TasksSettings
from evalkit.run import budget
from evalkit.run.session import Session
from evalkit.task import SUITE, SUITE_VERSION, haystack
from evalkit.task.choose import parse_tasks
from evalkit.task.interface import Cell, ReadyTask, Sample, Task
from evalkit.task.prompts import Framer, PromptBuilder
from evalkit.task.scenes import SceneTask
from evalkit.units import format_length

_SHORTEST_LENGTH = 512  # For the suite's tasks.
_CONTROLS_A_HAYSTACK = 6
# The haystacks that go to a back end together, for each rank. They are cut short at a round's tokens.
HAYSTACKS_AT_ONCE = 16
_MOST_QUESTIONS = 64  # On a built-in haystack.
_MOST_MISMATCH = 6  # Between a nominal length and a true one. Tokenizers differ by less, even those of single bytes.
_A_RECORDED_SAMPLE = 4000  # Bytes: its trial as an object, in a record that is looked at, and as JSON.


@dataclass(eq=False)
class TaskAtLength:
    task: Task
    facts: TaskFacts
    ctx: int
    cells: TaskCells

    @property
    def controlled(self) -> int:
        """So many of its first haystacks have controls. Ready questions can often be answered from memory."""
        return 2 if isinstance(self.task, SceneTask) else 20

    @cached_property
    def asker(self) -> Asker:
        framer, think = self.cells.framer(self.facts.chat, self.task.is_teacher_forced), self.cells.options.think
        return Asker(self.task, framer, self.facts.max_new_tokens, think, self.facts.name)

    def new_cell(self) -> Cell:
        """A generated prompt leaves room for the reply, so that `--ctx` can be all that a model has."""
        is_ready, seed, framer = isinstance(self.task, ReadyTask), self.cells.options.seed, self.asker.framer
        builder = PromptBuilder(framer, self.cells.prose(self.task, self.ctx) if self.task.has_prose else "")
        cell = Cell(self.ctx - (0 if is_ready else self.facts.max_new_tokens), None, seed, builder)
        cell.controlled = self.controlled
        return cell

    def number(self, place: int) -> int:
        """Which haystack comes at this place. A file may be sorted, so a run that may stop early shuffles them."""
        return self._shuffled[place] if self.cells.stops_early and self.task.haystack_count() else place

    @cached_property
    def _shuffled(self) -> list[int]:
        count = self.task.haystack_count() or 0
        return Random(f"order {self.cells.options.seed}").sample(range(count), count)

    def most_samples(self, asked: int) -> float:
        """How many samples its next haystack may add, when `asked` have been taken already."""
        if (wanted := self.cells.options.samples) is None:
            return math.inf
        return min(wanted - asked, math.inf if self.task.haystack_count() else SAMPLES_A_HAYSTACK)

    def samples(self, cell: Cell, place: int) -> list[Sample]:
        with self.task.explaining_failures():
            return list(self.task.haystack(cell, self.number(place)))

    def questions(self, cell: Cell, samples: list[Sample], place: int) -> tuple[list[Question], list[Question]]:
        """The samples' own, and those of their controls."""
        questions = list(map(self.asker.question, samples))
        if not isinstance(self.task, ReadyTask):
            forced = (len(each.answer_ids[0]) * each.sample.is_teacher_forced for each in questions)
            require_length(max(len(each.ids) + more for each, more in zip(questions, forced, strict=True)), cell.ctx)
        controls = (sample.without_context() for sample in samples[: _CONTROLS_A_HAYSTACK * (place < self.controlled)])
        askable = (each for each in controls if each and (each.prompt or each.opening))
        return questions, [self.asker.question(each, is_control=True) for each in askable]


class TaskCells:
    def __init__(self, model: Any, tokenizer: Any, options: TasksOptions, corpus: Corpus | None = None) -> None:
        """`corpus` is `--data`, if that is open already."""
        self.options, self.tasks = options, parse_tasks(options)
        self._framers: dict[tuple[bool, bool], Framer] = {}
        self._proses: dict[tuple[Any, int], str] = {}
        made = [task for task in self.tasks if not isinstance(task, ReadyTask)]
        self.within = options.within or (DEFAULT_WITHIN if made and not (options.samples or options.time) else None)
        self.stops_early = bool(self.within or options.time)
        self._refuse_idle_options(made)
        self.session = session = Session(model, tokenizer, options, corpus if corpus and options.data else self._text())
        session.has_public_text &= all(task.is_public for task in self.tasks)
        session.runs_users_code = any(task.is_users for task in self.tasks)

        self.all: list[TaskAtLength] = []
        for task in self.tasks:
            facts = self._facts(task)
            lengths = [facts.ctx or 0] if isinstance(task, ReadyTask) else options.ctx or ()
            self.all += [TaskAtLength(task, facts, ctx, self) for ctx in lengths]
        options.refuse([] if any(each.facts.chat for each in self.all) else ["think"], "without a chat template")
        self._measure_lengths()
        self.all.sort(key=lambda each: each.ctx)

    def _refuse_idle_options(self, made: list[Task]) -> None:
        options = self.options
        if options.samples:
            options.refuse(["within", "time"], "with --samples, which fixes how many are taken")
        if made and not options.ctx:
            raise EvalkitError("--ctx is needed: the lengths, as in 1k,4k,16k.")
        if options.ctx and options.ctx[0] < _SHORTEST_LENGTH and any(type(task) in SUITE for task in made):
            raise EvalkitError(f"The suite's tasks need a --ctx of at least {_SHORTEST_LENGTH}.")
        own = {task.facts().ctx for task in self.tasks}
        if not made and options.ctx and own != {None} and (lacking := set(options.ctx) - own):
            raise EvalkitError(f"There are no samples for --ctx {format_length(min(lacking))}. Leave that length out.")
        options.refuse(["ctx"] if not made and own == {None} else [], "for samples that have lengths of their own")
        options.refuse([] if made or self.stops_early else ["seed"], "for ready samples that are taken in order")
        options.refuse([] if any(task.has_prose for task in self.tasks) else ["data"], "for tasks without prose")
        is_forced = all(task.is_teacher_forced for task in self.tasks)
        options.refuse(["max_new_tokens", "think"] if is_forced else [], "for a task that writes no reply")

    def _text(self) -> Corpus:
        """Generated prose is made afresh for each length. Its first sentence stands for it in the record's key."""
        options, default = self.options, TasksOptions.model_fields["encoding"].default
        reads_files = not all(task.is_public or task.is_users for task in self.tasks)
        if reads_files and (not options.data or options.data in BUILT_IN):  # --encoding is then for those files alone.
            options = options.model_copy(update={"encoding": default})
        corpus = haystack.open_haystack(
            options, haystack.characters_for(options.ctx) if options.data else 80, haystack.village(0)
        )
        return replace(corpus, encoding=None if self.options.encoding == default else self.options.encoding)

    def _facts(self, task: Task) -> TaskFacts:
        facts, chat = task.facts(), self.options.chat == "yes"
        if self.options.chat == "auto" and self.session.backend.info.has_chat_template:
            chat = task.wants_template(self.framer(True).before if isinstance(task, ReadyTask) else "")
        most = 0 if task.is_teacher_forced else self.options.max_new_tokens or facts.max_new_tokens
        suite = "evalkit's suite" if type(task) in SUITE else facts.suite
        has_few = isinstance(task, ReadyTask) and task.shelf.has_few_haystacks
        return facts.model_copy(
            update={"chat": chat, "max_new_tokens": most, "suite": suite, "has_few_haystacks": has_few}
        )

    def _measure_lengths(self) -> None:
        """Ready samples without a nominal length all go under that of the longest."""
        self._longest: dict[TaskAtLength, int] = {}  # With the reply.
        self._largest_haystack = 0  # The tokens of all its prompts.
        unnamed = 0
        for each in self.all:
            most, think = each.facts.max_new_tokens, self.options.think if each.facts.chat else None
            if isinstance(each.task, ReadyTask):
                sizes = [(max(lengths), sum(lengths)) for lengths in self._ready_lengths(each)]
                prompt, whole = map(max, zip(*sizes, strict=True))
                if each.ctx and not 1 / _MOST_MISMATCH <= prompt / each.ctx <= _MOST_MISMATCH:
                    raise EvalkitError(
                        f"{each.facts.name} lies in a folder named {each.ctx}, which is taken for its length, but its "
                        f"longest prompt has {prompt:,} tokens. Rename the folder."
                    )
                unnamed = unnamed if each.ctx else max(unnamed, prompt)
            elif 2 * most > each.ctx:
                raise EvalkitError(f"{each.facts.name}'s reply may have {most} tokens, too many for --ctx {each.ctx}.")
            else:
                prompt, whole = each.ctx - most, each.ctx * _MOST_QUESTIONS
            self._longest[each] = prompt + reply_tokens(most, think)
            self._largest_haystack = max(self._largest_haystack, whole)
        for each in self.all:
            each.ctx = each.ctx or unnamed

    def _ready_lengths(self, each: TaskAtLength) -> Iterator[list[int]]:
        cell, left = each.new_cell(), self.options.samples or math.inf
        for place in range(each.task.haystack_count() or 0):
            if left > 0:
                samples = each.samples(cell, place)
                yield [cell.tokens(sample) for sample in islice(samples, int(min(left, len(samples))))]
                left -= len(samples)

    def longest(self, lengths: tuple[int, ...]) -> int:
        return max(tokens for each, tokens in self._longest.items() if each.ctx in lengths)

    def set_up(self, treatment: Treatment) -> SetUp[TasksSettings]:
        """The method is resolved once, for the longest length."""
        options, lengths = self.options, tuple(dict.fromkeys(each.ctx for each in self.all))
        worst, limit = max(self._longest, key=self._longest.__getitem__), self.session.backend.info.max_ctx
        if limit and self._longest[worst] > limit and isinstance(worst.task, ReadyTask):
            raise EvalkitError(
                f"This model has positions for {limit} tokens only, but a sample of {worst.facts.name} needs "
                f"{self._longest[worst]} with its reply. evalkit never shortens a prompt, so give shorter samples."
            )
        shared = self.session.set_up(treatment, lengths[-1], max(0, self.longest(lengths) - lengths[-1]))
        settings = TasksSettings(
            **dict(shared.settings),
            tasks=tuple(dict.fromkeys(each.facts for each in self.all)),
            suite_version=None if all(isinstance(task, ReadyTask) for task in self.tasks) else SUITE_VERSION,
            ctx=lengths,
            seed=options.seed,
            think=options.think,
            given_ctx=options.ctx,
            chat=None if options.chat == "auto" else options.chat == "yes",
            max_new_tokens=options.max_new_tokens,
            samples=options.samples,
            within=self.within,
        )
        return SetUp(settings, shared.treatment)

    def host_bytes(self, samples: float) -> int:
        """For a run that takes about so many samples."""
        corpus, tokenizer = self.session.corpus, self.session.backend.tokenizer
        characters = haystack.characters_for([max(self._longest.values())])
        text = budget.for_haystack(replace(corpus, bytes=characters), tokenizer, characters)
        tokens = min(budget.ROUND_TOKENS, HAYSTACKS_AT_ONCE * self._largest_haystack) + self._largest_haystack
        prompts = budget.for_prompts(self.session.ranks.size * tokens, HAYSTACKS_AT_ONCE * _MOST_QUESTIONS)
        return text + prompts + 12 * self._largest_haystack + int(_A_RECORDED_SAMPLE * samples)

    def framer(self, chat: bool, is_teacher_forced: bool = False) -> Framer:
        key = chat, chat and bool(self.options.think) and not is_teacher_forced
        if key not in self._framers:
            bos = self.session.set_up(Treatment(), 2).settings.bos
            self._framers[key] = Framer(self.session.backend.tokenizer, chat, bos, key[1])
        return self._framers[key]

    def prose(self, task: Task, ctx: int) -> str:
        """It depends on this length alone, so that a cell's samples are the same whatever the other lengths are."""
        if (key := (None if self.options.data else type(task).filler, ctx)) not in self._proses:
            characters = haystack.characters_for([ctx])
            with task.explaining_failures():
                own = "" if self.options.data else haystack.take(task.filler(self.options.seed), characters)
            self._proses[key] = own or haystack.start_of(self.session.corpus, characters)
        return self._proses[key]

    def prompt_text(self, task: str, ctx: int, sample: int) -> str:
        """Samples are counted from 1, in the order of the record."""
        each = next((each for each in self.all if (each.facts.name, each.ctx) == (task, ctx)), None)
        if each is None:
            cells = ", ".join(f"{each.facts.name},{each.ctx}" for each in self.all[:20])
            raise EvalkitError(f"The run has no {task} at {ctx}. It has {cells}.")
        cell, asked, place = each.new_cell(), 0, 0
        while 0 < sample <= (self.options.samples or sample) and place != each.task.haystack_count():
            if not (samples := each.samples(cell, place)):
                break
            samples = samples[: int(min(len(samples), each.most_samples(asked)))]
            if sample <= asked + len(samples):
                chosen = samples[sample - asked - 1]
                return each.asker.framer.frame(chosen.prompt, chosen.opening).text
            asked, place = asked + len(samples), place + 1
        raise EvalkitError(f"There is no sample {sample} of {task}. They are counted from 1.")
