"""Proves each shortcut on a few tokens, against the model's own forward in F32, before it is used."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evalkit.engine.head import Finish
from evalkit.engine.model import Body, Memory, Shortcuts, head_name
from evalkit.engine.patches import has_user_code
from evalkit.engine.plan import Plan
from evalkit.engine.reader import Reader, has_own_memory
from evalkit.errors import EvalkitError, first_line
from evalkit.extend.rotation import find_rotations
from evalkit.kernels import interface
from evalkit.models.limits import decoder_layers, picks_keys
from evalkit.models.weights import Loaded
from evalkit.records.schema import Extension

log = logging.getLogger(__name__)

_LENGTH, _FIRST, _EXTRA = 16, 6, 4
# Rounding alone reaches 1e-3 in Pythia, whose attention scores are huge.
_TOLERANCE = 5e-3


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
    # Everything is streamed, so that the probe fits any budget.
    plan = Plan(device=device, streamed_layers=len(decoder_layers(loaded.structure)), streamed_head=True)
    ids = torch.randint(tokens, (2, _LENGTH + _EXTRA), generator=torch.Generator().manual_seed(0))
    # A user's extension may act only on long inputs, where no probe would see it.
    patched = extension.is_custom
    keeps_attention = patched or interface.has_users_attention(loaded.structure)
    # A model that multiplies by its table itself would get NaN from one that is read by rows.
    reads_rows = isinstance(loaded.structure, PreTrainedModel) and not patched
    own = Shortcuts(head_name(loaded.structure) is not None, reads_rows=reads_rows, keeps_attention=keeps_attention)

    def body(shortcuts: Shortcuts) -> Body:
        return Body(loaded, plan, shortcuts, Extension(), trained)

    reference = body(own)
    expected = _own_forward(reference, ids[:1, :_LENGTH])
    if own.reads_rows and expected.isnan().any():
        own = replace(own, reads_rows=False)
        expected = _own_forward(reference := body(own), ids[:1, :_LENGTH])
    vocabulary = expected.shape[-1]
    if reference.tap is not None:
        if reference.tap.reached:
            finish, vocabulary = _find_finish(reference, loaded.structure)
            own = replace(own, finish=finish)
        else:
            own = replace(own, taps_head=False)
            expected = _own_forward(body(own), ids[:1, :_LENGTH])
            vocabulary = expected.shape[-1]
    if not expected.isfinite().all():
        raise EvalkitError("The model's output is not finite. Its weights may hold NaN or infinity.")

    def holds(shortcuts: Shortcuts) -> bool:
        given = ids if shortcuts.pads else ids[:1, :_LENGTH]
        try:
            return _close(body(shortcuts).hidden(given, _FIRST)[0, : _LENGTH - _FIRST], expected[0, _FIRST:])
        except Exception as error:  # A shortcut that breaks a model is simply not taken.
            log.debug("%s failed: %r", shortcuts, error)
            return False

    wanted = ["fuses"] if patched else ["fuses", "skips_unscored", "pads"]
    if interface.takes_custom_attention(loaded.structure) and not keeps_attention:
        wanted.insert(0, "attention")
    shortcuts = replace(own, **dict.fromkeys(wanted, True))  # type: ignore[arg-type]
    if not holds(shortcuts):
        _require_causal(body(own), ids[:1, :_LENGTH], expected, tokens)
        shortcuts = own
        for name in wanted:
            if holds(tried := replace(shortcuts, **{name: True})):  # type: ignore[arg-type]
                shortcuts = tried
    if picks_keys(loaded.structure):  # That starts past the probe's length, and how many there are decides ties.
        shortcuts, remembers = replace(shortcuts, pads=False), False
    if remembers and not patched:
        shortcuts = replace(shortcuts, memory=_find_memory(body(shortcuts), ids[0, :_LENGTH], expected[0]))
    if extension.method == "self-extend":
        if not shortcuts.attention or trained is None:
            kind = type(loaded.structure).__name__
            raise EvalkitError(f"Self-Extend cannot be applied: evalkit's attention does not reproduce {kind}'s.")
        watched = body(shortcuts)
        rotations = find_rotations(watched.module, watched.hidden, device, trained)
        shortcuts = replace(shortcuts, rotations=rotations)
    return shortcuts, vocabulary


def _own_forward(body: Body, ids: Tensor) -> Tensor:
    try:
        output = body.hidden(ids)
    except (EvalkitError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        kind = type(body.module).__name__
        raise EvalkitError(f"{kind} does not run on token ids alone: {first_line(error)}.") from error
    if output.ndim != 3 or output.shape[:2] != ids.shape:
        raise EvalkitError(
            f"The model gave an output of shape {list(output.shape)} for token ids of shape {list(ids.shape)}. "
            "It must give logits for every position: [batch, length, vocabulary]."
        )
    return output


def _close(got: Tensor, expected: Tensor) -> bool:
    # Against the spread between positions: what they all share would hide an error.
    return bool((got - expected).norm() <= _TOLERANCE * (expected - expected.mean(0)).norm())


def _require_causal(body: Body, ids: Tensor, expected: Tensor, tokens: int) -> None:
    changed = ids.clone()
    changed[:, -_EXTRA:] = (changed[:, -_EXTRA:] + 1) % tokens
    if not _close(body.hidden(changed)[0, :-_EXTRA], expected[0, :-_EXTRA]):
        raise EvalkitError(
            f"{type(body.module).__name__} sees the future: changing the last tokens changed its earlier "
            "predictions, so its loss would mean nothing. Give a causal language model."
        )


def _find_memory(body: Body, ids: Tensor, expected: Tensor) -> Memory:
    if has_own_memory(body.module):  # It defines what reading in pieces means, so there is nothing to check.
        return Memory.PIECES
    tokens = ids.numpy().astype("int32")
    for memory in (Memory.REWINDS, Memory.PIECES, Memory.TOKENS):
        try:
            reader = Reader(body, memory, capacity=_LENGTH)
            reader.read(tokens[:-_EXTRA], 0)
            if memory is Memory.REWINDS:
                reader.read(np.append(tokens[:_FIRST], tokens[:_EXTRA]), _FIRST)
            if _close(reader.read(tokens, _LENGTH - _EXTRA), expected[-_EXTRA:]):
                return memory
        except Exception as error:
            log.debug("%s failed: %r", memory, error)
    return Memory.NONE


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
