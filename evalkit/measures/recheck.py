"""Whether a stored record of an older scoring version is still right, judged with its model and text at hand."""

from collections.abc import Sequence

from evalkit.corpus.documents import Corpus
from evalkit.measures.subject import Subject
from evalkit.models.chat import ChatTemplate
from evalkit.records.schema import BaseRecord
from evalkit.records.versions import (
    FIRST_VERSION,
    Fault,
    is_extended,
    parses_special_tokens,
    suspected_faults,
    uses_template,
    why_outdated,
)


def fault_of(record: BaseRecord, subjects: Sequence[Subject], corpus: Corpus) -> str | None:
    if record.scoring_version != FIRST_VERSION:
        return why_outdated(record)
    for subject in subjects:
        _ = subject.source  # Reading the config refuses one that loses theta.
        # These the record alone could only suspect.
        settled = {
            Fault.WINDOWS: is_extended(record) and _has_no_layer_to_extend(subject),
            Fault.TEMPLATE: uses_template(record) and _answer_has_moved(subject),
            Fault.SPECIAL_TOKENS: parses_special_tokens(record) and _spells_special_token(corpus, subject),
            Fault.SCALES: (subject.info.quantization or not subject.info.revision) and _has_8_bit_floats(subject),
            Fault.THETA: False,
            Fault.READING: False,  # It was found by the hash of the text as that is read now.
            Fault.REMOTE_CODE: subject.info.remote_code and record.model.asked_revision,
        }
        found = dict.fromkeys(suspected_faults(record), True) | settled
        if fault := next((fault for fault, is_there in found.items() if is_there), None):
            return fault.value
    return None


def _has_no_layer_to_extend(subject: Subject) -> bool:
    """All its layers slide, or some have no RoPE and so may be the only ones that see far."""
    from evalkit.models.limits import text_config

    config = text_config(subject.source.structure)
    mixes = config.model_type.startswith(("cohere2", "exaone", "llama4", "afmoe"))
    return bool(subject.info.sliding_window or mixes)


def _answer_has_moved(subject: Subject) -> bool:
    template = ChatTemplate(subject.tokenizer.inner, "Use --chat no.")
    return template.for_answer() != template.for_generation()


def _spells_special_token(corpus: Corpus, subject: Subject) -> bool:
    marks = subject.tokenizer.special_tokens().values()
    return any(mark in text for text in corpus.read() if isinstance(text, str) for mark in marks)


def _has_8_bit_floats(subject: Subject) -> bool:
    return subject.info.quantization != "gguf" and getattr(subject.source, "has_8_bit_floats", False)
