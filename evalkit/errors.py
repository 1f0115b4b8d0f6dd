"""The exceptions that evalkit raises for input it cannot use."""

from pydantic_core import ValidationError

# Environment variables, by which a suite talks to the commands that it starts.
FAILURE_FILE = "EVALKIT_FAILURE_FILE"  # A file where the CLI also leaves its error.
DEBUG = "EVALKIT_DEBUG"  # The same as --debug.


class EvalkitError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class NoTokenizerError(EvalkitError):
    """A model has no tokenizer of its own, and none was named."""


class BudgetError(EvalkitError):
    """The run does not fit in memory. `enough` is the smallest budget that works, in bytes."""

    def __init__(self, shortfall: str, enough: int) -> None:
        super().__init__(shortfall, enough)
        self.shortfall, self.enough = shortfall, enough
        self.longest = 0  # The tokens of the input that does not fit, where that is known.
        self.would_fit: list[str] = []  # Options, each of which is enough to bring the command within its budget.

    def __str__(self) -> str:
        smallest = f"The smallest budget that works is --memory {-(-self.enough // 2**20)}MiB."
        instead = f" Within the present one, {' or '.join(self.would_fit)} would fit." if self.would_fit else ""
        return f"{self.shortfall} {smallest}{instead}"


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        reason = str(fault.get("ctx", {}).get("error", fault["msg"])).rstrip(".")
        return f"{'.'.join(map(str, fault['loc'])) or 'settings'}: {reason}"
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
