"""Runs a user's model itself on a few tokens, as the reference for the copy that evalkit rebuilds from it."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from evalkit.backends.local.body import logits_of, plain_inputs
from evalkit.backends.local.head import HeadReachedError
from evalkit.kernels.operators import InFloat32
from evalkit.models import rope
from evalkit.models.weights import evaluating


def own_output(model: nn.Module, head: str | None, ids: Tensor, gives_mask: bool) -> Tensor:
    """What the module named `head` is given; without a name, the logits. The model is left as it was."""

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise HeadReachedError(inputs[0])

    devices = (weight.device for weight in model.parameters() if not weight.is_meta)
    with evaluating(model), ExitStack() as stack, InFloat32():
        stack.callback(rope.restorer(model))
        _hold_off_rescaling(model, stack)
        if head:
            stack.enter_context(model.get_submodule(head).register_forward_pre_hook(stop, prepend=True))
        try:
            return logits_of(model(ids := ids.to(next(devices, ids.device)), **plain_inputs(model, ids, gives_mask)))
        except HeadReachedError as reached:
            return reached.hidden


def _hold_off_rescaling(model: nn.Module, stack: ExitStack) -> None:
    """RWKV's first pass outside training divides some weights in place, to suit FP16, and the copy shares them."""
    base: Any = getattr(model, "base_model", model)
    if getattr(base, "layers_are_rescaled", True) is False:
        stack.callback(setattr, base, "layers_are_rescaled", False)
        stack.callback(setattr, base.config, "rescale_every", base.config.rescale_every)
        base.config.rescale_every = 0
