"""Tasks whose one haystack serves many questions: a few facts, scattered among as much filler as the length allows.

The facts and questions are drawn first. So they are the same for every tokenizer, and only the filler's amount differs.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from random import Random
from typing import ClassVar, NamedTuple

import numpy as np

from evalkit.corpus.documents import Message
from evalkit.errors import EvalkitError
from evalkit.task.draws import Draws
from evalkit.task.grading import Grader
from evalkit.task.interface import Cell, Sample, Task

# No answer can be read from so many tokens before the question. A fact that near would test no long context.
NEARBY_TOKENS = 256
_SHORT_CONTEXT = 800  # Below this, a scene has half its size, or its facts would fill the prompt.
_A_PIECE = 20  # Characters of prose.
_ATTEMPTS = 12


class Question(NamedTuple):
    text: str
    opening: str  # The answer's first words.
    answers: Sequence[str]
    candidates: str = ""  # A regular expression for whatever looks like an answer.
    evidence: str = ""  # The first fact that it needs.


class Scene(NamedTuple):
    """Each piece of text ends with its own space or line end."""

    questions: list[Question]
    facts: Sequence[str]  # They stay in this order.
    filler: Sequence[str] | None = None  # None for prose.
    telling: Collection[str] = ()  # Pieces of the filler that bear on an answer.


class SceneTask(Task):
    """A subclass writes `scene`. Unless it writes `grade` too, a reply is right or wrong by `grading.Grader`."""

    has_depths = True
    instruction: ClassVar[str] = ""
    full_size: ClassVar[int]  # Its scene's size from 1k up: usually the number of questions.
    fewest_pieces: ClassVar[int] = 0  # Of filler.

    @abstractmethod
    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        """With so many `pieces` of filler, which must be drawn after all else."""

    def size(self, ctx: int) -> int:
        return self.full_size if ctx >= _SHORT_CONTEXT else math.ceil(self.full_size / 2)

    def write(self, context: list[str], question: Question, cell: Cell) -> tuple[str | list[Message], str]:
        """The prompt, and the answer's opening words."""
        prompt = "\n\n".join(filter(None, (self.instruction, "".join(context).strip(), question.text)))
        return prompt + ("" if cell.builder.framer.template else "\n"), question.opening

    def grade(self, sample: Sample, reply: str) -> float:
        return float(sample.details.verdict(reply, finished=True))

    def is_settled(self, sample: Sample, reply: str) -> bool:
        return sample.details.verdict(reply, finished=False) is not None

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        def arrange(scene: Scene, filler: Sequence[str]) -> list[str]:
            body, tail = _with_clear_tail(filler, scene.telling, cell)
            return scattered(scene.facts, body, Random(f"depths {self.name} {cell.seed} {number}")) + tail

        samples, size = self._fitted(cell, number, self.size(cell.ctx), arrange)
        if number >= cell.controlled:
            return samples
        # The questions do not depend on the filler, so those of the least filler serve for the controls.
        controls = (self._sample([], asked, cell) for asked in self._scene(cell, number, size, None).questions)
        return [replace(sample, control=control) for sample, control in zip(samples, controls, strict=True)]

    def samples(self, cell: Cell) -> Iterator[Sample]:
        """For a needle grid: one question a haystack, with its evidence at the cell's depth."""

        def arrange(scene: Scene, filler: Sequence[str]) -> list[str]:
            if cell.depth is None:
                return list(filler)
            before, share = scene.facts.index(scene.questions[0].evidence), cell.depth / 100
            depths = np.append(
                np.linspace(0, share, before, False), np.linspace(share, 1, len(scene.facts) - before, False)
            )
            return _placed(scene.facts, depths.tolist(), filler)

        for number in count():
            if number < cell.first_trial:
                yield Sample("", ())
            else:
                yield (self._fitted(cell, number, 1, arrange)[0] if self.has_depths else self.haystack(cell, number))[0]

    def _scene(self, cell: Cell, number: int, size: int, pieces: int | None) -> Scene:
        draws = Draws(f"{self.name} {cell.seed} {number}", cell.haystack if self.has_prose else "")
        scene = self.scene(draws, size, self.fewest_pieces if pieces is None else pieces)
        # Any first few questions must stand for the task as a whole.
        Random(f"questions {self.name} {cell.seed} {number}").shuffle(scene.questions)
        return scene

    def _fitted(
        self, cell: Cell, number: int, size: int, arrange: Callable[[Scene, Sequence[str]], list[str]]
    ) -> tuple[list[Sample], int]:
        """The samples, and the scene's size. That is halved where a tokenizer needs too many tokens for the facts."""

        def make(size: int, pieces: int) -> list[Sample]:
            scene = self._scene(cell, number, size, pieces)
            context = arrange(
                scene, prose(cell, f"{self.name} {number}", pieces) if self.has_prose else scene.filler or ()
            )
            return [self._sample(context, question, cell) for question in scene.questions]

        while size > 1 and _tokens(make(size, self.fewest_pieces), cell) > cell.ctx:
            size //= 2
        return filled(partial(make, size), cell, self.name, self.fewest_pieces, self.has_prose), size

    def _sample(self, context: list[str], question: Question, cell: Cell) -> Sample:
        prompt, opening = self.write(context, question, cell)
        grader = Grader(tuple(question.answers), question.candidates, given=question.text)
        text, is_forced = "".join(context).strip(), self.is_teacher_forced
        return Sample(prompt, question.answers, opening, details=grader, context=text, is_teacher_forced=is_forced)


def prose(cell: Cell, seed: str, pieces: int) -> list[str]:
    """The haystack's sentences from a random one on. The last is cut at a word's end, to give the wanted amount."""
    start = Random(f"prose {cell.seed} {seed}").randrange(len(cell.builder.sentences))
    left, taken = pieces * _A_PIECE, list[str]()
    for sentence in islice(cycle(cell.builder.sentences), start, None):
        if len(sentence) > left:
            part = sentence[:left].rpartition(" ")[0] or sentence[:left] * (" " not in sentence.strip())
            return [*taken, f"{part}... "] if part else taken
        taken.append(sentence)
        left -= len(sentence)
    return taken


def scattered(facts: Sequence[str], filler: Sequence[str], random: Random) -> list[str]:
    """The facts stay in order. Each lies somewhere in its own equal share of the filler."""
    return _placed(facts, [(place + random.random()) / len(facts) for place in range(len(facts))], filler)


def _placed(facts: Sequence[str], depths: Sequence[float], filler: Sequence[str]) -> list[str]:
    context = list(filler)
    for fact, depth in reversed(list(zip(facts, depths, strict=True))):
        context.insert(round(depth * len(filler)), fact)
    return context


def _with_clear_tail(filler: Sequence[str], telling: Collection[str], cell: Cell) -> tuple[list[str], list[str]]:
    """Takes the last `NEARBY_TOKENS` of harmless pieces out of the filler, or all that it has."""
    harmless = list(islice((at for at in reversed(range(len(filler))) if filler[at] not in telling), NEARBY_TOKENS))
    ends = np.cumsum([len(filler[at]) for at in harmless])
    harmless = harmless[: np.searchsorted(ends, 12 * NEARBY_TOKENS) + 1]  # No more than that need be tokenised.
    token_ends = cell.builder.framer.tokenizer.encode_prompt("".join(filler[at] for at in harmless) or " ")[1]
    taken = set(harmless[: np.searchsorted(ends, token_ends[:NEARBY_TOKENS][-1]) + 1])
    return [piece for at, piece in enumerate(filler) if at not in taken], [filler[at] for at in sorted(taken)]


def _tokens(samples: list[Sample], cell: Cell) -> int:
    return max(map(cell.tokens, samples))


def filled(make: Callable[[int], list[Sample]], cell: Cell, name: str, fewest: int, is_prose: bool) -> list[Sample]:
    """What `make` gives for the number of pieces that comes closest to the cell's length without passing it."""
    best = make(fits := fewest)
    if (least := (tokens := _tokens(best, cell))) > cell.ctx:
        raise EvalkitError(
            f"{name} needs {least} tokens before any filler, and has only {cell.ctx}. Use a longer --ctx."
        )
    too_many, pieces = math.inf, fewest + 16
    for _ in range(_ATTEMPTS):
        length = _tokens(samples := make(pieces), cell)
        if length <= cell.ctx:
            best, fits, tokens = samples, pieces, length
        else:
            too_many = pieces
        each = max(length - least, 1) / (pieces - fewest)
        if cell.ctx - tokens <= max(each, cell.ctx / 100) or too_many - fits == 1:
            break
        pieces = int(min(max(pieces + (0.995 * cell.ctx - length) // each, fits + 1), too_many - 1))
    if is_prose and fits * _A_PIECE > len(cell.haystack):
        raise EvalkitError(
            f"The haystack is too short for {cell.ctx} tokens. Give a longer --data, or a larger --limit."
        )
    return best


class ListTask(SceneTask):
    """Its answers have several parts. A reply gets the share that it names, less one part for each wrong one."""

    max_new_tokens = 48

    def write(self, context: list[str], question: Question, cell: Cell) -> tuple[str | list[Message], str]:
        """Otherwise chat models write long numbered lists, which run out of room."""
        return super().write(
            context, question._replace(text=f"{question.text} Give only those, in one sentence."), cell
        )

    def grade(self, sample: Sample, reply: str) -> float:
        right, wrong, _ = sample.details.listed(reply, finished=True)
        return max(0, right - wrong) / len(sample.references)

    def is_settled(self, sample: Sample, reply: str) -> bool:
        _, wrong, is_over = sample.details.listed(reply, finished=False)
        return is_over or wrong >= len(sample.references)


def questions_for(ctx: int) -> int:
    """For a task that can ask any number. A longer haystack costs more, so it is worth more questions."""
    return min(64, round(math.sqrt(ctx / 2)))


def interleaved(threads: Sequence[Sequence[str]], random: Random) -> list[str]:
    """The threads' lines mixed at random, with each thread still in order."""
    turns, remaining = [at for at, thread in enumerate(threads) for _ in thread], [iter(thread) for thread in threads]
    random.shuffle(turns)
    return [next(remaining[at]) for at in turns]
