"""Proves each shortcut on a few tokens, against the model's own forward in F32, before it is used."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evalkit.engine.devices import is_out_of_memory
from evalkit.engine.head import Finish
from evalkit.engine.model import Body, Memory, Shortcuts, head_name
from evalkit.engine.own_forward import own_output
from evalkit.engine.patches import foreign_code, has_user_code
from evalkit.engine.plan import Plan
from evalkit.engine.reader import Reader, has_own_memory
from evalkit.errors import EvalkitError, first_line
from evalkit.extend.choice import ACTIVE
from evalkit.extend.rotation import find_rotations
from evalkit.kernels import interface
from evalkit.models.limits import decoder_layers, lift_sliding_window, picks_keys, rotary_modules
from evalkit.models.weights import Loaded
from evalkit.records.schema import Extension

log = logging.getLogger(__name__)

_LENGTH, _FIRST, _EXTRA = 16, 6, 4
# Rounding alone reaches 1e-3 in Pythia, whose attention scores are huge.
_TOLERANCE = 5e-3
# A model that was cast to 16 bits has coarse RoPE frequencies, which the rebuilt one makes afresh.
_TOLERANCE_IF_CAST = 0.1
_IN_WORDS = {
    "attention": "evalkit's attention",
    "fuses": "fused feed-forward blocks",
    "skips_unscored": "skipping unscored positions",
    "batches": "batches",
    "pads": "padding and shared prefixes",
}
Rebuild = Callable[[Shortcuts], Body]


def probe(
    loaded: Loaded,
    device: torch.device,
    tokens: int,
    extension: Extension,
    trained: int | None,
    remembers: bool = False,
) -> tuple[Shortcuts, int]:
    """The shortcuts that hold for this model, and its number of logits.

    Token ids are below `tokens`. `remembers` asks also how the model can go on from what it has read.
    """
    model = loaded.structure
    # Everything is streamed, so that the probe fits any budget.
    plan = Plan(device=device, streamed_layers=len(decoder_layers(model)), streamed_head=True)
    ids = torch.randint(tokens, (2, _LENGTH + _EXTRA), generator=torch.Generator().manual_seed(0))
    short = ids[:1, :_LENGTH]

    def rebuild(shortcuts: Shortcuts) -> Body:
        return Body(loaded, plan, shortcuts, Extension(), trained)

    plain = Shortcuts(
        taps_head=head_name(model) is not None,
        # A model that multiplies by its table itself would get NaN from one that is read by rows.
        reads_rows=isinstance(model, PreTrainedModel) and not extension.is_custom,
        keeps_attention=extension.is_custom or interface.has_users_attention(model),
    )
    plain, expected, vocabulary = _without_shortcuts(rebuild, plain, model, short)
    if loaded.is_users and ACTIVE not in vars(model):
        plain, expected = _held_to_original(rebuild, plain, expected, model, short)
    barred = barred_shortcuts(model, extension, plain.keeps_attention)
    plain = replace(plain, foreign_code=extension.is_custom or plain.keeps_attention or bool(foreign_code(model)))

    def fault(shortcuts: Shortcuts) -> str | None:
        given = (ids if shortcuts.batches else ids[:1])[:, : None if shortcuts.pads else _LENGTH]
        return _fault(lambda: rebuild(shortcuts).hidden(given, _FIRST)[0, : _LENGTH - _FIRST], expected[0, _FIRST:])

    wanted = [name for name in _IN_WORDS if name not in barred]
    shortcuts = replace(plain, **dict.fromkeys(wanted, True))  # type: ignore[arg-type]
    if (failed := fault(shortcuts)) or not shortcuts.pads:  # Padding that changes nothing shows causality too.
        _require_causal(rebuild(plain), short, expected, tokens)
    if failed:
        shortcuts = plain
        for name in wanted:
            if reason := fault(tried := replace(shortcuts, **{name: True})):  # type: ignore[arg-type]
                barred[name] = reason
            else:
                shortcuts = tried
    dropped = {_IN_WORDS[name]: reason for name, reason in barred.items() if reason}
    if shortcuts.finish is None:
        dropped["the tiled head"] = "the model's head is not a plain linear layer with at most a scale and a cap"
    if remembers:
        memory, reason = Memory.NONE, barred.get("batches")
        if not (extension.is_custom or picks_keys(model)):
            memory, reason = _find_memory(rebuild(shortcuts), short[0], expected[0])
        shortcuts = replace(shortcuts, memory=memory)
        if reason:
            dropped["the cache" if memory is Memory.NONE else "rewinding the cache"] = reason
    if extension.method == "self-extend":
        if not shortcuts.attention or trained is None:
            kind = type(model).__name__
            raise EvalkitError(f"Self-Extend cannot be applied: evalkit's attention does not reproduce {kind}'s.")
        watched = rebuild(shortcuts)
        span = lift_sliding_window(watched.module, trained)
        shortcuts = replace(shortcuts, rotations=find_rotations(watched.module, watched.hidden, device, span))
    return replace(shortcuts, dropped=_by_reason(dropped)), vocabulary


def barred_shortcuts(model: nn.Module, extension: Extension, keeps_attention: bool) -> dict[str, str]:
    """Those that a few tokens cannot prove, each with the reason. An empty reason: there is nothing to gain."""
    barred: dict[str, str] = {}
    if code := "its own attention" if keeps_attention else foreign_code(model):
        barred |= dict.fromkeys(("skips_unscored", "pads"), f"the model has {code}, which may depend on the length")
    if picks_keys(model):  # It keeps only the best keys of a long input, and how many there are decides ties.
        barred |= dict.fromkeys(("batches", "pads"), "the model's attention is sparse")
    if keeps_attention:
        barred["attention"] = "the model is set to an attention function of its own"
    elif not interface.takes_custom_attention(model):
        has_attention = any("Attention" in type(module).__name__ for module in model.modules())
        barred["attention"] = "the model does not use transformers' attention interface" if has_attention else ""
    if extension.is_custom:
        barred |= dict.fromkeys(_IN_WORDS.keys() - {"fuses"}, "your own extension may have changed anything")
    return {name: barred[name] for name in _IN_WORDS if name in barred}


def _by_reason(dropped: dict[str, str]) -> tuple[str, ...]:
    reasons = dict.fromkeys(dropped.values())
    return tuple(f"{', '.join(name for name in dropped if dropped[name] == why)}: {why}" for why in reasons)


def _without_shortcuts(
    rebuild: Rebuild, plain: Shortcuts, model: nn.Module, ids: Tensor
) -> tuple[Shortcuts, Tensor, int]:
    """Settle how the model's table and head can be used. Gives its output for `ids`, and its number of logits."""
    expected = _own_forward(reference := rebuild(plain), ids)
    if plain.reads_rows and expected.isnan().any():
        plain = replace(plain, reads_rows=False)
        expected = _own_forward(reference := rebuild(plain), ids)
    if reference.tap is not None and not reference.tap.reached:
        plain = replace(plain, taps_head=False)
        expected = _own_forward(reference := rebuild(plain), ids)
    finish, vocabulary = _find_finish(reference, model) if reference.tap else (None, expected.shape[-1])
    if not expected.isfinite().all():
        raise EvalkitError("The model's output is not finite. Its weights may hold NaN or infinity.")
    return replace(plain, finish=finish), expected, vocabulary


def _held_to_original(
    rebuild: Rebuild, plain: Shortcuts, rebuilt: Tensor, model: nn.Module, ids: Tensor
) -> tuple[Shortcuts, Tensor]:
    """The shortcuts are held to the rebuilt model, so first hold that to the object that the user gave."""
    try:
        original = own_output(model, head_name(model) if plain.taps_head else None, ids).to(rebuilt)
    except Exception as error:  # Such as a kernel that takes only 16 bits, or weights that are spread over devices.
        log.warning("The model's own forward fails in F32 (%s), so its copy is not held to it.", first_line(error))
        log.debug("Its error:", exc_info=error)
        return plain, rebuilt
    buffers = (buffer for module in rotary_modules(model).values() for buffer in module.buffers())
    tolerance = _TOLERANCE_IF_CAST if any(buffer.element_size() == 2 for buffer in buffers) else _TOLERANCE
    if _close(rebuilt, original, tolerance):
        return plain, rebuilt
    plain = replace(plain, keeps_attention=True)
    if not _close(rebuilt := _own_forward(rebuild(plain), ids), original, tolerance):
        raise EvalkitError(
            f"evalkit's copy of this {type(model).__name__} does not give what the model itself gives. Some of its "
            "code may be random, keep state, or depend on which object it runs in. Remove that, or save the model."
        )
    return plain, rebuilt


def _fault(run: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Why a shortcut does not hold; None if it does. Records keep this, so it quotes no error's text."""
    try:
        return None if _close(run(), expected) else "it changed the model's output"
    except Exception as error:
        if is_out_of_memory(error):  # That says nothing about the shortcut.
            raise
        log.debug("A shortcut failed.", exc_info=error)
        cause = error.__cause__ if isinstance(error, EvalkitError) and error.__cause__ else error
        return "the model is beyond it" if isinstance(cause, EvalkitError) else f"it raised {type(cause).__name__}"


def _own_forward(body: Body, ids: Tensor) -> Tensor:
    try:
        output = body.hidden(ids)
    except Exception as error:
        if isinstance(error, EvalkitError) or is_out_of_memory(error):
            raise
        kind = type(body.module).__name__
        raise EvalkitError(f"{kind} does not run on token ids alone: {first_line(error)}.") from error
    if output.ndim != 3 or output.shape[:2] != ids.shape:
        raise EvalkitError(
            f"The model gave an output of shape {list(output.shape)} for token ids of shape {list(ids.shape)}. "
            "It must give logits for every position: [batch, length, vocabulary]."
        )
    return output


def _close(got: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    # Against the spread between positions: what they all share would hide an error.
    spread = (expected - expected.mean(-2, keepdim=True)).norm()
    return got.shape == expected.shape and bool((got - expected).norm() <= tolerance * spread)


def _require_causal(body: Body, ids: Tensor, expected: Tensor, tokens: int) -> None:
    changed = ids.clone()
    changed[:, -_EXTRA:] = (changed[:, -_EXTRA:] + 1) % tokens
    if not _close(body.hidden(changed)[0, :-_EXTRA], expected[0, :-_EXTRA]):
        raise EvalkitError(
            f"{type(body.module).__name__} sees the future: changing the last tokens changed its earlier "
            "predictions, so its loss would mean nothing. Give a causal language model."
        )


def _find_memory(body: Body, ids: Tensor, expected: Tensor) -> tuple[Memory, str | None]:
    """And why it is no better."""
    if has_own_memory(body.module):  # It defines what reading in pieces means, so there is nothing to check.
        return Memory.PIECES, None
    tokens, reason = ids.numpy().astype("int32"), None

    def read_in_pieces(memory: Memory) -> Tensor:
        reader = Reader(body, memory, capacity=_LENGTH)
        reader.read(tokens[:-_EXTRA], 0)
        if memory is Memory.REWINDS:
            reader.read(np.append(tokens[:_FIRST], tokens[:_EXTRA]), _FIRST)
        return reader.read(tokens, _LENGTH - _EXTRA)

    for memory in (Memory.REWINDS, Memory.PIECES, Memory.TOKENS):
        if not (fault := _fault(partial(read_in_pieces, memory), expected[-_EXTRA:])):
            return memory, reason
        reason = fault
    return Memory.NONE, reason


def _find_finish(body: Body, model: nn.Module) -> tuple[Finish | None, int]:
    """Feed known logits through what follows the head, and see whether a scale and a cap explain the result.

    They span a wide range, so a cap shows even in a model whose own logits are too small to feel it.
    """
    head = model.get_submodule(head_name(model) or "")
    assert isinstance(head.weight, Tensor)
    vocabulary = len(head.weight)
    ramp = torch.linspace(-200, 200, vocabulary, device=body.plan.device)
    given = torch.stack([torch.full_like(ramp, 2.0**-20), torch.full_like(ramp, 2.0**40), ramp, ramp.flip(0)])
    got = body.after_head(given.clone()).float()
    if got.shape != given.shape or type(head) is not nn.Linear or has_user_code(head):
        return None, got.shape[-1]
    scale, ceiling = float(got[0, 0]) * 2**20, float(got[1, 0])
    finish = Finish(scale, ceiling if ceiling < 2**20 else None)
    explained = scale > 0 and ceiling > 0 and torch.allclose(finish.apply_(given[2:]), got[2:], rtol=1e-5, atol=1e-5)
    return (finish if explained else None), vocabulary
