"""What a needle run asks: every trial of every cell, from the options alone and the same each time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError
from evalkit.measures.needle import haystack
from evalkit.measures.needle.grading import Grader, RulerGrader
from evalkit.measures.needle.prompts import Framer, Prompt, PromptBuilder
from evalkit.measures.needle.task_files import open_task_file
from evalkit.measures.needle.tasks import TASKS, Draws, Puzzle
from evalkit.measures.session import Session
from evalkit.options import NeedleOptions
from evalkit.records.schema import Extension, NeedleSettings

_DEFAULT_TRIALS = 10
_MOST_CHARACTERS_A_TOKEN = 12


@dataclass(frozen=True)
class Asked:
    ctx: int
    depth: float | None
    is_control: bool
    prompt: Prompt
    grader: Grader | RulerGrader


class Grid:
    """Needles in a haystack, at each length and depth."""

    def __init__(self, model: Any, tokenizer: Any, options: NeedleOptions) -> None:
        self.options = options
        self._file = None if options.task in TASKS else open_task_file(options.task, options.encoding)
        self.is_ready_made = self._file is not None and self._file.is_ruler
        if self._file and self.is_ready_made:
            if options.ctx or options.data:
                raise EvalkitError("RULER's samples are whole prompts. Leave out --ctx and --data.")
            self._samples = list(self._file.samples())[: options.trials]
            corpus = Corpus.survey(self._file.name, None, None, lambda: (one.prompt for one in self._samples))
        else:
            if not options.ctx:
                raise EvalkitError("--ctx is needed: the prompt lengths, as in 2k,4k,8k.")
            self._task = self._file.task() if self._file else TASKS[options.task]
            self._characters = options.ctx[-1] * _MOST_CHARACTERS_A_TOKEN
            corpus = open_corpus(self._with_enough_documents(options)) if options.data else self._generated()
        self.session = Session(model, tokenizer, options, corpus)

    def _with_enough_documents(self, options: NeedleOptions) -> NeedleOptions:
        """A haystack needs only the start of a large corpus."""
        return options.model_copy(update={"limit": options.limit or max(2000, self._characters // 200)})

    def _generated(self) -> Corpus:
        text = haystack.take(self._task.haystack(self.options.seed), self._characters)
        return Corpus.survey("generated text", None, None, lambda: [text])

    def settings(self, extension: Extension) -> NeedleSettings:
        """The extension is resolved once: for the longest prompt with its answer."""
        options, file, subject = self.options, self._file, self.session.subject
        match = None
        if file and self.is_ready_made:
            contexts: tuple[int, ...] = (max(len(prompt.ids) for prompt in self._ready_made_prompts),)
            new_tokens, trials, chat = options.max_new_tokens or file.ruler_tokens, len(self._samples), False
            match = options.ruler_match or ("part" if file.ruler_family == "qa" else "all")
        else:
            contexts, new_tokens = options.ctx or (), options.max_new_tokens or self._task.max_new_tokens
            trials, chat = (
                self._trials(),
                subject.info.has_chat_template if options.chat == "auto" else options.chat == "yes",
            )
        limit = subject.info.max_ctx
        if limit and contexts[-1] + new_tokens > limit:
            raise EvalkitError(
                f"This model has positions for {limit} tokens only, and the answer needs {new_tokens} of them. "
                f"Use --ctx {limit - new_tokens} or less."
            )
        return NeedleSettings(
            **dict(subject.settings(extension, contexts[-1] + new_tokens)),
            task=file.name if file else options.task,
            task_sha256=file.sha256 if file else None,
            ctx=contexts,
            depths=() if self.is_ready_made else options.depths,
            trials=trials,
            seed=options.seed,
            chat=chat,
            max_new_tokens=new_tokens,
            ruler_match=match,
        )

    def _trials(self) -> int:
        distinct = self._file.distinct_trials if self._file else None
        if distinct and (self.options.trials or 0) > distinct:
            raise EvalkitError(
                f"The file has {distinct} needles, too few for {self.options.trials} different trials. "
                "Add rows, or write {answer} in the needles to have answers drawn."
            )
        return self.options.trials or distinct or _DEFAULT_TRIALS

    def everything(self, settings: NeedleSettings) -> list[Asked]:
        if self.is_ready_made:
            graders = (RulerGrader(one.answers, settings.ruler_match == "all") for one in self._samples)
            pairs = zip(self._ready_made_prompts, graders, strict=True)
            return [Asked(settings.ctx[0], None, False, prompt, grader) for prompt, grader in pairs]
        return [
            Asked(
                ctx,
                depth,
                depth is None,
                self.prompt(ctx, depth, trial),
                Grader(puzzle.answers, puzzle.candidates),
            )
            for ctx in settings.ctx
            for depth in (*settings.depths, None)
            for trial, puzzle in enumerate(self._puzzles)
        ]

    def prompt(self, ctx: int, depth: float | None, trial: int) -> Prompt:
        if self.is_ready_made:
            return self._ready_made_prompts[trial]
        if (ctx, depth, trial) not in self._built:
            self._built[ctx, depth, trial] = self._builder.build(self._puzzles[trial], ctx, depth)
        return self._built[ctx, depth, trial]

    @cached_property
    def _built(self) -> dict[tuple[int, float | None, int], Prompt]:
        return {}

    @cached_property
    def _haystack(self) -> str:
        return haystack.take((text + "\n\n" for text in self.session.corpus.texts()), self._characters).lstrip()

    @cached_property
    def _puzzles(self) -> list[Puzzle]:
        draws = Draws(self.options.seed, self._haystack)
        return [self._task.puzzle(draws) for _ in range(self._trials())]

    @cached_property
    def _builder(self) -> PromptBuilder:
        settings = self.settings(Extension())
        framer = Framer(self.session.subject.tokenizer, settings.chat, settings.bos)
        return PromptBuilder(framer, self._task.instruction, self._haystack)

    @cached_property
    def _ready_made_prompts(self) -> list[Prompt]:
        """They hold their chat template already."""
        subject = self.session.subject
        framer = Framer(subject.tokenizer, False, subject.settings(Extension(), 2).bos)
        return [
            Prompt(one.prompt, framer.encode(one.prompt)[0], framer.answer_ids(one.prompt, one.answers))
            for one in self._samples
        ]
