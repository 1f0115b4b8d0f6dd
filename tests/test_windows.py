"""Windows, tokens and the sums made from them."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import evalkit
from evalkit.backends.local.body import Body
from evalkit.measures.protocols import PROTOCOLS
from evalkit.measures.tally import Tally
from evalkit.measures.windows import Window
from evalkit.models import stitching
from evalkit.models.tokens import Encoded, Tokenizer
from tests.tiny import TEXTS, plain_loss, plain_losses, save, tiny_model, tiny_tokenizer

MODEL = tiny_model()
shapes = st.tuples(st.integers(0, 200), st.integers(2, 40)).flatmap(
    lambda pair: st.tuples(st.just(pair[0]), st.just(pair[1]), st.integers(1, pair[1]), st.booleans())
)


def score(texts, tokenizer=None, **options):
    return evalkit.score(MODEL, tokenizer or tiny_tokenizer(), **{"data": texts, "ctx": 32, "out": None} | options)


@given(shapes)
def test_sliding_scores_each_token_once(shape):
    length, ctx, stride, bos = shape
    windows = list(PROTOCOLS["sliding"].layout(*shape))
    assert [token for window in windows for token in window.scored] == list(range(0 if bos else 1, length))
    assert [window.start for window in windows] == [k * min(stride, ctx - 1) for k in range(len(windows))]
    assert all(window.length == ctx for window in windows[:-1])
    assert all(window.bos == bos and window.length <= ctx for window in windows)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(shapes)
def test_every_target_is_predicted_from_the_token_before_it(protocol, shape):
    ids, seen = np.arange(shape[0], dtype=np.int32), []
    for window in PROTOCOLS[protocol].layout(*shape):
        job = window.request(ids, bos_id=-1)
        assert len(job.tokens) <= shape[1] and job.first >= 0 and len(job.targets)
        before = job.tokens[job.first : job.first + len(job.targets)]
        assert ((before == job.targets - 1) | (before == -1)).all()
        seen += job.targets.tolist()
    assert seen == sorted(set(seen))


def test_tokens_weigh_equally_whatever_their_windows():
    record = score(TEXTS)
    tally = Tally(record.settings, record.text)
    windows = [Window(0, 4, range(1, 4), False), Window(3, 5, range(4, 5), False)]
    tally.begin(document := Encoded(b"a b c d e", np.arange(5), np.array([0, 1, 3, 5, 7, 9]), True))
    for window, losses in zip(windows, [np.ones(3), np.full(1, 5.0)], strict=True):
        tally.add(document, window, losses)
    metrics = tally.metrics()
    assert (metrics.loss, metrics.window_mean_loss) == (2, 3)
    assert (metrics.bytes_scored, metrics.words_scored) == (8, 4)
    assert metrics.bits_per_byte == pytest.approx(1 / math.log(2))


@pytest.mark.parametrize("stride", [1, 7, 32])
def test_any_stride_equals_the_plain_loop(stride):
    expected = plain_loss(MODEL, tiny_tokenizer(), TEXTS[1:], 32, stride)
    assert score(TEXTS[1:], stride=stride).metrics.loss == pytest.approx(expected, abs=1e-5)


def test_batched_documents_equal_each_alone_and_a_real_eos_is_a_target():
    rows = np.full((4, 40), -1)
    for row, length in enumerate([5, 17, 40]):
        rows[row, :length] = np.random.default_rng(row).integers(2, 500, length)
    rows[3, :3] = [10, MODEL.config.eos_token_id, 11]
    np.save("ids.npy", rows)
    documents = score("ids.npy", ctx=64).documents
    assert documents.tokens == [4, 16, 39, 2]
    assert documents.nats == pytest.approx([float(plain_losses(MODEL, row[row >= 0]).sum()) for row in rows], abs=1e-4)


def test_a_sweep_equals_separate_runs_and_computes_prefixes_once(monkeypatch):
    read, hidden = [], Body.hidden
    monkeypatch.setattr(Body, "hidden", lambda self, ids, *rest: read.append(ids.numel()) or hidden(self, ids, *rest))
    text = [" ".join(TEXTS) * 3]
    separate = [score(text, ctx=ctx).metrics for ctx in (16, 32, 64)]
    read_separately = sum(read)
    read.clear()
    for together, alone in zip(score(text, ctx="16,32,64"), separate, strict=True):
        assert together.metrics.model_dump() == pytest.approx(alone.model_dump(), rel=1e-5)
    assert sum(read) < 0.75 * read_separately


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"adds_bos": True}, True),
        ({"chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"}, True),
        ({"chat_template": "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"}, False),
    ],
    ids=["none", "probe", "template", "a mark for every turn"],
)
def test_a_model_that_uses_a_bos_gets_exactly_one_in_every_window(settings, expected):
    tokenizer = tiny_tokenizer(**settings)
    record = score(TEXTS, tokenizer)
    assert record.settings.bos == expected
    assert record.metrics.loss == pytest.approx(plain_loss(MODEL, tokenizer, TEXTS, 32, bos=expected), abs=1e-5)
    overridden = score(TEXTS, tokenizer, bos="no" if expected else "yes").metrics.loss
    assert overridden == pytest.approx(plain_loss(MODEL, tokenizer, TEXTS, 32, bos=not expected), abs=1e-5)


def test_a_bos_that_only_the_saved_config_mentions_is_used(tmp_path):
    path = tmp_path / "model" / "tokenizer_config.json"
    save(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": True}))
    assert evalkit.score(path.parent, data=TEXTS).settings.bos


def test_text_that_spells_a_special_token_stays_text():
    (encoded,) = Tokenizer(tiny_tokenizer()).encode(["a </s> b <s>"])
    assert not {0, 1} & set(encoded.ids) and encoded.lossless


@given(st.text(min_size=1, max_size=30))
def test_bytes_are_those_of_the_scored_tokens(text):
    tokenizer = tiny_tokenizer()
    (encoded,) = Tokenizer(tokenizer).encode([text])
    # In a byte-level vocabulary, a token's name has one character for each of its bytes.
    first = len(tokenizer.convert_ids_to_tokens(int(encoded.ids[0])))
    assert encoded.edges[[0, 1, -1]].tolist() == [0, first, len(text.encode())]


@pytest.mark.parametrize("name", ["gpt2", "pythia-14m", "smollm2-135m-instruct"])
def test_long_texts_in_pieces_equal_the_whole(name, from_hub, monkeypatch):
    monkeypatch.setattr(stitching, "PIECE", 2000)
    inner = AutoTokenizer.from_pretrained(from_hub(name))
    texts = [" é語 ".join(TEXTS) * 12, "a" * 7001, " " * 3000 + "x", "12" * 3000]
    texts += [TEXTS[0] * 4 + "=" * 1500 + TEXTS[0] * 9, "x" + "=" * 9000, "語🙂" * 3000]
    for text, encoded in zip(texts, Tokenizer(inner).encode(texts), strict=True):
        assert encoded.ids.tolist() == inner(text, add_special_tokens=False)["input_ids"]
        ends = [end for _, end in inner(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]]
        assert encoded.lossless and encoded.edges[2:].tolist() == [len(text[:end].encode()) for end in ends[1:]]


def test_no_text_makes_the_tokenizer_take_a_whole_document(from_hub, monkeypatch):
    inner, sizes = AutoTokenizer.from_pretrained(from_hub("pythia-14m")), []
    call = type(inner).__call__
    monkeypatch.setattr(
        type(inner), "__call__", lambda self, texts, **more: sizes.extend(map(len, texts)) or call(self, texts, **more)
    )
    prose = " ".join(TEXTS) * 300
    Tokenizer(inner).encode([prose[:65_010] + "=" * 1500 + prose[65_010:], "x" + "=" * 300_000])
    assert max(sizes) < 3 * stitching.PIECE


def test_a_tokenizer_that_changes_text_is_marked():
    from tokenizers.normalizers import Lowercase

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    assert not score(TEXTS, tokenizer).metrics.lossless
