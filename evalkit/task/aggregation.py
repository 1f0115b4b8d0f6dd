"""Counting over the whole context. These are like RULER's common and frequent words, in other words."""

import math

from evalkit.task.draws import WORD, Draws
from evalkit.task.grading import NUMBER
from evalkit.task.scenes import ListTask, Question, Scene

_NOISE, _CODE = "x ", r"(?a:\b[B-DF-HJ-NP-TV-Z]{4}\b)"
_FEWEST_OF_A_KIND = 60  # With fewer, the third most frequent word would not stand out from the fourth.
_TELLING_RANKS = 8


class CommonWords(ListTask):
    """Ten words come 30 times each, and the others 3 times. A prompt under 4k has room for fewer of each."""

    name, family = "common-words", "aggregation"
    instruction = "In the list below, ten words come far more often than the others."
    has_depths = has_prose = False
    max_new_tokens = 96

    def size(self, ctx: int) -> int:
        return 30 if ctx >= 3600 else 20 if ctx >= 1800 else 10 if ctx >= 800 else 4

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        common, rare_times = [draws.word() for _ in range(10)], max(1, size // 10)
        facts = draws.random.sample([f"{word} " for word in common] * max(size, 2), 10 * max(size, 2))
        rare = [piece for _ in range(pieces // rare_times + 1) for piece in [f"{draws.word()} "] * rare_times]
        question = Question("Which are the ten most common words?", "The ten most common words are", common, WORD)
        return Scene([question], facts, draws.random.sample(rare[:pieces], pieces))


class FrequentWords(ListTask):
    """The counts follow Zipf's law with the exponent 2. The first word is noise, and the next three are the answer.

    Three kinds of words are mixed, each with counts and a question of its own.
    """

    name, family = "frequent-words", "aggregation"
    instruction = "Count how often each item comes in the text below. Skip every x."
    has_depths = has_prose = False
    full_size = 3

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        every = [
            ("made-up words", draws.word, WORD),
            ("numbers", draws.number, NUMBER),
            ("codes", draws.letters, _CODE),
        ]
        kinds, each = draws.random.sample(every, size), _FEWEST_OF_A_KIND + pieces // size
        ranked = [[draw() for _ in range(_TELLING_RANKS)] for _, draw, _ in kinds]
        questions, leading, filler = [], list[str](), list[str]()
        for (kind, draw, candidates), words in zip(kinds, ranked, strict=True):
            subject = f"three most frequent {kind}"
            questions.append(Question(f"Which are the {subject}?", f"The {subject} are", words[:3], candidates))
            for rank, word in enumerate([*words, *(draw() for _ in range(math.isqrt(each)))], 2):
                occurrences = [f"{word} "] * int(each * 6 / (math.pi * rank) ** 2)
                # Rarer words lead. Otherwise the first three of a kind would usually be the answer.
                leading += [occurrences.pop()] if occurrences and word in words[3:] else []
                filler += occurrences
        filler += [_NOISE] * (size * each - len(filler))
        telling = {f"{word} " for words in ranked for word in words}
        return Scene(questions, [], leading + draws.random.sample(filler, len(filler)), telling)
