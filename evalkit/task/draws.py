"""The random values that tasks hide in their prompts."""

from collections.abc import Callable
from random import Random
from uuid import UUID

from evalkit.errors import EvalkitError

_LETTERS = "BCDFGHJKLMNPRSTVWXZ"
# A made-up word, such as "talmiz", has one letter from each of these. Hardly any English word has that shape.
_WORD_LETTERS = ("bdghklmnprstvz", "aeiou", "bdgklmnprst", "bdglmnprstv", "aeiou", "jvz")
WORD = rf"(?ai:\b{''.join(f'[{letters}]' for letters in _WORD_LETTERS)}\b)"


class Draws:
    """Seeded values, none of which comes twice or occurs in the haystack."""

    def __init__(self, seed: int | str, haystack: str) -> None:
        self.random = Random(f"needles {seed}")
        self.trial = 0  # The number of the puzzle that is being drawn, from 0.
        self._haystack = haystack.casefold()
        self._used: set[str] = set()

    def number(self, digits: int = 5) -> str:
        return self._fresh(lambda: str(self.random.randrange(10 ** (digits - 1), 10**digits)))

    def word(self) -> str:
        return self._fresh(lambda: "".join(map(self.random.choice, _WORD_LETTERS)))

    def uuid(self) -> str:
        return self._fresh(lambda: str(UUID(int=self.random.getrandbits(128), version=4)))

    def letters(self, count: int = 4) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, count)))

    def code(self) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, 3)) + str(self.random.randrange(100, 1000)))

    def _fresh(self, draw: Callable[[], str]) -> str:
        for _ in range(1000):
            if (value := draw()) not in self._used and value.casefold() not in self._haystack:
                self._used.add(value)
                return value
        raise EvalkitError("The task has run out of different values to draw. Use a shorter --ctx, or fewer trials.")
