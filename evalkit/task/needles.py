"""Tasks that hide needles in a haystack, at an exact length and depth."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Annotated, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass

from evalkit.errors import EvalkitError
from evalkit.task.draws import Draws
from evalkit.task.grading import NUMBER, Grader, canonical, whole_words
from evalkit.task.interface import Cell, Sample, Task


@dataclass(frozen=True)
class Puzzle:
    """One trial, the same at every length and depth."""

    needles: Annotated[Sequence[str], Field(min_length=1)]  # The first stands at the cell's depth.
    question: str
    opening: str  # The answer's first words, which the model goes on from.
    answers: Annotated[Sequence[str], Field(min_length=1)]  # A right reply names them all.
    # A regular expression for whatever looks like an answer. A reply that names a wrong one fails, so listing every
    # candidate cannot win. By default: any long number if the answers are such, else just the answers.
    candidates: str | None = None
    distractors: Sequence[str] = ()
    given: str = ""  # What a reply may repeat without naming a wrong candidate.

    def placed(self, depth: float | None) -> list[tuple[float, str]]:
        """Further needles lie evenly between the first and the end; distractors evenly all round."""
        if depth is None:
            return []
        needles = [(depth + (100 - depth) * i / len(self.needles), text) for i, text in enumerate(self.needles)]
        places = len(self.distractors) + 1
        others = [((depth + 100 * i / places) % 100, text) for i, text in enumerate(self.distractors, 1)]
        return sorted(needles + others, key=lambda item: item[0])

    def grader(self) -> Grader:
        are_numbers = all(re.fullmatch(NUMBER, answer) for answer in self.answers)
        candidates = self.candidates or (NUMBER if are_numbers else whole_words(list(self.answers)))
        if unseen := [answer for answer in self.answers if not re.search(candidates, canonical(answer))]:
            raise EvalkitError(f"No reply could be right: the puzzle's candidates do not match {unseen[0]!r}.")
        return Grader(tuple(self.answers), candidates, self.needles[0].partition(self.answers[0])[0], self.given)


class NeedleTask(Task):
    """A subclass writes `puzzle`. Unless it writes `grade` too, a reply is right or wrong by `grading.Grader`."""

    family = "retrieval"
    has_depths = True
    instruction: ClassVar[str] = "Read the text below. A question about it follows."

    @abstractmethod
    def puzzle(self, draws: Draws) -> Puzzle:
        """One trial. Take whatever is random from `draws`, so that every cell and every model gets the same."""

    def samples(self, cell: Cell) -> Iterator[Sample]:
        for trial in count():
            cell.draws.trial = trial
            yield self._sample(self.puzzle(cell.draws), cell, cell.depth, trial >= cell.first_trial)

    def haystack(self, cell: Cell, number: int) -> list[Sample]:
        """One puzzle, at a random depth."""
        draws = Draws(f"{cell.seed} {number}", cell.haystack)
        draws.trial, depth = number, draws.random.uniform(0, 100)
        sample = self._sample(puzzle := self.puzzle(draws), cell, depth)
        alone = f"{self.instruction}\n\n{puzzle.question}" + ("" if cell.builder.framer.template else "\n")
        return [replace(sample, control=replace(sample, prompt=alone, context=""))]

    def _sample(self, puzzle: Puzzle, cell: Cell, depth: float | None, is_wanted: bool = True) -> Sample:
        parts = self.instruction, puzzle.placed(depth), puzzle.question, puzzle.opening, puzzle.answers
        prompt = cell.builder.build(cell.ctx, *parts) if is_wanted else ""
        evidence, context = puzzle.needles[0], prompt.rpartition(f"\n\n{puzzle.question}")[0]
        return Sample(prompt, puzzle.answers, puzzle.opening, False, evidence, puzzle.grader(), context)

    def grade(self, sample: Sample, reply: str) -> float:
        return float(sample.details.verdict(reply, finished=True))

    def is_settled(self, sample: Sample, reply: str) -> bool:
        # What settles this class's grade says nothing of a subclass's own, which may want the whole reply.
        return type(self).grade is NeedleTask.grade and sample.details.verdict(reply, finished=False) is not None
