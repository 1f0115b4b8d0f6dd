"""Users' own models: factories, modules, checkpoints of a run, adapters and GGUF files."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.head import TiledHead
from evalkit.usercode import load_function
from tests.conftest import ROOT
from tests.tiny import (
    TEXTS,
    VOCABULARY,
    each_token_of,
    finish_gguf,
    plain_loss,
    save,
    tiny_model,
    tiny_tokenizer,
    token_losses,
)

EXAMPLE = f"{ROOT}/docs/examples/own_model.py:build"


def one_pass(model, bos=False):
    return pytest.approx(plain_loss(model, tiny_tokenizer(), TEXTS, 10**4, bos=bos), abs=1e-5)


@pytest.mark.parametrize("model_type", ["mamba", "llama", "mistral", "lfm2"])
@pytest.mark.parametrize("bos", [False, True])
def test_whole_documents_in_pieces_equal_one_pass(model_type, bos):
    model = tiny_model(model_type)
    record = evalkit.score(model, tiny_tokenizer(), data=TEXTS, ctx="full", stride=37, bos=bos)
    assert record.metrics.windows == 3
    assert token_losses(model, ctx="full", stride=37, bos=bos) == each_token_of(model, 10**4, bos=bos)


def test_the_example_model_gets_the_tiled_head_and_a_row(cli, checkpoint, texts_file, monkeypatch):
    tiled, tiles = [], TiledHead.tiles
    monkeypatch.setattr(TiledHead, "tiles", lambda *given: tiled.append(1) or tiles(*given))
    arguments = ["--model", EXAMPLE, "--model-arg", f"vocabulary={VOCABULARY}", "--tokenizer", checkpoint]
    out = cli("score", *arguments, "--data", texts_file, "--ctx", "full", "--stride", "20", "--json")[1]
    assert json.loads(out)["metrics"]["loss"] == one_pass(load_function(EXAMPLE)(VOCABULARY)) and tiled
    assert "own_model.build" in cli("leaderboard")[1] and str(ROOT) not in out


class HomeMade(nn.Module):
    """Ties its head by hand, and uses torch's own transformer layer."""

    def __init__(self, causal=True):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions, self.causal = (
            nn.Embedding(VOCABULARY, 128),
            nn.Embedding(40, 128),
            causal,
        )
        self.layers = nn.ModuleList([nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)])

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1]) if self.causal else None
        hidden = self.layers[0](self.tokens(ids) + self.positions(torch.arange(ids.shape[1])), mask)
        return hidden @ self.tokens.weight.T / 10


def test_any_module_from_ids_to_logits():
    assert token_losses(HomeMade(), ctx=40) == each_token_of(HomeMade().eval(), 40)


@pytest.mark.parametrize(
    ("model", "ctx", "cause"),
    [
        (HomeMade(causal=False), 40, "sees the future"),
        (HomeMade(), 41, "failed on 41 tokens"),
        (HomeMade(), "full", "forward_with_state"),
        (nn.Identity(), 40, "logits for every position"),
        (object(), 40, "no model"),
    ],
)
def test_a_module_that_cannot_be_scored_is_refused(model, ctx, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.score(model, tiny_tokenizer(), data=TEXTS, ctx=ctx)


def test_a_glob_scores_a_runs_checkpoints_in_order_and_plots_them(checkpoint):
    for step in (1000, 50):
        tiny_model(seed=step).save_pretrained(f"run/checkpoint-{step}")
    records = evalkit.score("run/checkpoint-*", checkpoint, data=TEXTS)
    assert [record.model.name for record in records] == ["run/checkpoint-50", "run/checkpoint-1000"]
    assert records[0].metrics.loss == pytest.approx(
        plain_loss(tiny_model(seed=50), tiny_tokenizer(), TEXTS, 64), abs=1e-5
    )
    assert list(Path("results/plots").glob("run-steps-*.png"))


@pytest.mark.parametrize("form", ["pickle", "shards"])
def test_other_forms_of_checkpoint(form, tmp_path):
    model = tiny_model("gemma").bfloat16()
    folder = Path(save(tmp_path / "model", model))
    expected = evalkit.score(folder, data=TEXTS).metrics.loss
    (folder / "model.safetensors").unlink()
    if form == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size="200KB")
    assert evalkit.score(folder, data=TEXTS).metrics.loss == pytest.approx(expected, abs=1e-6)


def test_an_adapter_saved_or_live(checkpoint):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    losses = {evalkit.score(checkpoint, data=TEXTS).metrics.loss}
    for seed in (0, 1):
        torch.manual_seed(seed)
        settings = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint), settings).eval()
        adapted.save_pretrained("adapter")
        expected = pytest.approx(plain_loss(adapted, tiny_tokenizer(), TEXTS, 64), abs=1e-5)
        record = evalkit.score("adapter", data=TEXTS)
        assert (record.metrics.loss, record.model.adapter_of) == (expected, "tiny")
        assert evalkit.score(adapted, data=TEXTS).metrics.loss == expected
        losses.add(round(record.metrics.loss, 4))
    assert len(losses) == 3


def test_a_gguf_file_is_scored_as_transformers_loads_it(checkpoint):
    import gguf
    from transformers import AutoModelForCausalLM

    model, writer = tiny_model(), gguf.GGUFWriter("tiny-q8.gguf", "llama")
    sizes = {
        "context_length": 64,
        "embedding_length": 128,
        "block_count": 2,
        "feed_forward_length": 256,
        "head_count": 4,
        "head_count_kv": 2,
        "vocab_size": VOCABULARY,
        "rope_dimension_count": 32,
        "layer_norm_rms_eps": 1e-6,
    }
    for name, size in sizes.items():
        getattr(writer, f"add_{name}")(size)
    names, form = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.state_dict().items():
        data = gguf.quantize(weight.numpy(), form) if weight.ndim == 2 else weight.numpy()
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=form if weight.ndim == 2 else None)
    finish_gguf(writer)
    loaded = AutoModelForCausalLM.from_pretrained(".", gguf_file="tiny-q8.gguf", dtype=torch.float32)
    record = evalkit.score("tiny-q8.gguf", checkpoint, data=TEXTS)
    assert record.metrics.loss == pytest.approx(plain_loss(loaded, tiny_tokenizer(), TEXTS, 64), abs=1e-5)
    assert (record.model.quantization, record.model.source) == ("gguf", "tiny-q8.gguf")
