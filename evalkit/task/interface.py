"""What a task is: it makes samples, and grades a reply from 0 to 1. `docs/extending.md` shows how to write one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, ClassVar, NamedTuple

from pydantic.dataclasses import dataclass

from evalkit.corpus.documents import Corpus, Message
from evalkit.errors import EvalkitError
from evalkit.options import NeedleOptions
from evalkit.plugins import Plugin
from evalkit.records.schema import TaskFacts
from evalkit.task.draws import Draws
from evalkit.task.haystack import characters_for, open_haystack, village
from evalkit.task.prompts import PromptBuilder
from evalkit.task.shelf import Shelf

_DEFAULT_TRIALS = 10
_MOST_QUESTIONS = 256
_LONGEST_QUESTION = 1000  # In characters, for a sample that does not name its context.


@dataclass(frozen=True)
class Sample:
    prompt: str | Sequence[Message]  # A text, or a chat that ends with the user's message.
    references: Sequence[str]  # The parts of the right answer. Their loss is measured too.
    opening: str = ""  # The answer's first words. Without a chat template they follow the prompt directly.
    are_aliases: bool = False  # Any one of the references is a whole answer.
    evidence: str = ""  # The sentence of the prompt that holds the answer. It shows whether a space comes before it.
    details: Any = None  # Whatever else `grade` needs.
    # The long part of the prompt. Samples that follow each other with the same context share one haystack, and each is
    # also asked without it, as its control.
    context: str = ""
    control: Sample | None = None  # Its control, where that is not just the prompt without its context.
    # Nothing is generated. The grade is the share of the reference's tokens that are the likeliest in their place.
    is_teacher_forced: bool = False

    def question_length(self) -> int | None:
        """In characters at its last message's end: what follows the context, or else its last line of some words."""
        message = self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1]["content"])
        if self.context and (place := message.find(self.context)) >= 0:
            return len(message) - place - len(self.context)
        ending, length = message[-_LONGEST_QUESTION - 1 :], 0
        for line in reversed(ending.splitlines(keepends=True)):
            length += len(line)
            if len(line.split()) > 2 or "\uff1f" in line:  # Chinese and Japanese have no spaces to count by.
                break
        return length if length <= _LONGEST_QUESTION else None

    def without_context(self) -> Sample | None:
        if self.control or not (self.context and isinstance(self.prompt, str)):
            return self.control
        return replace(self, prompt=self.prompt.replace(self.context, "", 1), context="")


class Cell:
    """What samples are wanted for: one length, and for needles one depth."""

    def __init__(self, ctx: int, depth: float | None, seed: int, builder: PromptBuilder, first_trial: int = 0) -> None:
        self.first_trial = first_trial  # Earlier samples are thrown away, so a task may leave their prompts empty.
        self.ctx, self.depth, self.seed, self.builder = ctx, depth, seed, builder
        self.controlled = 0  # So many of the first haystacks will be asked without their context too.
        self.haystack = builder.haystack  # Filler: generated text or `--data`, at 12 characters for each token.
        self.stream: Iterator[list[Sample]] | None = None  # Where `Task.haystack` keeps its place.

    @cached_property
    def draws(self) -> Draws:
        """The same in every cell, so that trials are paired."""
        return Draws(self.seed, self.haystack)

    def tokens(self, sample: Sample) -> int:
        """The length of its prompt as the model will read it, with any template, BOS and teacher-forced answer."""
        framer = self.builder.framer
        prompt = framer.frame(sample.prompt, sample.opening)
        return len(prompt.ids) + (
            len(framer.answer_ids(prompt.text, sample.references)) if sample.is_teacher_forced else 0
        )


class Task(Plugin):
    """A subclass writes `samples` and `grade`. Its prompts must have from 80% to 100% of `cell.ctx` tokens."""

    family: ClassVar[str] = "other"  # The kind of ability that it tests. `evalkit tasks` gives a mean for each.
    max_new_tokens: ClassVar[int] = 24
    has_prose: ClassVar[bool] = True  # It reads `cell.haystack`, which `--data` replaces.
    is_teacher_forced: ClassVar[bool] = False  # Its samples are.
    uses_template: ClassVar[bool] = True  # Under `--chat auto`, if the tokenizer has one.
    has_depths: ClassVar[bool] = False  # Its cells are crossed with `--depths`, and with a control whose depth is None.

    @abstractmethod
    def samples(self, cell: Cell) -> Iterator[Sample]:
        """It may go on without end: evalkit takes as many as there are trials."""

    @abstractmethod
    def grade(self, sample: Sample, reply: str) -> float:
        """From 0 to 1."""

    def is_right(self, sample: Sample, reply: str) -> bool:
        """Whether the reply counts towards the accuracy."""
        return self.grade(sample, reply) == 1

    def is_settled(self, sample: Sample, reply: str) -> bool:
        """Whether more text could no longer change the grade, so that decoding can stop."""
        return False

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        """For `evalkit tasks`: the samples that share one haystack, or none if the task has run out.

        Haystacks are asked for in turn, unless `haystack_count` says how many there are.
        """
        cell.stream = cell.stream or _by_haystack(self.samples(cell))
        return next(cell.stream, [])

    def haystack_count(self) -> int | None:
        return None

    def facts(self) -> TaskFacts:
        """How a record of `evalkit tasks` describes it."""
        known = self.identity()
        name, source, sha256 = known.get("task_label") or known["task"], known["task"], known["task_sha256"]
        return TaskFacts(
            name=name, source=source, sha256=sha256, family=self.family, max_new_tokens=self.max_new_tokens
        )

    def wants_template(self, template_start: str) -> bool:
        """Under `--chat auto`, for a tokenizer whose template puts this before the user's message."""
        return self.uses_template

    def filler(self, seed: int) -> Iterator[str]:
        """Pieces of the haystack, without end, for when there is no `--data`."""
        return village(seed)

    @property
    def is_public(self) -> bool:
        """Whether a published record may quote its answers and the replies."""
        return not self.is_users

    def identity(self) -> dict[str, Any]:
        """How a record's settings name it."""
        described = self.describe()
        label = described.label and described.title
        return {"task": str(described), "task_sha256": described.code, "task_label": label}

    def open_text(self, options: NeedleOptions) -> Corpus:
        """The text behind its prompts, whose hash goes into the record's key. Options that do nothing are refused."""
        if not options.ctx:
            raise EvalkitError("--ctx is needed: the prompt lengths, as in 2k,4k,8k.")
        options.refuse(["ruler_match"], "without a file of RULER's samples")
        options.refuse([] if self.has_prose else ["data"], "for a task without prose")
        options.refuse([] if self.has_depths else ["depths"], "for a task without needles")
        return open_haystack(options, characters_for(options.ctx), self.filler(options.seed))

    def layout(self, options: NeedleOptions, corpus: Corpus, cell: Callable[[], Cell]) -> Layout:
        """Calling `cell` loads the tokenizer. It is for a task whose lengths are those of its samples."""
        depths, trials = options.depths if self.has_depths else (), options.trials or _DEFAULT_TRIALS
        return Layout(options.ctx or (), depths, trials, options.max_new_tokens or self.max_new_tokens)


def _by_haystack(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    for context, sharing in groupby(samples, lambda sample: sample.context):
        if not context:
            yield from ([sample] for sample in sharing)
        elif len(group := list(islice(sharing, _MOST_QUESTIONS + 1))) <= _MOST_QUESTIONS:
            yield group
        else:
            raise EvalkitError(f"The task has over {_MOST_QUESTIONS} samples on one context. Draw a new one sooner.")


class Layout(NamedTuple):
    """A task's grid, as a record's settings keep it."""

    ctx: tuple[int, ...]
    depths: tuple[float, ...]
    trials: int
    max_new_tokens: int
    ruler_match: str | None = None


class ReadyTask(Task):
    """Samples that exist already, and so have lengths of their own. A subclass writes `read` and `grade`."""

    has_prose = False

    @abstractmethod
    def read(self) -> Iterator[Sample]:
        """All the samples, and the same ones at each call."""

    def samples(self, cell: Cell) -> Iterator[Sample]:
        return self.read()

    @cached_property
    def shelf(self) -> Shelf[Sample]:
        shelf = Shelf[Sample]()
        with self.explaining_failures():
            for sample in self.read():
                shelf.add(sample, sample.context)
        if not len(shelf):
            raise EvalkitError(f"{self.identity()['task']} has no samples.")
        return shelf

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        return self.shelf.haystack(number)

    def haystack_count(self) -> int:
        return len(self.shelf)

    def open_text(self, options: NeedleOptions) -> Corpus:
        options.refuse(["ctx", "data", "depths", "seed", "split", "limit", "field"], "for whole prompts")
        options.refuse(["ruler_match", "encoding"] if self.is_users else [], "for a task of your own")

        def texts() -> Iterator[str]:
            return (str(sample.prompt) + sample.opening for sample in islice(self.read(), options.trials))

        if next(iter(self.read()), None) is None:
            raise EvalkitError(f"{self.identity()['task']} has no samples.")
        corpus = Corpus.survey(self.identity()["task"], None, None, texts)
        if corpus.documents < (options.trials or 0):
            raise EvalkitError(f"There are {corpus.documents} samples, too few for --trials {options.trials}.")
        return replace(corpus, origin="path")

    def layout(self, options: NeedleOptions, corpus: Corpus, cell: Callable[[], Cell]) -> Layout:
        longest = max(map((counter := cell()).tokens, islice(self.samples(counter), corpus.documents)))
        return Layout((longest,), (), corpus.documents, options.max_new_tokens or self.max_new_tokens)
