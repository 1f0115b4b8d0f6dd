"""A record in words: its row's name, its settings, and the command that repeats it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from evalkit.methods import recorded_method
from evalkit.methods.interface import Target
from evalkit.models.names import hub_id, short_name
from evalkit.options import flag_of
from evalkit.outdated import why_outdated
from evalkit.records.paired import asking_of
from evalkit.records.privacy import WITHHELD, public_argument
from evalkit.records.schema import (
    PRECISION_LABELS,
    BaseRecord,
    Extension,
    ModelFacts,
    ModelInfo,
    NeedleRecord,
    NeedleSettings,
    Settings,
    TasksRecord,
)
from evalkit.task import SUITE

_ADDRESS = "http://SERVER/v1"
CACHE_COLUMN = "Cache bytes a token"
_FLAGS = ["protocol", "ctx", "stride", "score_on", "spans", "targets"]
_FLAGS += ["task", "depths", "trials", "seed", "max_new_tokens", "think", "ruler_match", "samples", "within"]


def display_names(records: Sequence[BaseRecord]) -> dict[tuple[str, str], str]:
    """By name and fingerprint. Different weights under one name are told apart."""
    fingerprints = defaultdict(set)
    for record in records:
        fingerprints[record.model.name].add(record.model.fingerprint)
    return {
        (name, fingerprint): name if len(found) == 1 else f"{name} ({fingerprint[:6]})"
        for name, found in fingerprints.items()
        for fingerprint in found
    }


def identity(model: ModelInfo) -> tuple[str, str]:
    return model.name, model.fingerprint


def precision(model: ModelInfo, settings: Settings) -> str:
    return PRECISION_LABELS[settings.dtype] + (f", {model.quantization}" if model.quantization else "")


def extension(settings: Settings, model: ModelFacts | None = None) -> str:
    """All that was done to the model. A user's code has its file's hash beside it, which tells edits apart.

    What a method does at a length depends on the model, so without that nothing is said of it.
    """

    def title(each: Extension) -> str:
        method, ctx = recorded_method(each) if each is settings.extension else None, _longest(settings) if model else 0
        target = Target(
            ctx, settings.trained_ctx, model.rope if model else None, model.sliding_window if model else None
        )
        note = each.code[:6] if each.code else method and method.remark(target)
        return each.title + (f" ({note})" if note else "")

    return settings.changes(title)


def _longest(settings: Any) -> int:
    """The longest sequence that it read, as far as its settings tell."""
    ctx = getattr(settings, "ctx", None)
    reply = settings.max_new_tokens if isinstance(settings, NeedleSettings) else 0
    return ctx[-1] + reply if isinstance(ctx, tuple) else ctx if isinstance(ctx, int) else 0


def set_up_order(settings: Settings) -> tuple[Any, ...]:
    """The unchanged model comes first, and then each method with its numbers in their order."""
    parts = re.split(r"(?<==)([0-9]+(?:\.[0-9]+)?)", settings.changes(str))
    return not settings.is_unchanged, [float(part) if place % 2 else part for place, part in enumerate(parts)]


def cache_bytes(record: Any) -> int | None:
    """For each token, at its longest length."""
    ctx = record.longest_context if record.kind == "score" else record.settings.ctx[-1]
    size = record.run.cache_bytes_per_token(record.lengths[-1].ctx if record.kind == "tasks" else ctx)
    return size and round(size)


def marks(*records: BaseRecord) -> list[str]:
    """What a reader must know before trusting a row that these records stand behind."""
    outdated = (f"outdated, {reason}" for record in records if (reason := why_outdated(record)))
    variants = (f"result {record.variant} of the same request" for record in records if record.variant > 1)
    return list(dict.fromkeys([*outdated, *variants]))


def trained_length(record: Any) -> list[str]:
    """A note, if `--trained-ctx` overruled the config. Methods' defaults and verdicts go by that length."""
    given = record.settings.trained_ctx
    return [f"trained length given as {given}"] * (given not in (None, record.model.trained_ctx))


def conditions(record: Any) -> dict[str, str]:
    """All that can tell one record's number from another's, in words."""
    settings = record.settings
    found = {"model": record.model.name, "precision": precision(record.model, settings)}
    found["changes"] = "unchanged" if settings.is_unchanged else extension(settings, record.model)
    found["bos"] = "BOS" if settings.bos else "no BOS"
    if record.kind == "score":
        windows = {name: f"{name} {getattr(settings, name)}" for name in ("protocol", "stride")}
        windows["chat"] = "chat template" if settings.chat else "no chat template"
        return found | {"context": f"context {settings.ctx}"} | windows
    return found | asking_of(record) | {"seed": f"seed {settings.seed or 0}"}


def differing_conditions(records: Sequence[Any], always: Sequence[str] = ()) -> list[dict[str, str]]:
    """For each record, those of its `conditions` that not all share, and those that are named in `always`."""
    found = list(map(conditions, records))
    names = [name for name in found[0] if name in always or len({own[name] for own in found}) > 1]
    return [{name: own[name] for name in names} for own in found]


def prompting(has_chat_template: bool, settings: Any) -> list[str]:
    """How a row's prompts differ from plain completions with the default seed."""
    notes = ["chat template"] * has_chat_template + [f"seed {settings.seed}"] * bool(settings.seed)
    return notes + [f"thinks for up to {settings.think} tokens"] * bool(settings.think)


def count(number: float) -> str:
    millions = f"{number / 1e6:.0f}M" if number >= 1e7 else f"{number / 1e6:.2g}M"
    return f"{number / 1e9:.1f}B" if number >= 1e9 else millions


def _listed(value: Any) -> str:
    items = value if isinstance(value, tuple) else (value,)
    return ",".join(repr(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in items)


def _task_sources(record: Any) -> list[str]:
    tasks = record.settings.tasks if isinstance(record, TasksRecord) else ()
    sources, suite = list(dict.fromkeys(task.source for task in tasks)), [kind.name for kind in SUITE]
    return ["suite", *sources[len(suite) :]] if sources[: len(suite)] == suite else sources


def _task_flags(record: TasksRecord) -> dict[str, Any]:
    settings = record.settings
    flags: dict[str, Any] = {"data": None} if record.text.name == "generated text" else {}
    flags |= {
        "ctx": settings.given_ctx,
        "seed": settings.seed or None,
        "time": settings.seconds and f"{settings.seconds:g}s",
    }
    return flags


def flags(record: Any) -> dict[str, Any]:
    """The options of `command` that take one value. None for those that are left out."""
    model, text, settings = record.model, record.text, record.settings
    has_default_name = model.name == short_name(model.source) or model.name.endswith(f"/{model.source}")
    flags: dict[str, Any] = {"model": model.source, "revision": model.revision, "tokenizer": model.tokenizer}
    flags["name"] = None if has_default_name else model.name
    flags |= {"data": text.name, "split": text.split, "limit": text.limit or getattr(settings, "max_windows", None)}
    flags |= {"field": text.field, "encoding": text.encoding}
    flags |= {name: getattr(settings, name, None) for name in _FLAGS}
    if flags["protocol"] in ("gptq", "llama-cpp"):
        del flags["stride"]
    flags["chat"] = {None: None, True: "yes", False: "no"}[getattr(settings, "chat", None)]
    if isinstance(record, NeedleRecord):
        flags["depths"] = settings.depths or None
        if text.name == settings.task:  # Its samples are ready-made, and are the text.
            flags |= dict.fromkeys(("data", "ctx", "seed"))
        elif text.name == "generated text":
            del flags["data"]
    if isinstance(record, TasksRecord):
        flags |= _task_flags(record)
    flags |= {"key_model": getattr(record.metrics, "key_model", None), "dtype": settings.dtype}
    if model.server:
        flags |= {"model": _ADDRESS, "served_model": model.source, "dtype": None}
    flags["bos"] = "yes" if settings.bos else "no"
    flags["trained_ctx"] = settings.trained_ctx if settings.trained_ctx != model.trained_ctx else None
    flags["extend"] = None if settings.extension.is_unpatched else str(settings.extension)
    return flags | {"cache": settings.cache and str(settings.cache), "weights": settings.weights}


def command(record: Any) -> str:
    """Files and folders appear by their last name, which is all that a record keeps of a path. See `caveat`."""
    model = record.model
    pairs = [*flags(record).items(), *(("task", source) for source in _task_sources(record))]
    pairs += [*(("model_arg", public_argument(argument)) for argument in model.arguments)]
    words = [word for name, value in pairs if value is not None for word in (flag_of(name), _listed(value))]
    return shlex.join(["evalkit", record.kind, *words, *["--trust-remote-code"] * model.remote_code])


def caveat(record: Any) -> str:
    """What keeps `command` from repeating the run as it stands; empty if nothing does."""
    model, text, settings = record.model, record.text, record.settings
    # Scoring version 1 did not note where a text or model came from.
    is_built_in = text.name in ("wikitext-103", "pg19", "python-docs", "generated text")
    is_unnamed = text.name in ("texts", "standard input") or "*" in text.name or text.name.endswith("(held out)")
    origin = text.origin or ("built in" if is_built_in else "unnamed" if is_unnamed else "path")
    # A user's method or task, as its flag takes it.
    own = [str(each) for each in (settings.extension, settings.cache) if each and each.is_custom]
    own += [settings.task] if getattr(settings, "task_sha256", None) else []
    own += dict.fromkeys(task.source for task in getattr(settings, "tasks", ()) if task.sha256)
    data = {task.source for task in getattr(settings, "tasks", ()) if task.grader}  # A folder's name has no suffix.
    obstacles = {
        "the method or the task was a Python object": any(
            re.match(r"\w+(:|$)", name) for name in own if name not in data
        ),
        "private settings are left out": any(f"={WITHHELD}" in name for name in own),
        "the model or its tokenizer was a Python object": model.live or model.source == model.architecture,
        "the record cannot name the text": origin == "unnamed",
        "private arguments are left out": any(public_argument(arg).endswith(WITHHELD) for arg in model.arguments),
        f"the {'server' if model.server else 'code that it ran'} has had other results too": record.variant > 1,
        "how many samples it took went by the clock": getattr(settings, "seconds", None),
        "evalkit has been corrected since": why_outdated(record),
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        return f"This cannot repeat the run as it stands: {'; '.join(found)}."
    borrowed = (model.tokenizer, getattr(record.metrics, "key_model", None))
    local = [
        None if model.revision or model.server else model.source,
        *(name for name in borrowed if name and (name.startswith("./") or "/" not in hub_id(name))),
        text.name if origin == "path" else None,
        *(":".join(name.split(":")[:2]) for name in own),
    ]
    paths = f"Put your own path before {', '.join(dict.fromkeys(filter(None, local)))}." if any(local) else ""
    return f"Put your own address in the place of {_ADDRESS}. {paths}".strip() if model.server else paths


def how_it_ran(record: BaseRecord) -> str:
    run = record.run
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    ranks = f", {run.ranks} ranks" if run.ranks > 1 else ""
    return f"{run.finished[:10]} on {run.device}{ranks}; {run.plan}; {versions}."
