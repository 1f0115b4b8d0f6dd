"""The paired difference between two score records."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from evalkit.errors import EvalkitError
from evalkit.records.schema import Comparison, DocumentGap, ScoreRecord, Side, Sums
from evalkit.records.statistics import ENOUGH_DOCUMENTS, Resampled

_DOCUMENTS_SHOWN = 5


def _side(record: ScoreRecord) -> Side:
    return Side(
        name=record.model.name,
        key=record.key,
        settings=record.settings,
        loss=record.metrics.loss,
        bits_per_byte=record.metrics.bits_per_byte,
    )


def pieces(records: Sequence[ScoreRecord]) -> list[Sums]:
    """Each record's sums over the pieces of text that are resampled.

    Scoring version 1 cut up to 19 documents into passages. Where such a record takes part, whole documents stand in.
    """
    documents = records[0].text.documents
    is_cut_finer = any(len(record.blocks.nats) > documents for record in records)
    use_documents = documents >= ENOUGH_DOCUMENTS and is_cut_finer
    return [record.documents if use_documents else record.blocks for record in records]


def compare_records(first: ScoreRecord, second: ScoreRecord) -> Comparison:
    """By token where both scored the same tokens; otherwise by byte, on the text that both scored."""
    if first.text.sha256 != second.text.sha256:
        raise EvalkitError(
            f"The records are of different texts ({first.text.label}; {second.text.label}), or of one text "
            "prepared by different protocols. Score both on the same."
        )
    if first.settings.score_on != second.settings.score_on:
        raise EvalkitError("One record is of the assistant's tokens and one of all. Give both the same --score-on.")
    pair = first, second
    sums = pieces(pair)
    same_tokens = sums[0].tokens == sums[1].tokens and first.documents.tokens == second.documents.tokens
    same_tokens &= first.documents.bytes == second.documents.bytes
    unit: Literal["nats a token", "bits a byte"] = "nats a token" if same_tokens else "bits a byte"
    if not same_tokens:
        _require_same_coverage(first, second)
    factor = 1.0 if same_tokens else 1 / math.log(2)

    def sizes(part: Sums) -> list[int]:
        return part.tokens if same_tokens else part.bytes

    blocks = Resampled([np.multiply(part.nats, factor) for part in sums], [sizes(part) for part in sums])
    difference = blocks.difference(1, 0)
    if same_tokens:  # Blocks omit each document's first word, but with the same tokens the whole losses compare.
        difference = difference.model_copy(update={"value": second.metrics.loss - first.metrics.loss})
    rates = [factor * np.divide(record.documents.nats, np.maximum(sizes(record.documents), 1)) for record in pair]
    gaps = np.where(np.minimum(first.documents.tokens, second.documents.tokens) > 0, np.abs(rates[1] - rates[0]), 0)
    return Comparison(
        first=_side(first),
        second=_side(second),
        text=first.text,
        unit=unit,
        difference=difference,
        resampled_units=blocks.units,
        documents=[
            DocumentGap(
                number=index + 1,
                name=names[index] if (names := first.document_names or second.document_names) else None,
                first=rates[0][index],
                second=rates[1][index],
                bytes=first.documents.bytes[index],
            )
            for index in np.argsort(-gaps, kind="stable")[:_DOCUMENTS_SHOWN].tolist()
            if gaps[index] > 0
        ],
    )


def covers_same_text(first: ScoreRecord, second: ScoreRecord) -> bool:
    """Whether both scored about the same bytes. What a protocol skips, or a limit cuts, depends on the tokenizer."""
    first_bytes, second_bytes = (sums.bytes for sums in pieces([first, second]))
    if len(first_bytes) != len(second_bytes):
        return False
    apart = np.abs(np.subtract(first_bytes, second_bytes)).sum()
    skips_half = "llama-cpp" in (first.settings.protocol, second.settings.protocol)
    return bool(apart <= (0 if skips_half else 0.05 * sum(first_bytes)))


def _require_same_coverage(first: ScoreRecord, second: ScoreRecord) -> None:
    for record in (first, second):
        if not record.metrics.lossless:
            raise EvalkitError(f"{record.model.name}'s tokenizer drops or changes text, so its bytes do not compare.")
    if not covers_same_text(first, second):
        raise EvalkitError(
            "The records scored different parts of the text. Score both under `sliding`, which covers it all."
        )
