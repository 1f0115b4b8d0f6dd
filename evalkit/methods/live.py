"""`evalkit.extend`: a position rule on a user's own model object, for their own `forward` and `generate` calls."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn

from evalkit.errors import EvalkitError, first_line
from evalkit.kernels import interface
from evalkit.methods import parse_method
from evalkit.methods.interface import ACTIVE, Target
from evalkit.methods.position_rule import PositionRule
from evalkit.methods.self_extend import SelfExtend
from evalkit.models import internals, limits, rope
from evalkit.models.weights import evaluating
from evalkit.records.schema import Extension
from evalkit.units import LONGEST_CONTEXT, parse_length

_DEFAULT_STRETCH = 4


def self_extend(
    model: nn.Module,
    group: int | None = None,
    window: int | None = None,
    *,
    ctx: int | str | None = None,
    trained_ctx: int | None = None,
) -> AbstractContextManager[Extension]:
    """`extend` with Self-Extend. `group` and `window` are chosen unless given."""
    group, window = (None if length is None else parse_length(length) for length in (group, window))
    return extend(model, SelfExtend(group=group, window=window), ctx=ctx, trained_ctx=trained_ctx)


@contextmanager
def extend(
    model: nn.Module, rule: str | PositionRule, *, ctx: int | str | None = None, trained_ctx: int | None = None
) -> Iterator[Extension]:
    """Run a live Hugging Face model under a position rule, as `--extend` names it, and hand it back unchanged.

    Open settings are chosen for `ctx` tokens; without it, for four times the trained length. Yields all the settings.
    """
    if not isinstance(method := parse_method(rule), PositionRule):
        raise EvalkitError(f"{method.describe().method} is no position rule. Give it as `extend=` to a measure.")
    name = method.describe().method
    if hasattr(model, ACTIVE):
        raise EvalkitError("The model is already under a position rule. Leave that block first.")
    if not internals.takes_custom_attention(model):
        raise EvalkitError(f"{name} needs transformers' attention interface, which {type(model).__name__} lacks.")
    trained, own_window = trained_ctx or limits.trained_length(model), limits.sliding_window(model)
    target = Target(1, trained, rope.rope_type(model), own_window)
    if ctx is not None:
        target = target._replace(ctx=parse_length(ctx))
    elif not getattr(method, "group", None):  # A given group has its own reach, and each input is held to that.
        target = target._replace(ctx=_DEFAULT_STRETCH * target.longest_distance(name))
    method = method.resolved_for(target)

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
            raise EvalkitError(f"{name} cannot run this model's attention: {first_line(error)}.") from error
        setattr(model, ACTIVE, (method, target))
        undo.callback(delattr, model, ACTIVE)
        yield method.describe()
