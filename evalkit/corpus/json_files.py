"""The rows of a `.json` or JSON Lines file, one at a time, so that the file is never in memory whole."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from evalkit.corpus.documents import LARGEST_DOCUMENT, too_large
from evalkit.corpus.opening import open_text, wrong_encoding
from evalkit.corpus.rows import CHAT_COLUMNS
from evalkit.errors import EvalkitError

_LONGEST_ROW = 4 * LARGEST_DOCUMENT  # In characters. Escapes can make a document three times as long.
_READ_AHEAD = 2**16
_NEAR_THE_END = 64  # A number or an escape this close to the end of the buffer may continue in the next read.
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")
_decode = json.JSONDecoder().raw_decode


def json_lines(path: Path, encoding: str) -> Iterator[tuple[Any, str]]:
    """Each line's value, with the file and line to name in an error message."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_ROW), ""), 1):
            place = f"{path.name}, line {number}"
            if len(line) == _LONGEST_ROW:
                raise too_large(place)
            if line := line.lstrip("\ufeff").strip():
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    if "\0" in line:
                        raise wrong_encoding(path, encoding) from error
                    raise EvalkitError(
                        f"{place} is not JSON: {getattr(error, 'msg', 'too deep')}. "
                        "JSON Lines has one whole object on each line."
                    ) from error
                yield value, place


def json_values(path: Path, wanted: Sequence[str], encoding: str) -> Iterator[tuple[Any, str]]:
    """The rows of a list, of an object of columns, or of an object that wraps one list of objects.

    An object with a string under one of the `wanted` names is one row.
    """
    with _scanning(path, encoding) as scanner:
        if scanner.peek() != "{":
            yield from ((value, path.name) for value in (scanner.contents() if scanner.peek() else ()))
            scanner.expect("")
            return
        members = {name: _Member.read(scanner) for name in scanner.entries()}
        is_lines = bool(scanner.peek())  # `datasets` and pandas write JSON Lines under this suffix too.
    if is_lines:
        yield from json_lines(path, encoding)
    else:
        yield from ((row, path.name) for row in _rows_of_object(path, encoding, members, wanted))


class _Member(NamedTuple):
    """The shape of one value in the file's top-level object, found without keeping the value."""

    opening: str  # Its first character, which gives its type.
    length: int
    holds_objects: bool

    @classmethod
    def read(cls, scanner: _Scanner) -> _Member:
        opening = scanner.peek()
        are_objects = (isinstance(item, dict) for item in scanner.contents())
        first = next(are_objects, None)
        return cls(opening, (first is not None) + sum(1 for _ in are_objects), bool(first))


def _rows_of_object(path: Path, encoding: str, members: dict[Any, _Member], wanted: Sequence[str]) -> Iterator[Any]:
    def contents(member: str) -> Iterator[Any]:
        with _scanning(path, encoding) as scanner:
            for name in scanner.entries():
                if name == member:
                    yield from scanner.contents()
                    return
                _Member.read(scanner)

    folded = {name.casefold() for name in wanted}
    wrapped = [name for name, member in members.items() if member.opening == "[" and member.holds_objects]
    has_text = any(member.opening == '"' and name.casefold() in folded for name, member in members.items())
    is_one_row = has_text or any(name in CHAT_COLUMNS for name in wrapped)
    lengths = {member.length if member.opening in "[{" else None for member in members.values()}
    has_column = any(name.casefold() in folded and not member.holds_objects for name, member in members.items())
    if not is_one_row and not has_column and len(wrapped) == 1:
        yield from contents(wrapped[0])
    elif not is_one_row and len(lengths) == 1 and None not in lengths:
        if len(members) > 200:  # Each column is read through a file of its own.
            raise EvalkitError(f"{path.name} has {len(members):,} columns. Save its rows as a list, or as JSON Lines.")
        yield from (dict(zip(members, cells, strict=True)) for cells in zip(*map(contents, members), strict=False))
    else:
        with _scanning(path, encoding) as scanner:
            yield scanner.value()


@contextmanager
def _scanning(path: Path, encoding: str) -> Iterator[_Scanner]:
    with open_text(path, encoding) as file:
        yield _Scanner(file, path, encoding)


class _Scanner:
    """Walks the outer lists and objects itself, and leaves each value inside them to the standard decoder."""

    def __init__(self, file: TextIO, path: Path, encoding: str) -> None:
        self._file, self._path, self._encoding = file, path, encoding
        self._text, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is no space; empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def expect(self, *marks: str) -> str:
        if (found := self.peek()) not in marks:
            expected = " or ".join(repr(mark) if mark else "the end" for mark in marks)
            raise self._syntax_error(f"expecting {expected}", self._at)
        self._at += len(found)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _NEAR_THE_END
                if not (may_go_on and self._read_more()):
                    raise self._syntax_error(error.msg.lower().removesuffix(" at"), error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self._syntax_error("a value is too deep or too long", self._at) from error
            else:
                if end <= len(self._text) - _NEAR_THE_END or not self._read_more():
                    self._at = end
                    return value

    def entries(self) -> Iterator[str | None]:
        """Step through the next list or object. Yields each key (None in a list); the caller reads its value."""
        closing = "]" if self.expect("[", "{") == "[" else "}"
        mark = self.expect(closing) if self.peek() == closing else ","
        while mark == ",":
            if closing == "}" and self.peek() != '"':
                self.expect('"')
            name = self.value() if closing == "}" else None
            if name is not None:
                self.expect(":")
            yield name
            mark = self.expect(",", closing)

    def contents(self) -> Iterator[Any]:
        """Each value in the next list or object. If a string or a number comes next, just that."""
        for _ in self.entries() if self.peek() in ("[", "{") else [None]:
            yield self.value()

    def _read_more(self) -> bool:
        """Double the unread text. A long value is decoded anew after each read, and doubling keeps that linear."""
        held = len(self._text) - self._at
        if held > _LONGEST_ROW:
            raise too_large(self._path.name)
        if more := self._file.read(max(_READ_AHEAD, held)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _syntax_error(self, reason: str, at: int) -> EvalkitError:
        if "\0" in self._text:
            return wrong_encoding(self._path, self._encoding)
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return EvalkitError(f"{self._path.name} is not JSON: {reason}, in line {line}.")
