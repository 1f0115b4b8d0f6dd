"""Whatever a parser is given, the result is a value or a message. `--hypothesis-profile long` looks harder."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from evalkit import EvalkitError, options
from evalkit.cli import show
from evalkit.cli.flags import parse_trial
from evalkit.methods.treatments import Treatments
from evalkit.records.comparison import compare_records
from evalkit.records.store import Store, read_record
from evalkit.report.site import Site
from evalkit.suite.entries import read_suite
from evalkit.units import parse_length, parse_size
from tests.conftest import ROOT
from tests.tiny import TEXTS

PIECES = ["yarn", "self-extend", "none", "group=", "window=", "factor=", "16777216", "9" * 30, "GiB", "nan", "inf"]
WORDS = st.lists(st.sampled_from([*PIECES, *":01.-k,%=*~/"]) | st.text(max_size=2), max_size=6).map("".join)
ODD = [None, True, 0, -1, 1, 1e308, 10**400, "", "\0", "\ud800", "full", [], [0], {}]
VALUES = WORDS | st.sampled_from(ODD) | st.lists(WORDS | st.sampled_from(ODD), max_size=2)
KINDS = [kind for kind in vars(options).values() if isinstance(kind, type) and issubclass(kind, options.Options)][1:]


def test_lengths_and_sizes():
    assert [parse_length(text) for text in ("2048", "2k", " 1.5K")] == [2048, 2048, 1536]
    assert [parse_size(text) for text in ("16GiB", "1.5GB", "512 mib")] == [2**34, 15 * 10**8, 2**29]


def resolved(text):
    treatments = Treatments(options.ModelOptions(extend=text))
    return treatments.each(lambda each, _: each.method.resolved_for(evalkit.Target(2**24, 2048, "default")).describe())


def caches(text):
    return [treatment.cache.describe() for treatment in Treatments(options.ModelOptions(cache=text))]


@pytest.mark.parametrize("parse", [parse_length, parse_size, resolved, caches, parse_trial])
@given(WORDS)
def test_text(parse, text):
    try:
        assert parse(text)
    except EvalkitError as error:
        assert str(error).endswith((".", "?"))


@given(st.sampled_from([(kind, name) for kind in KINDS for name in kind.model_fields]), VALUES)
def test_options(place, value):
    kind, name = place
    needed = {
        needed: "dtype=f32" if needed == "against" else 8
        for needed, its in kind.model_fields.items()
        if its.is_required()
    }
    try:
        assert name in kind.parse(needed | {name: value}).model_fields_set
    except EvalkitError as error:
        assert options.flag_of(name) in str(error)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {as_toml(its)}" for name, its in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


ENTRIES = st.dictionaries(st.sampled_from([*options.NeedleOptions.model_fields, "model", "vram"]), VALUES, max_size=2)
PARTS = VALUES | ENTRIES | st.lists(ENTRIES.map(lambda entry: {"model": "gpt2"} | entry), max_size=2)


@given(st.dictionaries(st.sampled_from(["title", "defaults", "score", "curve", "needle"]), PARTS, max_size=2))
def test_suites(content):
    Path("suite.toml").write_text("".join(f"{name} = {as_toml(value)}\n" for name, value in content.items()))
    try:
        entries = read_suite(Path("suite.toml")).entries
    except EvalkitError as error:
        assert "suite.toml" in str(error)
    else:
        assert all(entry.signature and "\0" not in "".join(entry.arguments()) for entry in entries)


@pytest.fixture(scope="module")
def sound(checkpoint, tmp_path_factory):
    """One record of each kind."""
    out = tmp_path_factory.mktemp("sound")
    evalkit.compare(checkpoint, data=TEXTS, against="dtype=bf16", out=out)
    return {record.kind: record for folder in (ROOT / "results", out) for record in Store(folder).records()}


def places(content, above=()):
    """The path to every value, through the first item of each list."""
    yield above
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content))[:1]:
            yield from places(content[key], (*above, key))


def damaged(content, place, value):
    parent = content = copy.deepcopy(content)
    for key in place[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return content


@given(st.data())
def test_records(sound, data):
    original = sound[data.draw(st.sampled_from(sorted(sound)))]
    content = original.model_dump(mode="json")
    place, value = data.draw(st.sampled_from([*places(content)][1:])), data.draw(st.sampled_from([*ODD, ...]))
    check_record(original, damaged(content, place, value))


def check_record(original, content):
    Path("record.json").write_text(json.dumps(content))
    try:
        record = read_record(Path("record.json"))
    except EvalkitError as error:
        assert "record.json" in str(error)
        return
    files = Site(Path("results"), "", [original, record], []).files(["latex", "json"])
    text = show.comparison(record.comparison) if record.kind == "compare" else getattr(show, record.kind)(record)
    assert text.encode() and all(content.encode() for content in files.values())
    if record.kind == "score":
        with suppress(EvalkitError):
            assert show.comparison(compare_records(original, record))
