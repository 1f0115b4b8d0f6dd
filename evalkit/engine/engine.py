"""A model made ready to run within a budget: planned, loaded, probed and built."""

import logging
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import nn

from evalkit.engine import devices
from evalkit.engine.footprint import SCATTER, Footprint, Shape
from evalkit.engine.head import Finish, Head
from evalkit.engine.model import Body, Shortcuts, build_head, head_name
from evalkit.engine.plan import Plan
from evalkit.engine.planner import fitting_plans, ladder
from evalkit.engine.probe import probe
from evalkit.engine.reader import Reader
from evalkit.errors import EvalkitError
from evalkit.extend.custom import apply_custom
from evalkit.kernels.interface import takes_custom_attention
from evalkit.models.weights import Loaded, Storage
from evalkit.records.schema import Settings
from evalkit.units import format_size

log = logging.getLogger(__name__)


class Source(Protocol):
    @property
    def structure(self) -> nn.Module: ...
    def storage(self, fetch: bool) -> Storage: ...
    def load(self, native: bool, device: torch.device) -> Loaded: ...


@dataclass(frozen=True)
class Request:
    settings: Settings
    ctx: int  # As asked for.
    longest: int  # The most tokens that one sequence will really have.
    devices: tuple[torch.device, ...]
    budget: int | None
    cached_tokens: int = 0  # The most that the model is to remember between passes.
    reserved: int = 0  # Bytes that the measure itself will need on the device.


def expected_footprint(source: Source, request: Request, baseline: int) -> Footprint:
    """Before any weight is read, and so supposing that the probe will allow every shortcut."""
    structure = source.structure
    taps = head_name(structure) is not None
    hoped = Shortcuts(taps, Finish(), attention=takes_custom_attention(structure), fuses=True, pads=True)
    extended = request.settings.extension.method == "self-extend"
    return Footprint(
        Shape.of(structure),
        source.storage(fetch=False),
        hoped,
        baseline + request.reserved,
        request.longest,
        extended,
        request.cached_tokens,
    )


def least_memory(source: Source, request: Request) -> int:
    """What the model needs on its smallest plan, beyond what the process holds."""
    footprint = expected_footprint(source, request, 0)
    return min(map(footprint.peak, ladder(footprint, request.settings.dtype, request.devices)))


class Engine:
    body: Body
    head: Head
    reader: Reader | None = None  # What the model remembers between batches.
    _plans: list[Plan]  # Those that fit, the current one first.

    def __init__(self, source: Source, request: Request, tokens: int) -> None:
        """`tokens` is the size of the tokenizer's vocabulary."""
        self.request = request
        settings, device = request.settings, request.devices[0]
        self._budget = min(request.budget or 2**62, *map(devices.usable_bytes, request.devices))
        self.footprint = expected_footprint(source, request, devices.used_bytes(device))
        self._plan()  # A budget that cannot work is refused before the weights download,
        self.footprint = replace(self.footprint, storage=source.storage(fetch=True))
        if settings.extension.is_custom:  # It is given a whole F32 copy.
            baseline = self.footprint.baseline + 4 * self.footprint.shape.total
            self.footprint = replace(self.footprint, baseline=baseline, storage=Storage(torch.float32, False, device))
        self._plan()  # and again before they load, now that their form is known.
        self._loaded = source.load(settings.dtype == "bf16-native", device)
        if settings.extension.is_custom:
            self._loaded = apply_custom(self._loaded, settings, request.ctx, device)
        tokens = min(tokens, self.footprint.shape.vocabulary or tokens)
        shortcuts, vocabulary = probe(
            self._loaded, device, tokens, settings.extension, settings.trained_ctx, request.cached_tokens > 0
        )
        shape = replace(self.footprint.shape, vocabulary=vocabulary)
        self.footprint = replace(self.footprint, shape=shape, shortcuts=shortcuts)
        self._plan()
        self._build()

    @property
    def predicted_peak(self) -> int:
        return self.footprint.peak(self.plan)

    def step_down(self) -> bool:
        """Rebuild on the next plan that needs clearly less memory, if there is one."""
        ceiling = 0.9 * self.predicted_peak
        smallest = min(self._plans, key=self.footprint.peak)
        if self.footprint.peak(smallest) >= self.predicted_peak:
            return False
        self._plans = [plan for plan in self._plans if self.footprint.peak(plan) <= ceiling] or [smallest]
        self._build()
        self.announce()
        return True

    def announce(self) -> None:
        log.info("Plan: %s, with a peak of about %s.", self.plan.step, format_size(self.predicted_peak))

    def _plan(self) -> None:
        self._plans = fitting_plans(self.footprint, self.request.settings.dtype, self.request.devices, self._budget)

    def _build(self) -> None:
        self.plan, settings = self._plans[0], self.request.settings
        for part in ("body", "head", "reader"):
            vars(self).pop(part, None)
        devices.release(self.plan.device)
        try:
            self.body = Body(
                self._loaded, self.plan, self.footprint.shortcuts, settings.extension, settings.trained_ctx
            )
            self.head = build_head(self._loaded, self.body, self.footprint.shape.vocabulary)
            if self.plan.device.type == "cpu":
                self._trim_between_blocks()
            return
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        self.recover()  # Outside the handler, where the failed attempt's tensors are no longer held.

    def _trim_between_blocks(self) -> None:
        """glibc's heap fills with gaps that large aligned tensors do not fit, and would grow with every layer."""
        device, working = self.plan.device, self.footprint.working(self.plan)
        highest = self._budget - working // 2
        ceiling = min(self.predicted_peak + SCATTER, highest)

        def trim(*_: object) -> None:
            nonlocal ceiling
            if devices.used_bytes(device) > ceiling:
                devices.trim_heap()
                if (used := devices.used_bytes(device)) > ceiling:  # It is in use, and trimming would only cost time.
                    ceiling = min(used + working, highest)

        for layer in self.body.layers:
            for block in (part for part in layer.children() if next(part.children(), None) is not None):
                block.register_forward_pre_hook(trim)

    def recover(self) -> None:
        log.warning("The device ran out of memory. Stepping down.")
        if not self.step_down():
            raise EvalkitError(
                "The device ran out of memory on the smallest plan. Free some of it, or use --device cpu."
            )
