"""The sizes of a model that its memory depends on, from its structure alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from evalkit.backends.local import feedforward
from evalkit.backends.local.head import head_name
from evalkit.backends.local.rebuild import LARGE, is_table
from evalkit.kernels.cache import KeyValueCache
from evalkit.models.internals import own_parameters
from evalkit.models.limits import decoder_layers, idle_modules, sliding_window, text_config

_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_WITHOUT_ATTENTION = {"linear_attention", "conv", "moe", "mlp", "mamba"}


class Track(NamedTuple):
    """A layer's values in a cache, or one form of its keys."""

    layer: int | None
    width: int  # Numbers a token.
    reach: int | None  # No query looks further back.
    sinks: int | None = None  # It holds only so many first tokens.

    @classmethod
    def of(cls, cache: KeyValueCache) -> tuple[Self, ...]:
        """As a pass has shown them to be."""
        return tuple(cls(layer, track.width, track.reach, track.sinks) for (_, layer, _), track in cache.tracks.items())


@dataclass(frozen=True)
class Shape:
    """Counts of weights, and of values that each token holds."""

    width: int
    vocabulary: int
    heads: int
    layers: tuple[int, ...]
    head: int
    other: int  # Large weights outside the layers and the head.
    small: int
    total: int
    largest_block: int  # The most weights that are widened at once.
    projections: int  # Values a token, outside sliced feed-forward blocks.
    feedforward: int
    routed: int  # Values a token, if the experts that it goes to all run at once.
    tracks: tuple[Track, ...]
    expanded: int  # See `expanded_width`.
    caps_scores: bool  # No fused attention kernel can do that.
    has_scan: bool  # Some layers are state-space models, or linear attention.
    has_state: bool  # Some layers carry more from token to token than keys and values.

    @property
    def cached(self) -> int:
        """Keys and values a token, over all layers."""
        return sum(track.width for track in self.tracks)

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        config, layers, name = text_config(model), decoder_layers(model), head_name(model)
        head: Any = model.get_submodule(name).weight if name else torch.empty(0, 0)
        widest = max((p.shape[-1] for p in model.parameters() if p.ndim), default=1)
        width = getattr(config, "hidden_size", None) or widest
        heads = _first_count(config, "num_attention_heads") or max(1, width // 64)
        counts = tuple(sum(p.numel() for p in layer.parameters() if p.numel() >= LARGE) for layer in layers)
        tables = {id(module.weight): module.weight.numel() for module in model.modules() if is_table(module)}
        total = sum(p.numel() for p in model.parameters())
        small = sum(p.numel() for p in model.parameters() if p.numel() < LARGE)
        counted = sum(counts) + small + sum(tables.values()) + (0 if id(head) in tables else head.numel())
        idle = {id(p): p.numel() for part in idle_modules(model) for p in part.parameters(False) if p.numel() >= LARGE}
        counted += sum(size for weight, size in idle.items() if weight not in tables)
        # Layers of equal size are alike, and tracing each takes a millisecond.
        kinds = [_layer_needs(layer, config) for layer in dict(zip(counts, layers, strict=True)).values()]
        block, projections, sliced = (max(column) for column in zip(*kinds, (0, 0, 0), strict=True))
        experts = [p.shape[1:] for layer in layers for p in layer.parameters() if p.ndim == 3 and p.numel() >= LARGE]
        has_scan = any(name.endswith("A_log") for name, _ in model.named_parameters())
        return cls(
            width=width,
            vocabulary=len(head) or _first_count(config, "vocab_size") or 0,
            heads=heads,
            layers=counts,
            head=head.numel(),
            other=max(0, total - counted),
            small=small,
            total=total,
            largest_block=block,
            projections=projections,
            feedforward=sliced,
            routed=2 * _first_count(config, "num_experts_per_tok", "top_k_experts") * max(map(sum, experts), default=0),
            tracks=_tracks(model, len(layers), heads, width),
            expanded=expanded_width(model),
            caps_scores=bool(getattr(config, "attn_logit_softcapping", None)),
            has_scan=has_scan,
            has_state=has_scan or bool(_WITHOUT_ATTENTION.intersection(getattr(config, "layer_types", None) or ())),
        )


def _first_count(config: Any, *fields: str) -> int:
    """The first of these settings that the config has. Where layers differ in it, the largest."""
    for field in fields:
        differs = field in (getattr(config, "per_layer_attributes", None) or ())
        values = [getattr(own, field, None) for own in (config.per_layer_config if differs else [config])]
        if largest := max((max(value) if isinstance(value, list) else value for value in values if value), default=0):
            return largest
    return 0


def _layer_needs(layer: nn.Module, config: Any) -> tuple[int, int, int]:
    """A layer's largest block of weights, and its values a token outside and inside sliced blocks."""
    block = projections = sliced = 0
    pending = [layer]
    while pending:
        module = pending.pop()
        own = list(module.parameters(recurse=False))
        if feedforward.trace(module, []):
            block = max(block, sum(p.numel() for p in module.parameters()))
            sliced = max(sliced, sum(_outputs(child) for child in module.children()))
            continue
        block = max(block, sum(p.numel() for p in own))
        projections += _outputs(module)
        if hasattr(module, "num_experts"):  # At worst, every token goes to one expert.
            projections += sum(max(p.shape[1:]) for p in own if p.ndim == 3)
        if "A_log" in own_parameters(module):  # Scans keep a state for every token.
            state = _first_count(config, "state_size", "mamba_d_state", "linear_key_head_dim") or 16
            projections += 4 * state * _first_count(config, "hidden_size")
        pending.extend(module.children())
    return block, projections, sliced


def _outputs(module: nn.Module) -> int:
    return module.nf if isinstance(module, Conv1D) else module.out_features if isinstance(module, nn.Linear) else 0


def _tracks(model: nn.Module, layers: int, heads: int, width: int) -> tuple[Track, ...]:
    """Keys, then values, for each layer with attention, as far as the config tells."""
    whole, tracks = text_config(model), list[Track]()
    kinds = dict(enumerate(getattr(whole, "layer_types", None) or ()))
    for layer in (layer for layer in range(layers) if kinds.get(layer) not in _WITHOUT_ATTENTION):
        config = whole.per_layer_config[layer] if getattr(whole, "per_layer_attributes", None) else whole
        key_heads = _first_count(config, "num_key_value_heads") or heads
        key_width = _first_count(config, "head_dim") or width // heads
        widths = key_heads * key_width, key_heads * (_first_count(config, "v_head_dim") or key_width)
        if latent := _first_count(config, "kv_lora_rank"):
            widths = latent, _first_count(config, "qk_rope_head_dim")
        reach = sliding_window(model) or _first_count(config, _WINDOW_FIELDS.get(kinds.get(layer, ""), "")) or None
        tracks += [Track(layer, each, reach) for each in widths]
    return tuple(tracks)


def expanded_width(model: nn.Module) -> int:
    """Under latent attention, as DeepSeek's, the keys and values a token that a layer makes from its cache. Else 0."""
    count = partial(_first_count, text_config(model))
    widths = count("qk_nope_head_dim") + count("qk_rope_head_dim") + count("v_head_dim")
    return count("num_attention_heads") * widths if count("kv_lora_rank") else 0
