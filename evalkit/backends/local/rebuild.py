"""Builds the model that runs: the loaded model's own modules, copied shallowly, with weights as planned.

The loaded model is only read, so a live one is never changed.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeGuard

import torch
from accelerate.utils import send_to_device
from torch import Tensor, fx, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from evalkit.backends.local import feedforward, patches
from evalkit.backends.local.feedforward import FeedForward
from evalkit.backends.local.linear import Keep, Linear, Weight, held
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.uploads import Streaming
from evalkit.errors import EvalkitError
from evalkit.kernels import interface
from evalkit.kernels.operators import upload
from evalkit.models import internals
from evalkit.models.internals import own_children
from evalkit.models.limits import decoder_layers, idle_modules
from evalkit.models.weights import Fetch, Loaded

# Smaller weights (norms, biases, routers) always stay on the device at full precision.
LARGE = 2**14
_ROWS_AT_ONCE_ELEMENTS = 2**22


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not patches.has_user_code(module)


def is_table(module: nn.Module) -> TypeGuard[nn.Embedding]:
    return isinstance(module, nn.Embedding) and module.max_norm is None and module.weight.numel() >= LARGE


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Has a weight's shape, dtype and device, and takes no memory. Arithmetic on it gives NaN, never a number."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


class _LazyParameters(dict[str, Any]):
    """A module's parameters, whose large members exist only while they are in use."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Any:
        return self.weights[name].get() if name in self.weights else super().__getitem__(name)


class _RowReader(nn.Embedding):
    """Reads only the wanted rows of a table, so that the table is never in memory."""

    fetch: Fetch

    def forward(self, input: Tensor) -> Tensor:
        wanted, places = input.cpu().unique(return_inverse=True)
        stretch = max(1, _ROWS_AT_ONCE_ELEMENTS // self.embedding_dim)
        _, counts = (wanted // stretch).unique_consecutive(return_counts=True)
        rows = torch.cat([self.fetch()[part] for part in wanted.split(counts.tolist())])
        return upload(rows, self.weight.device).to(self.weight.dtype)[upload(places, self.weight.device)]


@cache
def _reading_rows(kind: type) -> type:
    """A subclass such as Gemma's scaled embedding keeps its forward, whose `super()` then reads rows."""
    return _RowReader if kind is nn.Embedding else type(kind.__name__, (kind, _RowReader), {})


class Rebuilder:
    """`replacements` gives ready-made modules for some of the model's, by `id`.

    `weights` may have some from an earlier build, by name. Those that suit the plan are used, and new ones are added.
    """

    def __init__(
        self,
        loaded: Loaded,
        plan: Plan,
        replacements: dict[int, nn.Module],
        read_rows: bool,
        streaming: Streaming,
        weights: dict[str, Weight],
    ) -> None:
        self._streaming, self._weights = streaming, weights
        self._layer: int | None = None  # The one that is being copied.
        self.layers: list[nn.Module] = []
        self.untraced: list[Exception] = []  # Why some feed-forward blocks are neither fused nor sliced.
        self.runs_originals = False  # Some of the loaded modules themselves will run, untouched by any method.
        self._loaded, self._plan, self._read_rows = loaded, plan, read_rows
        self._copies: dict[int, nn.Module] = dict(replacements)
        self._configs: dict[int, Any] = {}
        self._layers = {id(layer): index for index, layer in enumerate(decoder_layers(loaded.structure))}
        self._idle = set(map(id, idle_modules(loaded.structure)))
        self._resident = Keep.STORED if plan.widen_on_use else Keep.READY

    def build(self, name: str = "") -> nn.Module:
        keep = Keep.NOTHING if self._plan.streamed_head else self._resident
        module = self._loaded.structure.get_submodule(name)
        rebuilt = self._copy(module, f"{name}." if name else "", self._plan.device, keep)
        for part in self.layers[-1].modules() if self.layers else ():
            interface.configure(part, is_last=True)
        return rebuilt

    def fuse(self, model: nn.Module) -> list[FeedForward]:
        """Put a fused block in the place of each feed-forward block of a built model. Returns the last layer's."""
        idle = set(idle_modules(model))
        for children in [own_children(parent) for parent in model.modules() if parent not in idle]:
            for name, child in children.items():
                if child is not None and child not in idle and (graph := feedforward.trace(child, self.untraced)):
                    if self._plan.dtype != "bf16-native":  # The plain cast rounds between the steps that fusing joins.
                        feedforward.fuse(child, graph)
                    children[name] = FeedForward(fx.GraphModule(child, graph), self._plan.slice_tokens)
        return [part for layer in self.layers[-1:] for part in layer.modules() if isinstance(part, FeedForward)]

    def _copy(self, module: nn.Module, prefix: str, device: torch.device, keep: Keep) -> nn.Module:
        """`prefix` starts the names of the module's weights, and `keep` says how its large ones are held."""
        if id(module) in self._copies:
            return self._copies[id(module)]
        plan, layer = self._plan, self._layers.get(id(module))
        if layer is not None:
            self._layer = layer
            device = plan.device_of(layer)
            keep = Keep.NOTHING if layer >= len(self._layers) - plan.streamed_layers else self._resident
        keep = Keep.NOTHING if id(module) in self._idle else keep
        if plan.layer_devices and device != plan.device and patches.is_quantised(module):
            raise EvalkitError("A quantised model's layers cannot be spread over several GPUs. Give one --device.")

        if is_plain_linear(module):
            rebuilt = self._linear(module, prefix, device, keep)
        else:
            rebuilt = self._shallow_copy(module)
            for name, child in own_children(module).items():
                if child is not None:
                    own_children(rebuilt)[name] = self._copy(child, f"{prefix}{name}.", device, keep)
            if not patches.is_quantised(module):
                self._fill(rebuilt, module, prefix, device, keep)
            interface.configure(rebuilt, dtype=plan.attention_dtype, layer=self._layer)

        if layer is not None:
            self.layers.append(rebuilt)
            self._layer = None
            if device != plan.device:
                _run_on(rebuilt, device, (*plan.layer_devices, plan.device)[layer + 1])
        self._copies[id(module)] = rebuilt
        return rebuilt

    def _shallow_copy(self, module: nn.Module) -> Any:
        """It has its own config and dictionaries, and none of accelerate's wrappers: the plan places the weights."""
        rebuilt = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                value = copy.deepcopy(value, self._configs)
            elif isinstance(value, dict | set | list):
                value = copy.copy(value)
            if not name.startswith("_evalkit") and name not in internals.FORWARD_WRAPPERS:
                vars(rebuilt)[name] = patches.rebound(value, module, rebuilt)
        if (forward := internals.users_forward(module)) is not None:
            rebuilt.forward = patches.rebound(forward, module, rebuilt)
            if rebuilt.forward is forward:
                patches.require_runs_as_it_is(module, self._plan.dtype)
                self.runs_originals = True
        rebuilt.training = False
        return rebuilt

    def _linear(self, module: Any, prefix: str, device: torch.device, keep: Keep) -> nn.Module:
        plan, transposed = self._plan, isinstance(module, Conv1D)
        rows, columns = module.weight.shape[::-1] if transposed else module.weight.shape
        large = rows * columns >= LARGE
        how = {"in_product": large, "pack": keep is Keep.READY, "transposed": transposed}
        matrix = self._weight(module, prefix + "weight", device, keep if large else Keep.READY, **how)
        bias_dtype = torch.promote_types(plan.stream_dtype, matrix.dtype)
        bias = None if module.bias is None else self._small(prefix + "bias", device, plan.stream_dtype).to(bias_dtype)
        return Linear(matrix, (rows, columns), bias, plan.stream_dtype)

    def _weight(self, module: nn.Module, name: str, device: torch.device, keep: Keep, **how: Any) -> Weight:
        if name in self._weights and self._weights[name].keep is keep:
            return self._weights[name]
        self._weights.pop(name, None)  # Its memory goes before the new form's comes.
        stored = self._loaded.weights[name]
        if keep is Keep.NOTHING and id(module) not in self._idle:
            stored = self._streaming.ahead(stored, device)
        quantise = self._loaded.quantisers.get(name)
        self._weights[name] = Weight(stored, self._plan, device, keep, quantise=quantise, **how)
        return self._weights[name]

    def _small(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = self._loaded.weights[name]()
        if quantise := self._loaded.quantisers.get(name):
            return quantise(stored.to(device), dtype)
        return stored.to(device, dtype if stored.is_floating_point() else None, copy=True)

    def _fill(self, rebuilt: Any, module: Any, prefix: str, device: torch.device, keep: Keep) -> None:
        plan = self._plan
        experts = hasattr(module, "num_experts") and any(p.ndim == 3 for p in module.parameters(recurse=False))
        # Experts multiply by their weights themselves. Under the plain cast they must do so in BF16, however slowly.
        experts &= plan.dtype != "bf16-native"
        dtype = plan.kernel_dtype if experts else plan.stream_dtype
        internals.replace_parameters(rebuilt, parameters := _LazyParameters())
        for name, parameter in internals.own_parameters(module).items():
            if parameter is None:
                parameters[name] = None
            elif parameter.numel() < LARGE:
                parameters[name] = self._small(prefix + name, device, dtype)
            else:
                parameters[name] = placeholder(parameter.shape, dtype, device)
                if self._read_rows and is_table(module) and name == "weight":
                    rebuilt.__class__, rebuilt.fetch = (
                        _reading_rows(rebuilt.__class__),
                        self._loaded.weights[prefix + name],
                    )
                else:
                    kept = Keep.STORED if keep is Keep.READY and dtype != plan.kernel_dtype else keep
                    parameters.weights[name] = self._weight(module, prefix + name, device, kept, in_product=experts)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # RoPE needs its frequencies in F32. Only the plain cast leaves them as they are.
            buffer_dtype = buffer.dtype if plan.dtype == "bf16-native" else torch.float32
            internals.own_buffers(rebuilt)[name] = self._small(prefix + name, device, buffer_dtype)
        if parameters.weights and not own_children(rebuilt).keys() - {"act_fn"}:
            _hold_during_forward(rebuilt, list(parameters.weights.values()))
        if dtype != plan.stream_dtype:
            rebuilt.forward = partial(_in_dtype, rebuilt.forward, dtype)


def _hold_during_forward(module: nn.Module, weights: list[Weight]) -> None:
    """Expert layers index their weight once for each expert."""
    forward = module.forward

    def holding(*arguments: Any, **keywords: Any) -> Any:
        with held(weights):
            return forward(*arguments, **keywords)

    module.forward = holding


def _in_dtype(forward: Callable[..., Tensor], dtype: torch.dtype, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    return forward(x.to(dtype), *rest, **keywords).to(x.dtype)


def _run_on(layer: nn.Module, device: torch.device, then: torch.device) -> None:
    """`then` is where its output is wanted: on the next layer's device, or after the last on the first."""
    forward = layer.forward

    def on_device(*arguments: Any, **keywords: Any) -> Any:
        with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton's kernels run on the current one.
            output = forward(*send_to_device(arguments, device), **send_to_device(keywords, device))
        return send_to_device(output, then)

    layer.forward = on_device
