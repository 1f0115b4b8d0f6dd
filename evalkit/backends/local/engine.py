"""A model made ready to run within a budget: planned, loaded, verified and rebuilt."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from weakref import ref

import torch

from evalkit import host
from evalkit.backends.interface import Workload
from evalkit.backends.local import devices
from evalkit.backends.local.body import Body
from evalkit.backends.local.carried import Carried, take
from evalkit.backends.local.crosscheck import WrongDeviceError, fault_of_device
from evalkit.backends.local.head import Head
from evalkit.backends.local.linear import Keep, Weight
from evalkit.backends.local.memory.estimate import SCATTER, lasting_bytes
from evalkit.backends.local.memory.expected import Allowance, Source, expected_footprint, with_fast_paths
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.planner import fitting_plans, uploaded_bytes
from evalkit.backends.local.prefix_cache import PrefixCache
from evalkit.backends.local.rounded_weights import roundings
from evalkit.backends.local.uploads import Staged, Streaming, resident_weights
from evalkit.backends.local.verify import Verifier
from evalkit.backends.requests import ScoreRequest
from evalkit.errors import BudgetError, EvalkitError
from evalkit.kernels.attention import failed_kernels
from evalkit.methods.caches import Cache
from evalkit.methods.interface import NoMethod
from evalkit.models.weights import Loaded
from evalkit.records.schema import CachePart
from evalkit.units import MIB, format_size

log = logging.getLogger(__name__)

_LARGE = 48 * MIB  # An engine that holds more than this is worth a garbage collection when it ends.
_SCAN_KERNELS = "mamba_ssm", "fla"  # transformers uses them where they are installed, and otherwise a far slower form.


class Engine:
    body: Body
    head: Head
    caches: list[PrefixCache]  # What the model remembers from the last batch. The last of them read the last prompt.
    _weights: dict[str, Weight]  # The body's, by name.
    _plans: list[Plan]  # Those that fit, the current one first.

    def __init__(
        self, source: Source, workload: Workload, allowance: Allowance, tokens: int, is_patched: Callable[[], bool]
    ) -> None:
        """`tokens` is the size of the tokenizer's vocabulary. `is_patched` is for the `Verifier`."""
        self.workload, self._settings, self._devices = workload, workload.set_up.settings, allowance.devices
        device, method, self._dropped = allowance.devices[0], workload.set_up.method, list(allowance.dropped)
        self._limit = devices.memory_limit(allowance.devices, workload.memory)
        self._source, self._cache, carried = source, Cache(), take(source)
        if carried and (carried.plan.device, carried.plan.dtype) != (device, self._settings.dtype):
            carried = None
        devices.release(device)
        # What earlier runs of the same command left in the process, beyond what every plan allows for.
        allowed = allowance.baseline + lasting_bytes(device) + (carried.bytes if carried else 0)
        self._left_over = max(0, devices.used_bytes(device) - allowed)
        for fetch in (False, True):  # Refuse before the weights download, and again once their form is known.
            self.footprint = expected_footprint(source, workload, allowance, fetch)
            self._plan()

        self._tokens = min(tokens, self.footprint.shape.vocabulary or tokens)
        self._original = loaded = (
            carried.loaded if carried else source.load(self._settings.dtype == "bf16-native", device)
        )
        self._loading_peak = self._steps_down = 0
        self._weights, self.plan = {}, self._plans[0]
        if carried and carried.rounded_to == self._settings.weights and not method.needs_weights:
            self._weights, self.plan = carried.weights, carried.plan
            self._weights, self.plan = self._weights_for(self._plans[0]), self._plans[0]
        del carried
        if device.type != "cpu" and (self._settings.weights or loaded.is_users):
            self._weights = {}  # The checks there need the weights as they were saved, and room for them.
        staged = self._stage(loaded) if device.type != "cpu" and not method.needs_weights else None
        self._verify(staged.loaded if staged else loaded, is_patched)
        self._plan()
        if self._weights and self._plans[0] != self.plan:  # The checks' models may still hold weights that must go.
            self._note_if_large()
        if staged:
            staged.hand_over(self._plans[0])
        self._build()
        if staged:
            staged.clear()
        if device.type != "cpu":
            self._hold_to_cpu()
        # Last, because rounded keys and evictions would make the checks' small differences large.
        self._cache = workload.set_up.treatment.cache
        self._install_cache()

    def carried(self) -> Carried | None:
        """For the command's next run. None for a model that was loaded onto a GPU, whose size no plan counts."""
        if self.plan.device.type != "cpu" and self.footprint.storage.loaded_on:
            return None
        if self.workload.set_up.method.needs_weights:
            return None
        held = self.footprint.resident(replace(self.plan, streamed_head=True), self.plan.device)
        layers = self._weights_for(self.plan)
        return Carried(self._source, self._original, self.plan, self._settings.weights, layers, held)

    def _install_cache(self) -> None:
        if self._layout:
            self._layout.install(self._cache, self.body.module)

    @property
    def cache_parts(self) -> list[CachePart]:
        return self._layout.parts(self._cache, self.workload.after_context) if self._layout else []

    def _stage(self, loaded: Loaded) -> Staged:
        """The checks run in F32, so they need room to widen a block of weights."""
        plan, footprint = self._plans[0], self.footprint
        held = footprint.baseline + lasting_bytes(plan.device) + footprint.arriving(replace(plan, dtype="f32"))
        room = self._limit.bytes - self._left_over - held - 2 * footprint.shape.largest_block
        staged = Staged(loaded, plan, room, {name: weight.on_device() for name, weight in self._weights.items()})
        self._loading_peak = held + staged.bytes
        return staged

    def _verify(self, loaded: Loaded, is_patched: Callable[[], bool]) -> None:
        """Take the model, and what is known of it, from its checks."""
        method, plan, footprint = self.workload.set_up.method, self._plans[0], self.footprint
        cache, rounded_to = self.workload.set_up.treatment.cache, self._settings.weights
        on = partial(Verifier, loaded, tokens=self._tokens, trained=self._settings.trained_ctx)
        # On the CPU, converting the weights to F32 takes longer than the checks do, so a run in F32 shares them.
        shares = plan.device.type == "cpu" and plan.dtype == "f32" and not (method.needs_weights or rounded_to)
        keeping = (plan, self._weights) if shares else None
        verifier = on(plan.device, is_patched=is_patched, layer_devices=plan.layer_devices, keeping=keeping)
        try:
            wants = footprint.cached_tokens > 0, footprint.generates, self.workload.shares_haystacks
            fast_paths = verifier.verify(method, *wants)
        except EvalkitError as error:
            if plan.device.type != "cpu" and not _passes(on(plan.device)) and _passes(on(torch.device("cpu"))):
                raise WrongDeviceError("the model fails its checks there, and passes them on the CPU") from error
            raise
        self._loaded, self._method, self._layout = verifier.loaded, verifier.method, verifier.layout
        if self._settings.cache:
            fast_paths = verifier.with_cache(fast_paths, cache, footprint.generates)
        if rounded_to:
            verifier.require_reachable(fast_paths, "--weights")
            self._loaded = replace(self._loaded, quantisers=roundings(self._loaded.structure, rounded_to))
        model, tracks = self._loaded.structure, None
        if footprint.cached_tokens:
            model, tracks = verifier.look_at_cache(fast_paths, cache)
        shape = replace(footprint.shape, vocabulary=verifier.vocabulary, tracks=tracks or footprint.shape.tracks)
        self.footprint = with_fast_paths(replace(footprint, shape=shape), fast_paths, model, method)

    def _hold_to_cpu(self) -> None:
        def build(plan: Plan) -> tuple[Body, Head]:
            body = Body(self._loaded, plan, self.footprint.fast_paths, self._method, self._settings.trained_ctx)
            return body, body.build_head(self.footprint.shape.vocabulary)

        model = type(self._loaded.structure), self.footprint.shape.layers, self.footprint.shape.head
        while fault := fault_of_device(self.body, self.head, build, self._tokens, model):
            if self.plan.kernel_dtype == torch.float32:
                raise WrongDeviceError(fault)
            self.use_f32_kernels(fault)

    def use_f32_kernels(self, reason: str) -> None:
        """Rebuild without the device's 16-bit kernels. F32 kernels give the same number, more slowly."""
        self._dropped.append(f"the device's 16-bit kernels: {reason}")
        self.footprint = replace(self.footprint, f32_kernels=True)
        self._plan()
        self._build()

    def learn(self, working_bytes: int, longest: int) -> bool:
        """Correct the estimate by the memory that a batch took, and change plan if that matters.

        Returns False if the batch was too small to learn from.
        """
        footprint, plan, tokens = self.footprint, self.plan, self.body.most_tokens
        if 2 * tokens < footprint.tokens(plan):
            return False
        longest, cached = min(longest, footprint.longest), min(longest, footprint.cached_tokens)
        as_run = replace(footprint, longest=longest, cached_tokens=cached)
        estimated = as_run.live_working(replace(plan, batch_tokens=tokens))
        self.footprint = replace(footprint, learnt=working_bytes / estimated)
        try:
            self._plan()
        except BudgetError:  # It has just run, so it may well go on.
            return True
        gains = uploaded_bytes(footprint, self._plans[0]) < 0.8 * uploaded_bytes(footprint, plan)
        if gains or plan not in self._plans:
            self._build()
            self.announce()
        return True

    def new_cache(self, capacity: int | None = None) -> PrefixCache:
        capacity = capacity or self.workload.longest
        return PrefixCache(self.body, self.body.fast_paths, capacity, self.footprint.tokens(self.plan))

    def context_of(self, request: ScoreRequest) -> int:
        """After how many of its tokens the cache evicts; 0 if it never does. Requests in one pass must agree in it."""
        return self.workload.set_up.treatment.cache.context_of(request.context, len(request.tokens))

    def require_known_tokens(self, request: ScoreRequest) -> None:
        if (largest := max(request.tokens.max(), request.targets.max(initial=0))) >= (known := self.head.vocabulary):
            raise EvalkitError(
                f"The text has token {largest}, but the model knows only {known}. Use the model's own tokenizer."
            )

    @property
    def predicted_peak(self) -> int:
        return max(self.footprint.peak(self.plan), self._loading_peak) + self._left_over

    @property
    def dropped(self) -> list[str]:
        """The fast paths that this model runs without, each with the reason."""
        dropped = [*self._dropped, *self.body.fast_paths.dropped]
        if self.body.untraced:
            dropped.append(f"fused feed-forward blocks: tracing one raised {type(self.body.untraced[0]).__name__}")
        dropped += [f"{kernel}: {fault}" for kernel, fault in failed_kernels.items()]
        if self.body.streaming.lacks_room:
            dropped.append("fetching every streamed weight ahead: the host has too little memory to pin them")
        if self.plan.device.type == "cuda" and self.footprint.shape.has_scan and not any(map(find_spec, _SCAN_KERNELS)):
            dropped.append("state-space kernels: neither mamba-ssm nor flash-linear-attention is installed")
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
        saving = peak // 10
        if self.plan.device.type != "cpu":  # The weights are counted exactly, so a smaller batch is tried first.
            saving = min(saving, self.footprint.working(self.plan) // 4 * 2**self._steps_down)
        self._steps_down += 1
        self._plans = [plan for plan in self._plans if self.footprint.peak(plan) <= peak - saving] or [smallest]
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
        self._weights, self.caches = self._weights_for(self._plans[0]), []
        self.plan, fast_paths = self._plans[0], self.footprint.fast_paths
        for part in ("body", "head"):  # The last plan's other weights go before the next one's come.
            vars(self).pop(part, None)
        devices.release(self.plan.device)
        room = min(self.footprint.host_room, 2**62) - self.footprint.offloaded_bytes(self.plan)
        streaming = Streaming(self.plan, int(room))
        try:
            self.body = Body(
                self._loaded, self.plan, fast_paths, self._method, self._settings.trained_ctx, streaming, self._weights
            )
            self._install_cache()
            self._note_if_large()
            self.head = self.body.build_head(self.footprint.shape.vocabulary)
            if self.plan.device.type == "cpu":
                self._trim_between_blocks()
            return
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
        del streaming
        self.recover()  # Outside the handler, where the failed attempt's tensors are no longer held.

    def _note_if_large(self) -> None:
        if self.footprint.peak(self.plan) - self.footprint.baseline - lasting_bytes(self.plan.device) > _LARGE:
            devices.large_owners.append(ref(self))

    def _weights_for(self, plan: Plan) -> dict[str, Weight]:
        """Those of the present plan that this one keeps too, so that they are converted and uploaded once."""
        if (plan.dtype, plan.kernel_dtype) != (self.plan.dtype, self.plan.kernel_dtype):
            return {}
        resident = resident_weights(self._original.structure, plan)
        kept = ((name, weight) for name, weight in self._weights.items() if weight.keep is not Keep.NOTHING)
        return {name: weight for name, weight in kept if resident.get(name) == weight.device}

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


def _passes(verifier: Verifier) -> bool:
    try:
        verifier.verify(NoMethod())
    except EvalkitError, RuntimeError:
        return False
    return True


def out_of_memory(device: torch.device, when: str) -> EvalkitError:
    if device.type != "cpu":
        return EvalkitError(f"The device ran out of memory {when}. Free some of it, or use --device cpu.")
    return host.ran_out(when)
