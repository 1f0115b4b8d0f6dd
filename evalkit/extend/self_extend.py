"""Self-Extend (Jin et al., 2024): far tokens share grouped positions, and near ones keep their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from evalkit.errors import EvalkitError, first_line
from evalkit.extend.choice import ACTIVE, require_reach, resolve_extension
from evalkit.extend.rotation import Rotation, find_rotations, turns_to_groups
from evalkit.kernels import interface
from evalkit.kernels.attention import Attended, Sight, attend, merge
from evalkit.kernels.interface import Mask
from evalkit.models.limits import change_sliding_window, lift_sliding_window, rope_type, sliding_window, trained_length
from evalkit.records.schema import Extension
from evalkit.units import LONGEST_CONTEXT, parse_length

_DEFAULT_STRETCH = 4


@dataclass(frozen=True)
class SelfExtend:
    """One layer's attention under Self-Extend."""

    rotation: Rotation
    group: int
    window: int
    trained: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Mask, cap: float | None
    ) -> Attended:
        own_window = mask.sight.window
        if self.group == 1 or (own_window and own_window <= self.trained):
            return attend(query, key, value, scale, mask.sight, cap)
        if mask.irregular:
            raise EvalkitError("Self-Extend takes one sequence a row, not packed sequences or a custom mask.")
        if mask.real is None:
            return self._attend(query, key, value, scale, mask.sight, mask.first_key, cap)
        return self._attend_padded(query, key, value, scale, mask, mask.real, cap)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        sight: Sight,
        first_key: int,
        cap: float | None,
    ) -> Attended:
        """The near part is a band. The far part is causal attention shifted by the window, on turned vectors."""
        group, window = self.group, self.window
        length = first_key + sight.offset + query.shape[2]
        require_reach(group, window, self.trained, min(length, sight.window or length))
        near = attend(query, key, value, scale, Sight(sight.offset, window), cap)
        first = max(0, window - sight.offset)
        far_queries, far_keys = query.shape[2] - first, length - window - first_key
        if far_queries <= 0:
            return near
        query_turns = turns_to_groups(self.rotation, length - far_queries, length, group, window - window // group)
        key_turns = turns_to_groups(self.rotation, first_key, length - window, group, 0)
        far = attend(
            self.rotation.turn(query[:, :, first:], query_turns),
            self.rotation.turn(key[:, :, :far_keys], key_turns),
            value[:, :, :far_keys],
            scale,
            Sight(sight.offset + first - window, sight.window - window if sight.window else None),
            cap,
        )
        near.output[:, :, first:], near.log_sum[:, :, first:] = merge(
            Attended(near.output[:, :, first:], near.log_sum[:, :, first:]), far
        )
        return near

    def _attend_padded(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        mask: Mask,
        real: Tensor,
        cap: float | None,
    ) -> Attended:
        """Each row alone, without its padding, so that groups start at its first real token."""
        output = query.new_zeros(*query.shape[:3], value.shape[-1])
        log_sum = query.new_zeros(query.shape[:3], dtype=torch.float32)
        for row, its_real in enumerate(real.to(query.device)):
            keys = its_real[mask.first_key :].nonzero()[:, 0]
            queries = keys[keys >= mask.sight.offset] - mask.sight.offset
            if len(queries):
                one = slice(row, row + 1)
                sight = Sight(len(keys) - len(queries), mask.sight.window)
                dropped = int(its_real[: mask.first_key].sum())
                output[one, :, queries], log_sum[one, :, queries] = self._attend(
                    query[one, :, queries], key[one, :, keys], value[one, :, keys], scale, sight, dropped, cap
                )
        return Attended(output, log_sum)


def install(model: nn.Module, rotations: dict[str, Rotation], extension: Extension, trained: int) -> None:
    assert extension.group and extension.window
    for name, rotation in rotations.items():
        attender = SelfExtend(rotation, extension.group, extension.window, trained)
        interface.configure(model.get_submodule(name), attender=attender)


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
    if ACTIVE in model.__dict__:
        raise EvalkitError("The model is already under Self-Extend. Leave that block first.")
    if not interface.takes_custom_attention(model):
        raise EvalkitError(
            f"Self-Extend needs RoPE and transformers' attention interface, which {type(model).__name__} lacks."
        )
    trained = trained_ctx or trained_length(model)
    asked = Extension(
        method="self-extend",
        group=None if group is None else parse_length(group),
        window=None if window is None else parse_length(window),
    )
    own_window = sliding_window(model)
    stretched = _DEFAULT_STRETCH * min(trained or 1, own_window or trained or 1)
    wanted = parse_length(ctx) if ctx is not None else 1 if group else stretched
    extension = resolve_extension(asked, rope_type(model), trained, wanted, own_window)
    assert trained is not None
    implementations = [(config, config._attn_implementation_internal) for config in interface.configs_of(model)]
    try:
        interface.use_attention(model, interface.IMPLEMENTATION)
        span = lift_sliding_window(model, trained)
        install(model, _probe(model, span), extension, span)
        model.__dict__[ACTIVE] = extension, trained, own_window
        yield extension
    finally:
        model.__dict__.pop(ACTIVE, None)
        if own_window:
            change_sliding_window(model, LONGEST_CONTEXT, own_window)
        for module in model.modules():
            interface.unconfigure(module)
        for config, implementation in implementations:
            config._attn_implementation_internal = implementation


def _probe(model: nn.Module, trained: int) -> dict[str, Rotation]:
    modes = [(module, module.training) for module in model.modules()]
    device = next(model.parameters()).device
    try:
        return find_rotations(model.eval(), model, torch.device("cpu") if device.type == "meta" else device, trained)
    except (AttributeError, TypeError) as error:
        raise EvalkitError(f"Self-Extend cannot run this model's attention: {first_line(error)}.") from error
    finally:
        for module, training in modes:
            module.training = training
