"""The training loss through the scorer's tiled head, so that a batch's logits never exist at once."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from evalkit.backends.local.head import LogitTransform, TiledHead
from evalkit.backends.local.memory.planner import fastest_plan
from evalkit.backends.local.verify import Verifier
from evalkit.kernels.attention import LOG2_E
from evalkit.kernels.operators import linear
from evalkit.methods import NoMethod
from evalkit.models.weights import Loaded, from_module


class _MeanLoss(torch.autograd.Function):
    """The backward pass makes each tile of logits again, which costs less than keeping them all."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        plan = replace(fastest_plan("f32", hidden.device), streamed_head=True)
        ctx.head = TiledHead(weight.detach, None, LogitTransform(), plan)
        losses = torch.from_numpy(ctx.head.losses(hidden, targets)).to(hidden.device)
        ctx.save_for_backward(hidden, weight, targets, losses + (hidden * weight[targets]).sum(1))
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, targets, logsumexp = ctx.saved_tensors
        grad_hidden, grad_weight = -weight[targets], torch.zeros_like(weight).index_add_(0, targets, hidden, alpha=-1)
        for rows, columns, logits in ctx.head.tiles(hidden):
            probs = torch.add(-LOG2_E * logsumexp[rows, None], logits, alpha=LOG2_E, out=logits).exp2_()
            grad_hidden[rows] += linear(probs, weight[columns].mT)
            grad_weight[columns] += linear(hidden[rows].mT, probs.mT).mT
        scale = grad_loss / len(targets)
        return grad_hidden.mul_(scale), grad_weight.mul_(scale), None


def tiled_loss(model: Any, ids: Tensor) -> Tensor:
    hidden = model.base_model(input_ids=ids, use_cache=False)[0]
    return _MeanLoss.apply(hidden[:, :-1].flatten(0, 1), model.get_output_embeddings().weight, ids[:, 1:].flatten())


@torch.no_grad()
def takes_tiled_loss(model: Any, ids: Tensor) -> bool:
    """Whether `tiled_loss` equals the model's own: its logits are a plain linear head's, and it adds no other loss."""
    fast_paths = Verifier(Loaded(model, from_module(model)), ids.device, int(ids.max()) + 1, None).verify(NoMethod())
    head = model.get_output_embeddings()
    if fast_paths.transform != LogitTransform() or head.bias is not None or model.base_model is model:
        return False
    own, hidden = model.eval()(ids, labels=ids, use_cache=False), model.base_model(input_ids=ids, use_cache=False)[0]
    has_plain_logits = hidden.shape[-1] == head.in_features and torch.allclose(head(hidden), own.logits)
    return has_plain_logits and torch.allclose(tiled_loss(model, ids), own.loss, rtol=1e-6)
