"""Users' files, as people and spreadsheets save them: the clean file's documents, or a message with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from evalkit import EvalkitError
from evalkit.corpus import files, hub_data, json_files
from evalkit.corpus.sources import open_corpus
from evalkit.options import TextOptions
from evalkit.run import budget
from tests.tiny import TEXTS, tiny_tokenizer

DOCUMENTS = ['Café, "quoted"; and\ttabbed.\nA second line.', "NA", "007", " Spaces stay. "]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, **options):
    return list(open_corpus(TextOptions.parse({"data": data, **options})).read())


def separated(mark=",", header=("id", "text")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=mark, lineterminator="\n").writerows(
        [header, *([*row.values()][-len(header) :] for row in ROWS)]
    )
    return buffer.getvalue()


def parquet():
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer)
    return buffer.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAME = {
    "a.jsonl": JSON_LINES,
    "windows.JSONL": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace("\\n", "\\r\\n"),
    "capitals.ndjson": JSON_LINES.replace('"text"', '"Text"'),
    "only-string.jsonl": JSON_LINES.replace('"text"', '"story"'),
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "rows.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}),
    "columns.json": json.dumps({"id": [0, 1, 2, 3], "text": DOCUMENTS}),
    "a.csv": separated(),
    "a.tsv": separated("\t"),
    "semicolons.csv": "\ufeffsep=;\r\n" + separated(";").replace("\n", "\r\n"),
    "titled.csv": "My texts,\n\n" + separated(header=("ID", "Text ")) + ",\n\n",
    "one-column.csv": separated(";", header=("text",)),
    "old-mac.csv": separated().replace("\n", "\r"),
    "from-excel.txt": separated("\t", header=("Review ID", "text")),
    "from-pandas.dat": separated(header=("", "text")),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
    "a.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "a.csv.bz2": bz2.compress(separated().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_documents(name):
    assert read(write(name, SAME[name])) == DOCUMENTS


REFUSED = {
    "latin.txt": ("Café".encode("cp1252"), "--encoding"),
    "wide.txt": ("Text".encode("utf-16-le"), "--encoding"),
    "wide.csv": (separated().encode("utf-16"), "--encoding"),
    "two.jsonl": ('{"question": "a", "reply": "b"}', "--field one of: question, reply"),
    "lists.jsonl": ('{"id": "a", "tags": ["b"]}', "--field one of: id."),
    "gap.jsonl": ('{"text": "a"}\n{"txt": "b"}', "row 2 has no 'text'"),
    "number.jsonl": ('{"text": 7}', "int data"),
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
    "kinds.csv": ("title,abstract,type\nOne,Long,article\nTwo,Longer,book\n", "no plain header"),
    "cell.csv": ('id,review\n1,"Great book.\nContent\nwas fine"\n2,Bad', "no header"),
    "short-row.csv": ("id,review\n1,Good\nContent\n2,Bad", "no plain header"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"} {"text": "c"}]', "in line 2"),
    "headless.csv": ("One text\nAnother\n", "no header"),
    "unquoted.csv": ("id,text\n1,One, two\n", "line 2 has 3 cells"),
    "quote.csv": ('id,text\n1,"Open\n2,Next\n', "quotation mark"),
    "twice.csv": ("text,Text\na,b\n", "same name"),
    "cut.txt.gz": (gzip.compress(b"text " * 99)[:20], "cannot be read"),
    "fake.parquet": ("text", "Parquet"),
    "a.docx": ("PK", "Save its text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "surrogate"),
    "cut.bin": (np.array([20240520, 1, 9, *[0] * 254], "<i4").tobytes(), "promises 9 tokens, but it has 2"),
    "odd.bin": (b"abc", "token ids"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_with_its_cause(name):
    with pytest.raises(EvalkitError, match=REFUSED[name][1]):
        read(write(name, REFUSED[name][0]))


def test_a_text_file_is_one_document_and_is_never_detokenised():
    assert read(write("a.md", "\ufeff# A @-@ b ,\r\n\r\ntext\r\n")) == ["# A @-@ b ,\n\ntext\n"]
    assert read(write("b.txt", "Café".encode("cp1252")), encoding="cp1252") == ["Café"]


def test_field_names_the_column():
    assert read(write("one.json", '{"text": "Article", "comments": [{"text": "Nice"}]}')) == ["Article"]
    assert read(write("a.csv", separated(header=("text", "Story"))), field="story") == DOCUMENTS
    assert read(write("long.csv", "text\n" + "a" * 200_000)) == ["a" * 200_000]


def test_folders_and_globs_are_read_in_natural_order():
    for name in ("10.txt", "2.md", ".hidden.txt", "picture.png"):
        write(f"docs/{name}", name)
    assert read("docs") == ["2.md", "10.txt"] and read("docs/*.txt") == ["10.txt"]
    write("docs/data.jsonl", JSON_LINES)
    with pytest.raises(EvalkitError, match="both texts"):
        read("docs")


def test_a_line_inside_a_quoted_cell_is_never_the_header():
    content = 'id,review\n1,"Great book.\nContent\nwas fine"\n2,Bad'
    assert read(write("a.csv", content), field="review") == ["Great book.\nContent\nwas fine", "Bad"]


def test_linked_folders_are_read_once_and_a_broken_link_is_named():
    write("docs/a.txt", "own")
    write("elsewhere/b.txt", "linked")
    Path("docs/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../docs")
    assert read("docs") == ["own", "linked"]
    Path("docs/gone").symlink_to("../nowhere")
    with pytest.raises(EvalkitError, match="gone is a broken link"):
        read("docs")


JSON = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.integers() | st.text(max_size=90),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(st.lists(JSON, max_size=6), st.integers(1, 200), st.sampled_from([None, 1]))
def test_json_in_pieces_equals_json_read_whole(rows, read_ahead, indent):
    with patch.object(json_files, "_READ_AHEAD", read_ahead):
        path = Path(write("a.json", json.dumps(rows, indent=indent)))
        assert [value for value, _ in json_files.json_values(path, ["text"], "utf-8")] == rows


@pytest.mark.parametrize(
    "shape", [lambda rows: rows, lambda rows: {"data": rows}, lambda rows: {"text": ["a" * 999] * 9000}]
)
@pytest.mark.slow
def test_a_json_file_is_never_in_memory_whole(shape):
    write("a.json", json.dumps(shape([{"text": "a" * 999}] * 9000)))
    tracemalloc.start()
    corpus = open_corpus(TextOptions(data="a.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.documents == 9000 and peak < 2**20


@pytest.mark.parametrize(
    ("piped", "expected"),
    [("text, and more\n", ["text, and more\n"]), (JSON_LINES, DOCUMENTS), (separated(), DOCUMENTS)],
)
def test_standard_input(piped, expected, monkeypatch):
    files.standard_input.cache_clear()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    assert read("-") == expected


def test_a_limit_reads_no_more_than_it_needs():
    assert read(write("a.jsonl", JSON_LINES + "damaged"), limit=4) == DOCUMENTS


def test_a_data_set_goes_through_datasets_with_its_configuration_and_split(tmp_path, monkeypatch):
    import datasets

    write("set/one.jsonl", JSON_LINES)
    write("set/two.jsonl", '{"text": "other"}')
    splits = [{"split": "test", "path": "one.jsonl"}, {"split": "train", "path": "two.jsonl"}]
    write(
        "set/README.md",
        f"---\nconfigs: {json.dumps([{'config_name': name, 'data_files': splits} for name in 'ab'])}\n---\n",
    )
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *rest, **more: load(str(tmp_path / "set"), *rest, **more, cache_dir="cache"),
    )
    monkeypatch.setattr(hub_data.hub, "fetch", lambda *_, **__: None)
    assert read("owner/set:a", split="test", limit=2) == DOCUMENTS[:2]
    with pytest.raises(EvalkitError, match="--split one of: test, train"):
        read("owner/set:a")
    with pytest.raises(EvalkitError, match="after a colon"):
        read("owner/set")


def test_ready_token_ids_equal_their_text(checkpoint):
    ids = np.array(tiny_tokenizer()(TEXTS[0])["input_ids"])
    np.save("ids.npy", ids)
    write("val.bin", ids.astype("<u2").tobytes())
    write(
        "headed.bin",
        np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype("<u2").tobytes(),
    )
    write("headless.npy", ids.astype("<u4").tobytes())
    write("widest.bin", ids.astype("<i8").tobytes())
    np.save("with-bos.npy", [0, *ids])
    with_bos = [
        evalkit.score(checkpoint, data=data, bos="yes", out=None).metrics for data in (TEXTS[:1], "with-bos.npy")
    ]
    assert with_bos[0] == with_bos[1]
    expected = evalkit.score(checkpoint, data=TEXTS[:1], out=None).metrics
    assert all(
        evalkit.score(checkpoint, data=name, out=None).metrics == expected
        for name in ("ids.npy", "val.bin", "headed.bin", "headless.npy", "widest.bin")
    )


def test_ready_ids_count_the_bytes_of_the_real_text(checkpoint):
    text = "🙂 語の森 naïve"
    np.save("ids.npy", tiny_tokenizer()(f"{text}</s>{text}")["input_ids"])
    assert evalkit.score(checkpoint, data="ids.npy", out=None).metrics.bytes_scored == 2 * len(text.encode()) - 1


@pytest.mark.slow
def test_a_shard_of_100_million_tokens_is_read_in_parts(checkpoint):
    ids = np.random.default_rng(0).integers(2, 500, 128)
    write("shard.bin", np.array([20240520, 1, 10**8, *[0] * 253], "<i4").tobytes() + ids.astype("<u2").tobytes())
    os.truncate("shard.bin", 1024 + 2 * 10**8)
    corpus = open_corpus(TextOptions(data="shard.bin"))
    assert (corpus.bytes, corpus.names[1]) == (4 * 10**8, "from token 1,048,576") and corpus.reading_bytes < 2**26
    np.save("start.npy", ids)
    losses = [
        evalkit.score(checkpoint, data=data, protocol="gptq", limit=2).metrics.loss
        for data in ("shard.bin", "start.npy")
    ]
    assert losses[0] == losses[1]


def names(data, **options):
    return open_corpus(TextOptions.parse({"data": data, **options})).names


def test_a_folder_of_code_is_its_code_and_a_stray_script_is_not():
    for name in (
        "pkg/a.py",
        "pkg/b.rs",
        "requirements.txt",
        "package.json",
        "node_modules/c.js",
        "env/pyvenv.cfg",
        "env/d.py",
    ):
        write(f"src/{name}", "text,size\n1,2\n" if name.endswith(".py") else "one = 1\n")
    assert names("src") == ["pkg/a.py", "pkg/b.rs", "requirements.txt"]
    write("src/book.txt", "Long. " * 999)
    Path("src/package.json").unlink()
    assert names("src") == ["book.txt", "requirements.txt"]


def test_a_folder_from_save_to_disk():
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows.select([0]), validation=rows).save_to_disk(
        "saved", num_shards={"train": 1, "validation": 2}
    )
    assert read("saved") == read("saved/validation") == DOCUMENTS and read("saved", split="train") == DOCUMENTS[:1]
    with pytest.raises(EvalkitError, match="--split one of: train, validation"):
        read("saved", split="test")
    with pytest.raises(EvalkitError, match="save_to_disk"):
        read(".")


def test_documents_keep_their_names(checkpoint, cli):
    assert names(write("set/a.jsonl", JSON_LINES)) == ["0", "1", "2", "3"]
    write("set/more/b.csv", "text\nFirst one\nSecond one\n")
    assert names("set")[3:] == ["a.jsonl: 3", "more/b.csv: row 1", "more/b.csv: row 2"]
    assert [evalkit.score(checkpoint, data="set", ctx=ctx).document_names for ctx in (4, 8)] == [names("set")] * 2
    assert "a.jsonl: 0" in cli("compare", *Path("results").glob("*.json"))[1]
    assert not any("b.csv" in path.read_text() for path in Path("results").glob("*.json"))


def test_a_corpus_in_chunks_equals_the_whole(checkpoint, monkeypatch):
    expected = evalkit.score(checkpoint, data=TEXTS, out=None)
    monkeypatch.setattr(budget, "CHUNK_BYTES", 100)
    monkeypatch.setattr(budget, "ROUND_TOKENS", 100)
    assert evalkit.score(checkpoint, data=TEXTS, out=None).blocks.nats == pytest.approx(expected.blocks.nats, abs=1e-4)


def test_a_document_past_the_limit_is_refused_quickly():
    with pytest.raises(EvalkitError, match="32 MiB"):
        read(write("huge.txt", b"word " * 10**7))


def test_an_object_of_columns_is_not_taken_for_a_wrapper_of_its_metadata():
    Path("a.json").write_text(json.dumps({"text": ["One.", "Two."], "meta": [{"source": "web"}, {"source": "book"}]}))
    assert read("a.json") == ["One.", "Two."]
