"""A simulated GPU, for a machine that has none: `with simulated() as gpu: evalkit.score(..., device="cuda")`.

Its tensors say that they are on the GPU, and keep their values on the CPU. It refuses what a real one refuses: mixed
devices, kernels that the card lacks, memory that it does not have, and a read of an upload that nothing has waited
for. It counts launches, host syncs, transfers, memory traffic and live bytes. It knows nothing of time, of the
allocator's gaps, or of a real kernel's order of summing.

With `hollow=True`, large tensors have shapes and no values, so that a model of real size runs in seconds.
"""

import ctypes
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from evalkit.backends.local import crosscheck
from evalkit.kernels import attention, operators
from evalkit.methods import rotation
from evalkit.units import GIB, MIB

CPU, META = torch.device("cpu"), torch.device("meta")
CONTEXT_BYTES = 400 * MIB  # What the driver takes of a card before torch allocates anything.
_HOLLOW_FROM_ELEMENTS = 2**19
_WAIT_FOR_A_VALUE = {"_local_scalar_dense", "nonzero", "equal", "allclose", "_unique2", "masked_select", "bincount"}
_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_gpu = None  # The one that is being simulated.


@dataclass(frozen=True)
class _Layout:
    shape: torch.Size
    strides: tuple
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def hollow(self):
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


class Simulated(torch.Tensor):
    """`values` is a CPU tensor, or a meta tensor if it is hollow. Hollow tensors can also be in host memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"Simulated({list(self.shape)}, {self.dtype}, {self.device})"

    def tolist(self):
        return self.cpu().numpy().tolist() if self.dtype != torch.bfloat16 else self.float().tolist()

    def numpy(self):
        if self.device != CPU:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        with _disable_current_modes():  # As a token id, 2 is an ordinary token, so that a hollow reply goes on.
            return torch.full(self.shape, 2, dtype=self.dtype).numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _gpu.dispatch(function, args, kwargs or {})


def _values(tensor):
    return tensor.values_ if isinstance(tensor, Simulated) else tensor


_SEQUENCES, _LEAVES, _PLAIN = (list, tuple), (torch.Tensor, _Layout), {int, float, bool, type(None)}


def _mapped(change, value):
    """torch's pytrees do the same, but would take most of the time."""
    if isinstance(value, _SEQUENCES):
        parts = [part if type(part) in _PLAIN else _mapped(change, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {name: _mapped(change, part) for name, part in value.items()}
    return change(value) if isinstance(value, _LEAVES) else value


def _tensors(value):
    _mapped((found := []).append, value)
    return found


def _address(tensor):
    return _values(tensor).untyped_storage()._cdata


def _bytes(tensor):
    return min(tensor.numel() * tensor.element_size(), _values(tensor).untyped_storage().nbytes())


def _require(holds, message):
    if not holds:
        raise RuntimeError(message)


class _Stream:
    """Work on a side stream is numbered. The main stream may read it only after waiting for an event behind it."""

    def __init__(self, device=None):
        self.issued = self.awaited = 0

    def record_event(self):
        return SimpleNamespace(stream=self, behind=self.issued)

    def wait_event(self, event):
        event.stream.awaited = max(event.stream.awaited, event.behind)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Gpu(TorchDispatchMode):
    def __init__(self, kind, capability, memory, cards, hollow):
        super().__init__()
        self.kind, self.capability, self.memory, self.cards, self.hollow = kind, capability, memory, cards, hollow
        self.counts = Counter()  # Launches, syncs and bytes, and each operator's calls under its own name.
        self.live, self.peak, self.fraction = Counter(), Counter(), {}  # By card.
        self.faults = {}  # By operator: a function that spoils its result, given the result and the arguments.
        self.freed_early = 0  # Uploads whose memory was given back while they were still under way.
        self.main = self.stream = _Stream()
        self._allocated, self._pinned, self._under_way, self._layouts, self._marks = {}, set(), {}, {}, Counter()

    @contextmanager
    def counting(self):
        """Yields the counts of the block, filled in when it ends."""
        before, found = self.counts.copy(), Counter()
        yield found
        found.update(self.counts - before)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.dispatch(function, args, kwargs or {})

    def dispatch(self, function, args, kwargs):
        name, tensors = function.overloadpacket.__name__, _tensors((args, kwargs))
        if name == "_pin_memory" or kwargs.get("pin_memory"):
            return self._pin(function, args, kwargs)
        if name == "is_pinned":
            return _address(args[0]) in self._pinned
        target = self._target(name, args, kwargs, tensors)
        is_hollow = any(isinstance(tensor, Simulated) and tensor.values_.is_meta for tensor in tensors)
        if self.hollow and target != META and not function.is_view:
            shape = args[0] if target != CPU and not tensors and isinstance(args[0], list) else ()
            is_hollow |= max([torch.Size(shape).numel(), *map(torch.numel, tensors)]) >= _HOLLOW_FROM_ELEMENTS
        on_gpu = any(device.type == self.kind for device in (target, *(tensor.device for tensor in tensors)))
        if not (on_gpu or is_hollow):
            return function(*args, **kwargs)
        if on_gpu and not function.is_view:
            self._check(function, name, args, kwargs, tensors, target)
        inner_args, inner_kwargs = _mapped(_values, (args, kwargs))
        if kwargs.get("device"):
            inner_kwargs["device"] = META if is_hollow or target == META else CPU
        if is_hollow:
            result = self._without_values(function, name, inner_args, inner_kwargs)
        else:
            result = self._with_values(function, name, inner_args, inner_kwargs)
        if on_gpu and name in self.faults:
            result = self.faults[name](result, *inner_args)
        if on_gpu and not function.is_view and name not in _LAUNCH_NOTHING:
            self._count(name, args, kwargs, tensors, result, target)
        if function._schema.is_mutable:
            written = kwargs.get("out", args[0])
            if torch.Tag.inplace_view in function.tags:  # The wrapper's own shape must follow.
                with torch.utils._mode_utils.no_dispatch():
                    written.as_strided_(result.shape, result.stride(), result.storage_offset())
            if self.stream is not self.main:
                self.stream.issued += 1
                self._under_way[_address(written)] = self.stream, self.stream.issued
            return written
        return _mapped(lambda part: self._placed(part, target), result)

    def _target(self, name, args, kwargs, tensors):
        places = [tensor.device for tensor in tensors]
        target = kwargs.get("device") or (places[0] if name == "copy_" else None)
        target = target or next((place for place in places if place != CPU), CPU)
        return torch.device(self.kind, max(0, target.index or 0)) if target.type == self.kind else target

    def _placed(self, values, device):
        if device.type != self.kind:
            return Simulated(values, CPU) if values.is_meta and device == CPU else values
        _require(self.kind != "mps" or values.dtype != torch.float64, "MPS has no float64")
        storage, card = values.untyped_storage(), device.index
        if (address := storage._cdata) not in self._allocated:
            _require(self.stream is self.main, "a side stream's memory would not be reused by the main stream")
            room = min(self.memory - CONTEXT_BYTES, self.memory * self.fraction.get(card, 1))
            if self.live[card] + storage.nbytes() > room:
                raise torch.OutOfMemoryError(f"{self.kind} out of memory")
            self._allocated[address] = card, storage.nbytes()
            self.live[card] += storage.nbytes()
            self.peak[card] = max(self.peak[card], self.live[card])
            self._marks[card] = max(self._marks[card], self.live[card])
            weakref.finalize(storage, self._free, address)
        return Simulated(values, device)

    def _free(self, address):
        card, size = self._allocated.pop(address)
        self.live[card] -= size
        stream, number = self._under_way.pop(address, (self.main, 0))
        self.freed_early += stream.awaited < number

    def _pin(self, function, args, kwargs):
        pins_a_copy = function.overloadpacket.__name__ == "_pin_memory"
        function, args = (torch.ops.aten.clone.default, args[:1]) if pins_a_copy else (function, args)
        pinned = self.dispatch(function, args, {} if pins_a_copy else kwargs | {"pin_memory": False})
        self._pinned.add(address := _address(pinned))
        weakref.finalize(_values(pinned).untyped_storage(), self._pinned.discard, address)
        return pinned

    def _check(self, function, name, args, kwargs, tensors, target):
        for tensor in tensors if self.stream is self.main else ():
            stream, number = self._under_way.get(_address(tensor), (self.main, 0))
            _require(stream.awaited >= number, f"{name} reads an upload that may not have arrived")
        if name in ("_to_copy", "copy_") or name.startswith("new_") or name.endswith("_like"):
            return
        # A number on the CPU mixes with any device, and so do indexes on the CPU.
        indexes = args[1] if name in _INDEXING else ()
        fixed = [t for t in tensors if t.device != CPU or (t.ndim and not any(t is index for index in indexes))]
        fixed += [kwargs.get("out", args[0])] if function._schema.is_mutable else []
        places = {tensor.device for tensor in fixed}
        _require(len(places) <= 1, f"Expected all tensors to be on the same device, but {name} has {places}")

    def _count(self, name, args, kwargs, tensors, result, target):
        counts, source = self.counts, args[name == "copy_"] if name in ("_to_copy", "copy_") else None
        if source is not None and source.device != target and (source.ndim or source.device != CPU):
            way = "upload" if source.device == CPU else "download" if target == CPU else "crossing"
            is_async = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
            counts[f"{way} bytes"] += _bytes(source)
            counts["pinned upload bytes"] += _bytes(source) * (_address(source) in self._pinned)
            counts["upload bytes ahead"] += _bytes(source) * (self.stream is not self.main)
            counts["syncs"] += way != "crossing" and not is_async
            return
        indexes = [index for index in args[1] if index is not None] if name in _INDEXING else []
        counts["syncs"] += name in _WAIT_FOR_A_VALUE
        counts["syncs"] += sum(index.device == CPU or index.dtype == torch.bool for index in indexes)
        counts["launches"] += 1
        counts[name] += 1
        if name in _PRODUCTS:
            counts[f"products in {tensors[-1].dtype}"] += 1
        results = _tensors(result)
        read = results if name in ("index", "embedding", "gather") else tensors  # Those read only what they return.
        counts["traffic bytes"] += sum(map(_bytes, (*read, *results)))

    def _with_values(self, function, name, args, kwargs):
        if name in _ATTENTION:
            return _ATTENTION[name](self, *args, **kwargs)
        if name == "mm" and args[2:]:  # Only a GPU can give a wider result than its factors.
            return args[0].to(args[2]) @ args[1].to(args[2])
        if name == "_linear_pointwise":  # Reached only by hollow tensors in host memory, for which torch has no rule.
            return F.linear(args[0], args[2 if function is torch.ops.mkldnn._linear_pointwise.binary else 1])
        if name == "histc":  # Only a GPU takes integers.
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if name in _PRODUCTS - {"_grouped_mm"} and args[0].element_size() == 2:  # The CPU's own may be very slow.
            return function(*(factor.float() for factor in args), **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)

    def _without_values(self, function, name, args, kwargs):
        """Every test on a hollow tensor comes out well: a claim is true, an error is 0, and `any` finds nothing."""
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return 0.0 if name[0] == "_" and args[0].is_floating_point() else True
        if name == "any" and len(args) == 1:
            return torch.tensor(False)
        if function._schema.is_mutable and torch.Tag.inplace_view not in function.tags:
            written = kwargs.get("out", args[0])
            return written.fill_(1) if not written.is_meta and written.numel() < _HOLLOW_FROM_ELEMENTS else written
        if function.is_view or function._schema.is_mutable or name == "_unsafe_view":
            return function(*args, **kwargs)
        # torch works out the shapes of meta tensors in slow Python, and every layer asks for the same.
        layouts = _mapped(_Layout.of, (args, kwargs))
        if (key := (function, repr(layouts))) not in self._layouts:
            self._layouts[key] = _mapped(
                _Layout.of, self._with_values(function, name, *_mapped(_Layout.hollow, layouts))
            )
        return _mapped(_Layout.hollow, self._layouts[key])

    def _flash(self, query, key, value, *options, scale, window_size_left=None, window_size_right=None):
        """Tensors are [batch, positions, heads, width], and the last query stands at the last key."""
        _require(self.kind == "cuda" and self.capability >= (8, 0), "FlashAttention only supports Ampere or newer")
        _require(query.dtype == key.dtype == value.dtype and query.element_size() == 2, "only fp16 and bf16")
        _require(query.shape[3] % 8 == 0 and query.shape[3] == value.shape[3] <= 256, "the head's width")
        _require(all(map(_is_aligned, (query, key, value))) and key.shape == value.shape, "alignment or shapes")
        distance = torch.arange(key.shape[1] - query.shape[1], key.shape[1], device=key.device)[:, None]
        distance = distance - torch.arange(key.shape[1], device=key.device)
        hidden = (distance < 0) & bool(options[5] or window_size_right == 0)
        hidden |= distance > (
            window_size_left if (window_size_left or 0) >= 0 and window_size_left is not None else 2**40
        )
        output, log_sum = _dense(*(part.transpose(1, 2) for part in (query, key, value)), scale, hidden)
        return output.transpose(1, 2).contiguous(), log_sum, *(query.new_empty(0) for _ in range(3))

    def _efficient(self, query, key, value, bias, wants_log_sum, dropout=0.0, causal=False, *, scale):
        """Tensors are [batch, heads, positions, width], and the first query stands at the first key."""
        _require(self.kind == "cuda", "the efficient kernel is CUDA's")
        _require(query.dtype != torch.bfloat16 or self.capability >= (8, 0), "cutlassF: no kernel found to launch!")
        _require(query.shape[:2] == key.shape[:2] and query.dtype == key.dtype == value.dtype, "heads or dtypes")
        _require(all(map(_is_aligned, (query, key, value, *[bias] * (bias is not None)))), "not correctly aligned")
        hidden = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=key.device).triu(1) & causal
        output, log_sum = _dense(query, key, value, scale, hidden, 0 if bias is None else bias)
        log_sum = F.pad(log_sum, (0, -query.shape[2] % 32), value=torch.inf)
        return output.transpose(1, 2).contiguous().transpose(1, 2), log_sum, query.new_empty(0), query.new_empty(0)

    def public_attention(self, stock, query, key, value, attn_mask=None, **options):
        """torch picks its kernel by the build, so here it would pick the one that stores all the scores."""
        if query.device == CPU:
            return stock(query, key, value, attn_mask, **options)
        self.counts.update(["launches", "scaled_dot_product_attention"])
        with _disable_current_modes():
            if any(_values(part).is_meta for part in (query, key, value)):
                output = torch.empty(*query.shape[:3], value.shape[3], dtype=query.dtype, device=META)
            else:
                output = stock(*_mapped(_values, (query, key, value, attn_mask)), **options)
            output = output.transpose(1, 2).contiguous().transpose(1, 2)
        self.counts["traffic bytes"] += sum(map(_bytes, (query, key, value, output)))
        return self._placed(output, query.device)

    @contextmanager
    def _on_stream(self, stream):
        with patch.object(self, "stream", stream):
            yield

    def cuda_functions(self):
        def card(device=None):
            return (device.index or 0) if isinstance(device, torch.device) else device or 0

        major, minor = self.capability
        properties = SimpleNamespace(total_memory=self.memory, major=major, minor=minor, name="Simulated GPU")
        return {
            "_lazy_init": lambda: None,
            "is_available": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "device_count": lambda: self.cards,
            "current_device": lambda: 0,
            "device": lambda device: ExitStack(),
            "empty_cache": lambda: None,
            "synchronize": lambda device=None: self.counts.update(["syncs"]),
            "get_device_name": lambda device=None: properties.name,
            "get_device_properties": lambda device=None: properties,
            "get_device_capability": lambda device=None: self.capability,
            "mem_get_info": lambda device=None: (self.memory - CONTEXT_BYTES - self.live[card(device)], self.memory),
            "memory_reserved": lambda device=None: self.live[card(device)],
            "memory_allocated": lambda device=None: self.live[card(device)],
            "max_memory_allocated": lambda device=None: self._marks[card(device)],
            "reset_peak_memory_stats": lambda device=None: dict.update(
                self._marks, {card(device): self.live[card(device)]}
            ),
            "get_per_process_memory_fraction": lambda device=None: self.fraction.get(card(device), 1.0),
            "set_per_process_memory_fraction": lambda share, device=None: self.fraction.update({card(device): share}),
            "Stream": _Stream,
            "current_stream": lambda device=None: self.stream,
            "stream": self._on_stream,
        }

    def mps_functions(self):
        return {
            "empty_cache": lambda: None,
            "synchronize": lambda: self.counts.update(["syncs"]),
            "driver_allocated_memory": lambda: self.live[0],
            "recommended_max_memory": lambda: self.memory,
            "set_per_process_memory_fraction": lambda share: self.fraction.update({0: share}),
        }


_ATTENTION = {"_flash_attention_forward": Gpu._flash, "_scaled_dot_product_efficient_attention": Gpu._efficient}


def _is_aligned(tensor):
    """The fused kernels load 16 bytes at a time."""
    steps = [step for step, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
    return tensor.stride(-1) == 1 and all(
        n * tensor.element_size() % 16 == 0 for n in (*steps, tensor.storage_offset())
    )


def _dense(query, key, value, scale, hidden, bias=0):
    key, value = (part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = (query.float() @ key.mT * scale + bias).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype), scores.logsumexp(-1)


def _forget_devices():
    for module in (attention, operators, rotation):
        for function in vars(module).values():
            if hasattr(function, "cache_clear") and "wins" not in function.__name__:  # Races are the CPU's alone.
                function.cache_clear()
    attention.failed_kernels.clear()
    crosscheck.passed.clear()


def _lend_device_guard(stack, kind):
    """Indexing asks for a guard of its device's type, which needs a real device. The CPU's does nothing, and will do.

    It also names the current device, so a test must write `tensor.to("cuda:0")`: plain "cuda" would mean the CPU.
    """
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    slot = {"cuda": 1, "mps": 13}[kind]  # c10::DeviceType
    stack.callback(guards.__setitem__, slot, guards[slot])
    guards[slot] = guards[0]


@contextmanager
def simulated(kind="cuda", capability=(8, 0), memory=24 * GIB, cards=1, hollow=False):
    global _gpu
    _gpu = gpu = Gpu(kind, capability, memory, cards, hollow)
    with ExitStack() as stack:
        _forget_devices()
        stack.callback(_forget_devices)
        _lend_device_guard(stack, kind)
        if kind == "cuda":
            stack.enter_context(patch.multiple(torch.cuda, **gpu.cuda_functions()))
            emptied = partial(gpu.counts.update, ["host caches emptied"])
            stack.enter_context(patch.object(torch.accelerator, "empty_host_cache", emptied))
            stack.enter_context(
                patch.object(torch.backends.cuda, "can_use_flash_attention", lambda _: capability >= (8, 0))
            )
        else:
            stack.enter_context(patch.multiple(torch.mps, **gpu.mps_functions()))
            stack.enter_context(patch.object(torch.backends.mps, "is_available", lambda: True))
        public = partial(gpu.public_attention, F.scaled_dot_product_attention)
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", public))
        # `torch.tensor(..., device=...)` then makes its tensor on the CPU first, where the simulation can see it move.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield stack.enter_context(gpu)
