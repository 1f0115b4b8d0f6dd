"""What would fit in a budget that was refused: a shorter context, or another dtype."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from evalkit.errors import BudgetError, EvalkitError
from evalkit.units import MIB, format_length

# Four to an octave from 256 on, as in 4k, 5k, 6k, 7k, 8k, 10k.
_ROUND_LENGTHS = [step << shift for shift in range(6, 22) for step in range(4, 8)]
_DTYPES = ("bf16", "bf16-native", "f32")  # Of those that save memory, the one that stays closest to F32 comes first.
_NEXT_PROCESS_BYTES = 16 * MIB  # A remedy is for the next process, which may start a little larger than this one.

# Takes changes to a command's options, and bytes of the budget to leave unused. Raises what the command then would.
Attempt = Callable[[dict[str, Any], int], object]


class Remedies:
    """Starts from every candidate. Each of the command's models then rules out those that would not do for it."""

    def __init__(self, ctx: object, longest: int) -> None:
        """`ctx` is the option as it was given, and `longest` the tokens of the input that was refused."""
        self._given: tuple[int, ...] = ctx if isinstance(ctx, tuple) else ()
        self._lengths = [length for length in _ROUND_LENGTHS if length < longest]
        self._dtypes = list(_DTYPES)

    def narrow(self, attempt: Attempt) -> None:
        def fault_at(length: int) -> EvalkitError | None:
            return _fault(attempt, ctx=self._contexts(length))

        # A length can also be too short, for --stride or --targets. That is no reason to look among shorter ones.
        del self._lengths[bisect_left(self._lengths, True, key=lambda n: isinstance(fault_at(n), BudgetError)) :]
        if self._lengths and fault_at(self._lengths[-1]):
            self._lengths = []
        self._dtypes = [dtype for dtype in self._dtypes if not _fault(attempt, dtype=dtype)]

    def as_flags(self) -> list[str]:
        contexts = [",".join(map(format_length, self._contexts(length))) for length in self._lengths[-1:]]
        return [*(f"--ctx {ctx}" for ctx in contexts), *(f"--dtype {dtype}" for dtype in self._dtypes[:1])]

    def _contexts(self, longest: int) -> tuple[int, ...]:
        """The given ones, cut off at `longest`. Several stay several, as a curve needs."""
        shorter = [ctx for ctx in self._given if ctx < longest]
        return (*(shorter or [longest // 2] * (len(self._given) > 1)), longest)


def _fault(attempt: Attempt, **changes: Any) -> EvalkitError | None:
    try:
        attempt(changes, _NEXT_PROCESS_BYTES)
    except EvalkitError as error:
        return error
    return None
