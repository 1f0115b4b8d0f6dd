"""Served models against the same model run locally: stand-ins for the programs, and a real llama-server."""

import logging
import shutil
import time
from itertools import pairwise
from pathlib import Path
from threading import Thread

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from evalkit import EvalkitError
from evalkit.backends.prompt_order import shared_length
from evalkit.backends.server import connection
from evalkit.backends.server.programs import public_name
from evalkit.backends.server.tokenizer import spans_in
from tests.conftest import skip_outside_ci
from tests.gguf_files import write_gguf
from tests.llama_server import llama_server
from tests.stand_in_servers import Ollama, OpenAi, Sglang, Vllm
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
GRID = {"ctx": 200, "depths": "0,100", "trials": 2, "max_new_tokens": 4}
TOKENIZER = tiny_tokenizer(adds_bos=True, chat_template=TEMPLATE)
MODEL = tiny_model()
with torch.no_grad():  # It writes only whole characters, since a reply that is sent as text can hold no others.
    MODEL.lm_head.weight[[id for id in range(len(TOKENIZER)) if "\ufffd" in TOKENIZER.decode([id])]] = 0


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return save(tmp_path_factory.mktemp("served") / "tiny", MODEL, TOKENIZER)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.01)


def answers(record):
    haystacks = [part for cell in record.cells for part in getattr(cell, "haystacks", [cell])]
    return [(trial.answer, trial.score) for haystack in haystacks for trial in haystack.trials]


@pytest.mark.parametrize(
    ("kind", "changes", "names_tokenizer"),
    [
        (Vllm, {}, False),
        (Sglang, {}, False),
        (Vllm, {}, True),
        (Ollama, {}, True),
        (OpenAi, {}, True),
        (OpenAi, {"takes_ids": False}, True),
    ],
)
def test_replies_are_the_local_models(kind, changes, names_tokenizer, local):
    with kind(MODEL, TOKENIZER, **changes) as server:
        served = evalkit.needle(server.url, tokenizer=local if names_tokenizer else None, **GRID)
    own = evalkit.needle(local, **GRID)
    assert answers(served) == answers(own) and served.settings.chat and served.settings.bos
    assert all(prompt.count(0) == 1 for prompt in server.prompts if len(prompt) == 200)
    (gap,) = evalkit.compare(own, served).lengths
    assert gap.samples == 4 and gap.answer_loss_difference is served.cells[0].answer_loss is None


@pytest.mark.parametrize("kind", [Vllm, Ollama])
def test_tasks_are_the_local_models_also_where_they_are_teacher_forced(kind, local):
    class Forced(evalkit.ReadyTask):
        is_teacher_forced = True

        def read(self):
            ids = MODEL.generate(torch.tensor([TOKENIZER("One")["input_ids"]]), max_new_tokens=5, do_sample=False)
            yield evalkit.Sample("One", [TOKENIZER.decode(ids[0, 3:]) + " and the rest"], is_teacher_forced=True)

        def grade(self, sample, reply):
            return 0

    options = {"task": ["dense-keys", Forced()], "ctx": 512, "samples": 3, "max_new_tokens": 3, "chat": False}
    with kind(MODEL, TOKENIZER) as server:
        served = evalkit.tasks(server.url, tokenizer=local, **options)
    assert answers(served) == answers(evalkit.tasks(local, **options))


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_losses_are_the_local_models(kind, local):
    texts, chats = [*TEXTS, "\u8a9e Zo\u00eb \U0001f642 x"], Path("chats.jsonl")
    chats.write_text('{"messages": [{"role": "user", "content": "H\u00e9"}, {"role": "assistant", "content": "So."}]}')
    spans = {"data": [" ".join(TEXTS)], "ctx": "16,64", "spans": 2}
    with kind(MODEL, TOKENIZER) as server:
        for data in (texts, chats):
            served, own = (evalkit.score(model, data=data, ctx=48) for model in (server.url, local))
            assert served.documents.nats == pytest.approx(own.documents.nats, abs=1e-3)
            assert (served.documents.bytes, served.blocks.bytes) == (own.documents.bytes, own.blocks.bytes)
        gaps = evalkit.compare(evalkit.curve(local, **spans), evalkit.curve(server.url, **spans)).lengths
    assert all(abs(gap.difference.value) < 1e-4 for gap in gaps)


def test_a_wrong_rope_setting_shows_beside_the_checkpoint(local, cli, texts_file):
    wrong = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    wrong.load_state_dict(MODEL.state_dict())
    with Vllm(wrong, TOKENIZER) as server:
        options = {"data": TEXTS, "ctx": 48, "dtype": "f32"}
        found = evalkit.compare(local, against={"model": server.url}, **options)
        words = "--model", local, "--model", server.url, "--data", texts_file, "--ctx=48", "--concurrency=2"
        status, out, err = cli("score", *words, "--dtype=f32")
    assert abs(found.difference.value) > 0.01 and found.second.name == "tiny on vLLM"
    assert status == 0 and f"{found.difference.value:+.4f}" in out and "as served" in out, err
    assert cli("leaderboard")[0] == 0 and "tiny on vLLM" in Path("results/leaderboard.md").read_text()


@pytest.mark.parametrize("cuts", [False, True])
@pytest.mark.parametrize(
    ("kind", "setting"),
    [(Vllm, "--max-model-len"), (Sglang, "--context-length"), (Ollama, "OLLAMA_CONTEXT_LENGTH"), (OpenAi, "context")],
)
def test_a_prompt_that_does_not_fit_is_an_error_that_names_the_setting(kind, setting, cuts, local):
    with kind(MODEL, TOKENIZER, ctx=150, cuts=cuts) as server:
        with pytest.raises(EvalkitError, match=f"{'cut a prompt of 200 tokens to 146' * cuts}.*Raise.*{setting}"):
            evalkit.needle(server.url, tokenizer=local, **GRID)
        with pytest.raises(EvalkitError, match=setting if issubclass(kind, Vllm) else "no log-probabilities"):
            evalkit.score(server.url, tokenizer=local, data=[" ".join(TEXTS)], ctx=200)
    assert not list(Path().glob("results/*.json"))


def test_busy_slow_and_restarted_servers_are_waited_for(local, caplog):
    with Vllm(MODEL, TOKENIZER) as server:
        expected = answers(evalkit.needle(server.url, **GRID))
        server.faults = [429, 429, 503, 500, 1.5]
        assert answers(evalkit.needle(server.url, timeout="1s", **GRID)) == expected and not server.faults

        def restart(ctx):
            server.__exit__()
            time.sleep(0.3)
            server.ctx = ctx
            server.__enter__()

        def restart_midway(ctx):
            server.prompts = []
            server.after_each = lambda: len(server.prompts) == 6 and Thread(target=restart, args=[ctx]).start()
            return evalkit.needle(server.url, concurrency=1, **GRID | {"trials": 4})

        record = restart_midway(4096)
        assert answers(record)[:2] == expected[:2] and "outage" in record.run.plan and "Trying again" in caplog.text
        with pytest.raises(EvalkitError, match="now has another"):
            restart_midway(2048)


@pytest.mark.parametrize(
    ("faults", "cause"), [([429] * 999, "still answers with status 429"), ([500] * 9, "500"), ([0.5] * 9, "--timeout")]
)
def test_retries_end(faults, cause):
    with Vllm(MODEL, TOKENIZER, faults=faults) as server, pytest.raises(EvalkitError, match=cause):
        evalkit.needle(server.url, timeout="0.2s", **GRID)


def test_requests_go_side_by_side_and_shared_haystacks_follow_each_other():
    options = {"task": "dense-keys", "ctx": 512, "samples": 10, "max_new_tokens": 2}
    with Vllm(MODEL, TOKENIZER) as server:
        evalkit.tasks(server.url, concurrency=3, **options)
    prompts = [torch.tensor(prompt).numpy() for prompt in server.prompts if len(prompt) > 400]
    is_new = [shared_length(*pair) < 400 for pair in pairwise(prompts)]
    assert 1 < server.most_at_once <= 3 and sum(is_new) == 1 and len(prompts) == 10


def test_nothing_is_reused_and_no_key_or_address_is_kept(local, cli, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another")
    monkeypatch.setenv("WRONG_KEY", "sk-very-wrong")
    caplog.set_level(logging.INFO)
    with Vllm(MODEL, TOKENIZER, key="sk-very-secret") as server, Vllm(MODEL, TOKENIZER) as other:
        entry = f'[[needle]]\nmodel = "{server.url}"\nctx = 200\ntrials = 1\ndepths = 0\nmax_new_tokens = 2\n'
        Path("suite.toml").write_text(f'{entry}key_env = "MY_KEY"\n{entry}key_env = "WRONG_KEY"\noptional = true\n')
        said = cli("leaderboard", "suite.toml")[1:]
        for _ in range(2):
            server.prompts = []
            evalkit.compare(server.url, key_env="MY_KEY", against={"model": other.url}, data=TEXTS, ctx=48)
            assert len(server.prompts) > 10
        with pytest.raises(EvalkitError, match="--key-env"):
            evalkit.needle(server.url, **GRID)
    files = [path.read_text(errors="ignore") for path in Path("results").rglob("*") if path.is_file()]
    kept = "".join([*files, *said, caplog.text])
    assert other.keys == {None} and "status 401" in kept and "http://SERVER/v1" in kept
    assert not [part for part in ("sk-", "127.0.0.1", "private-folder") if part in kept]


def test_mistakes_get_a_message(local, tmp_path):
    other = save(tmp_path / "other", tokenizer=tiny_tokenizer(size=300))
    with Vllm(MODEL, TOKENIZER) as vllm, Ollama(MODEL, TOKENIZER) as ollama:
        for model, options, cause in [
            (vllm.url, {"tokenizer": other}, "not its model's"),
            (ollama.url, {"tokenizer": other}, "not its model's"),
            (ollama.url, {}, "--tokenizer"),
            (ollama.url, {"tokenizer": local, "bos": False}, "puts a BOS"),
            (vllm.url, {"served_model": "large"}, "has tiny. Name one"),
            (vllm.url, {"cache": "q4_0"}, "cannot reach into a server"),
            (vllm.url, {"dtype": "bf16"}, "--dtype does nothing"),
            (vllm.url, {"key_env": "sk-pasted"}, "that one holds no key"),
            (vllm.url.replace("//", "//me:secret@"), {}, "without a password"),
            ("http://", {}, "not valid"),
            (vllm.url.removeprefix("http://"), {}, "Put http://"),
            (local, {"concurrency": 2}, "unless --model is a server"),
            ([vllm.url, ollama.url], {"key_env": "A"}, "for one server"),
        ]:
            with pytest.raises(EvalkitError, match=cause):
                evalkit.needle(model, **GRID, **options)
        for address in (vllm.url.removesuffix("/v1"), f"{vllm.url}/chat/completions"):
            assert evalkit.needle_prompt(address, at=(200, 0, 1), **GRID).startswith("<s>user: ")
    with pytest.raises(EvalkitError, match="cannot be reached"):
        evalkit.needle(vllm.url, **GRID)


def test_ollamas_stop_strings_loops_and_replaced_models_do_not_change_a_score_unseen(local):
    with Ollama(MODEL, TOKENIZER) as server:
        expected = answers(evalkit.needle(server.url, tokenizer=local, **GRID))
        server.stop = list("abcdefghijklmnopqrstuvwxyz")
        assert answers(evalkit.needle(server.url, tokenizer=local, **GRID)) == expected
        server.gives_up = True
        assert answers(evalkit.needle(server.url, tokenizer=local, **GRID)) == expected
        server.prompts = []
        server.after_each = lambda: len(server.prompts) == 4 and setattr(server, "digest", "another")
        with pytest.raises(EvalkitError, match="now has another model"):
            evalkit.needle(server.url, tokenizer=local, **GRID)


def test_two_servers_of_one_model_are_told_apart_and_keep_their_keys_apart(local):
    with Vllm(MODEL, TOKENIZER) as first, Vllm(MODEL, TOKENIZER) as second, OpenAi(MODEL, TOKENIZER) as plain:
        records = evalkit.needle([first.url, second.url], **GRID)
        with pytest.raises(EvalkitError, match="has tiny"):
            evalkit.needle(plain.url, tokenizer=local, served_model="large", **GRID)
    assert [record.model.name for record in records] == ["tiny on vLLM (server 1)", "tiny on vLLM (server 2)"]
    assert len(evalkit.load()) == 2
    Path("suite.toml").write_text(f'defaults = {{ key_env = "K" }}\nscore = ["{first.url}", "{second.url}"]')
    with pytest.raises(EvalkitError, match="several servers"):
        evalkit.leaderboard("suite.toml")


@pytest.mark.parametrize("server_is_first", [False, True])
def test_a_comparison_that_does_not_fit_is_refused_before_the_server_scores(server_is_first, local):
    with Vllm(MODEL, TOKENIZER) as server, pytest.raises(EvalkitError, match="smallest budget"):
        first, second = (server.url, local) if server_is_first else (local, server.url)
        evalkit.compare(first, against={"model": second}, data=TEXTS, ctx=100, memory="1MiB")
    assert max(map(len, server.prompts)) < 100 and not list(Path().glob("results/*.json"))


def test_show_gives_a_budget_only_to_a_checkpoint_and_a_key_only_to_one_server(local, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    with Vllm(MODEL, TOKENIZER) as server, Vllm(MODEL, TOKENIZER) as other:
        models, options = [local, server.url, other.url], {"data": TEXTS[1:2], "key_env": "MY_KEY", "top": 1}
        records = [evalkit.score(model, data=TEXTS[1:2], ctx=4 + 4 * at) for at, model in enumerate(models)]
        with pytest.raises(EvalkitError, match="for one server"):
            evalkit.show(*records[1:], model=models[1:], **options)
        assert server.keys == other.keys == {None}
        found = evalkit.show(*records[:2], model=models[:2], memory="64GiB", **options)
    assert len(found.tokens[0].expected) == 2 and "Bearer sk-secret" in server.keys


def test_ranks_do_not_each_ask_a_server_and_write_its_record(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with Vllm(MODEL, TOKENIZER) as server, pytest.raises(EvalkitError, match="one process"):
        evalkit.needle(server.url, **GRID)
    assert not server.prompts


def test_a_models_path_is_not_its_name():
    ids = ["org/model", "/home/me/a.gguf", "models/a.gguf", "C:\\models\\a", "./a", "a:8b", "/data/a/"]
    assert list(map(public_name, ids)) == ["org/model", "a.gguf", "a.gguf", "a", "a", "a:8b", "a"]


@given(st.text("ab \n\u00e9\u8a9e\U0001f642", min_size=1, max_size=20))
def test_the_ends_of_a_servers_tokens_are_the_tokenizers_own(text):
    encoded = TOKENIZER(text, add_special_tokens=False, return_offsets_mapping=True)
    pieces = [TOKENIZER.decode([id]) for id in encoded["input_ids"]]
    spans = spans_in(text, [(0, None if "\ufffd" in piece else piece) for piece in pieces])
    for piece, span, expected in zip(pieces, spans, encoded["offset_mapping"], strict=True):
        assert span == expected or ("\ufffd" in piece and span[0] <= expected[0] < expected[1] <= span[1])


@pytest.mark.parametrize("trials", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_a_real_llama_server_gives_the_local_models_outcomes(trials, from_hub, tmp_path):
    if not shutil.which("llama-server"):
        skip_outside_ci("needs llama-server on PATH, as from conda-forge's llama.cpp")
    write_gguf(model := from_hub("smollm2-135m-instruct"), file := tmp_path / "smollm2.gguf", half=True)
    grid = {"task": "multi-key", "ctx": 192, "depths": "10,40,70,100", "trials": trials, "max_new_tokens": 8}
    with llama_server(file, "--ctx-size", 1024, "--repeat-penalty", 2, "--temp", 1.5) as url:
        served = evalkit.needle(url, **grid)
        with pytest.raises(EvalkitError, match=r"context has 1024 tokens.*--ctx-size"):
            evalkit.needle(url, ctx="2k")
        with pytest.raises(EvalkitError, match="no log-probabilities"):
            evalkit.score(url, data=TEXTS, ctx=48)
    file.unlink()
    outcomes = [[score for _, score in answers(record)] for record in (served, evalkit.needle(model, **grid))]
    assert sum(mine == other for mine, other in zip(*outcomes, strict=True)) >= 0.95 * 4 * trials
    assert sum(outcomes[1]) > 0 and (trials == 1 or sum(outcomes[1]) < 4 * trials)
