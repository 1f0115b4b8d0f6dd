"""A checkpoint is scored as its files mean it, or refused."""

import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import httpx2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoConfig, AutoModelForImageTextToText

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.scorer import Scorer
from evalkit.models.checkpoint import Checkpoint
from evalkit.report.describe import command
from tests.tiny import TEXTS, plain_loss, plain_losses, randomised, save, tiny_config, tiny_model, tiny_tokenizer


def loss_of(model, **options):
    return evalkit.score(model, **{"data": TEXTS, "ctx": 48, "out": None} | options).metrics.loss


def own_loss(model, tokenizer=None):
    return pytest.approx(plain_loss(model, tokenizer or tiny_tokenizer(), TEXTS, 48), abs=1e-5)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_tensors(**extra):
    folder = save("model")
    weights = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    save_file(weights | extra, "model/model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", "quantised in a way"),
        ("model.layers.0.self_attn.q_proj.bias", "config that it was trained with"),
        ("model.layers.2.input_layernorm.weight", "config that it was trained with"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", "config that it was trained with"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(name, cause):
    with pytest.raises(EvalkitError, match=f"scored without the tensor {name}.*{cause}"):
        loss_of(with_tensors(**{name: torch.ones(128)}))


def test_tensors_that_are_known_to_be_harmless_may_go_unused():
    names = ("v_head.summary.weight", "model.layers.0.attn.masked_bias", "vision_tower.patch.weight", "mtp.0.weight")
    assert loss_of(with_tensors(**{name: torch.ones(2) for name in names})) == own_loss(tiny_model())


YARN = {"factor": 2.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("pasted", [{"rope_scaling": {"type": "yarn", **YARN}}, {"rope_theta": 5e6}], ids=str)
def test_two_spellings_of_rope_that_disagree_are_refused(pasted):
    edit_config(save("model", tiny_model(rope_theta=1e6)), **pasted)
    with pytest.raises(EvalkitError, match=f"both rope_parameters and {next(iter(pasted))}.*rope_theta"):
        loss_of("model")


def test_two_spellings_of_rope_that_agree_are_read():
    edit_config(save("model", tiny_model(rope_theta=1e6)), rope_scaling={"type": "yarn", **YARN}, rope_theta=1e6)
    assert loss_of("model") == own_loss(tiny_model(rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, **YARN}))


CODE = """
from transformers import LlamaForCausalLM
class Mine(LlamaForCausalLM):
    def forward(self, *given, **more):
        output = super().forward(*given, **more)
        output.logits = output.logits * {scale}
        return output
"""


def test_a_models_own_code_comes_from_the_revision_that_was_asked_for(tmp_path, monkeypatch):
    repository, commits = tmp_path / "hub/models--owner--mine", {"main": "a" * 40, "old": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for scale, (branch, commit) in enumerate(commits.items(), 1):
        (repository / "refs" / branch).write_text(commit)
        edit_config(save(repository / "snapshots" / commit), auto_map={"AutoModelForCausalLM": "mine.Mine"})
        (repository / "snapshots" / commit / "mine.py").write_text(CODE.format(scale=scale))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    model = tiny_model()
    record = evalkit.score("owner/mine", revision="old", trust_remote_code=True, data=TEXTS, ctx=48)
    assert record.metrics.loss == own_loss(lambda ids: 2 * model(ids).logits)
    assert command(record).endswith("--trust-remote-code")


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(("owner", "moment"), [(Checkpoint, "load"), (Scorer, "run")], ids=["loading", "running"])
def test_weights_that_are_replaced_during_a_run_leave_no_result(file, owner, moment, monkeypatch):
    for seed, folder in enumerate(("latest", "next")):
        save(folder, tiny_model(seed=seed))
        if file.endswith(".bin"):
            Path(folder, "model.safetensors").unlink()
            torch.save(tiny_model(seed=seed).state_dict(), Path(folder, file))
    shutil.copytree("latest", "first")
    step = getattr(owner, moment)

    def swapped(*given):
        shutil.copy(Path("next", file), "latest")
        return step(*given)

    with monkeypatch.context() as patch, pytest.raises(EvalkitError, match=f"{file} changed while"):
        patch.setattr(owner, moment, swapped)
        loss_of("latest", out="results")
    assert loss_of("first", out="results") == own_loss(tiny_model())


def test_a_log_that_grows_beside_the_weights_does_not_stop_a_run(monkeypatch):
    folder, run = save("model"), Scorer.run
    monkeypatch.setattr(Scorer, "run", lambda *given: Path(folder, "log.txt").write_text("step") and run(*given))
    assert loss_of(folder) == own_loss(tiny_model())


VISION = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        (
            "mistral3",
            {"sliding_window": None, "model_type": "mistral"},
            {**VISION, "head_dim": 64, "model_type": "pixtral"},
        ),
        ("llava", {"model_type": "llama"}, {**VISION, "image_size": 28, "model_type": "clip_vision_model"}),
        (
            "qwen2_5_vl",
            {"model_type": "qwen2_5_vl_text", "rope_parameters": {"rope_theta": 1e4, "mrope_section": [4, 6, 6]}},
            {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128},
        ),
    ],
    ids=["mistral3", "llava", "qwen2_5_vl"],
)
def test_the_text_model_inside_a_multimodal_one(wrapper, text, vision):
    config = AutoConfig.for_model(wrapper, text_config=tiny_config(**text).to_dict(), vision_config=vision)
    model = randomised(config, auto=AutoModelForImageTextToText)
    record = evalkit.score(save("model", model), save("tokenizer"), data=TEXTS, ctx=48)
    assert (record.metrics.loss, record.settings.trained_ctx, record.run.dropped) == (own_loss(model), 64, [])


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace("mlp.", "mlp._orig_mod."),
    ],
    ids=range(4),
)
def test_weights_that_were_saved_inside_a_wrapper(file, rename):
    model = tiny_model()
    Path(save("model", model), "model.safetensors").unlink()
    weights = {rename(name): tensor for name, tensor in model.state_dict().items()}
    (torch.save if file.endswith(".bin") else save_file)(weights, f"model/{file}")
    assert loss_of("model") == own_loss(model)


@pytest.mark.parametrize(
    "rules",
    [{}, {"remove_extra_whitespaces": True}, {"add_dummy_prefix": False}, {"model_type": "unigram"}],
    ids=["llama", "open-llama", "no prefix", "unigram"],
)
def test_a_tokenizer_that_is_only_a_sentencepiece_file(rules):
    tiny_model().save_pretrained("model")
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    as_llama = {"model_type": "bpe", "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    with open("model/tokenizer.model", "wb") as file:
        lines, fixed = iter(topics["types"].splitlines()), {"vocab_size": 500, "byte_fallback": True, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **as_llama | rules | fixed)
    text = TEXTS[1] + " 語"
    ids = SentencePieceProcessor(model_file="model/tokenizer.model").encode(text)
    metrics = evalkit.score("model", data=[text], ctx=200).metrics
    assert metrics.loss == pytest.approx(float(plain_losses(tiny_model(), [1, *ids]).mean()), abs=1e-5)
    if metrics.lossless:  # Ready ids then stand for the same bytes, though the first spells a space that is not there.
        np.save("ids.npy", ids)
        assert evalkit.score("model", data="ids.npy", ctx=200).metrics.bytes_scored == len(text.encode())


@pytest.mark.parametrize("form", ["shards", "pickle"])
@pytest.mark.parametrize("trouble", ["offline", "gated"])
def test_a_downloaded_model_needs_neither_the_network_nor_a_token(form, trouble, tmp_path, monkeypatch):
    repository, model = tmp_path / "hub/models--owner--mine", tiny_model()
    snapshot = Path(save(repository / "snapshots" / ("a" * 40), model))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    (snapshot / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(model.state_dict(), snapshot / "pytorch_model.bin")
    else:
        model.save_pretrained(snapshot, max_shard_size="500KB")

    def gated(self, request):
        return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"}, request=request)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", trouble == "offline")
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", gated)
    assert loss_of("owner/mine") == own_loss(model)
    with pytest.raises(EvalkitError, match="gated" if trouble == "gated" else "not cached"):
        loss_of("owner/other")
