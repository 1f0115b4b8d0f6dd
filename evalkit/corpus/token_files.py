"""Ready token ids: a `.npy` array, or a plain stream of them as nanoGPT, llm.c and dolma write."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from evalkit.corpus.documents import LARGEST_DOCUMENT, Ids, Named
from evalkit.errors import EvalkitError, first_line

TOKEN_SUFFIXES = (".npy", ".bin")
# llm.c and modded-nanogpt put 256 32-bit words first. The first says how wide the ids are, and the third how many.
_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_MOST_TOKENS = LARGEST_DOCUMENT // 4
PART_TOKENS = 2**20


def read_token_file(path: Path) -> Iterator[Named]:
    """Each row of a 2-D array is a document, without any negative padding at its end.

    A flat array is one document, or one for every `PART_TOKENS` if it is too long for that.
    """
    try:
        # The file is mapped afresh for each part, because the pages of a mapping that is kept count as memory in use.
        mapped = _mapper(path)
        array = mapped()
    except (ValueError, EOFError, OSError) as error:
        raise EvalkitError(f"{path.name} cannot be read as token ids: {first_line(error)}.") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise EvalkitError(f"{path.name} must hold integers in one or two dimensions.")
    if array.ndim == 2:
        if (width := array.shape[1]) > _MOST_TOKENS:
            raise EvalkitError(f"{path.name} has rows of {width:,} tokens, and the limit is {_MOST_TOKENS:,}.")
        at_once = max(1, PART_TOKENS // max(1, width))
        for start in range(0, len(array), at_once):
            for number, row in enumerate(mapped()[start : start + at_once], start + 1):
                yield Named(f"row {number}", _checked(row, path))
    elif len(array) <= _MOST_TOKENS:
        yield Named("", _checked(mapped(), path))
    else:
        for start in range(0, len(array), PART_TOKENS):
            yield Named(f"from token {start:,}", _checked(mapped()[start : start + PART_TOKENS], path))


def _checked(row: np.ndarray, path: Path) -> Ids:
    ids = row[: len(np.trim_zeros(row >= 0, "b"))] if len(row) and row[-1] < 0 else row
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise EvalkitError(f"{path.name} holds a number that is no token id.")
    return np.array(ids, np.int32)


def _mapper(path: Path) -> Callable[[], np.ndarray]:
    with path.open("rb") as file:
        start = file.read(2**14)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return partial(np.load, path, mmap_mode="r")
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04\x95")):
        raise ValueError("it is an archive or a pickle, such as a model's weights")
    if dtype := _DTYPE_BY_MAGIC.get(int.from_bytes(start[:4], "little")):
        promised, found = int.from_bytes(start[8:12], "little"), (path.stat().st_size - _HEADER_BYTES) // int(dtype[-1])
        if promised != found:
            raise ValueError(f"its header promises {promised:,} tokens, but it has {found:,}")
        return lambda: np.memmap(path, dtype, "r", offset=_HEADER_BYTES)
    # Without a header the ids' width is guessed. No vocabulary has 2**20 tokens, so a 32-bit id's high half is < 16.
    halves = np.frombuffer(start[: len(start) // 2 * 2], "<u2")
    is_wide = len(halves) >= 8 and (halves[1::2] < 16).all()
    if is_wide and not np.frombuffer(start[: len(start) // 4 * 4], "<u4")[1::2].any():
        return lambda: np.memmap(path, "<i8", "r")
    return lambda: np.memmap(path, "<u4" if is_wide else "<u2", "r")
