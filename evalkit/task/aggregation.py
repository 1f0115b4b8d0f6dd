"""Counting over the whole context. These are like RULER's common and frequent words, in other words."""

import math

from evalkit.task.draws import WORD, Draws
from evalkit.task.scenes import ListTask, Question, Scene

_NOISE = "x "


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
    """The counts follow Zipf's law with the exponent 2. The first word is noise, and the next three are the answer."""

    name, family = "frequent-words", "aggregation"
    instruction = "Count the made-up words in the text below. Skip every x."
    has_depths = has_prose = False
    full_size, fewest_pieces = 1, 100

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        words = [draws.word() for _ in range(max(3, math.isqrt(pieces)))]
        counts = (int(pieces * 6 / (math.pi * rank) ** 2) for rank in range(2, len(words) + 2))
        filler = [f"{word} " for word, count in zip(words, counts, strict=True) for _ in range(count)]
        filler = draws.random.sample(filler + [_NOISE] * (pieces - len(filler)), pieces)
        # Rarer words lead. Otherwise the first three words of the text would usually be the answer.
        for place, word in enumerate(word for word in words[3:9] if f"{word} " in filler):
            filler.insert(place, filler.pop(filler.index(f"{word} ")))
        subject = "three most frequent made-up words"
        question = Question(f"Which are the {subject}?", f"The {subject} are", words[:3], WORD)
        return Scene([question], [], filler, {f"{word} " for word in words[:9]})
