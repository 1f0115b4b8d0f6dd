"""The model as the engine sees it: tokens to hidden states, and a head from those to logits."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evalkit.engine.devices import is_out_of_memory
from evalkit.engine.head import Finish, Head, OwnHead, TiledHead
from evalkit.engine.plan import Plan
from evalkit.engine.shadow import ShadowBuilder, placeholder
from evalkit.errors import EvalkitError, first_line
from evalkit.extend import scaling, self_extend
from evalkit.extend.choice import SCALINGS
from evalkit.extend.rotation import Rotation
from evalkit.kernels import interface
from evalkit.models import limits
from evalkit.models.weights import Loaded
from evalkit.records.schema import Extension


class Memory(IntEnum):
    """How a model can go on from what it has read. Each level can do what those below it can."""

    NONE = 0
    TOKENS = 1  # One more token at a time.
    PIECES = 2
    REWINDS = 3  # It can also go back to any earlier token.


@dataclass(frozen=True)
class Shortcuts:
    """What may differ from the model's own forward. The defaults change nothing; `probe` earns the rest."""

    taps_head: bool = False  # The forward can be stopped at the head.
    finish: Finish | None = None  # Set if the head is linear and only this follows it.
    reads_rows: bool = False  # Embedding tables are only looked up, never multiplied by.
    attention: bool = False
    keeps_attention: bool = False  # Whichever the model was set to, because a user chose it.
    fuses: bool = False
    skips_unscored: bool = False
    batches: bool = False  # Other rows of a batch do not change a row.
    pads: bool = False  # Nor do later tokens change a position, so a sequence can be padded or ride on a longer one.
    memory: Memory = Memory.NONE
    foreign_code: bool = False  # Not a shortcut: the model has code that may act differently at each length.
    rotations: dict[str, Rotation] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # The shortcuts that do not hold, in words and with the reason.


class _AtHeadError(Exception):
    """Stops a forward pass at the head."""


class Tap(nn.Module):
    """Stands where the head was. It catches the hidden states, or feeds `logits` to what follows the head."""

    def __init__(self, head: Any, plan: Plan) -> None:
        super().__init__()
        self.reached = False
        self.caught: Tensor | None = None
        self.logits: Tensor | None = None
        self.weight = placeholder(head.weight.shape, plan.stream_dtype, plan.device)

    def forward(self, hidden: Tensor) -> Tensor:
        self.caught, self.reached = hidden, True
        if self.logits is not None:
            return self.logits
        raise _AtHeadError


def head_name(model: Any) -> str | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not isinstance(getattr(head, "weight", None), Tensor):
        return None
    return next((name for name, module in model.named_modules() if module is head), None)


class Body:
    """Token ids to what the head takes; where the head cannot be tapped, to the logits themselves."""

    def __init__(
        self, loaded: Loaded, plan: Plan, shortcuts: Shortcuts, extension: Extension, trained: int | None
    ) -> None:
        self.plan, self.shortcuts = plan, shortcuts
        name = head_name(loaded.structure) if shortcuts.taps_head else None
        head = loaded.structure.get_submodule(name) if name else None
        self.tap = Tap(head, plan) if head else None
        builder = ShadowBuilder(
            loaded, plan, {id(head): self.tap} if self.tap else {}, shortcuts.fuses, shortcuts.reads_rows
        )
        self.module: Any = builder.build()
        if builder.runs_originals and extension.method != "none" and not extension.is_custom:
            raise EvalkitError(
                f"{extension.method} cannot reach a model whose forward was replaced by a plain function."
            )
        self._tail, self.layers, self.untraced = builder.tail, builder.layers, builder.untraced
        self._choose_attention()
        self._extend(extension, trained)
        self._without_cache = without_cache(self.module)

    def _choose_attention(self) -> None:
        for config in interface.configs_of(self.module):
            if hasattr(config, "rescale_every") and not getattr(self.module.base_model, "layers_are_rescaled", False):
                config.rescale_every = 0  # RWKV would divide its weights in place, to suit FP16.
            config._experts_implementation_internal = "eager"
        if self.shortcuts.attention:
            interface.use_attention(self.module, interface.IMPLEMENTATION)
        elif interface.takes_custom_attention(self.module) and not self.shortcuts.keeps_attention:
            interface.use_attention(self.module, "eager")  # The only stock form that has every model's features.

    def _extend(self, extension: Extension, trained: int | None) -> None:
        rotary = limits.rotary_modules(self.module).values()
        if extension.method in SCALINGS:
            assert trained is not None
            scaling.scale_rope(self.module, extension, trained)
        else:
            scaling.refresh_rope(self.module)
        if extension.method == "self-extend":
            assert trained is not None
            span = limits.lift_sliding_window(self.module, trained)
            self_extend.install(self.module, self.shortcuts.rotations, extension, span)
        # Dynamic RoPE remembers the longest input so far; each pass starts from these instead.
        self._rotary_resets = [restorer(module) for module in rotary]

    def length_class(self, length: int) -> int:
        """Inputs with the same value here are treated alike by the model, and may share a pass."""
        return length if self.shortcuts.foreign_code else limits.frequency_class(self.module, length)

    def hidden(self, ids: Tensor, first: int = 0, **inputs: Any) -> Tensor:
        """[batch, positions from `first` on, width]. `inputs` go to the model's forward."""
        for reset in self._rotary_resets:
            reset()
        self._tail.length = ids.shape[1] - first if self.shortcuts.skips_unscored else None
        try:
            return self._forward(ids, **inputs)[:, first:]
        except _AtHeadError:
            assert self.tap is not None and self.tap.caught is not None
            hidden, self.tap.caught = self.tap.caught, None
            return hidden[:, first:]

    def hidden_and_state(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Through a user's `forward_with_state`, which must run to its end to hand the state back."""
        if self.tap is None:
            return self.module.forward_with_state(ids.to(self.plan.device), state)
        self.tap.logits, self.tap.caught = torch.zeros(*ids.shape, 1, device=self.plan.device), None
        try:
            _, state = self.module.forward_with_state(ids.to(self.plan.device), state)
        finally:
            self.tap.logits = None
        assert self.tap.caught is not None
        return self.tap.caught, state

    def after_head(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] logits, as the model's forward returns them when its head gives these."""
        assert self.tap is not None
        self.tap.logits, self._tail.length = logits[None], None
        try:
            return self._forward(torch.ones(1, 1, dtype=torch.long))[0]
        finally:
            self.tap.logits = None

    def _forward(self, ids: Tensor, **inputs: Any) -> Tensor:
        try:
            output = self.module(ids.to(self.plan.device), **(self._without_cache | inputs))
        except (IndexError, AssertionError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            # A table of positions or of tokens that is too short fails on an index. Other errors have other causes.
            is_index = isinstance(error, IndexError) or "device-side assert" in str(error)
            advice = "Check --ctx and --tokenizer against what the model can take. " if is_index else ""
            raise EvalkitError(
                f"{type(self.module).__name__} failed on {ids.shape[1]} tokens: {type(error).__name__}: "
                f"{first_line(error)}. {advice}--debug shows where."
            ) from error
        return logits_of(output)


def without_cache(model: nn.Module) -> dict[str, bool]:
    """The keyword that keeps a forward from building a cache, if it takes one."""
    accepted = inspect.signature(model.forward).parameters
    has_cache = "use_cache" in accepted or ("kwargs" in accepted and isinstance(model, PreTrainedModel))
    return {"use_cache": False} if has_cache else {}


def logits_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return output[0] if isinstance(output, tuple | list) else output["logits"]


def restorer(module: nn.Module) -> Callable[[], None]:
    """A function that puts the module's own attributes and buffers back as they are now."""
    attributes, buffers = dict(vars(module)), dict(module._buffers)

    def restore() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        module._buffers.clear()
        module._buffers.update(buffers)

    return restore


def build_head(loaded: Loaded, body: Body, vocabulary: int) -> Head:
    plan, finish, name = body.plan, body.shortcuts.finish, head_name(loaded.structure)
    if body.tap is None or name is None:
        return OwnHead(lambda logits: logits, vocabulary, plan)
    if finish is None:
        own: Callable[[Tensor], Tensor] = ShadowBuilder(loaded, plan, {}, fuse=False, read_rows=False).build(name)
        return OwnHead(lambda hidden: body.after_head(own(hidden[None])[0]), vocabulary, plan)
    has_bias = getattr(loaded.structure.get_submodule(name), "bias", None) is not None
    bias = loaded.weights[f"{name}.bias"]() if has_bias else None
    return TiledHead(loaded.weights[f"{name}.weight"], bias, finish, plan)
