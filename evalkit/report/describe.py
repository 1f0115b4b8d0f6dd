"""A record in words: its row's name, its settings, and the command that repeats it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from evalkit.models.names import short_name
from evalkit.options import flag_of
from evalkit.records.schema import PRECISION_LABELS, BaseRecord, ModelInfo, NeedleRecord, Settings

_FLAGS = (
    "protocol",
    "ctx",
    "stride",
    "spans",
    "targets",
    "task",
    "depths",
    "trials",
    "seed",
    "max_new_tokens",
    "ruler_match",
)


def display_names(records: Sequence[BaseRecord]) -> dict[tuple[str, str], str]:
    """By name and fingerprint. Different weights under one name are told apart."""
    fingerprints = defaultdict(set)
    for record in records:
        fingerprints[record.model.name].add(record.model.fingerprint)
    return {
        (name, one): name if len(its) == 1 else f"{name} ({one[:6]})"
        for name, its in fingerprints.items()
        for one in its
    }


def identity(model: ModelInfo) -> tuple[str, str]:
    return model.name, model.fingerprint


def precision(model: ModelInfo, settings: Settings) -> str:
    return PRECISION_LABELS[settings.dtype] + (f", {model.quantization}" if model.quantization else "")


def count(number: float) -> str:
    return (
        f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.0f}M" if number >= 1e7 else f"{number / 1e6:.2g}M"
    )


def _listed(value: Any) -> str:
    items = value if isinstance(value, tuple) else (value,)
    return ",".join(f"{item:g}" if isinstance(item, float) else str(item) for item in items)


def command(record: Any) -> str:
    """Files and folders appear by their last name, which is all that a record keeps of a path."""
    model, text, settings = record.model, record.text, record.settings
    has_default_name = model.name == short_name(model.source) or model.name.endswith(f"/{model.source}")
    flags: dict[str, Any] = {"model": model.source, "revision": model.revision, "tokenizer": model.tokenizer}
    flags["name"] = None if has_default_name else model.name
    flags |= {
        "data": text.name,
        "split": text.split,
        "limit": text.limit or getattr(settings, "max_windows", None),
    }
    flags |= {"field": text.field, "encoding": text.encoding}
    flags |= {name: getattr(settings, name, None) for name in _FLAGS}
    if flags["protocol"] in ("gptq", "llama-cpp"):
        del flags["stride"]
    if isinstance(record, NeedleRecord):
        flags["chat"] = "yes" if record.settings.chat else "no"
        for name in (
            ("data", "ctx", "depths")
            if not record.settings.depths
            else ("data",)
            if text.name == "generated text"
            else ()
        ):
            del flags[name]
    flags |= {"key_model": getattr(record.metrics, "key_model", None), "dtype": settings.dtype}
    flags["bos"] = "yes" if settings.bos else "no"
    flags["trained_ctx"] = settings.trained_ctx if settings.trained_ctx != model.trained_ctx else None
    flags["extend"] = None if settings.extension.method == "none" else str(settings.extension)
    pairs = [*flags.items(), *(("model_arg", argument) for argument in model.arguments)]
    words = [word for name, value in pairs if value is not None for word in (flag_of(name), _listed(value))]
    return shlex.join(["evalkit", record.kind, *words])


def how_it_ran(record: BaseRecord) -> str:
    run = record.run
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    ranks = f", {run.ranks} ranks" if run.ranks > 1 else ""
    return f"{run.finished[:10]} on {run.device}{ranks}; {run.plan}; {versions}."
