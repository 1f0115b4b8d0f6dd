"""What a needle run asks: every trial of every cell, from the options alone and the same each time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from evalkit.corpus.documents import Corpus, Ids
from evalkit.corpus.sources import BUILT_IN, open_corpus
from evalkit.errors import EvalkitError
from evalkit.measures import budget
from evalkit.measures.needle import haystack
from evalkit.measures.needle.grading import Grader, RulerGrader
from evalkit.measures.needle.prompts import Framer, Prompt, PromptBuilder
from evalkit.measures.needle.task_files import Sample, TaskFile, open_task_file
from evalkit.measures.needle.tasks import TASKS, Draws, Puzzle
from evalkit.measures.session import Session
from evalkit.options import NeedleOptions
from evalkit.records.schema import Extension, NeedleSettings

_DEFAULT_TRIALS = 10
_MOST_CHARACTERS_A_TOKEN = 12
_CLOSING_TOKENS = 96  # Room between a thought and the answer, for the marks that end it and the opening words.


@dataclass(frozen=True)
class Asked:
    ctx: int
    depth: float | None
    is_control: bool
    ids: Ids
    opening: str  # The answer's first words.
    answer_ids: list[Ids]  # The right answer, under each of its aliases.
    grader: Grader | RulerGrader


def open_grid(model: Any, tokenizer: Any, options: NeedleOptions) -> "Grid":
    file = None if options.task in TASKS else open_task_file(options.task, options.encoding)
    if file and file.is_ruler:
        return ReadySamples(model, tokenizer, options, file)
    return Haystacks(model, tokenizer, options, file)


class Grid(ABC):
    def __init__(self, session: Session, options: NeedleOptions, file: TaskFile | None) -> None:
        self.session, self.options, self._file = session, options, file
        if file and options.encoding != NeedleOptions.model_fields["encoding"].default:  # A command must repeat it.
            session.text = session.text.model_copy(update={"encoding": options.encoding})
        if not self.chat:
            options.refuse(["think"], "without a chat template")

    @property
    @abstractmethod
    def chat(self) -> bool: ...

    @abstractmethod
    def prompt(self, ctx: int, depth: float | None, trial: int) -> Prompt: ...

    @abstractmethod
    def questions(self, contexts: tuple[int, ...]) -> Iterator[Asked]: ...

    @abstractmethod
    def _own_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def _text_bytes(self) -> int:
        """The memory for making the prompts."""

    @abstractmethod
    def _shorter_prompts(self, most: int) -> str:
        """Advice for getting prompts of at most this many tokens."""

    def settings(self, extension: Extension) -> NeedleSettings:
        """The extension is resolved once: for the longest prompt with its answer."""
        options, file, subject, own = self.options, self._file, self.session.subject, self._own_settings()
        longest, reply = own["ctx"][-1], reply_tokens(own["max_new_tokens"], options.think)
        if (limit := subject.info.max_ctx) and longest + reply > limit:
            room = limit - longest - (reply - own["max_new_tokens"])
            advice = [self._shorter_prompts(limit - reply)] if 2 * reply <= limit else []
            advice += [f"--max-new-tokens {room} or less"] if room >= 8 else []
            raise EvalkitError(
                f"This model has positions for {limit} tokens only, but the prompt has {longest} and the reply may "
                f"have {reply}. Use {', or '.join(advice) or 'a shorter prompt and a shorter reply'}."
            )
        return NeedleSettings(
            **dict(subject.settings(extension, longest + reply)),
            **own,
            task=file.name if file else options.task,
            task_sha256=file.sha256 if file else None,
            seed=options.seed,
            chat=self.chat,
            think=options.think,
        )

    def host_bytes(self, settings: NeedleSettings) -> int:
        prompts = settings.trials * (len(settings.depths) + 1 if settings.depths else 1)
        return self._text_bytes() + budget.for_prompts(prompts * sum(settings.ctx), prompts * len(settings.ctx))

    @cached_property
    def framer(self) -> Framer:
        subject = self.session.subject
        return Framer(subject.tokenizer, self.chat, subject.settings(Extension(), 2).bos, bool(self.options.think))

    def _answer_ids(self, prompt: Prompt, opening: str, answers: tuple[str, ...], needle: str = "") -> Ids:
        marks = self.framer.thought_marks
        return self.framer.answer_ids(marks.end + marks.then + opening if marks else prompt.text, answers, needle)


def reply_tokens(max_new_tokens: int, think: int | None) -> int:
    """The most that can follow a prompt."""
    return max_new_tokens + (think + _CLOSING_TOKENS if think else 0)


class Haystacks(Grid):
    """Needles in a haystack, at each length and depth."""

    def __init__(self, model: Any, tokenizer: Any, options: NeedleOptions, file: TaskFile | None) -> None:
        if not options.ctx:
            raise EvalkitError("--ctx is needed: the prompt lengths, as in 2k,4k,8k.")
        options.refuse(["ruler_match"], "without a file of RULER's samples")
        self._task = file.task() if file else TASKS[options.task]
        self._contexts, self._characters = options.ctx, options.ctx[-1] * _MOST_CHARACTERS_A_TOKEN
        corpus = self._start_of_corpus(options, file) if options.data else self._generated(options, file)
        super().__init__(Session(model, tokenizer, options, corpus), options, file)
        self.session.has_public_text &= file is None

    def _start_of_corpus(self, options: NeedleOptions, file: TaskFile | None) -> Corpus:
        """A haystack needs only the start of a large corpus."""
        changes: dict[str, Any] = {"limit": options.limit or max(2000, self._characters // 200)}
        if file and options.data in BUILT_IN:  # The encoding is then the needles' alone.
            changes["encoding"] = NeedleOptions.model_fields["encoding"].default
        corpus = open_corpus(options.model_copy(update=changes))
        while not options.limit and corpus.limit and corpus.bytes < self._characters:
            changes["limit"] = 2 * corpus.limit * self._characters // corpus.bytes
            corpus = open_corpus(options.model_copy(update=changes))
        return corpus

    def _generated(self, options: NeedleOptions, file: TaskFile | None) -> Corpus:
        options.refuse(["split", "limit", "field", *([] if file else ["encoding"])], "without --data")
        text = haystack.take(self._task.haystack(options.seed), self._characters)
        return replace(Corpus.survey("generated text", None, None, lambda: [text]), origin="built in")

    @property
    def chat(self) -> bool:
        asked = self.options.chat
        return self.session.subject.info.has_chat_template if asked == "auto" else asked == "yes"

    def _own_settings(self) -> dict[str, Any]:
        options = self.options
        new_tokens = options.max_new_tokens or self._task.max_new_tokens
        return {"ctx": self._contexts, "depths": options.depths, "trials": self._trials, "max_new_tokens": new_tokens}

    def _shorter_prompts(self, most: int) -> str:
        return f"--ctx {most} or less"

    def _text_bytes(self) -> int:
        return budget.for_haystack(self.session.corpus, self.session.subject.tokenizer, self._characters)

    @cached_property
    def _trials(self) -> int:
        distinct = self._file.distinct_trials if self._file else None
        if distinct and (self.options.trials or 0) > distinct:
            raise EvalkitError(
                f"The file has {distinct} needles, too few for {self.options.trials} different trials. "
                "Add rows, or write {answer} in the needles to have answers drawn."
            )
        return self.options.trials or distinct or _DEFAULT_TRIALS

    def questions(self, contexts: tuple[int, ...]) -> Iterator[Asked]:
        for ctx, depth, (trial, puzzle) in product(contexts, (*self.options.depths, None), enumerate(self._puzzles)):
            prompt, needle = self.prompt(ctx, depth, trial), puzzle.needles[0]
            answer = self._answer_ids(prompt, puzzle.opening, puzzle.answers, needle)
            grader = Grader(puzzle.answers, puzzle.candidates, needle.partition(puzzle.answers[0])[0], puzzle.given)
            yield Asked(ctx, depth, depth is None, prompt.ids, puzzle.opening, [answer], grader)

    def prompt(self, ctx: int, depth: float | None, trial: int) -> Prompt:
        if ctx not in self._contexts or depth not in (*self.options.depths, None):
            raise EvalkitError("That length and depth are not in the grid. Give the run's own --ctx and --depths too.")
        return self._builder.build(self._puzzles[trial], ctx, depth)

    @cached_property
    def _haystack(self) -> str:
        return haystack.take((text + "\n\n" for text in self.session.corpus.texts()), self._characters).lstrip()

    @cached_property
    def _puzzles(self) -> list[Puzzle]:
        draws = Draws(self.options.seed, self._haystack)
        return [self._task.puzzle(draws) for _ in range(self._trials)]

    @cached_property
    def _builder(self) -> PromptBuilder:
        return PromptBuilder(self.framer, self._task.instruction, self._haystack)


class ReadySamples(Grid):
    """RULER's samples, which are whole prompts."""

    def __init__(self, model: Any, tokenizer: Any, options: NeedleOptions, file: TaskFile) -> None:
        options.refuse(["ctx", "data", "depths", "seed", "split", "limit", "field"], "for RULER's whole prompts")
        self._samples = lambda: islice(file.samples(), options.trials)
        corpus = Corpus.survey(file.name, None, None, lambda: (one.message + one.opening for one in self._samples()))
        if corpus.documents < (options.trials or 0):
            raise EvalkitError(f"The file has {corpus.documents} samples, too few for --trials {options.trials}.")
        self._rule = options.ruler_match or ("part" if file.ruler_family == "qa" else "all")
        self._new_tokens = options.max_new_tokens or file.ruler_tokens
        super().__init__(Session(model, tokenizer, options, replace(corpus, origin="path")), options, file)

    @property
    def chat(self) -> bool:
        """RULER's generators can put a template in themselves, so the samples get one only on request."""
        return self.options.chat == "yes"

    def _own_settings(self) -> dict[str, Any]:
        own = {"ctx": (self._longest,), "depths": (), "trials": self.session.corpus.documents}
        return own | {"max_new_tokens": self._new_tokens, "ruler_match": self._rule}

    def _shorter_prompts(self, most: int) -> str:
        return f"samples of at most {most} tokens"

    def _text_bytes(self) -> int:
        return budget.for_tokenising(self.session.corpus, self.session.subject.tokenizer)

    @cached_property
    def _longest(self) -> int:
        return max(len(self._prompt_of(sample).ids) for sample in self._samples())

    def questions(self, contexts: tuple[int, ...]) -> Iterator[Asked]:
        for sample in self._samples():
            prompt, opening = self._prompt_of(sample), sample.opening.lstrip()
            aliases = [sample.answers] if self._rule == "all" else [(one,) for one in dict.fromkeys(sample.answers)]
            answers = [self._answer_ids(prompt, opening, alias) for alias in aliases]
            grader = RulerGrader(sample.answers, self._rule == "all")
            yield Asked(contexts[0], None, False, prompt.ids, opening, answers, grader)

    def prompt(self, ctx: int, depth: float | None, trial: int) -> Prompt:
        return self._prompt_of(next(islice(self._samples(), trial, None)))

    def _prompt_of(self, sample: Sample) -> Prompt:
        framer, text = self.framer, sample.message + sample.opening
        if self.chat:
            marks = (mark for mark in framer.tokenizer.special_tokens().values() if mark in framer.before)
            if mark := next((mark for mark in marks if mark in sample.message), None):
                raise EvalkitError(f"The samples hold a chat template already: they have {mark}. Leave out --chat.")
            text = framer.before + sample.message + framer.ending(sample.opening.lstrip())
        return Prompt(text, framer.encode(text)[0])
