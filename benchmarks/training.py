"""What `evalkit train` must beat: a unigram model in loss, and a stock Trainer in speed."""

import sys
from argparse import Namespace

import numpy as np

from benchmarks.common import run_parts, show
from benchmarks.processes import run_measured
from evalkit.models.checkpoint import load_tokenizer
from evalkit.models.location import locate
from evalkit.options import TrainOptions
from evalkit.training.texts import split_texts
from evalkit.units import MIB

_STEPS, _BATCH, _CTX = 8, 8, 1024
# The same model, tokens and optimiser for both. It prints the seconds of a step, the first aside.
_TRAINING = f"""
import sys, time, numpy, torch, transformers
from evalkit.cli.process import keep_freed_memory
from evalkit.training.baseline import Blocks
from evalkit.training.loss import tiled_loss
which, name, device, folder = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
class Tiled(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return tiled_loss(model, inputs["input_ids"])
ends = []
class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())
keep_freed_memory()
arguments = transformers.TrainingArguments(
    folder, max_steps={_STEPS}, per_device_train_batch_size={_BATCH}, use_cpu=device == "cpu", save_strategy="no"
)
examples = Blocks(numpy.random.default_rng(0).integers(50_000, size={_STEPS * _BATCH * _CTX}), {_CTX}, None)
(Tiled if which == "evalkit" else transformers.Trainer)(model, arguments, None, examples, callbacks=[Clock()]).train()
print(numpy.median(numpy.diff(ends)))
"""


def unigram(given: Namespace) -> None:
    """Its smoothing is chosen on the validation text itself, which favours it."""
    tokenizer = load_tokenizer(locate("pythia-14m"), False)
    training, validation = (
        [one.ids for one in tokenizer.encode(list(corpus.texts()))]
        for corpus in split_texts(TrainOptions(split="test"))
    )
    counts = np.bincount(np.concatenate(training), minlength=len(tokenizer.inner))
    targets = np.concatenate([ids[1:] for ids in validation])  # Those that `score` predicts.
    losses = {
        added: -np.log((counts[targets] + added) / (counts + added).sum()).mean() for added in np.geomspace(0.01, 2, 40)
    }
    best = min(losses, key=losses.get)
    row = {"Trained on": f"{counts.sum():,}", "Scored": f"{len(targets):,}", "Added to each count": f"{best:.2f}"}
    show("A unigram model of WikiText's test split, on its validation split", [row | {"Loss": f"{losses[best]:.4f}"}])


def speed(given: Namespace) -> None:
    model, rows = locate((given.models or ["pythia-14m"])[0]).path, []
    for which in ("stock", "evalkit"):
        run = run_measured([sys.executable, "-c", _TRAINING, which, model, given.device, given.scratch])
        rate = _BATCH * _CTX / float(run.stdout.split()[-1])
        rows.append({"Loss": which, "Tokens/s": f"{rate:,.0f}", "Peak MiB": f"{run.peak_bytes / MIB:,.0f}"})
    show(f"Training {model} on batches of {_BATCH} by {_CTX} tokens", rows)


if __name__ == "__main__":
    run_parts([unigram, speed], __doc__)
