"""Self-Extend as its definition reads: two full score matrices, each from the model's own layer at those positions."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch


@contextmanager
def dense_self_extend(model, group, window, trained):
    """For a model on eager attention, one sequence at a time and without a cache."""
    tables, caught, far = {}, [], []

    def note_grouped_tables(module, arguments, keywords, output):
        keywords = dict(keywords)
        x, *rest = arguments
        positions = keywords.pop("position_ids") if "position_ids" in keywords else rest.pop(0)
        grouped = positions // group + window - window // group, positions // group
        tables[output[0].data_ptr()] = [module.forward(x, its, *rest, **keywords) for its in grouped]

    def catch(module, query, key, value, *_, **__):
        caught[-1].append((query, key))
        return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    def run_at_grouped_positions(module, arguments, keywords):
        with patch.object(source, "eager_attention_forward", catch):
            for its in tables[keywords["position_embeddings"][0].data_ptr()]:
                caught.append([])
                module.forward(*arguments, **keywords | {"position_embeddings": its})
        far[:] = [(query, key) for (query, _), (_, key) in zip(*caught, strict=True)]
        caught.clear()

    def attention(module, query, key, value, mask, scaling, softcap=None, sliding_window=None, s_aux=None, **_):
        def repeated(part):
            return part.repeat_interleave(query.shape[1] // part.shape[1], 1)

        scores, (far_query, far_key) = query @ repeated(key).mT * scaling, far.pop(0)
        if not (sliding_window and sliding_window <= trained):
            positions = torch.arange(query.shape[2], device=query.device)
            scores = scores.where(positions[:, None] - positions < window, far_query @ repeated(far_key).mT * scaling)
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return (scores.softmax(-1)[..., : key.shape[2]] @ repeated(value)).transpose(1, 2).contiguous(), None

    source = sys.modules[type(model).__module__]
    with ExitStack() as stack:
        stack.enter_context(model.base_model.rotary_emb.register_forward_hook(note_grouped_tables, with_kwargs=True))
        stack.enter_context(patch.object(source, "eager_attention_forward", attention))
        for module in model.modules():
            if type(module).__name__.endswith("Attention"):
                stack.enter_context(module.register_forward_pre_hook(run_at_grouped_positions, with_kwargs=True))
        yield
