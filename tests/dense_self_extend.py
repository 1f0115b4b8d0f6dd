"""Self-Extend as its definition reads: two full score matrices, with RoPE applied by the model's own function."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch


@contextmanager
def dense_self_extend(model, group, window, trained):
    """For a model on eager attention, one sequence at a time and without a cache."""
    source = sys.modules[type(model).__module__]
    rotate, rotary = source.apply_rotary_pos_emb, model.base_model.rotary_emb
    tables, far = {}, []

    def note_grouped_tables(module, arguments, keywords, output):
        keywords = dict(keywords)
        x, *rest = arguments
        positions = keywords.pop("position_ids") if "position_ids" in keywords else rest.pop(0)
        grouped = positions // group + window - window // group, positions // group
        tables[output[0].data_ptr()] = [module.forward(x, its, *rest, **keywords) for its in grouped]

    def rotate_both_ways(query, key, cos, sin, *rest, **keywords):
        for_queries, for_keys = tables[cos.data_ptr()]
        far[:] = rotate(query, key, *for_queries)[0], rotate(query, key, *for_keys)[1]
        return rotate(query, key, cos, sin, *rest, **keywords)

    def attention(module, query, key, value, mask, scaling, softcap=None, sliding_window=None, s_aux=None, **_):
        def repeated(part):
            return part.repeat_interleave(query.shape[1] // part.shape[1], 1)

        scores = query @ repeated(key).mT * scaling
        if far and not (sliding_window and sliding_window <= trained):
            positions = torch.arange(query.shape[2], device=query.device)
            scores = scores.where(positions[:, None] - positions < window, far[0] @ repeated(far[1]).mT * scaling)
        far.clear()
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return (scores.softmax(-1)[..., : key.shape[2]] @ repeated(value)).transpose(1, 2).contiguous(), None

    with (
        rotary.register_forward_hook(note_grouped_tables, with_kwargs=True),
        patch.object(source, "apply_rotary_pos_emb", rotate_both_ways),
        patch.object(source, "eager_attention_forward", attention),
    ):
        yield
