"""Feed-forward blocks, recognised by what their forward does: fused, and run on slices of tokens."""

import copy
import inspect
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from evalkit.backends.local.linear import Linear, held
from evalkit.backends.local.patches import has_user_code
from evalkit.models.internals import own_buffers, own_children, own_parameters

_FUSED_ACTIVATIONS: dict[type, str] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
}
_LINEARS = (Linear, nn.Linear, Conv1D)


class FeedForward(nn.Module):
    scored_positions: int | None = None  # Set in the last layer, which need compute only so many final positions.

    def __init__(self, block: fx.GraphModule, slice_tokens: int) -> None:
        super().__init__()
        self.block, self.slice_tokens = block, slice_tokens
        self.training = False

    def __getattr__(self, name: str) -> Any:
        """Some layers look at their block's parts, for a weight's dtype or device."""
        block = own_children(self)["block"]
        return block if name == "block" else getattr(block, name)

    def forward(self, x: Tensor) -> Tensor:
        skipped = x.shape[1] - self.scored_positions if self.scored_positions and x.ndim == 3 else 0
        if skipped > 0:
            return nn.functional.pad(self._in_slices(x[:, skipped:]), (0, 0, skipped, 0))
        return self._in_slices(x)

    def _in_slices(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        if len(tokens) <= self.slice_tokens:
            return self.block(tokens).unflatten(0, x.shape[:-1])
        with held(child.matrix for child in self.block.children() if isinstance(child, Linear)):
            parts = [self.block(part) for part in tokens.split(self.slice_tokens)]
        return torch.cat(parts).unflatten(0, x.shape[:-1])


def trace(module: nn.Module, failures: list[Exception]) -> fx.Graph | None:
    """The module's forward as a graph, if every step of it provably treats each token alone.

    A block that cannot be traced runs as it is, and the error is added to `failures`.
    """
    children = dict(module.named_children())
    if sum(type(child) in _LINEARS for child in children.values()) < 2 or own_parameters(module) or own_buffers(module):
        return None
    if any(has_user_code(part) for part in (module, *children.values())):
        return None
    if len(inspect.signature(module.forward).parameters) != 1 or any(map(own_children, children.values())):
        return None
    # The forward runs on a stand-in whose children only note that they were called. Unlike `fx.symbolic_trace`,
    # this patches nothing in torch, so other threads are safe.
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def call(name: str, x: fx.Proxy) -> fx.Proxy:
        return x if type(children[name]) is nn.Dropout else tracer.create_proxy("call_module", name, (x,), {})

    stand_in = copy.copy(module)
    stand_in.__dict__.update({name: partial(call, name) for name in children})
    try:
        graph.output(type(module).forward(stand_in, fx.Proxy(graph.placeholder("x"), tracer)).node)
    except Exception as error:
        failures.append(error)
        return None
    return graph if all(_is_token_wise(node, children) for node in graph.nodes) else None


def _is_token_wise(node: fx.Node, children: dict[str, nn.Module]) -> bool:
    if node.op == "call_module":
        kind = type(children[str(node.target)])
        return kind in _LINEARS or kind in _FUSED_ACTIVATIONS or kind.__module__ == activations.__name__
    if node.op == "call_method":
        last_axis = bool(node.kwargs.get("dim", node.args[-1]) == -1)
        return node.target in ("clamp", "contiguous") or (node.target == "chunk" and last_axis)
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and node.args[0].target == "chunk"
    return node.op in ("placeholder", "output") or node.target in (operator.mul, operator.add)


def fuse(module: nn.Module, graph: fx.Graph) -> None:
    """Fold each activation and gate into the product before it."""

    def is_linear(node: Any) -> bool:
        return isinstance(node, fx.Node) and node.op == "call_module" and isinstance(child(node), Linear)

    def child(node: fx.Node) -> nn.Module:
        return module.get_submodule(str(node.target))

    def is_free(node: Any) -> bool:
        return is_linear(node) and len(node.users) == 1 and not node.kwargs

    def fold(node: fx.Node, product: Any, **extra: Any) -> None:
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_module(product.target, product.args, extra))
        graph.erase_node(node)
        graph.erase_node(product)

    for node in list(graph.nodes):
        if node.op == "call_module" and type(child(node)) in _FUSED_ACTIVATIONS and is_free(node.args[0]):
            fold(node, node.args[0], activation=_FUSED_ACTIVATIONS[type(child(node))])
        elif node.target is operator.mul:
            for product, gate in (node.args, node.args[::-1]):
                if is_free(product) and is_linear(gate) and _width(child(gate)) == _width(child(product)):
                    fold(node, product, times=gate)
                    break
    for node in graph.nodes:
        if is_linear(node) and all(is_linear(user) for user in node.users):
            node.update_kwarg("narrow", True)


def _width(linear: Any) -> int:
    return linear.out_features
