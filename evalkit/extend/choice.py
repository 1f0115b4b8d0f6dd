"""`--extend` text to an extension with every setting resolved. No torch."""

import math
from difflib import get_close_matches

from evalkit.errors import EvalkitError
from evalkit.records.schema import Extension
from evalkit.units import parse_length
from evalkit.usercode import code_hash, names_function

# Set on a live model under `self_extend`: the extension, the trained length that it assumes, and the sliding window
# that it has lifted.
ACTIVE = "_evalkit_self_extend"
SCALINGS = ("linear", "ntk", "dynamic", "yarn")
_SETTINGS = {
    "none": (),
    "self-extend": ("group", "window"),
    **dict.fromkeys(SCALINGS, ("factor",)),
}
# The default window, and the largest distance that the model is shown, as shares of its trained length.
# docs/long-context.md has the measurements behind them.
_WINDOW_SHARE = 1 / 4
_DISTANCE_SHARE = 3 / 4


def parse_extension(text: str) -> Extension:
    if names_function(text):
        return Extension(method=text, code=code_hash(text))
    method, _, listed = text.strip().lower().partition(":")
    if method not in _SETTINGS:
        close = get_close_matches(method, _SETTINGS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose {', '.join(_SETTINGS)} or file.py:function."
        raise EvalkitError(f"Unknown extension {text!r}. {hint}")
    settings: dict[str, float] = {}
    for item in listed.split(",") if listed else []:
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in _SETTINGS[method] or name in settings:
            takes = " and ".join(f"{name}=N" for name in _SETTINGS[method]) or "no settings"
            raise EvalkitError(f"{item!r} does not fit --extend {method}, which takes {takes}.")
        settings[name] = _parse_factor(value) if name == "factor" else parse_length(value)
    return Extension.model_validate({"method": method, **settings})


def _parse_factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 1 <= factor <= 1e6:
        raise EvalkitError(f"factor={text} is no scaling factor. Give a number of 1 or more.")
    return factor


def resolve_extension(
    asked: Extension, rope: str | None, trained: int | None, wanted: int, sliding_window: int | None = None
) -> Extension:
    """Fill in what was left open, for a model trained to `trained` tokens that is to read `wanted`.

    `sliding_window` is set where every layer has one. Such a model has never seen a longer distance than that.
    """
    method = asked.method
    if method == "none" or asked.is_custom:
        return asked
    if rope is None:
        raise EvalkitError(
            f"{method} needs rotary position embeddings (RoPE) in a rotary module, and this model has none."
        )
    if trained is None:
        raise EvalkitError(f"{method} needs the trained length, which the config lacks. Give --trained-ctx.")
    if method == "self-extend":
        if rope in ("dynamic", "longrope"):
            raise EvalkitError(f"Self-Extend needs fixed RoPE frequencies, and this model's {rope} ones vary.")
        return _resolve_self_extend(asked, min(trained, sliding_window or trained), wanted)
    if sliding_window and sliding_window <= trained:
        raise EvalkitError(
            f"{method} has no layer to extend: each sees only a sliding window of {sliding_window} tokens, "
            "at any length. Use --extend none, or self-extend, which lifts the window."
        )
    if rope != "default":
        raise EvalkitError(f"The model's RoPE is already scaled ({rope}), and {method} would overwrite that.")
    factor = asked.factor or (1.0 if method == "dynamic" else max(1.0, wanted / trained))
    return Extension(method=method, factor=factor)


def reach(group: int, window: int, trained: int) -> int:
    """The longest input in which Self-Extend shows the model no distance that it was not trained on."""
    return (trained - window + window // group) * group


def _resolve_self_extend(asked: Extension, trained: int, wanted: int) -> Extension:
    window = asked.window or max(1, int(trained * _WINDOW_SHARE))
    if window >= trained:
        raise EvalkitError(f"Self-Extend's window of {window} must be under the trained length, {trained}.")
    room = max(trained * _DISTANCE_SHARE - window, (trained - window) / 3)
    group = asked.group or (math.ceil((wanted - window) / room) if wanted > trained else 1)
    if asked.group is None:
        group = max(group, _smallest_group(window, trained, wanted))
    require_reach(group, window, trained, wanted)
    return Extension(method="self-extend", group=group, window=window)


def _smallest_group(window: int, trained: int, wanted: int) -> int:
    group = max(1, (wanted - window) // (trained - window))
    while reach(group, window, trained) < wanted:
        group += 1
    return group


def require_reach(group: int, window: int, trained: int, wanted: int) -> None:
    if wanted > reach(group, window, trained):
        raise EvalkitError(
            f"Self-Extend with group {group} and window {window} reaches {reach(group, window, trained)} tokens "
            f"on this model, not {wanted}. Use group={_smallest_group(window, trained, wanted)} or more."
        )
