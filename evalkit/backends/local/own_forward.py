"""Runs a user's model itself on a few tokens, as the reference for the copy that evalkit rebuilds from it."""

from contextlib import ExitStack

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
        if head:
            stack.enter_context(model.get_submodule(head).register_forward_pre_hook(stop, prepend=True))
        try:
            return logits_of(model(ids := ids.to(next(devices, ids.device)), **plain_inputs(model, ids, gives_mask)))
        except HeadReachedError as reached:
            return reached.hidden
