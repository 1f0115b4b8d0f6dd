"""Settings for the whole process, which are the CLI's to make and never the library's."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import sys

lazy from evalkit.host import trim_heap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class _Stderr(logging.Handler):
    """Looks stderr up for each note, because a progress bar redirects it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def prepare(quiet: bool, debug: bool) -> None:
    logger = logging.getLogger("evalkit")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.DEBUG if debug else logging.WARNING if quiet else logging.INFO)
    for library in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(library, "warning" if debug else "error")
    # It closes the gaps in a GPU's memory, but exists only on Linux, and fails on some machines under WSL2.
    has_segments = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if has_segments and not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # Up to 500 MB at their defaults.
        os.environ.setdefault(cache, "96")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results quote users' text, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    keep_freed_memory()
    # torch and transformers make a million objects that live as long as the process. Python's collector would go
    # through them all several times while they are imported, and again at exit, for two seconds in all.
    gc.set_threshold(20_000, 50, 100)
    atexit.register(skip_last_collection)
    # As they unload, CUDA's libraries page in 100 MiB. Freed memory goes back first, or the two could pass a budget.
    atexit.register(trim_heap)


def skip_last_collection() -> None:
    """Not with Triton, which comes with torch for CUDA. It would list its uncollected objects as leaks, at length."""
    if "triton" not in sys.modules:
        gc.freeze()


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and every layer then faults their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_ARENA_MAX, 1)
