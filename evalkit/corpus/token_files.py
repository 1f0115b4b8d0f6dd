"""Ready token ids: a `.npy` array, or nanoGPT's `.bin` of 16-bit ids."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from evalkit.corpus.documents import LARGEST_DOCUMENT, Ids
from evalkit.errors import EvalkitError, first_line

TOKEN_SUFFIXES = (".npy", ".bin")
# llm.c and modded-nanogpt put 256 32-bit words first. The first word says how wide the ids are.
_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_MOST_TOKENS = LARGEST_DOCUMENT // 4


def read_token_file(path: Path) -> Iterator[Ids]:
    """A flat array is one document. Each row of a table is one, less any negative padding at its end."""
    try:
        array = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else _map_bin(path)
    except (ValueError, EOFError, OSError) as error:
        raise EvalkitError(f"{path.name} cannot be read as token ids: {first_line(error)}.") from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise EvalkitError(f"{path.name} must hold integers in one or two dimensions.")
    if array.shape[-1] > _MOST_TOKENS:
        raise EvalkitError(
            f"{path.name} has a document of {array.shape[-1]:,} tokens, and the limit is {_MOST_TOKENS:,}. "
            "Save a part of it, or save it as a .npy table with a document in each row."
        )
    for row in np.atleast_2d(array):
        ids = row[: len(np.trim_zeros(row >= 0, "b"))]
        if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
            raise EvalkitError(f"{path.name} holds a number that is no token id.")
        yield np.array(ids, np.int32)


def _map_bin(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        dtype = _DTYPE_BY_MAGIC.get(int.from_bytes(file.read(4), "little"))
    if dtype:
        return np.memmap(path, dtype, "r", offset=_HEADER_BYTES)
    ids = np.memmap(path, "<u2", "r")
    if len(ids) >= 8 and (ids[1:4096:2] < 4).all():
        raise EvalkitError(f"{path.name} seems to hold ids wider than nanoGPT's 16 bits. Save them as .npy.")
    return ids
