"""Whether a stored record of an older scoring version is still right, judged with its model and text at hand."""

from evalkit import outdated
from evalkit.corpus.documents import Corpus
from evalkit.models.chat import ChatTemplate
from evalkit.models.spec import ModelSpec
from evalkit.outdated import Fault
from evalkit.records.schema import FIRST_VERSION, BaseRecord
lazy from evalkit.models.limits import text_config


def fault_of(record: BaseRecord, spec: ModelSpec, corpus: Corpus) -> str | None:
    if record.scoring_version != FIRST_VERSION:
        return outdated.why_outdated(record)
    _ = spec.source  # Reading the config refuses one that would lose RoPE's theta.
    # The record alone could only suspect these faults. With the model and the text, each is settled.
    settled = {
        Fault.WINDOWS: outdated.is_extended(record) and _has_no_layer_to_extend(spec),
        Fault.TEMPLATE: outdated.uses_template(record) and _answer_has_moved(spec),
        Fault.SPECIAL_TOKENS: outdated.parses_special_tokens(record) and _spells_special_token(corpus, spec),
        Fault.SCALES: (spec.info.quantization or not spec.info.revision) and _has_8_bit_floats(spec),
        Fault.THETA: False,
        Fault.READING: False,  # The record was found by the hash of the text as it is read now.
        Fault.REMOTE_CODE: spec.info.remote_code and record.model.asked_revision,
    }
    found = dict.fromkeys(outdated.suspected_faults(record), True) | settled
    return next((fault.value for fault, is_there in found.items() if is_there), None)


def _has_no_layer_to_extend(spec: ModelSpec) -> bool:
    """All its layers slide, or some have no RoPE and so may be the only ones that see far."""
    config = text_config(spec.source.structure)
    mixes = config.model_type.startswith(("cohere2", "exaone", "llama4", "afmoe"))
    return bool(spec.info.sliding_window or mixes)


def _answer_has_moved(spec: ModelSpec) -> bool:
    template = ChatTemplate(spec.tokenizer.inner, "Use --chat no.")
    return template.for_answer() != template.for_generation()


def _spells_special_token(corpus: Corpus, spec: ModelSpec) -> bool:
    marks = spec.tokenizer.special_tokens().values()
    return any(mark in text for text in corpus.read() if isinstance(text, str) for mark in marks)


def _has_8_bit_floats(spec: ModelSpec) -> bool:
    return spec.info.quantization != "gguf" and getattr(spec.source, "has_8_bit_floats", False)
