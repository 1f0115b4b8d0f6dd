"""The callback, the recipe and concept models."""

import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import Trainer, TrainingArguments

import evalkit
from evalkit import EvalkitError
from evalkit.corpus.sources import open_corpus
from evalkit.options import TrainOptions
from evalkit.training import ScoreCallback, recipe
from evalkit.training.baseline import Blocks
from evalkit.training.concept_models.measure import baseline_predictors, evaluate, through_windows
from evalkit.training.concept_models.model import ConceptConfig, concept_losses
from evalkit.training.concept_models.sentences import Encoder, split_sentences
from evalkit.training.concept_models.train import fit_concepts
from evalkit.training.loss import takes_tiled_loss, tiled_loss
from evalkit.training.texts import split_texts
from tests.conftest import run_python
from tests.tiny import TEXTS, plain_loss, save, tiny_model, tiny_tokenizer

CPU = torch.device("cpu")
DOCUMENTS = [topics[name][:1500] for name in ("import", "lambda", "naming", "with", "try", "raise")]
SHORT_RUN = {"data": DOCUMENTS, "steps": 10, "batch_size": 2, "ctx": 32, "eval_every": 4, "device": "cpu"}


@pytest.mark.parametrize("bf16", [False, True])
def test_the_callback_logs_the_scorers_loss_and_leaves_the_training_alone(bf16):
    def trained(watched):
        model, examples = tiny_model(attention_dropout=0.2), Blocks(np.arange(2, 500), 16, None)
        settings = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no", "use_cpu": True}
        trainer = Trainer(model, TrainingArguments("run", bf16=bf16, **settings), None, examples, examples)
        if watched:
            trainer.add_callback(ScoreCallback(trainer, tiny_tokenizer(), data=TEXTS, ctx=32))
        trainer.train()
        return model.state_dict(), [entry for entry in trainer.state.log_history if "eval_bits_per_byte" in entry]

    (plain, _), (weights, logged) = trained(False), trained(True)
    assert all(torch.equal(weights[name], plain[name]) for name in plain)
    final = tiny_model()
    final.load_state_dict(weights)
    assert [entry["step"] for entry in logged] == [2, 4]
    assert logged[-1]["eval_sliding_loss"] == pytest.approx(plain_loss(final, tiny_tokenizer(), TEXTS, 32), abs=1e-5)


def test_the_recipe(checkpoint):
    applied = []

    def note(optimizer, *_):
        gradients = [p.grad.norm() for group in optimizer.param_groups for p in group["params"]]
        applied.append((float(torch.stack(gradients).norm()), optimizer.param_groups[0]["weight_decay"]))

    with register_optimizer_step_pre_hook(note):
        trained = evalkit.train(checkpoint, initial_lr=1e-4, peak_lr=1e-3, final_lr=2e-4, warmup=3, **SHORT_RUN)
    logged = [entry for entry in trained.history if "learning_rate" in entry]
    decay = [2e-4 + 8e-4 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(7)]
    assert [entry["learning_rate"] for entry in logged] == pytest.approx([1e-4, 4e-4, 7e-4, *decay])
    assert max(entry["grad_norm"] for entry in logged) > 1.5
    assert applied == [(pytest.approx(min(1, entry["grad_norm"]), abs=1e-4), 0.1) for entry in logged]
    assert [entry["step"] for entry in trained.history if "eval_loss" in entry] == [4, 8, 10]
    assert evalkit.score(trained.folder, data=TEXTS, out=None).settings.trained_ctx == 32
    assert (trained.folder.parent / "training.png").exists()
    assert "trained on 640 tokens of texts" in evalkit.leaderboard().rankings[0].rows[0]["Notes"]


@pytest.mark.parametrize("model_type", ["gpt_neox", "gpt2"])  # The second's head is tied to its embedding.
def test_the_tiled_loss_has_the_gradients_of_the_models_own(model_type):
    model, ids = tiny_model(model_type, vocab_size=2500), torch.randint(2500, (35, 64))  # Several tiles each way.
    assert takes_tiled_loss(model, ids[:1])
    got, expected = tiled_loss(model, ids), model(ids, labels=ids).loss
    gradients = (torch.autograd.grad(3 * loss, list(model.parameters())) for loss in (got, expected))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 1e4}),
        ("cohere", {}),
        ("phi", {}),
        ("mixtral", {"output_router_logits": True}),
    ],
)
def test_a_model_that_adds_to_its_head_or_loss_trains_on_its_own(model_type, changes):
    assert not takes_tiled_loss(tiny_model(model_type, **changes), torch.arange(2, 18)[None])


@pytest.mark.parametrize("model_type", ["gpt_neox", "mixtral"])  # Some of their tensors are saved under other names.
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(model_type, tmp_path, monkeypatch):
    model = save(tmp_path / "model", tiny_model(model_type, attention_dropout=0.2))
    unbroken, rate = evalkit.train(model, name="unbroken", **SHORT_RUN), recipe.learning_rate
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "learning_rate", lambda step, options: rate(step, options) if step < 7 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            evalkit.train(model, name="broken", **SHORT_RUN)
    Path("runs/broken/checkpoint-8").mkdir()  # As a kill in the middle of saving leaves it.
    for _ in range(2):  # A run that has finished stays as it is.
        resumed = evalkit.train(model, name="broken", **SHORT_RUN)
        expected, got = (load_file(one.folder / "model.safetensors") for one in (unbroken, resumed))
        assert all(torch.equal(got[name], expected[name]) for name in expected)
    with pytest.raises(EvalkitError, match="differs in steps"):
        evalkit.train(model, name="broken", **SHORT_RUN | {"steps": 11})


def test_going_on_from_a_models_weights(checkpoint):
    frozen = {"initial_lr": 0, "peak_lr": 1e-12, "final_lr": 0}
    loss = evalkit.train(checkpoint, pretrained=True, **SHORT_RUN | frozen).record.metrics.loss
    assert loss == pytest.approx(plain_loss(tiny_model(), tiny_tokenizer(), DOCUMENTS[-1:], 32), abs=1e-5)


def test_a_run_that_never_started_gives_way_and_a_larger_tokenizer_gets_its_rows(checkpoint, tmp_path):
    with pytest.raises(EvalkitError, match="smaller --ctx or --batch-size"):
        evalkit.train(checkpoint, **SHORT_RUN | {"batch_size": 5000})
    larger = save(tmp_path / "larger", tokenizer=tiny_tokenizer(size=600))
    trained = evalkit.train(checkpoint, tokenizer=larger, **SHORT_RUN | {"steps": 1})
    assert load_file(trained.folder / "model.safetensors")["lm_head.weight"].shape[0] == 600
    with pytest.raises(EvalkitError, match="600 tokens"):
        evalkit.train(checkpoint, tokenizer=larger, pretrained=True, **SHORT_RUN)


def test_the_callback_checks_its_text_at_once_and_knows_that_fewer_bits_are_better():
    arguments = TrainingArguments("run", metric_for_best_model="bits_per_byte", use_cpu=True)
    trainer = Trainer(tiny_model(), arguments)
    with pytest.raises(EvalkitError, match="no file"):
        ScoreCallback(trainer, tiny_tokenizer(), data="absent.txt")
    ScoreCallback(trainer, tiny_tokenizer(), data=TEXTS)
    assert trainer.args.greater_is_better is False


def test_verse_that_the_validation_text_has_is_left_out_too():
    lines = [f"Line {number} of a poem." for number in range(40)]
    Path("all.jsonl").write_text(json.dumps({"poem": "\n".join(lines)}))
    Path("held.txt").write_text("\n".join(lines[30:]))
    training, _ = split_texts(TrainOptions(data="all.jsonl", field="poem", validation="held.txt"))
    assert list(training.texts()) == ["\n".join(lines[:30])]


def test_it_never_evaluates_on_text_that_it_trains_on():
    shared = "A paragraph that is long enough to tell, and that stands in two of the documents."
    training, validation = split_texts(
        TrainOptions(data=["One.\n" + shared, "Held.\n" + shared, "Two.", "Held.\n" + shared])
    )
    assert (list(training.texts()), list(validation.texts())) == (["One.", "Two."], ["Held.\n" + shared])
    Path("same.txt").write_text(DOCUMENTS[0])
    with pytest.raises(EvalkitError, match="All of the training text"):
        split_texts(TrainOptions(data="same.txt", validation="same.txt"))
    training, validation = split_texts(TrainOptions(data="same.txt"))
    assert next(training.texts()) + next(validation.texts()) == DOCUMENTS[0]


@pytest.mark.slow
def test_scoring_never_imports_training(checkpoint, texts_file):
    call = f"evalkit.score({checkpoint!r}, data={texts_file!r})"
    code = f"import sys, evalkit; {call}; print('evalkit.training' in sys.modules)"
    assert run_python(code).stdout == "False\n"


def cycles(count):
    """Each document walks a fixed ring of 12 concepts, from anywhere on it."""
    ring = torch.nn.functional.normalize(torch.randn(12, 16, generator=torch.Generator().manual_seed(0)), dim=1).numpy()
    return [np.roll(ring, start, axis=0) for start in range(count)]


def test_a_concept_model_learns_a_synthetic_sequence(tmp_path):
    settings = ConceptConfig(encoder="none", embedding_width=16, ctx=8, width=64, layers=1)
    model, _ = fit_concepts(
        settings, TrainOptions(steps=100, peak_lr=3e-3, device="cpu"), tmp_path, cycles(12), cycles(2)
    )
    found = evaluate(through_windows(model, 8, 4, CPU), cycles(5))
    assert found.accuracy == 1 and found.cosine > 0.98 and not found.collapsed and model.norm_weight == 0.5
    assert all(evaluate(one, cycles(5)).accuracy < 0.3 for one in baseline_predictors(cycles(5)).values())


class Constant(torch.nn.Module):
    def forward(self, embeddings):
        return torch.ones_like(embeddings)


class Peeking(torch.nn.Module):
    def forward(self, embeddings):
        return embeddings.roll(-1, dims=1)


def test_a_constant_predictor_is_collapsed_and_one_that_peeks_is_refused():
    assert evaluate(through_windows(Constant(), 8, 4, CPU), cycles(3)).collapsed
    assert not evaluate(through_windows(torch.nn.Identity(), 8, 4, CPU), cycles(3)).collapsed
    with pytest.raises(EvalkitError, match="sees the future"):
        evaluate(through_windows(Peeking(), 8, 4, CPU), cycles(3))


def test_the_mean_at_full_length_is_the_constant_to_beat():
    plain, stretched, _ = (evaluate(one, cycles(3)) for one in baseline_predictors(cycles(3)).values())
    assert stretched.collapsed and stretched.norm_error < 1e-6 and stretched.loss < plain.loss
    assert stretched.cosine == pytest.approx(plain.cosine) and plain.mse < stretched.mse


def test_the_combined_loss():
    losses = concept_losses(torch.tensor([[2.0, 0.0]]), torch.tensor([[0.0, 1.0]]), norm_weight=0.2)
    assert float(losses["loss"]) == pytest.approx(0.7 * 2.5 + 0.3 * 1 + 0.2 * 1)


def test_sentences_that_are_too_short_or_too_long_are_dropped():
    kept = "Dr. Smith went to the U.S. in 1999."
    assert split_sentences(f"Title\n\n{kept} Yes. A{' long' * 200} one.") == [kept]


def test_embeddings_are_the_encoders_own_and_stop_when_there_are_enough(from_hub):
    from sentence_transformers import SentenceTransformer

    name, corpus = from_hub("sentence-transformers/all-MiniLM-L6-v2"), open_corpus(TrainOptions(data=DOCUMENTS))
    (embedded,) = Encoder(name, CPU).embed(corpus, shown=False, enough=1)
    expected = SentenceTransformer(name, device="cpu").encode(split_sentences(DOCUMENTS[0]))
    np.testing.assert_allclose(embedded, expected, atol=1e-5)


@pytest.mark.slow
def test_a_concept_model_is_trained_scored_and_tabled(cli, from_hub):
    from_hub("sentence-transformers/all-MiniLM-L6-v2")
    trained = evalkit.train(concepts=True, **SHORT_RUN | {"ctx": 4})
    Path("held.txt").write_text(DOCUMENTS[-1])
    again = evalkit.concepts(trained.folder, data="held.txt", out=None)
    assert again.metrics.loss == pytest.approx(trained.record.metrics.loss, abs=1e-5)
    for name, module in (("constant", Constant()), ("same", torch.nn.Identity()), ("twice", torch.nn.Identity())):
        evalkit.concepts(module, name=name, data="held.txt", out="own")
    assert len(list(Path("own").glob("*.json"))) == 3
    for out in (cli("concepts", "--model", trained.folder, "--data", "held.txt")[1], cli("leaderboard")[1]):
        assert "concept-model" in out and "mean embedding" in out and "previous sentence" in out


def test_a_run_that_was_killed_while_it_wrote_its_recipe_goes_on(checkpoint):
    Path("run").mkdir()
    Path("run/.0123abcd.part").write_text("{")
    assert evalkit.train(checkpoint, run_dir="run", **SHORT_RUN | {"steps": 1}).record.metrics.loss > 0


@pytest.mark.parametrize("largest_file", [100_000, 2_500_000], ids=["weights", "optimiser"])
def test_a_checkpoint_that_does_not_fit_on_the_disk_gets_one_message(largest_file, checkpoint):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, before[1]))
    try:
        with pytest.raises((EvalkitError, OSError), match=r"cannot be written|too large"):
            evalkit.train(checkpoint, **SHORT_RUN | {"steps": 2, "eval_every": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
