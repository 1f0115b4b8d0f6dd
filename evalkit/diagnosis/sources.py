"""Finds the model and the text of a record again. A record holds neither, and names no path."""

from typing import Any

from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError
from evalkit.measures.score import Score
from evalkit.options import ScoreOptions, ShowOptions, TextOptions, flag_of
from evalkit.records.schema import CurveRecord, ScoreRecord
from evalkit.records.store import Store
from evalkit.report import describe
from evalkit.usercode import names_function


def _options_of(record: ScoreRecord | CurveRecord, store: Store, asked: ShowOptions) -> dict[str, Any]:
    """Those of its command, with the paths that were noted when it ran, and then what the user gives now."""
    options = {name: value for name, value in describe.flags(record).items() if value is not None}
    return options | store.paths(record) | asked.model_dump(include={"data", "tokenizer"}, exclude_none=True)


def document_names(record: CurveRecord, store: Store, asked: ShowOptions) -> list[str]:
    options = _options_of(record, store, asked)
    corpus = open_corpus(TextOptions.parse(_with_text(record, options, TextOptions.model_fields)))
    _require_text(record, corpus.sha256)
    return corpus.names


def reopened(record: ScoreRecord, model: Any, tokenizer: Any, store: Store, asked: ShowOptions) -> Score:
    """The measure that made the record, not yet run.

    A record may come from anyone. So it never decides that code is run or a server is called: the user must.
    """
    info, settings = record.model, record.settings
    options = _with_text(record, _options_of(record, store, asked), {*ScoreOptions.model_fields, "model"})
    named = options.pop("model")
    if model is None and (info.server or info.live or names_function(named)):
        raise EvalkitError("The model was a server, a factory or a Python object. Give it again with --model.")
    for name, method in (("extend", settings.extension), ("cache", settings.cache)):
        if method and (method.is_custom or names_function(str(method))):
            if not getattr(asked, name):
                raise EvalkitError(f"The record ran your own code, {method}. Give it again with {flag_of(name)}.")
            options[name] = getattr(asked, name)
    passed_on = {"model_arg", "trust_remote_code", "memory", "device", "key_env", "progress"}
    options |= asked.model_dump(include=passed_on, exclude_defaults=True) | {"out": None}
    if tokenizer is not None:
        options.pop("tokenizer", None)
    score = Score(named if model is None else model, tokenizer, ScoreOptions.parse(options))
    _require_text(record, score.session.text.sha256)
    if score.session.backend.info.fingerprint != info.fingerprint:
        raise EvalkitError(f"The model or its tokenizer is not the record's {info.name}. Give that one with --model.")
    if [set_up.settings for set_up in score.wanted] != [settings]:
        raise EvalkitError("The method or its settings are not the record's. Give those that it was made with.")
    return score


def _with_text(record: ScoreRecord | CurveRecord, options: dict[str, Any], names: Any) -> dict[str, Any]:
    if record.text.origin == "unnamed" and options["data"] == record.text.name:
        raise EvalkitError("The record cannot name its text. Give that again with --data.")
    return {name: value for name, value in options.items() if name in names}


def _require_text(record: ScoreRecord | CurveRecord, sha256: str) -> None:
    if sha256 != record.text.sha256:
        raise EvalkitError(f"{record.text.name} has changed since it was scored. Give the earlier text with --data.")
