"""Opens users' files, compressed or not, and explains the ones that cannot be read."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

lazy import pyarrow

from evalkit.errors import EvalkitError, first_line


def _open_zstd(path: Path) -> Any:
    return pyarrow.CompressedInputStream(str(path), "zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def format_suffix(path: Path) -> str:
    """`.jsonl` for `Data.JSONL.gz`."""
    inner = path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path
    return inner.suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise EvalkitError(f"{path.name} cannot be read: {first_line(error)}.") from error


@contextmanager
def open_text(path: Path, encoding: str, verbatim: bool = False) -> Iterator[TextIO]:
    """Line ends become newlines and a UTF-8 byte-order mark is dropped, unless `verbatim`."""
    codec, newline = (encoding.removesuffix("-sig"), "") if verbatim else (encoding, None)
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, codec, newline=newline) as text:
            yield text
    except UnicodeError as error:
        raise wrong_encoding(path, encoding) from error


def wrong_encoding(path: Path, encoding: str) -> EvalkitError:
    name = "UTF-8" if encoding == "utf-8-sig" else encoding
    return EvalkitError(
        f"{path.name} is not {name} text, or holds NUL characters. "
        "Name its encoding, as in --encoding cp1252 or utf-16."
    )
