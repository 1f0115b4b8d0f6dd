"""The one exception that evalkit raises for input it cannot use."""

# An environment variable. It names a file where the CLI also leaves its error, for the suite that started it.
FAILURE_FILE = "EVALKIT_FAILURE_FILE"


class EvalkitError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
