"""How weights reach a GPU: once if they fit, and otherwise from pinned memory and before they are needed."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evalkit.backends.local.memory.plan import Plan
from evalkit.models.limits import decoder_layers
from evalkit.models.weights import Fetch, Loaded

# A layer may use its weights in another order than it lists them. One that is further behind is not going to be used.
_OUT_OF_ORDER = 8


def resident_weights(model: nn.Module, plan: Plan) -> dict[str, torch.device]:
    """By name, where each weight is kept of the layers that the plan does not stream."""
    layers = decoder_layers(model)
    kept = enumerate(layers[: len(layers) - plan.streamed_layers])
    places = {id(weight): plan.device_of(index) for index, layer in kept for weight in layer.parameters()}
    return {name: places[id(weight)] for name, weight in model.named_parameters() if id(weight) in places}


class Staged:
    """The layers' weights, uploaded as they are stored. Every check at loading uses these, and then the run does."""

    def __init__(self, loaded: Loaded, plan: Plan, room: int, present: dict[str, Tensor]) -> None:
        """`room` is the bytes that they may take on each device. An earlier run has left the `present` ones there."""
        self._stored, self._on_device, self._is_handed_over = loaded, dict[str, Tensor](), False
        taken = dict.fromkeys((plan.device, *plan.layer_devices), 0)
        for name, device in resident_weights(loaded.structure, plan).items():
            is_plain = type(loaded.structure.get_parameter(name)) is nn.Parameter  # Not a quantised one.
            if name in present:
                self._on_device[name] = present[name]
                taken[device] += present[name].nbytes
            elif is_plain and (weight := loaded.weights[name]()).is_cpu and taken[device] + weight.nbytes <= room:
                self._on_device[name] = weight.to(device)
                taken[device] += weight.nbytes
        self.bytes = max(taken.values())

    @property
    def loaded(self) -> Loaded:
        staged = {name: partial(self._fetch, name) for name in self._on_device}
        return replace(self._stored, weights=self._stored.weights | staged)

    def hand_over(self, plan: Plan) -> None:
        """From now on each is given out once, so that it is freed as soon as the run has converted it."""
        wanted, self._is_handed_over = resident_weights(self._stored.structure, plan), True
        self._on_device = {name: weight for name, weight in self._on_device.items() if name in wanted}

    def clear(self) -> None:
        self._on_device = {}

    def _fetch(self, name: str) -> Tensor:
        weight = self._on_device.pop(name, None) if self._is_handed_over else self._on_device.get(name)
        return self._stored.weights[name]() if weight is None else weight


class Streaming:
    """Makes the fetches of streamed weights overlap with the arithmetic. `room` is the host memory that it may pin."""

    def __init__(self, plan: Plan, room: int = 0) -> None:
        self.lacks_room = False
        self._ahead_bytes, self._room = plan.prefetch_bytes, room
        self._queues: dict[torch.device, _Queue] = {}

    def ahead(self, fetch: Fetch, device: torch.device) -> Fetch:
        """Call it for each weight in the order of their use."""
        if not self._ahead_bytes or not (weight := fetch()).is_cpu:
            return fetch
        pinned_bytes = 1 << (weight.nbytes - 1).bit_length()  # torch rounds up to a power of two.
        if pinned_bytes > self._room:  # A copy from ordinary memory holds up the host, so it cannot run ahead.
            self.lacks_room = True
            return fetch
        self._room -= pinned_bytes
        if device not in self._queues:
            self._queues[device] = _Queue(device, self._ahead_bytes)
        self._queues[device].weights.append(weight.pin_memory())
        return partial(self._queues[device].take, len(self._queues[device].weights) - 1)


class _Queue:
    """One GPU's pinned weights. While one is in use, the next ones are copied on a stream of their own."""

    def __init__(self, device: torch.device, ahead_bytes: int) -> None:
        self.weights: list[Tensor] = []
        self._device, self._ahead_bytes, self._stream = device, ahead_bytes, torch.cuda.Stream(device)
        self._under_way: dict[int, tuple[Tensor, Any]] = {}  # Each copy, and the event that marks its end.
        self._next = 0
        weakref.finalize(self, _drop, self._under_way, device).atexit = False

    def take(self, index: int) -> Tensor:
        if index not in self._under_way:  # A new pass has begun.
            _drop(self._under_way, self._device)
            self._next = index
            self._start_next()
        weight, arrived = self._under_way.pop(index)
        torch.cuda.current_stream(self._device).wait_event(arrived)
        _drop(self._under_way, self._device, before=index - _OUT_OF_ORDER)
        room = self._ahead_bytes - sum(self.weights[other].nbytes for other in self._under_way)
        while self._next < len(self.weights) and (room := room - self.weights[self._next].nbytes) >= 0:
            self._start_next()
        return weight

    def _start_next(self) -> None:
        # The memory is the computing stream's, whose queued work may still use it. So the copy waits for that work.
        copy = torch.empty_like(self.weights[self._next], device=self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            copy.copy_(self.weights[self._next], non_blocking=True)
        self._under_way[self._next] = copy, self._stream.record_event()
        self._next += 1


def _drop(under_way: dict[int, tuple[Tensor, Any]], device: torch.device, before: float = torch.inf) -> None:
    """Give up copies that were not used. Nothing else may get their memory while they can still write to it."""
    for index in [index for index in under_way if index < before]:
        torch.cuda.current_stream(device).wait_event(under_way[index][1])
        del under_way[index]
