"""`evalkit.self_extend`: the method on a user's own model object, for their own `forward` and `generate` calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from evalkit.errors import EvalkitError, first_line
from evalkit.kernels import interface
from evalkit.methods.interface import ACTIVE, Target
from evalkit.methods.self_extend import SelfExtend
from evalkit.models import internals, limits, rope
from evalkit.models.weights import evaluating
from evalkit.records.schema import Extension
from evalkit.units import LONGEST_CONTEXT, parse_length

_DEFAULT_STRETCH = 4


@contextmanager
def self_extend(
    model: nn.Module,
    group: int | None = None,
    window: int | None = None,
    *,
    ctx: int | str | None = None,
    trained_ctx: int | None = None,
) -> Iterator[Extension]:
    """Run a live Hugging Face model under Self-Extend, and hand it back unchanged.

    `group` and `window` are chosen for `ctx` tokens unless given; without `ctx`, for four times the trained
    length. Yields the resolved settings.
    """
    if hasattr(model, ACTIVE):
        raise EvalkitError("The model is already under Self-Extend. Leave that block first.")
    if not internals.takes_custom_attention(model):
        raise EvalkitError(
            f"Self-Extend needs RoPE and transformers' attention interface, which {type(model).__name__} lacks."
        )
    trained, own_window = trained_ctx or limits.trained_length(model), limits.sliding_window(model)
    stretched = _DEFAULT_STRETCH * min(trained or 1, own_window or trained or 1)
    wanted = parse_length(ctx) if ctx is not None else 1 if group else stretched
    target = Target(wanted, trained, rope.rope_type(model), own_window)
    group, window = (None if length is None else parse_length(length) for length in (group, window))
    method = SelfExtend(group=group, window=window).resolve(target)

    with ExitStack() as undo:
        for config in internals.configs_of(model):
            undo.callback(internals.set_attention_name, config, internals.attention_name(config))
        if own_window:
            undo.callback(limits.change_sliding_window, model, LONGEST_CONTEXT, own_window)
        undo.callback(interface.unconfigure, model)
        interface.use_attention(model, interface.IMPLEMENTATION)
        try:
            with evaluating(model):
                method.calibrate(model, model, trained).install(model, trained)
        except (AttributeError, TypeError) as error:
            raise EvalkitError(f"Self-Extend cannot run this model's attention: {first_line(error)}.") from error
        setattr(model, ACTIVE, (method, target))
        undo.callback(delattr, model, ACTIVE)
        yield method.describe()
