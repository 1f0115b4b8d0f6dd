"""A model made ready to run within a budget: planned, loaded, probed and built."""

import logging
from dataclasses import dataclass, replace
from typing import Protocol
from weakref import ref

import torch
from torch import nn

from evalkit import host
from evalkit.engine import devices
from evalkit.engine.footprint import SCATTER, Footprint, Shape, lasting_bytes
from evalkit.engine.head import Finish, Head
from evalkit.engine.model import Body, Shortcuts, build_head, head_name
from evalkit.engine.plan import Plan
from evalkit.engine.planner import fitting_plans, ladder
from evalkit.engine.probe import barred_shortcuts, probe
from evalkit.engine.reader import Reader
from evalkit.errors import BudgetError, EvalkitError
from evalkit.extend.custom import apply_custom
from evalkit.kernels.interface import has_users_attention
from evalkit.kernels.operators import without_fused_attention
from evalkit.models.weights import Loaded, Storage
from evalkit.records.schema import Settings
from evalkit.units import MIB, format_size

log = logging.getLogger(__name__)
_LARGE = 48 * MIB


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
    baseline: int  # What the process held on the device before the command's first run.
    cached_tokens: int = 0  # The most that the model is to remember between passes.
    reserved: int = 0  # Bytes that the measure itself will need on the device.


def expected_footprint(source: Source, request: Request, fetch: bool = False) -> Footprint:
    """Before any weight is read, and so supposing that the probe will allow every shortcut that it tries."""
    structure, extension = source.structure, request.settings.extension
    shape, storage, baseline = Shape.of(structure), source.storage(fetch), request.baseline + request.reserved
    if extension.is_custom:  # It is given a whole F32 copy.
        baseline, storage = baseline + 4 * shape.total, Storage(torch.float32, False, request.devices[0])
    attention = "attention" not in barred_shortcuts(structure, extension, has_users_attention(structure))
    hoped = Shortcuts(head_name(structure) is not None, Finish(), attention=attention, fuses=True, batches=True)
    extended = extension.method == "self-extend"
    return Footprint(shape, storage, hoped, baseline, request.longest, extended, request.cached_tokens)


def require_budget(source: Source, request: Request) -> None:
    """Raise `BudgetError` if no plan will fit."""
    limit = devices.memory_limit(request.devices, request.budget)
    fitting_plans(expected_footprint(source, request), request.settings.dtype, request.devices, limit)


def least_memory(source: Source, request: Request) -> int:
    """What the model needs on its smallest plan, beyond what the process holds."""
    footprint = expected_footprint(source, replace(request, baseline=0))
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
        self._limit = devices.memory_limit(request.devices, request.budget)
        # What earlier runs of the same command left in the process, beyond what every plan allows for.
        self._left_over = max(0, devices.used_bytes(device) - request.baseline - lasting_bytes(device))
        self.footprint = expected_footprint(source, request)
        self._plan()  # A budget that cannot work is refused before the weights download,
        self.footprint = replace(self.footprint, storage=expected_footprint(source, request, fetch=True).storage)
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
        return self.footprint.peak(self.plan) + self._left_over

    @property
    def dropped(self) -> list[str]:
        """The fast paths that this model runs without, each with the reason."""
        dropped = list(self.body.shortcuts.dropped)
        if self.body.untraced:
            dropped.append(f"fused feed-forward blocks: tracing one raised {type(self.body.untraced[0]).__name__}")
        kernel = self.plan.device.type, self.plan.attention_dtype or self.plan.stream_dtype
        if self.body.shortcuts.attention and kernel in without_fused_attention:
            dropped.append(f"fused attention: {without_fused_attention[kernel]}")
        return dropped

    @property
    def step(self) -> str:
        """The plan in words."""
        return "the largest batches" if self.dropped and self.plan.step == Plan.step else self.plan.step

    def step_down(self) -> bool:
        """Rebuild on the next plan that needs clearly less memory, if there is one."""
        peak, smallest = self.footprint.peak(self.plan), min(self._plans, key=self.footprint.peak)
        if self.footprint.peak(smallest) >= peak:
            return False
        self._plans = [plan for plan in self._plans if self.footprint.peak(plan) <= 0.9 * peak] or [smallest]
        self._build()
        self.announce()
        return True

    def announce(self) -> None:
        log.info("Plan: %s, with a peak of about %s.", self.step, format_size(self.predicted_peak))

    def _plan(self) -> None:
        """The budget was accepted for the whole command, so what is left over costs speed and never a refusal."""
        arguments = self.footprint, self.request.settings.dtype, self.request.devices
        try:
            self._plans = fitting_plans(*arguments, self._limit._replace(bytes=self._limit.bytes - self._left_over))
        except BudgetError:
            self._plans = [min(fitting_plans(*arguments, self._limit), key=self.footprint.peak)]

    def _build(self) -> None:
        self.plan, settings = self._plans[0], self.request.settings
        for part in ("body", "head", "reader"):
            vars(self).pop(part, None)
        devices.release(self.plan.device)
        try:
            self.body = Body(
                self._loaded, self.plan, self.footprint.shortcuts, settings.extension, settings.trained_ctx
            )
            if self.footprint.peak(self.plan) - self.footprint.baseline - lasting_bytes(self.plan.device) > _LARGE:
                devices.large_owners.append(ref(self))
            self.head = build_head(self._loaded, self.body, self.footprint.shape.vocabulary)
            if self.plan.device.type == "cpu":
                self._trim_between_blocks()
            return
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
        self.recover()  # Outside the handler, where the failed attempt's tensors are no longer held.

    def _trim_between_blocks(self) -> None:
        """glibc's heap fills with gaps that large aligned tensors do not fit, and would grow with every layer."""
        device, working = self.plan.device, self.footprint.working(self.plan)
        highest = self._limit.bytes - working // 2
        ceiling = min(self.predicted_peak + SCATTER, highest)

        def trim(*_: object) -> None:
            nonlocal ceiling
            if devices.used_bytes(device) > ceiling:
                host.trim_heap()
                if (used := devices.used_bytes(device)) > ceiling:  # It is in use, and trimming would only cost time.
                    ceiling = min(used + working, highest)

        for layer in self.body.layers:
            for block in (part for part in layer.children() if next(part.children(), None) is not None):
                block.register_forward_pre_hook(trim)

    def recover(self) -> None:
        log.warning("The device ran out of memory. Stepping down.")
        if not self.step_down():
            raise out_of_memory(self.request, "on the smallest plan")


def out_of_memory(request: Request, when: str) -> EvalkitError:
    if request.devices[0].type != "cpu":
        return EvalkitError(f"The device ran out of memory {when}. Free some of it, or use --device cpu.")
    return host.ran_out(when)
