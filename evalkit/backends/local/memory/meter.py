"""The peak of the memory that the budget bounds."""

import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch

from evalkit.backends.local.devices import used_bytes

_SAMPLE_SECONDS = 0.05


def _high_water_mark() -> int:
    """The process's highest resident memory so far, where the system keeps it."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return 0


class PeakMeter:
    """Samples, because the system's own mark may stand from earlier work in the same process."""

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self._devices = devices
        self._sampled = 0
        self._mark_before = _high_water_mark()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def read(self) -> int:
        self._sampled = max(self._sampled, *map(used_bytes, self._devices))
        mark = _high_water_mark() if self._devices[0].type == "cpu" else 0
        return max(self._sampled, mark) if mark > self._mark_before else self._sampled

    def _watch(self) -> None:
        while not self._stop.wait(_SAMPLE_SECONDS):
            self._sampled = max(self._sampled, *map(used_bytes, self._devices))


class WorkingMeter:
    """What a batch on CUDA takes beyond what stays when it ends, on the fullest device. 0 if that is not known."""

    def __init__(self, devices: tuple[torch.device, ...], may_reset: bool) -> None:
        """A caller who trains a model may log torch's peak, which is then left alone."""
        self._devices, self._may_reset, self.bytes = devices, may_reset, 0

    def __enter__(self) -> Self:
        for device in self._devices if self._may_reset else ():
            torch.cuda.reset_peak_memory_stats(device)
        self._marks = [torch.cuda.max_memory_allocated(device) for device in self._devices]
        return self

    def __exit__(self, *_: object) -> None:
        for device, before in zip(self._devices, self._marks, strict=True):
            if (mark := torch.cuda.max_memory_allocated(device)) > before:
                self.bytes = max(self.bytes, mark - torch.cuda.memory_allocated(device))
