"""Position rules as their definitions read: full score matrices, from the model's own layers at those positions.

The model reads several copies of the input: one at its own positions, and for each far region one at the queries' and
one at the keys'. Each attention layer gives all copies the same output, so that they differ in their rotation alone.
"""

import math
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from evalkit.records.schema import Extension


def regions_of(rule, i, trained):
    """For a record's `extension`: which [query, key] pairs keep their positions, and (pairs, f, g) for the others."""
    d, window, zero = i[:, None] - i, rule.window, 0 * i
    match rule.method:
        case "none":
            return d >= 0, []
        case "window":
            return d < window, []
        case "self-extend":
            return d < window, [(d >= window, i // rule.group + window - window // rule.group, i // rule.group)]
        case "streaming":
            return d < window, [((d >= window) & (i < rule.sinks), i.clamp(max=rule.sinks + window - 1), i)]
        case "lm-infinite":
            return d < window, [((d >= window) & (i < rule.sinks), zero + trained, zero)]
        case "rerope":
            return d < window, [(d >= window, zero + window, zero)]
        case "leaky-rerope":
            return d < window, [(d >= window, window + (i - window) / rule.factor, i / rule.factor)]
        case "string":
            return d < rule.shift, [(d >= rule.shift, i - rule.shift + window, i)]
        case "dual-chunk":
            size = rule.chunk - window
            back = i[:, None] // size - i // size
            previous = back == 1, (i % size + size).clamp(max=rule.chunk), i % size
            return back == 0, [previous, (back > 1, zero + rule.chunk, i % size)]


def dense_self_extend(model, group, window, trained):
    return dense(model, Extension(method="self-extend", group=group, window=window), trained)


@contextmanager
def dense(model, rule, trained, cache=None, evict=None):
    """For a model on eager attention, one sequence at a time and without a cache.

    `cache(key, value)` gives both as a cache would hold them, and the distance from which a query reads them so.
    `evict(key, mask, own_window)` gives the mask for each key head.
    """

    def copies(module, arguments, keywords):
        own = torch.arange(arguments[0].shape[1], device=arguments[0].device)
        positions = [own, *(each for _, *pair in regions_of(rule, own, trained)[1] for each in pair)]
        if len(positions) == 1:  # Left to the model, since RoBERTa's positions do not start at 0.
            return arguments, keywords
        positions = torch.stack([each.to(positions[-1].dtype) for each in positions])
        ids = arguments[0].expand(len(positions), -1)
        return (ids,), keywords | {"position_ids": positions, "attention_mask": torch.ones_like(ids)}

    def one_copy(module, arguments, output):
        output.logits = output.logits[:1]

    def attention(module, query, key, value, attention_mask, scaling=None, softcap=None, s_aux=None, **others):
        i, sharing = torch.arange(query.shape[2], device=query.device), query.shape[1] // key.shape[1]
        distances, mask = i[:, None] - i, attention_mask[0]
        held_key, held_value, held_from = cache(key[0], value[0]) if cache else (key[0], value[0], 0)
        key, value = (part.repeat_interleave(sharing, 1) for part in (key, value))
        scores = query[0] @ held_key.repeat_interleave(sharing, 0).mT
        scores = scores.where(distances >= held_from, query[0] @ key[0].mT) if held_from else scores
        chunk = getattr(module, "use_rope", True) and getattr(module.config, "attention_chunk_size", None)
        own_window = others.get("sliding_window") or chunk
        if not (own_window and own_window <= trained):
            near, far = regions_of(rule, i, trained)
            mask = mask.masked_fill(~sum((where for where, _, _ in far), near), -torch.inf)
            for number, (where, _, _) in enumerate(far):
                scores = torch.where(where, query[2 * number + 1] @ key[2 * number + 2].mT, scores)
            if "rerope" in rule.method:
                scores = scores * ((i + 1).log() / math.log(trained)).clamp(min=1)[:, None]
        mask = evict(key[0, ::sharing], mask, own_window).repeat_interleave(sharing, 0) if evict else mask
        scores = scores * (scaling or query.shape[3] ** -0.5)
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(*scores.shape[:2], 1)], -1)
        weights = scores.softmax(-1)[..., : len(i)]
        output = (weights * (distances < held_from)) @ value[0] if held_from else 0
        output += (weights * (distances >= held_from)) @ held_value.repeat_interleave(sharing, 0)
        return output.transpose(0, 1).repeat(len(query), 1, 1, 1), None

    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(copies, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(one_copy))
        for source in sources:
            if hasattr(source, "eager_attention_forward"):
                stack.enter_context(patch.object(source, "eager_attention_forward", attention))
        yield
