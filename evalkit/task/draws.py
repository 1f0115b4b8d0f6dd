"""The random values that tasks hide in their prompts."""

from collections.abc import Callable
from random import Random

_LETTERS = "BCDFGHJKLMNPRSTVWXZ"


class Draws:
    """Seeded values, none of which comes twice or occurs in the haystack."""

    def __init__(self, seed: int, haystack: str) -> None:
        self.random = Random(f"needles {seed}")
        self.trial = 0  # The number of the puzzle that is being drawn, from 0.
        self._haystack = haystack.casefold()
        self._used: set[str] = set()

    def number(self) -> str:
        return self._fresh(lambda: str(self.random.randrange(10_000, 100_000)))

    def letters(self, count: int = 4) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, count)))

    def code(self) -> str:
        return self._fresh(lambda: "".join(self.random.sample(_LETTERS, 3)) + str(self.random.randrange(100, 1000)))

    def _fresh(self, draw: Callable[[], str]) -> str:
        while (value := draw()) in self._used or value.casefold() in self._haystack:
            pass
        self._used.add(value)
        return value
