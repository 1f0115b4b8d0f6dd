"""Self-Extend as its definition reads: two full score matrices, from the model's own layers at those positions.

The model reads three copies of the input: at its own positions, at the queries' grouped ones and at the keys'.
Each attention layer gives all three the same output, so that they differ in their rotation alone.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch


@contextmanager
def dense_self_extend(model, group, window, trained):
    """For a model on eager attention, one sequence at a time and without a cache."""

    def three_copies(module, arguments, keywords):
        ids = arguments[0].expand(3, -1)
        own = torch.arange(ids.shape[1], device=ids.device)
        positions = torch.stack([own, own // group + window - window // group, own // group])
        return (ids,), keywords | {"position_ids": positions, "attention_mask": torch.ones_like(ids)}

    def one_copy(module, arguments, output):
        output.logits = output.logits[:1]

    def attention(module, query, key, value, attention_mask, scaling=None, softcap=None, s_aux=None, **others):
        sliding_window = others.get("sliding_window") or getattr(module.config, "attention_chunk_size", None)
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        scores = query[0] @ key[0].mT
        if not (sliding_window and sliding_window <= trained):
            positions = torch.arange(query.shape[2], device=query.device)
            scores = scores.where(positions[:, None] - positions < window, query[1] @ key[2].mT)
        scores = scores * (scaling or query.shape[3] ** -0.5)
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + attention_mask[0]
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(*scores.shape[:2], 1)], -1)
        output = scores.softmax(-1)[..., : key.shape[2]] @ value[0]
        return output.transpose(0, 1).repeat(3, 1, 1, 1), None

    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(three_copies, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(one_copy))
        for source in sources:
            if hasattr(source, "eager_attention_forward"):
                stack.enter_context(patch.object(source, "eager_attention_forward", attention))
        yield
