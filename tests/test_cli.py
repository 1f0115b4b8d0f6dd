"""The command line: its output, its stored records, and what it says of bad input."""

import json
import shutil
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import evalkit
from evalkit import EvalkitError
from evalkit.records.store import Store, read_record
from evalkit.run.session import Session
from tests.conftest import run_python
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer


def records():
    return sorted(Path("results").glob("*.json"))


def test_the_result_says_how_it_was_made(cli, checkpoint, texts_file):
    status, out, _ = cli("score", "--model", checkpoint, "--data", texts_file)
    (record,) = map(read_record, records())
    assert status == 0 and f"loss {record.metrics.loss:.5f}" in out
    assert "tiny on texts.jsonl\n  sliding, context 64, stride 32, BOS no, F32" in out
    printed = json.loads(cli("score", "--model", checkpoint, "--data", texts_file, "--json")[1])
    assert printed == json.loads(records()[0].read_text()) | {"document_names": ["row 1", "row 2", "row 3"]}


def test_a_record_holds_no_path_or_host_name(checkpoint, texts_file, tmp_path):
    evalkit.score(checkpoint, data=texts_file, tokenizer=save(tmp_path / "other"))
    content = records()[0].read_text()
    assert "/" not in content and f'"{socket.gethostname()}"' not in content


def test_per_token_losses_are_kept_where_git_ignores_them(checkpoint):
    import numpy as np

    record = evalkit.score(checkpoint, data=TEXTS)
    assert np.load(f"results/.local/{record.key}.npy").mean() == pytest.approx(record.metrics.loss)
    assert Path("results/.local/.gitignore").read_text() == "*\n"


def test_a_stored_record_comes_without_torch(checkpoint, texts_file):
    loss = evalkit.score(checkpoint, data=texts_file).metrics.loss
    call = f"evalkit.score({checkpoint!r}, data={texts_file!r})"
    code = f"import sys, evalkit; print({call}.metrics.loss, 'torch' in sys.modules)"
    assert run_python(code).stdout == f"{loss} False\n"


def test_the_cli_exits_in_silence_beside_triton():
    if not find_spec("triton"):
        pytest.skip("this torch has no Triton")
    assert run_python("from evalkit.cli import process; process.prepare(False, False); import triton").stderr == ""


def test_help_imports_nothing_heavy():
    heavy = {"torch", "numpy", "pandas", "transformers", "huggingface_hub"}
    code = f"import sys, evalkit.cli.main; print({heavy} & set(sys.modules))"
    assert run_python(code).stdout == "set()\n"


def test_whatever_can_change_the_number_runs_again(tmp_path, monkeypatch):
    folder, runs, running = save(tmp_path / "model"), [], Session.running
    monkeypatch.setattr(Session, "running", lambda *given, **more: runs.append(1) or running(*given, **more))

    def ran(**options):
        runs.clear()
        evalkit.score(folder, **{"data": TEXTS} | options)
        return bool(runs)

    assert ran()
    assert not any(
        ran(**same) for same in [{}, {"ctx": 64, "stride": 32, "dtype": "f32"}, {"memory": "8GiB"}, {"limit": 3}]
    )
    changes = [
        {"ctx": 32},
        {"stride": 8},
        {"bos": "yes"},
        {"dtype": "bf16"},
        {"limit": 1},
        {"data": TEXTS[::-1]},
    ]
    assert all(
        ran(**change) for change in [*changes, {"extend": "linear:factor=2"}, {"protocol": "gptq"}, {"force": True}]
    )
    tiny_model(seed=1).save_pretrained(folder)
    assert ran()
    tiny_tokenizer(size=400).save_pretrained(folder)
    assert ran()


def test_a_new_name_relabels_the_record(checkpoint):
    evalkit.score(checkpoint, data=TEXTS)
    evalkit.score(checkpoint, data=TEXTS, name="mine")
    assert [record.model.name for record in Store(Path("results")).records()] == ["mine"]


def test_a_damaged_record_is_measured_again(checkpoint):
    first = evalkit.score(checkpoint, data=TEXTS)
    records()[0].write_text(records()[0].read_text()[:300])
    assert evalkit.score(checkpoint, data=TEXTS).metrics == first.metrics == read_record(records()[0]).metrics


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def remote_code(folder):
    (folder / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}')
    (folder / "code.py").write_text("open('ran', 'w')")


class Bomb:
    def __reduce__(self):
        return open, ("ran", "w")


def pickled_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Bomb()}, folder / "pytorch_model.bin")


BROKEN_MODELS = {
    "an encoder": lambda folder: tiny_model("bert").bert.save_pretrained(folder),
    "missing weights": lambda folder: (folder / "model.safetensors").unlink(),
    "lacks the tensor model.norm.weight": lambda folder: edit_weights(folder, lambda w: w.pop("model.norm.weight")),
    "another shape": lambda folder: edit_weights(folder, lambda w: w.update({"model.norm.weight": torch.ones(3)})),
    "not finite": lambda folder: edit_weights(folder, lambda w: w["lm_head.weight"][7].fill_(torch.nan)),
    "cannot be loaded": lambda folder: (folder / "model.safetensors").write_bytes(b"half a download"),
    "--tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "knows only 300": lambda folder: tiny_model(vocab_size=300).save_pretrained(folder),
    "--trust-remote-code": remote_code,
    "The weights of model": pickled_code,
}


@pytest.mark.parametrize("cause", BROKEN_MODELS)
def test_a_broken_model_gets_one_message_and_no_record(cause, cli, checkpoint, texts_file, tmp_path):
    BROKEN_MODELS[cause](Path(shutil.copytree(checkpoint, tmp_path / "model")))
    status, out, err = cli("score", "--model", "model", "--data", texts_file)
    assert (status, out) == (2, "") and cause in err.splitlines()[-1]
    assert not records() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "pythia-160"], "Did you mean pythia-160m?"),
        (["--ctx", "32", "--stride", "33"], "--stride 32 or less"),
        (["--ctx", "1"], "at least 2"),
        (["--ctx", "2,048"], "Write 2048"),
        (["--ctx", "lots"], "2048 or 2k"),
        (["--dtype", "fp16"], "bf16-native"),
        (["--memory", "16"], "16GiB"),
        (["--limit", "0"], "--limit"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--extend", "selfextend"], "Did you mean self-extend?"),
        (["--data", "empty.txt"], "no text"),
        (["--data", "one.txt"], "too short"),
        (["--data", "wikitext"], "Did you mean wikitext-103?"),
        (["--out", "one.txt"], "one.txt"),
    ],
)
def test_a_bad_option_gets_one_message_and_no_record(arguments, cause, cli, checkpoint, texts_file):
    Path("empty.txt").write_text(" \n")
    Path("one.txt").write_text("a")
    given = {"--model": checkpoint, "--data": texts_file} | dict(zip(arguments[::2], arguments[1::2], strict=True))
    status, out, err = cli("score", *(word for pair in given.items() for word in pair))
    assert (status, out) == (2, "") and cause in err.splitlines()[-1] and not records()


def test_a_context_beyond_learned_positions_is_refused(tmp_path):
    with pytest.raises(EvalkitError, match="--ctx 64 or less"):
        evalkit.score(save(tmp_path, tiny_model("gpt2")), data=TEXTS, ctx=65)


def test_the_trained_length_comes_from_a_nested_config():
    from transformers import AutoConfig

    from tests.tiny import randomised, tiny_config

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision)
    assert evalkit.score(randomised(config), tiny_tokenizer(), data=TEXTS).settings.ctx == 64


def test_a_rope_model_past_its_trained_length_is_marked_and_short_documents_are_counted(cli, checkpoint, texts_file):
    out = cli("score", "--model", checkpoint, "--data", texts_file, "--ctx", "1k")[1]
    assert "past its trained length of 64" in out and "0 tokens (0%) were scored in a full window" in out


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(EvalkitError, match="Did you mean 'stride'"):
        evalkit.score("gpt2", strid=3)


def test_several_models_are_ranked_at_the_context_that_all_can_read(cli, checkpoint, texts_file, tmp_path):
    short = save(tmp_path / "short", tiny_model("gpt2", max_position_embeddings=32))
    out = cli("score", "--model", checkpoint, "--model", short, "--data", texts_file)[1]
    assert [read_record(path).settings.ctx for path in records()] == [32, 32] and out.count("Bits per byte") == 1
    evalkit.score(checkpoint, data=texts_file)
    assert "1 more ranking:\n  texts.jsonl: sliding, context 64, stride 32 (1 row)" in cli("leaderboard")[1]
    with pytest.raises(EvalkitError, match="--name is for one model"):
        evalkit.score([checkpoint, short], name="mine")


def test_no_value_of_a_repeated_flag_is_dropped(cli, checkpoint, texts_file):
    given = "--model", checkpoint, "--data", texts_file
    assert "Give it once" in cli("score", *given, "--dtype", "f32", "--dtype", "bf16")[2]
    assert "each option once" in cli("compare", *given, "--against", "dtype=bf16", "--against", "dtype=bf16-native")[2]
    assert "Give it once" in cli("plan", *given, "--for", "score", "--for", "curve")[2]
    assert len(cli("score", *given, "--ctx", "16", "--ctx", "32", "--json")[1].splitlines()) == 2
