"""A model made ready to run within a budget: planned, loaded, verified and rebuilt."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import ref

import torch

from evalkit import host
from evalkit.backends.interface import Capability, Workload
from evalkit.backends.local import devices
from evalkit.backends.local.body import Body, FastPaths
from evalkit.backends.local.head import Head, LogitTransform, head_name
from evalkit.backends.local.memory.estimate import SCATTER, Footprint, Shape, lasting_bytes
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.planner import fitting_plans
from evalkit.backends.local.prefix_cache import PrefixCache
from evalkit.backends.local.verify import Verifier
from evalkit.backends.requests import ScoreRequest
from evalkit.errors import BudgetError, EvalkitError
from evalkit.kernels.interface import has_users_attention
from evalkit.kernels.operators import without_fused_attention
from evalkit.models.checkpoint import Checkpoint
from evalkit.models.internals import takes_custom_attention
from evalkit.models.live import LiveModel
from evalkit.models.weights import Storage
from evalkit.units import MIB, format_size

log = logging.getLogger(__name__)

Source = Checkpoint | LiveModel
_LARGE = 48 * MIB  # An engine that holds more than this is worth a garbage collection when it ends.


@dataclass(frozen=True)
class Allowance:
    """Where a model is to run, and how many bytes there are not its to use."""

    devices: tuple[torch.device, ...]
    baseline: int = 0  # What the process held before the command's first run.
    reserved: int = 0  # What the measure, or a second model, will need.


def expected_footprint(source: Source, workload: Workload, allowance: Allowance, fetch: bool = False) -> Footprint:
    """Before any weight is read, and so supposing that every fast path that is tried will hold."""
    structure, method = source.structure, workload.set_up.method
    shape, storage, baseline = Shape.of(structure), source.storage(fetch), allowance.baseline + allowance.reserved
    if method.needs_weights:  # It is given a whole F32 copy.
        baseline, storage = baseline + 4 * shape.total, Storage(torch.float32, False, allowance.devices[0])
    attention = takes_custom_attention(structure) and not has_users_attention(structure)
    hoped = FastPaths(head_name(structure) is not None, LogitTransform(), attention=attention, fuses=True, batches=True)
    cached = workload.longest if workload.piece or Capability.GENERATE in workload.needs else 0
    longest = workload.piece or workload.longest
    return Footprint(shape, storage, hoped, baseline, longest, method.replaces_attention, cached)


class Engine:
    body: Body
    head: Head
    cache: PrefixCache | None = None  # What the model remembers between batches.
    _plans: list[Plan]  # Those that fit, the current one first.

    def __init__(
        self, source: Source, workload: Workload, allowance: Allowance, tokens: int, is_patched: Callable[[], bool]
    ) -> None:
        """`tokens` is the size of the tokenizer's vocabulary. `is_patched` is for the `Verifier`."""
        self.workload, self._settings, self._devices = workload, workload.set_up.settings, allowance.devices
        device = allowance.devices[0]
        self._limit = devices.memory_limit(allowance.devices, workload.memory)
        # What earlier runs of the same command left in the process, beyond what every plan allows for.
        self._left_over = max(0, devices.used_bytes(device) - allowance.baseline - lasting_bytes(device))
        for fetch in (False, True):  # Refuse before the weights download, and again once their form is known.
            self.footprint = expected_footprint(source, workload, allowance, fetch)
            self._plan()

        tokens = min(tokens, self.footprint.shape.vocabulary or tokens)
        is_native = self._settings.dtype == "bf16-native"
        verifier = Verifier(source.load(is_native, device), device, tokens, self._settings.trained_ctx, is_patched)
        fast_paths = verifier.verify(workload.set_up.method, wants_cache=self.footprint.cached_tokens > 0)
        self._loaded, self._method = verifier.loaded, verifier.method

        shape = replace(self.footprint.shape, vocabulary=verifier.vocabulary)
        self.footprint = replace(self.footprint, shape=shape, fast_paths=fast_paths)
        self._plan()
        self._build()

    def new_cache(self, capacity: int | None = None) -> PrefixCache:
        return PrefixCache(self.body, self.body.fast_paths.cache, capacity or self.workload.longest)

    def require_known_tokens(self, request: ScoreRequest) -> None:
        if (largest := max(request.tokens.max(), request.targets.max())) >= (known := self.head.vocabulary):
            raise EvalkitError(
                f"The text has token {largest}, but the model knows only {known}. Use the model's own tokenizer."
            )

    @property
    def predicted_peak(self) -> int:
        return self.footprint.peak(self.plan) + self._left_over

    @property
    def dropped(self) -> list[str]:
        """The fast paths that this model runs without, each with the reason."""
        dropped = list(self.body.fast_paths.dropped)
        if self.body.untraced:
            dropped.append(f"fused feed-forward blocks: tracing one raised {type(self.body.untraced[0]).__name__}")
        kernel = self.plan.device.type, self.plan.attention_dtype or self.plan.stream_dtype
        if self.body.fast_paths.attention and kernel in without_fused_attention:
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
        """The budget was accepted for the whole command. So what earlier runs left costs speed, not a refusal."""
        arguments = self.footprint, self._settings.dtype, self._devices
        try:
            self._plans = fitting_plans(*arguments, self._limit._replace(bytes=self._limit.bytes - self._left_over))
        except BudgetError:
            self._plans = [min(fitting_plans(*arguments, self._limit), key=self.footprint.peak)]

    def _build(self) -> None:
        self.plan, fast_paths = self._plans[0], self.footprint.fast_paths
        for part in ("body", "head", "cache"):  # The last plan's weights go before the next one's come.
            vars(self).pop(part, None)
        devices.release(self.plan.device)
        try:
            self.body = Body(self._loaded, self.plan, fast_paths, self._method, self._settings.trained_ctx)
            if self.footprint.peak(self.plan) - self.footprint.baseline - lasting_bytes(self.plan.device) > _LARGE:
                devices.large_owners.append(ref(self))
            self.head = self.body.build_head(self.footprint.shape.vocabulary)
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
            raise out_of_memory(self._devices[0], "on the smallest plan")


def out_of_memory(device: torch.device, when: str) -> EvalkitError:
    if device.type != "cpu":
        return EvalkitError(f"The device ran out of memory {when}. Free some of it, or use --device cpu.")
    return host.ran_out(when)
