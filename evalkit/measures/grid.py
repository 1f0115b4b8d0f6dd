"""What a needle run asks: every trial of every cell, from the options alone and the same each time."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

from evalkit.backends.interface import SetUp
from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError
from evalkit.measures.asking import Asker, Question, reply_tokens, require_length
from evalkit.methods.treatments import Treatment
from evalkit.options import NeedleOptions
from evalkit.records.schema import NeedleSettings
from evalkit.run import budget
from evalkit.run.session import Session
from evalkit.task import haystack
from evalkit.task.choose import parse_task
from evalkit.task.interface import Cell, Sample
from evalkit.task.prompts import Framer, PromptBuilder


class Asked(NamedTuple):
    ctx: int
    depth: float | None
    question: Question


class Grid:
    def __init__(self, model: Any, tokenizer: Any, options: NeedleOptions, corpus: Corpus | None = None) -> None:
        """`corpus` is `--data`, if that is open already. A generated haystack depends on --ctx, and is made afresh."""
        self.options, self.task = options, parse_task(options)
        with self.task.explaining_failures():
            corpus = corpus if corpus and options.data else self.task.open_text(options)
        self.session = session = Session(model, tokenizer, options, corpus)
        session.has_public_text &= self.task.is_public
        session.runs_users_code = self.task.is_users
        by_default = self.task.uses_template and session.backend.info.has_chat_template
        self._chat = by_default if options.chat == "auto" else options.chat == "yes"
        options.refuse([] if self._chat else ["think"], "without a chat template")
        options.refuse(["think"] if self.task.is_teacher_forced else [], "for a task that writes no reply")
        self._characters = haystack.characters_for(options.ctx)
        with self.task.explaining_failures():
            self.layout = self.task.layout(options, corpus, lambda: Cell(0, None, options.seed, self._builder))

    def set_up(self, treatment: Treatment) -> SetUp[NeedleSettings]:
        """The method is resolved once, for the longest prompt."""
        options, layout = self.options, self.layout
        longest, reply = layout.ctx[-1], reply_tokens(layout.max_new_tokens, options.think)
        if (limit := self.session.backend.info.max_ctx) and longest + reply > limit:
            room = limit - longest - (reply - layout.max_new_tokens)
            shorter = f"--ctx {limit - reply} or less" if options.ctx else f"samples of at most {limit - reply} tokens"
            advice = [shorter] * (2 * reply <= limit) + [f"--max-new-tokens {room} or less"] * (room >= 8)
            raise EvalkitError(
                f"This model has positions for {limit} tokens only, but the prompt has {longest} and the reply may "
                f"have {reply}. Use {', or '.join(advice) or 'a shorter prompt and a shorter reply'}."
            )
        shared = self.session.set_up(treatment, longest, reply)
        own = self.task.identity() | layout._asdict() | {"seed": options.seed, "think": options.think}
        return SetUp(NeedleSettings(**dict(shared.settings), **own, chat=self._chat), shared.treatment)

    def host_bytes(self) -> int:
        corpus, tokenizer, layout = self.session.corpus, self.session.backend.tokenizer, self.layout
        text = budget.for_haystack(corpus, tokenizer, self._characters) if self._characters else 0
        prompts = layout.trials * (len(layout.depths) + 1)
        ids = budget.for_prompts(prompts * sum(layout.ctx), prompts * len(layout.ctx))
        return (text or budget.for_tokenising(corpus, tokenizer)) + ids

    @cached_property
    def framer(self) -> Framer:
        bos = self.session.set_up(Treatment(), 2).settings.bos
        return Framer(self.session.backend.tokenizer, self._chat, bos, bool(self.options.think))

    @cached_property
    def _builder(self) -> PromptBuilder:
        return PromptBuilder(self.framer, haystack.start_of(self.session.corpus, self._characters))

    @cached_property
    def asker(self) -> Asker:
        name = self.task.identity()["task"]
        return Asker(self.task, self.framer, self.layout.max_new_tokens, self.options.think, name)

    def _samples(self, ctx: int, depth: float | None, first: int = 0) -> Iterator[Sample]:
        with self.task.explaining_failures():
            samples = islice(
                self.task.samples(cell := Cell(ctx, depth, self.options.seed, self._builder, first)), first, None
            )
            for trial in range(first, self.layout.trials):
                if (sample := next(samples, None)) is None:
                    raise EvalkitError(f"The task has {trial} samples at {ctx} tokens. Give --trials {trial} or less.")
                if self.options.ctx:
                    require_length(cell.tokens(sample), ctx)
                yield sample

    def questions(self) -> Iterator[Asked]:
        """By length, then depth, then trial. After a length's depths comes None: its control, or its only cell."""
        for ctx, depth in product(self.layout.ctx, (*self.layout.depths, None)):
            yield from (
                Asked(ctx, depth, self.asker.question(sample, depth is None and bool(self.layout.depths)))
                for sample in self._samples(ctx, depth)
            )

    def prompt_text(self, ctx: int, depth: float | None, trial: int) -> str:
        """Trials are counted from 1, and a depth of None is the control."""
        if not 1 <= trial <= (trials := self.set_up(Treatment()).settings.trials):
            raise EvalkitError(f"There is no trial {trial}: they run from 1 to {trials}.")
        if self.options.ctx and (ctx not in self.layout.ctx or depth not in (*self.layout.depths, None)):
            raise EvalkitError("That length and depth are not in the grid. Give the run's own --ctx and --depths too.")
        sample = next(self._samples(ctx, depth, trial - 1))
        return self.framer.frame(sample.prompt, sample.opening).text
