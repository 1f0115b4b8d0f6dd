"""Whatever a parser is given, the result is a value or a message. `--hypothesis-profile long` looks harder."""

import copy
import csv
import json
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from evalkit import EvalkitError, options
from evalkit.cli import show
from evalkit.cli.flags import parse_trial
from evalkit.corpus.sources import open_corpus
from evalkit.methods import CACHES, METHODS
from evalkit.methods.treatments import Treatments
from evalkit.models.saved import expand_glob, find_saved
from evalkit.models.tokens import Tokenizer
from evalkit.records.comparison import compare_records
from evalkit.records.store import Store, read_record
from evalkit.report.site import Site
from evalkit.suite.entries import read_suite
from evalkit.task.choose import parse_task, parse_tasks
from evalkit.task.grading import NUMBER, Grader, whole_words
from evalkit.task.interface import Cell
from evalkit.task.prompts import Framer, PromptBuilder
from evalkit.task.rules import RULES, Asked
from evalkit.units import parse_duration, parse_length, parse_size
from tests.conftest import ROOT
from tests.tiny import TEXTS, tiny_tokenizer

PIECES = ["yarn", "self-extend", "none", "group=", "window=", "factor=", "16777216", "9" * 30, "GiB", "nan", "inf"]
WORDS = st.lists(st.sampled_from([*PIECES, *":01.-k,%=*~/"]) | st.text(max_size=2), max_size=6).map("".join)
ODD = [None, True, 0, -1, 1, 1e308, 10**400, "", "\0", "\ud800", "full", [], [0], {}]
VALUES = WORDS | st.sampled_from(ODD) | st.lists(WORDS | st.sampled_from(ODD), max_size=2)
KINDS = [kind for kind in vars(options).values() if isinstance(kind, type) and issubclass(kind, options.Options)][1:]


def test_lengths_and_sizes():
    assert [parse_length(text) for text in ("2048", "2k", " 1.5K")] == [2048, 2048, 1536]
    assert [parse_size(text) for text in ("16GiB", "1.5GB", "512 mib")] == [2**34, 15 * 10**8, 2**29]
    assert [parse_duration(text) for text in ("90s", "20 mins", "1.5h", "1hr 30m")] == [90, 1200, 5400, 5400]


@pytest.mark.parametrize(("parse", "text"), [(parse_duration, "500ms"), (parse_size, "0.0001k")])
def test_a_tiny_amount_is_not_read_as_another(parse, text):
    with pytest.raises(EvalkitError, match="is not a"):
        parse(text)


@contextmanager
def value_or_message():
    try:
        yield
    except EvalkitError as error:
        assert str(error).endswith((".", "?"))


def joined(pieces, most=6):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@given(joined([*"019.,- smhk", "in", "our", "iB", "0.0001", "1e9", "9" * 16, "\u0663"]))
def test_amounts(text):
    for parse in (parse_length, parse_size, parse_duration):
        with value_or_message():
            assert parse(text) > 0


@pytest.mark.parametrize("path", ["~no-such-user/x", "a\0/*"])
def test_a_path_that_leads_nowhere_is_named(path):
    for read in (
        lambda: open_corpus(options.TextOptions(data=path)),
        lambda: parse_tasks(options.TasksOptions(task=path)),
        lambda: parse_task(options.NeedleOptions(task=path)),
        lambda: resolved(f"{path}.py:name"),
        lambda: find_saved(path, None),
        lambda: expand_glob(f"{path}*"),
    ):
        with pytest.raises(EvalkitError, match=r"no-such-user|NUL"):
            read()


def resolved(text):
    treatments = Treatments(options.ModelOptions(extend=text))
    return treatments.each(lambda each, _: each.method.resolved_for(evalkit.Target(2**24, 2048, "default")).describe())


def caches(text):
    return [treatment.cache.describe() for treatment in Treatments(options.ModelOptions(cache=text))]


@pytest.mark.parametrize("parse", [parse_length, parse_size, resolved, caches, parse_trial])
@given(WORDS)
def test_text(parse, text):
    with value_or_message():
        assert parse(text)


NUMBERS = [
    "0",
    "1",
    "2",
    "8",
    "-1",
    "0.5",
    "1.5",
    "1k",
    "2048",
    "16777216",
    "9" * 30,
    "1e308",
    "1e-320",
    "nan",
    "no",
    "",
]


def with_settings(kinds):
    """A name and its own settings, each with one value or a sweep."""

    def texts(kind):
        values = st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=2).map(",".join)
        settings = st.dictionaries(st.sampled_from(sorted(kind.model_fields.keys() - {"label"} or "x")), values)
        return settings.map(lambda given: f"{kind.name}:" + ",".join(map("=".join, given.items())))

    return st.one_of(*map(texts, kinds.values()))


@given(with_settings(METHODS), with_settings(CACHES), joined(["saved", "q8_0", "Q4_0", *", :"], 3), st.data())
def test_settings_and_sweeps(extend, cache, weights, data):
    target = evalkit.Target(
        data.draw(st.sampled_from([2, 8192, 2**24])), data.draw(st.sampled_from([1, 2048])), "default"
    )

    def described(each, _):
        return str(each.method.resolved_for(target).describe()), str(each.cache.describe())

    for flags in ({"extend": extend}, {"cache": cache}, {"weights": weights}):
        with value_or_message():
            assert Treatments(options.ModelOptions.parse(flags)).each(described)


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


# Each character class that a grader treats specially, and what a table's cell may hold by mistake.
SCRAPS = [*"AB17.,:- \n\t\"'\\[](?", "shed", "the", "12345", "1,000", "Dr. ", "<think>", "{answer}", "{text}"]
SCRAPS += ["\u0663", "\u00b2", "\u00a8", "\u0130", "\u4e2d", "\u3002", "\ufffd", "\ufeff"]
TURNS = [[{"role": "user", "content": text}] for text in ("Where?", "Cut \ud83d", None)]
CELLS = joined(SCRAPS) | st.sampled_from([*ODD, *TURNS, float("nan"), [""], [" "], [None], ["\ud800"], [["a"]], ...])
SOUND_ROWS = [
    {"input": "Ann is in the shed.\nWhere?", "outputs": ["shed"], "answer_prefix": " In the"},
    {
        "context": "Shed.",
        "question": "Where?",
        "answer_prefix": "",
        "answer": ["shed"],
        "task": "qa_1",
        "max_new_tokens": 9,
    },
    {"context": "One. Two.", "input": "", "answers": ["2"], "dataset": "passage_count", "all_classes": None},
    {"input": "Ann is in the shed.", "question": "Where is Ann?", "target": "shed"},
    {"messages": TURNS[0], "answer": "A"},
    {"needle": "Ann is in the shed.", "question": "Where is Ann?", "answer": "shed", "opening": "In the"},
]


def changed(sound, values, names=None):
    """The dictionary with up to two values replaced, added or (for `...`) removed."""
    changes = st.dictionaries(st.sampled_from(sorted(names or sound)), values, max_size=2)
    return changes.map(lambda changes: {name: value for name, value in (sound | changes).items() if value is not ...})


def write_table(name, rows):
    with Path(name).open("w", encoding="utf-8", errors="replace", newline="") as file:
        if name.endswith(".csv"):
            columns = list(dict.fromkeys(column for row in rows for column in row))
            csv.writer(file).writerows([columns, *([row.get(column) for column in columns] for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def builder():
    template = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
    return PromptBuilder(Framer(Tokenizer(tiny_tokenizer(chat_template=template)), True, False), "It rains. " * 200)


def check_samples(task, cell, samples):
    """They can be tokenised and graded, and have no blank answer, which any reply would hold."""
    for sample in samples:
        assert cell.tokens(sample) and all(reference.encode().strip() for reference in sample.references)
        assert 0 <= task.grade(sample, sample.references[0]) <= 1


def check_tasks(builder, **given):
    try:
        for task in parse_tasks(options.TasksOptions(**given)):
            assert task.facts().model_dump_json()
            check_samples(task, cell := Cell(150, None, 0, builder), task.haystack(cell, 0))
    except EvalkitError as error:
        assert str(error).endswith((".", "?")) and "--field" not in str(error)


ROWS = st.one_of(*(st.lists(changed(row, CELLS), min_size=1, max_size=2) for row in SOUND_ROWS))


@given(ROWS, st.sampled_from(["rows.jsonl", "rows.csv"]))
def test_ready_rows(builder, rows, name):
    write_table(name, rows)
    check_tasks(builder, task=name)
    with value_or_message():
        task = parse_task(options.NeedleOptions(task=name))
        check_samples(task, cell := Cell(150, 50, 0, builder), islice(task.samples(cell), 2))


SOUND_KEYS = {"template": "{context}{question}", "grader": "exact"}
SOUND_DESCRIPTIONS = [
    SOUND_KEYS | {"source": "babi", "path": "stories.txt"},
    SOUND_KEYS | {"source": "labels", "path": "table.jsonl"},
    SOUND_KEYS | {"source": "rows", "path": "table.jsonl", "template": "{text}", "answer": "label"},
]
KEYS = [*SOUND_KEYS, "source", "path", "name", "opening", "max_new_tokens", "stop", "answer", "example", "questions"]
NAMED = [*RULES, "rows", "stories.txt", "table.jsonl", "*", "~x", "{question}", "{text}{label}", "{{", "{0}", ...]
DESCRIPTIONS = st.one_of(*(changed(sound, st.sampled_from([*NAMED, *ODD[1:]]), KEYS) for sound in SOUND_DESCRIPTIONS))
STORY_LINES = joined(["\n1 ", "\n2 ", "Ann is in.", "Where?", "\t", "\t \t", "shed", ",", " "])


@given(DESCRIPTIONS, STORY_LINES, changed({"text": "Hot", "label": "b"}, CELLS), st.sampled_from([None, 150]))
def test_descriptions(builder, description, lines, row, ctx):
    Path("task.toml").write_text("".join(f"{name} = {as_toml(value)}\n" for name, value in description.items()))
    Path("stories.txt").write_text(f"1 Bob is out.\n2 Where is Bob?\tout\t1\n3 {lines}")
    write_table("table.jsonl", [row, *({"text": f"Text {n}", "label": "ab"[n % 2]} for n in range(4))])
    check_tasks(builder, task="task.toml", ctx=ctx)


@given(joined(SCRAPS, 10), st.lists(joined(SCRAPS, 3).map(str.strip).filter(bool), min_size=1, max_size=2))
def test_graders(reply, answers):
    assert all(0 <= rule.grade(reply, Asked(answers, "Where?", answers)) <= 1 for rule in RULES.values())
    assert not RULES["exact"].grade("", Asked([".", "''", *filter(str.strip, answers)], "Where?", answers))
    for candidates in (NUMBER, whole_words(answers)):
        grader = Grader(tuple(answers), candidates)
        assert grader.verdict(reply, finished=True) in (True, False)
        assert grader.verdict(reply, finished=False) in (True, False, None)
        assert all(grader.listed(reply, finished)[0] <= len(answers) for finished in (True, False))
