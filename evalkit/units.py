"""Lengths, sizes, times and paths as people write them."""

import re
from pathlib import Path

from evalkit.errors import EvalkitError

MIB = 2**20
GIB = 2**30
LONGEST_CONTEXT = 2**24

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"


def parse_length(value: str | int) -> int:
    """A number of tokens: `2048` or `2k`."""
    match = re.fullmatch(rf"{_NUMBER}(k?)", str(value).strip().lower())
    tokens = float(match[1]) * (1024 if match[2] else 1) if match else 0.0
    if not tokens.is_integer() or not 1 <= tokens <= LONGEST_CONTEXT:
        raise EvalkitError(
            f"{value!r} is not a length. Give a whole number of tokens up to {LONGEST_CONTEXT}, such as 2048 or 2k."
        )
    return int(tokens)


def parse_size(value: str | int) -> int:
    """A number of bytes: `16GiB` (binary) or `1.5GB` (decimal). A Python integer counts bytes."""
    if isinstance(value, int) and value > 0:
        return value
    match = re.fullmatch(rf"{_NUMBER} ?([kmgt])(ib|b)?", str(value).strip().lower())
    base = 1000 if match and match[3] == "b" else 1024
    if not match or not (size := int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))):
        raise EvalkitError(f"{value!r} is not a size. Give a number and a unit, such as 16GiB or 1.5GB.")
    return size


def parse_duration(value: str | float) -> float:
    """A number of seconds: `90s`, `20m`, `1.5h` or `1h30m`. A Python number counts seconds."""
    if isinstance(value, int | float) and 0 < value < 1e9:
        return float(value)
    part, text = rf"{_NUMBER} ?(s|m|h|secs?|mins?|hrs?|hours?)(?![a-z]) ?", str(value).strip().lower()
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    if not 0 < (seconds := sum(float(number) * 60 ** "smh".index(unit[0]) for number, unit in parts)) < 1e9:
        raise EvalkitError(f"{value!r} is not a time. Give a number and a unit, such as 90s, 20m or 2h.")
    return seconds


def parse_path(value: str | Path) -> Path:
    """With `~` expanded. As in a shell, `~data/x` stays as it is where there is no user of that name."""
    if "\0" in str(value):
        raise EvalkitError(f"{str(value)!r} is not a path: it holds a NUL character.")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        return Path(value)


def format_length(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else str(tokens)


def format_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
