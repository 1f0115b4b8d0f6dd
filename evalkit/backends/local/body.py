"""The model without its head: token ids in, hidden states out. `head.py` turns those into losses."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evalkit.backends.local.devices import is_out_of_memory
from evalkit.backends.local.head import Head, HeadReachedError, HeadStub, LogitTransform, OwnHead, TiledHead, head_name
from evalkit.backends.local.linear import Weight, weights_out_of_reach
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.rebuild import Rebuilder, placeholder
from evalkit.backends.local.uploads import Streaming
from evalkit.errors import EvalkitError, first_line
from evalkit.kernels import interface
from evalkit.kernels.operators import upload
from evalkit.methods.interface import Method
from evalkit.models import internals, rope
from evalkit.models.weights import Loaded


class CacheSupport(IntEnum):
    """How a model can go on from what it has read. Each level can do what those below it can."""

    NONE = 0
    TOKENS = 1  # One more token at a time.
    PIECES = 2  # Any number of tokens at a time.
    REWINDS = 3  # It can also go back to any earlier token.


@dataclass(frozen=True)
class FastPaths:
    """What may differ from the model's own forward. The defaults change nothing, and `verify` turns on what holds."""

    stubs_head: bool = False  # The forward can be stopped at the head.
    transform: LogitTransform | None = None  # Set if the head is linear, and only this follows it.
    reads_rows: bool = False  # Embedding tables are only looked up, never multiplied by.
    attention: bool = False  # evalkit's attention takes the place of the model's.
    keeps_attention: bool = False  # Or the model keeps the attention that it was set to, because a user chose it.
    fuses: bool = False  # Feed-forward blocks are fused, and run on slices of tokens.
    skips_unscored: bool = False  # The last layer computes only the positions that are scored.
    batches: bool = False  # Other rows of a batch do not change a row.
    pads: bool = False  # Nor do later tokens change a position, so a sequence can be padded or ride on a longer one.
    cache: CacheSupport = CacheSupport.NONE
    stores_keys: bool = False  # evalkit's attention keeps the keys and values, in place of transformers' cache.
    decodes_together: bool = False  # So each row of a batch can have a cache of its own.
    branches: bool = False  # And rows can share a cache, as branches of one trunk.
    snapshots: bool = False  # A state that cannot be rewound can be copied, and taken up again later.
    chunks: bool = False  # A long prompt can be read a chunk at a time.
    has_users_code: bool = False  # Not a fast path: a user has put code into the model, or a method of their own.
    depends_on_length: bool = False  # That code, or sparse attention, may act differently at each length.
    dropped: tuple[str, ...] = ()  # The fast paths that do not hold, in words and with the reason.


class Body:
    """Where the head cannot be stubbed, its "hidden states" are the logits themselves."""

    def __init__(
        self,
        loaded: Loaded,
        plan: Plan,
        fast_paths: FastPaths,
        method: Method,
        trained: int | None,
        streaming: Streaming | None = None,
        weights: dict[str, Weight] | None = None,
    ) -> None:
        """`weights` are those that an earlier body has left on the device."""
        self.plan, self.fast_paths, self._loaded = plan, fast_paths, loaded
        self.streaming, self.weights = streaming or Streaming(plan), {} if weights is None else weights
        self.most_tokens = 0  # In any one pass so far.
        name = head_name(loaded.structure) if fast_paths.stubs_head else None
        head: Any = loaded.structure.get_submodule(name) if name else None
        self.stub = HeadStub(placeholder(head.weight.shape, plan.stream_dtype, plan.device)) if name else None

        stubs: dict[int, nn.Module] = {id(head): self.stub} if self.stub else {}
        rebuilder = Rebuilder(loaded, plan, stubs, fast_paths.reads_rows, self.streaming, self.weights)
        self.module: Any = rebuilder.build()
        self._choose_attention()
        rope.refresh(self.module)
        with method.explaining_failures(), weights_out_of_reach():
            if method.install(self.module, trained) not in (None, self.module):
                raise EvalkitError("Only a method with `needs_weights = True` can return another model.")
        # After the method, so that a block in which it has put a hook stays as it is.
        self._last_blocks = rebuilder.fuse(self.module) if fast_paths.fuses else []
        self.layers, self.untraced, self.runs_originals = rebuilder.layers, rebuilder.untraced, rebuilder.runs_originals

        self._reset_rope = rope.restorer(self.module)
        self._tells_attention = fast_paths.attention and _takes_any_keyword(self.module)

    def _choose_attention(self) -> None:
        is_quantised = hasattr(getattr(self.module, "config", None), "quantization_config")
        for config in internals.configs_of(self.module):
            if hasattr(config, "rescale_every") and not getattr(self.module.base_model, "layers_are_rescaled", False):
                config.rescale_every = 0  # RWKV would divide its weights in place, to suit FP16.
            internals.choose_experts(config, grouped=self.plan.groups_experts and not is_quantised)
        if self.fast_paths.attention:
            interface.use_attention(self.module, interface.IMPLEMENTATION)
        elif internals.takes_custom_attention(self.module) and not self.fast_paths.keeps_attention:
            interface.use_attention(self.module, "eager")  # The only stock form that has every model's features.

    def length_class(self, length: int) -> int:
        """Inputs with the same value here are treated alike by the model, and may share a pass."""
        return length if self.fast_paths.depends_on_length else rope.frequency_class(self.module, length)

    def hidden(self, ids: Tensor, first: int = 0, **inputs: Any) -> Tensor:
        """[batch, length] ids to the [batch, length - first, width] hidden states of the positions from `first` on."""
        self._reset_rope()
        self.most_tokens = max(self.most_tokens, ids.numel())
        scored = ids.shape[1] - first if self.fast_paths.skips_unscored else None
        if scored and self._tells_attention:
            inputs["scored_positions"] = scored
        for block in self._last_blocks:  # transformers passes no keywords to feed-forward blocks.
            block.scored_positions = scored
        try:
            return self._forward(ids, **inputs)[:, first:]
        except HeadReachedError as stop:
            return stop.hidden[:, first:]

    def hidden_and_state(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Through a user's `forward_with_state`, which must run to its end to hand the state back."""
        if self.stub is None:
            return self.module.forward_with_state(ids.to(self.plan.device), state)
        with self.stub.giving(torch.zeros(*ids.shape, 1, device=self.plan.device)) as given:
            _, state = self.module.forward_with_state(ids.to(self.plan.device), state)
        return given[-1], state

    def after_head(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] logits, as the model's forward returns them when its head gives these."""
        assert self.stub is not None
        with self.stub.giving(logits[None]):
            return self._forward(torch.ones(1, 1, dtype=torch.long))[0]

    def build_head(self, vocabulary: int) -> Head:
        loaded, transform, name = self._loaded, self.fast_paths.transform, head_name(self._loaded.structure)
        if self.stub is None or name is None:
            return OwnHead(lambda logits: logits, vocabulary, self.plan)
        if transform is None:
            own: Callable[[Tensor], Tensor] = Rebuilder(loaded, self.plan, {}, False, self.streaming, {}).build(name)
            return OwnHead(lambda hidden: self.after_head(own(hidden[None])[0]), vocabulary, self.plan)
        has_bias = getattr(loaded.structure.get_submodule(name), "bias", None) is not None
        bias = loaded.weights[f"{name}.bias"]() if has_bias else None
        return TiledHead(loaded.weights[f"{name}.weight"], bias, transform, self.plan, self.streaming)

    def _forward(self, ids: Tensor, **inputs: Any) -> Tensor:
        ids, has_users_code = upload(ids, self.plan.device), self.fast_paths.has_users_code
        inputs = plain_inputs(self.module, ids, gives_mask=has_users_code and "cache" not in inputs) | inputs
        try:
            output = self.module(ids, **inputs)
        except Exception as error:
            is_ours = isinstance(error, HeadReachedError | EvalkitError)
            if is_ours or is_out_of_memory(error):
                raise
            # A table of positions or of tokens that is too short fails on an index. Other errors have other causes.
            is_index = isinstance(error, IndexError) or "device-side assert" in str(error)
            advice = "Check --ctx and --tokenizer against what the model can take. " if is_index else ""
            raise EvalkitError(
                f"{type(self.module).__name__} failed on {ids.shape[1]} tokens: {type(error).__name__}: "
                f"{first_line(error)}. {advice}--debug shows where."
            ) from error
        return logits_of(output)


def _takes_any_keyword(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and "kwargs" in inspect.signature(model.forward).parameters


def plain_inputs(model: nn.Module, ids: Tensor, gives_mask: bool) -> dict[str, Any]:
    """The keywords for a pass without a cache, as far as the model's forward takes them.

    Without a cache or a mask, transformers takes positions that do not rise by 1 for packed sequences. A user's
    code may well set such positions, so then the model gets a mask.
    """
    accepted, is_transformers = inspect.signature(model.forward).parameters, isinstance(model, PreTrainedModel)
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted or _takes_any_keyword(model) else {}
    if gives_mask and is_transformers and ("attention_mask" in accepted or "kwargs" in accepted):
        inputs["attention_mask"] = torch.ones_like(ids)
    return inputs


def logits_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return output[0] if isinstance(output, tuple | list) else output["logits"]
