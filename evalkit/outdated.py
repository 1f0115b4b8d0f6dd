"""Which records of an older scoring version a fix has outdated, as far as the record itself shows.

When its command runs again, the model and the text are at hand, and `backends/local/recheck.py` looks closer.
"""

import re
from collections.abc import Callable
from enum import Enum

from evalkit.methods import DynamicNtk, recorded_method
from evalkit.records import schema
from evalkit.records.schema import FIRST_VERSION, SCORING_VERSION, BaseRecord, NeedleRecord
from evalkit.records.statistics import ENOUGH_DOCUMENTS

# These have no sliding window, and come with transformers.
_PLAIN_ARCHITECTURES = ("GPTNeoXForCausalLM", "GPT2LMHeadModel", "LlamaForCausalLM")
_STOPPED_EARLY = re.compile(r"^\W*([0-9]{1,2}|[A-Z][a-z]{0,3})\. \S*$|[0-9],[0-9]|\w:\s*\n\S*$")


class Fault(Enum):
    """What scoring version 2 mended."""

    SPANS = "its spans were not spread over the text, and it has no baseline"
    INTERVALS = "its intervals are too narrow"
    STALE_KEYS = "its answers were read with other RoPE frequencies than their length calls for"
    GRADING = "its replies were graded by a rule that marked some right ones wrong"
    TEMPLATE = "its chat template may have put the answer in the wrong place"
    WINDOWS = "its extension may have changed no layer"
    SPECIAL_TOKENS = "any special tokens in its text were spelt out"
    READING = "its CSV file, or its line ends, may have been misread"
    SCALES = "its weights may have lost their scales"
    THETA = "its config may have lost RoPE's theta"
    REMOTE_CODE = "any code of the model's own came from another revision"


def set_ups(record: BaseRecord) -> list[schema.Settings]:
    if isinstance(record, schema.CompareRecord):
        return [record.comparison.first.settings, record.comparison.second.settings]
    return [settings] if isinstance(settings := getattr(record, "settings", None), schema.Settings) else []


def is_extended(record: BaseRecord) -> bool:
    return any(not (settings.extension.is_unpatched or settings.extension.is_custom) for settings in set_ups(record))


def _protocols_on_own_text(record: BaseRecord) -> set[str]:
    """Empty for WikiText, which has neither special tokens nor Windows line ends."""
    protocols = {settings.protocol for settings in set_ups(record) if isinstance(settings, schema.ScoreSettings)}
    return set() if record.text.name == "wikitext-103" else protocols


def parses_special_tokens(record: BaseRecord) -> bool:
    return bool(_protocols_on_own_text(record) - {"sliding", "llama-cpp"})


def _may_be_misread(record: BaseRecord) -> bool:
    is_csv = re.search(r"\.[ct]sv\b", record.text.name, re.IGNORECASE)
    return bool(is_csv) or "llama-cpp" in _protocols_on_own_text(record)


def _has_length_dependent_answers(record: BaseRecord) -> bool:
    if not isinstance(record, NeedleRecord):
        return False
    settings = record.settings
    past_trained = settings.ctx[-1] + settings.max_new_tokens > (settings.trained_ctx or 0)
    is_dynamic = record.model.rope == "dynamic" or isinstance(recorded_method(settings.extension), DynamicNtk)
    return record.model.rope == "longrope" or (is_dynamic and past_trained)


def uses_template(record: BaseRecord) -> bool:
    return isinstance(record, NeedleRecord) and record.settings.chat


def _may_be_misgraded(record: BaseRecord) -> bool:
    """A wrong reply stopped at a list's number, an abbreviation, a comma, or what may be a part of its question.

    Or there are aliases, or other scripts.
    """
    if not isinstance(record, NeedleRecord):
        return False
    trials = [trial for cell in record.cells for trial in cell.trials]
    candidates = "|".join(["[0-9]{3}", *(re.escape(answer) for trial in trials for answer in trial.expected)])
    has_own_needles = record.settings.task_sha256 and not record.settings.ruler_match
    return any(
        not "".join(trial.expected).isascii()
        or (record.settings.task_sha256 and not trial.answer.isascii())
        or (record.settings.ruler_match == "part" and len(trial.expected) > 1)
        or (trial.outcome != "right" and _STOPPED_EARLY.search(trial.answer))
        or (trial.outcome != "right" and has_own_needles and re.search(candidates, trial.answer, re.IGNORECASE))
        for trial in trials
    )


_MAY_HAVE: dict[Fault, Callable[[BaseRecord], object]] = {
    Fault.SPANS: lambda record: record.kind == "curve",
    Fault.INTERVALS: lambda record: record.kind == "compare" and ENOUGH_DOCUMENTS <= record.text.documents < 20,
    Fault.STALE_KEYS: _has_length_dependent_answers,
    Fault.GRADING: _may_be_misgraded,
    Fault.TEMPLATE: uses_template,
    Fault.WINDOWS: lambda record: is_extended(record) and record.model.architecture not in _PLAIN_ARCHITECTURES,
    Fault.SPECIAL_TOKENS: parses_special_tokens,
    Fault.READING: _may_be_misread,
    Fault.SCALES: lambda record: record.model.quantization not in (None, "gguf"),
    Fault.THETA: lambda record: record.model.rope in ("yarn", "linear", "dynamic") and not record.model.revision,
    Fault.REMOTE_CODE: lambda record: (
        record.model.asked_revision and record.model.architecture not in _PLAIN_ARCHITECTURES
    ),
}


def suspected_faults(record: BaseRecord) -> list[Fault]:
    if record.scoring_version != FIRST_VERSION:
        return []
    return [fault for fault, may_have in _MAY_HAVE.items() if may_have(record)]


def why_outdated(record: BaseRecord) -> str | None:
    """None for a record that today's code would measure alike."""
    if not FIRST_VERSION <= record.scoring_version <= SCORING_VERSION:
        return f"scoring version {record.scoring_version}"
    faults = suspected_faults(record)
    return f"scoring version {record.scoring_version}: {faults[0].value}" if faults else None
