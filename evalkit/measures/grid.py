"""What a needle run asks: every trial of every cell, from the options alone and the same each time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from evalkit.backends.interface import SetUp
from evalkit.corpus.documents import Corpus, Ids
from evalkit.errors import EvalkitError
from evalkit.methods import Method, NoMethod
from evalkit.options import NeedleOptions
from evalkit.records.schema import NeedleSettings
from evalkit.run import budget
from evalkit.run.session import Session
from evalkit.task import haystack, parse_task
from evalkit.task.interface import Cell, Sample
from evalkit.task.prompts import Framer, Prompt, PromptBuilder

_CLOSING_TOKENS = 96  # Room between a thought and the answer, for the marks that end it and the opening words.
_SHORTEST_SHARE = 0.8  # Of its cell's length. A shorter prompt's result would claim a length that was never read.


@dataclass(frozen=True)
class Question:
    ctx: int
    depth: float | None
    sample: Sample
    ids: Ids
    answer_ids: list[Ids]  # The right answer, under each of its aliases.


def reply_tokens(max_new_tokens: int, think: int | None) -> int:
    """The most that can follow a prompt."""
    return max_new_tokens + (think + _CLOSING_TOKENS if think else 0)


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
        self._characters = haystack.characters_for(options)
        with self.task.explaining_failures():
            self.layout = self.task.layout(options, corpus, lambda: Cell(0, None, options.seed, self._builder))

    def set_up(self, method: Method) -> SetUp[NeedleSettings]:
        """The method is resolved once: for the longest prompt with its reply."""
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
        shared = self.session.set_up(method, longest + reply)
        own = self.task.identity() | layout._asdict() | {"seed": options.seed, "think": options.think}
        return SetUp(NeedleSettings(**dict(shared.settings), **own, chat=self._chat), shared.method)

    def host_bytes(self) -> int:
        corpus, tokenizer, layout = self.session.corpus, self.session.backend.tokenizer, self.layout
        text = budget.for_haystack(corpus, tokenizer, self._characters) if self._characters else 0
        prompts = layout.trials * (len(layout.depths) + 1)
        ids = budget.for_prompts(prompts * sum(layout.ctx), prompts * len(layout.ctx))
        return (text or budget.for_tokenising(corpus, tokenizer)) + ids

    @cached_property
    def framer(self) -> Framer:
        bos = self.session.set_up(NoMethod(), 2).settings.bos
        return Framer(self.session.backend.tokenizer, self._chat, bos, bool(self.options.think))

    @cached_property
    def _builder(self) -> PromptBuilder:
        texts = (text + "\n\n" for text in self.session.corpus.texts())
        return PromptBuilder(self.framer, haystack.take(texts, self._characters).lstrip())

    def _prompts(self, ctx: int, depth: float | None, first: int = 0) -> Iterator[tuple[Sample, Prompt]]:
        with self.task.explaining_failures():
            samples = islice(self.task.samples(Cell(ctx, depth, self.options.seed, self._builder, first)), first, None)
            for trial in range(first, self.layout.trials):
                if (sample := next(samples, None)) is None:
                    raise EvalkitError(f"The task has {trial} samples at {ctx} tokens. Give --trials {trial} or less.")
                if not (sample.references and all(sample.references)):
                    raise EvalkitError("A sample needs a reference, and none may be empty: their loss is measured.")
                prompt = self.framer.frame(sample.prompt, sample.opening)
                if self.options.ctx and not _SHORTEST_SHARE * ctx <= len(prompt.ids) <= ctx:
                    raise EvalkitError(
                        f"The task made a prompt of {len(prompt.ids)} tokens for a length of {ctx}. It must have from "
                        f"{_SHORTEST_SHARE:.0%} to 100% of that: count with `cell.tokens(sample)`."
                    )
                yield sample, prompt

    def questions(self) -> Iterator[Question]:
        """By length, then depth, then trial. After a length's depths comes None: its control, or its only cell."""
        marks = self.framer.thought_marks
        for ctx, depth in product(self.layout.ctx, (*self.layout.depths, None)):
            for sample, prompt in self._prompts(ctx, depth):
                before = marks.end + marks.then + sample.opening.lstrip() if marks else prompt.text
                aliases = [(text,) for text in sample.references] if sample.are_aliases else [sample.references]
                answers = [self.framer.answer_ids(before, alias, sample.evidence) for alias in aliases]
                # The prompts' texts would take more memory than their ids, and built-in grading never reads them.
                kept = sample if self.task.is_users else replace(sample, prompt="")
                yield Question(ctx, depth, kept, prompt.ids, answers)

    def prompt_text(self, ctx: int, depth: float | None, trial: int) -> str:
        """Trials are counted from 1, and a depth of None is the control."""
        if not 1 <= trial <= (trials := self.set_up(NoMethod()).settings.trials):
            raise EvalkitError(f"There is no trial {trial}: they run from 1 to {trials}.")
        if self.options.ctx and (ctx not in self.layout.ctx or depth not in (*self.layout.depths, None)):
            raise EvalkitError("That length and depth are not in the grid. Give the run's own --ctx and --depths too.")
        return next(self._prompts(ctx, depth, trial - 1))[1].text
