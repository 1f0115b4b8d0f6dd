"""Caches that keep a share of the context's keys, once it has been read. They differ only in how they score a key."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, Field
lazy import torch
lazy from torch import Tensor
lazy from torch.nn.functional import avg_pool1d, normalize

from evalkit.errors import EvalkitError
from evalkit.methods.caches import Cache
from evalkit.usercode import python_value
lazy from evalkit.kernels.eviction import Context, Evictor


class Eviction(Cache):
    """A subclass writes `scores`."""

    evicts = True
    keep: Annotated[float, Field(gt=0, le=1)] = 0.5  # The share of each key head's keys.
    question: bool | None = None  # The question counts as context, so that the score can use it.

    @abstractmethod
    def scores(self, context: Context) -> Tensor:
        """[key heads, tokens], or [tokens] for all heads. The highest are kept."""

    def evictor(self, in_sliding_layers: bool) -> Evictor:
        return Evictor(self._checked_scores if self.is_users else self.scores, self.keep, in_sliding_layers)

    def context_of(self, before_question: int | None, prompt: int) -> int:
        if before_question is None and not self.question:
            raise EvalkitError(
                "An eviction must know where a prompt's context ends, and this one's last line is too much of it to be "
                "its question. Give the samples a `context`, or the cache the setting question=yes."
            )
        return prompt - 1 if self.question and before_question != 0 else before_question or 0

    def _checked_scores(self, context: Context) -> Tensor:
        with self.explaining_failures():
            scores = torch.as_tensor(self.scores(context)).to(context.keys.device, torch.float32)
        heads, tokens, _ = context.keys.shape
        if scores.shape not in ((heads, tokens), (1, tokens), (tokens,)) or scores.isnan().any():
            raise EvalkitError(
                f"{self.describe().method} must give {heads} by {tokens} scores without NaN, one for each key head "
                f"and token. It gave {list(scores.shape)}."
            )
        return scores


def _with_latest_first(scores: Tensor, latest: int) -> Tensor:
    """Adds so many last tokens, with scores above any attention weight. The later a token, the higher its score."""
    added = torch.arange(2, 2 + latest, device=scores.device, dtype=scores.dtype)
    return torch.cat([scores, added.expand(*scores.shape[:-1], -1)], -1)


class Random(Eviction):
    """The control. A layer's draws depend only on the context's length."""

    name = "random"

    def scores(self, context: Context) -> Tensor:
        heads, tokens, _ = context.keys.shape
        generator = torch.Generator().manual_seed(1009 * tokens + context.layer)
        return torch.rand(heads, tokens, generator=generator, device="cpu").to(context.keys.device)


class Recent(Eviction):
    """The first four keys, and the latest."""

    name = "recent"

    def scores(self, context: Context) -> Tensor:
        positions = torch.arange(tokens := context.keys.shape[1], device=context.keys.device)
        return torch.where(positions < 4, 2 * tokens - positions, positions)


class KeyNorm(Eviction):
    """Devoto et al., 2024: keys with a small norm get most of the attention."""

    name = "knorm"

    def scores(self, context: Context) -> Tensor:
        return -context.keys.norm(dim=-1)


class KeyDiff(Eviction):
    """Park et al., 2025: the keys that are least like the others."""

    name = "keydiff"

    def scores(self, context: Context) -> Tensor:
        directions = normalize(context.keys, dim=-1)
        return -(directions * normalize(directions.mean(1, keepdim=True), dim=-1)).sum(-1)


class SnapKv(Eviction):
    """Li et al., 2024: the context's last 64 keys, and those that their queries attend to, with their neighbours."""

    name = "snapkv"

    def scores(self, context: Context) -> Tensor:
        latest = min((weights := context.attention(64)).shape[2:])  # A sliding layer may have fewer keys than that.
        earlier = weights[..., :-latest].mean((1, 2))
        return _with_latest_first(avg_pool1d(earlier, 5, stride=1, padding=2) if earlier.numel() else earlier, latest)


class Tova(Eviction):
    """Oren et al., 2024: the last key, and those that its query attends to, over all heads."""

    name = "tova"

    def scores(self, context: Context) -> Tensor:
        return _with_latest_first(context.attention(1).mean((0, 1, 2))[:-1], 1)


def eviction_from_function(function: Callable[..., Any]) -> type[Eviction]:
    """It calls `function(context, **settings)`."""

    class FunctionEviction(Eviction):
        model_config = ConfigDict(extra="allow")

        def scores(self, context: Context) -> Tensor:
            return function(context, **{name: python_value(text) for name, text in (self.model_extra or {}).items()})

    return FunctionEviction
