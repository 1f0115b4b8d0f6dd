"""WikiText itself, from a folder and from a server with the Hub's layout, and the golden losses on it."""

import hashlib
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.corpus import hub_data
from evalkit.corpus import wikitext as corpus
from tests.conftest import run_python

PYTHIA_14M = {"revision": "cf967c0a9a04383db6f7b1108d86b2962634b4ac", "out": None}


def test_articles_are_those_of_the_published_table(wikitext):
    path = wikitext / "wiki.valid.articles.jsonl"
    if not path.exists():
        pytest.skip("needs BakaLLM's detokenised articles as wiki.valid.articles.jsonl in EVALKIT_DATA_DIR")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert list(corpus.articles("validation")) == [row if isinstance(row, str) else row["text"] for row in rows]


def test_both_ways_of_cutting_the_test_split(wikitext):
    assert len(list(corpus.articles("test"))) == 60
    pages = [page.raw for page in corpus.VIEWS["pages"]("test") if page.strip()]
    assert (len(pages), sum(len(page.encode()) for page in pages)) == (62, 1_290_527)


def test_detokenising():
    line = ' = = A 1 @,@ 000 @-@ foot wall ( built 3 @.@ 5 / 4 ) , " so called " ; Bob \'s [ x ] R & D for $ 5 . = = \n'
    assert corpus.detokenise([line]) == '== A 1,000-foot wall(built 3.5/4), "so called"; Bob\'s [x] R&D for $5. =='


def test_golden_loss_of_pythia_14m(wikitext, from_hub):
    model = from_hub("pythia-14m")
    assert evalkit.score(model, limit=3, **PYTHIA_14M).metrics.loss == pytest.approx(4.06653, abs=1e-4)
    assert evalkit.score(model, limit=3, dtype="bf16", **PYTHIA_14M).metrics.loss == pytest.approx(4.06653, abs=3e-3)
    assert evalkit.score(model, limit=3, dtype="bf16-native", **PYTHIA_14M).metrics.loss > 4.1


def test_another_text_under_wikitexts_name_is_refused(tmp_path, monkeypatch):
    (tmp_path / "wiki.valid.raw").write_text(" \n = Title = \n \n Some <unk> text . \n")
    monkeypatch.setenv("EVALKIT_DATA_DIR", str(tmp_path))
    with pytest.raises(EvalkitError, match="hash differs"):
        evalkit.score("no model is looked for")


def test_windows_line_ends_leave_wikitext_as_it_is(wikitext, tmp_path, monkeypatch):
    expected = list(corpus.articles("validation"))
    (tmp_path / "wiki.valid.raw").write_bytes((wikitext / "wiki.valid.raw").read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("EVALKIT_DATA_DIR", str(tmp_path))
    assert list(corpus.articles("validation")) == expected


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.add(self.path)
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", self.path.partition("/resolve/")[2].partition("/")[0])
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.asked = {}, set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "EVALKIT_DATA_DIR": "",
    }
    yield server
    server.shutdown()
    server.server_close()


def parquet(texts):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), buffer)
    return buffer.getvalue()


def survey(data):
    return (
        "from evalkit.corpus.sources import open_corpus; from evalkit.options import TextOptions;"
        f"corpus = open_corpus(TextOptions(data={data!r})); print(corpus.documents, corpus.sha256)"
    )


def test_the_hub_gives_the_wanted_split_only_and_then_the_cache_does(wikitext, hub):
    path = f"/datasets/{corpus.REPO}/resolve/{corpus.REVISION}/wikitext-103-raw-v1/validation-00000-of-00001.parquet"
    hub.files[path] = parquet(["" if line == corpus.BLANK else line for line in corpus.lines("validation")])
    expected = run_python(survey("wikitext-103")).stdout
    assert run_python(survey("wikitext-103"), **hub.environment).stdout == expected != ""
    assert {asked for asked in hub.asked if "/resolve/" in asked} == {path}
    hub.asked.clear()
    assert run_python(survey("wikitext-103"), **hub.environment).stdout == expected
    assert not hub.asked


def test_pg19_has_a_book_a_row(hub):
    path = f"/datasets/{hub_data.PG19_REPO}/resolve/{hub_data.PG19_REVISION}/{hub_data.PG19_FILES['validation']}"
    hub.files[path] = parquet(["One book.", "Another."])
    assert run_python(survey("pg19"), **hub.environment).stdout.startswith("2 ")


def test_without_the_hub_the_ways_out_are_named_before_any_model_loads(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    code = (
        "import time; time.sleep = lambda _: None\n"  # huggingface_hub waits for 23 s between its retries.
        "import sys, evalkit\ntry: evalkit.score('gpt2')\n"
        "except evalkit.EvalkitError as error: print(error, 'torch' in sys.modules)"
    )
    printed = run_python(code, **hub.environment).stdout
    assert "EVALKIT_DATA_DIR" in printed and "python-docs" in printed and printed.endswith("False\n")
