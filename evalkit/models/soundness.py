"""Checks that transformers reads a checkpoint as its files mean it. It only warns of these faults, or says nothing."""

import re
from collections.abc import Iterable
from typing import Any

from evalkit.errors import EvalkitError

# Tensors that a causal language model can leave unused and still be the model that was saved.
_HARMLESS = re.compile(
    r"""
    # Masks and tables that older code saved, and that are now computed.
    \.(masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$
    | (^|\.)(attn|attention)\.bias$
    # Scales for a quantised cache, which evalkit does not use.
    | \.(k_scale|v_scale|kv_scale)$
    # Heads for other tasks: values in RLHF, classes, and drafts of later tokens.
    | ^(v_head|value_head|score|classifier|multiple_choice_head|medusa_head|cls\.seq_relationship)\.
    | (^|\.)(mtp|mtp_layers|pooler)\.
    # What reads pictures or sound, and its bridge to the text model.
    | (^|\.)(embed_)?(vision|visual|audio|image)\w*(\.|$) | (^|\.)(multi_modal|mm)_projector\.
    """,
    re.VERBOSE,
)


def harmful_unused(names: Iterable[str], config: Any) -> list[str]:
    """Those of a checkpoint's unused tensors without which the model may be another one."""
    text = config.get_text_config(decoder=True)
    layers = getattr(text, "num_hidden_layers", None) or 0
    # DeepSeek and GLM keep the layers that draft later tokens after the others.
    drafts = [f"layers.{layers + extra}." for extra in range(getattr(text, "num_nextn_predict_layers", None) or 0)]
    return sorted(name for name in names if not _HARMLESS.search(name) and not any(draft in name for draft in drafts))


def require_one_rope(saved: dict[str, Any], name: str) -> None:
    """Refuse a config with conflicting RoPE settings. `saved` is config.json as the file has it.

    transformers 5 saves `rope_parameters`, and model cards advise pasting in `rope_scaling` or `rope_theta`. With both
    in a file, it keeps one and silently drops the other.
    """
    for part in (saved, saved.get("text_config") or {}):
        parameters, scaling = part.get("rope_parameters"), part.get("rope_scaling") or {}
        if not isinstance(parameters, dict) or not isinstance(scaling, dict):
            continue
        older = {key: part[key] for key in ("rope_theta", "partial_rotary_factor") if part.get(key) is not None}
        if scaling:  # It replaces all the parameters.
            used = {"partial_rotary_factor": 1.0} | older | {"rope_type": scaling.get("type")} | scaling
            kept = {key: value for key, value in parameters.items() if key != "type" and value != "default"}
            lost = [key for key, value in kept.items() if used.get(key) != value]
        else:
            lost = [key for key, value in older.items() if parameters.get(key, value) != value]
        if lost:
            other = "rope_scaling" if scaling else lost[0]
            raise EvalkitError(
                f"The config of {name} has both rope_parameters and {other}, and transformers would silently drop "
                f"one value of {lost[0]}. Move what you added into rope_parameters, and delete {other}."
            )
