"""The recipe, on `transformers.Trainer`: AdamW, linear warm-up, cosine decay to a floor, and clipping."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from evalkit.backends.local.devices import choose_devices
from evalkit.corpus.documents import Corpus
from evalkit.corpus.folders import natural_order
from evalkit.errors import EvalkitError, first_line
from evalkit.options import TrainOptions
from evalkit.records.store import UNFINISHED, slug, write_atomically
from evalkit.report import figures, plots
from evalkit.run.progress import Progress
from evalkit.units import parse_path

log = logging.getLogger(__name__)

WEIGHT_DECAY, LARGEST_GRADIENT_NORM = 0.1, 1.0
_RECIPE = {"pretrained", "steps", "batch_size", "ctx", "initial_lr", "peak_lr", "final_lr", "warmup", "seed"}
_LOGS_PER_EVALUATION = 10
TOKENS = "tokens.bin"
# Returns the validation loss and some text to show beside it.
Validate = Callable[[], tuple[float, str]]
Loss = Callable[[nn.Module, Tensor], Tensor]


def learning_rate(step: int, options: TrainOptions) -> float:
    """The rate for update number `step`, counted from 0. The last update has `final_lr`."""
    warmup = options.steps // 20 if options.warmup is None else options.warmup
    if step < warmup:
        return options.initial_lr + (options.peak_lr - options.initial_lr) * step / warmup
    progress = min(1.0, (step - warmup) / max(1, options.steps - 1 - warmup))
    return options.final_lr + (options.peak_lr - options.final_lr) * (1 + math.cos(math.pi * progress)) / 2


def run_folder(options: TrainOptions, name: str, training: Corpus, validation: Corpus, model: str) -> Path:
    """A folder belongs to one run, so that no other resumes from it or overwrites it."""
    folder = parse_path(options.run_dir or Path("runs", slug(name)))
    inputs = {"model": model, "data": training.sha256, "validation": validation.sha256}
    recipe = options.model_dump(include=_RECIPE) | inputs
    path = folder / "recipe.json"
    if path.exists():
        before = json.loads(path.read_text())
        if changed := [name for name, value in recipe.items() if before.get(name) != value]:
            if any(entry.is_dir() for entry in folder.iterdir()):  # It got as far as a checkpoint.
                raise EvalkitError(
                    f"{folder} holds a run that differs in {changed[0]}. Give another --name or --run-dir."
                )
            (folder / TOKENS).unlink(missing_ok=True)
    elif folder.exists() and any(entry.suffix != UNFINISHED for entry in folder.iterdir()):
        raise EvalkitError(f"{folder} holds other files. Give another --name or --run-dir.")
    write_atomically(path, json.dumps(recipe, indent=1) + "\n")
    return folder


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """safetensors, tokenizers and `torch.save` each report a full disk in their own way, and none as an OSError."""
    try:
        yield
    except Exception as error:
        is_write_error = re.search(r"\(os error|inline_container|PytorchStream|iostream error", str(error))
        if not (is_write_error or isinstance(error, SafetensorError)):
            raise
        raise EvalkitError(
            f"A checkpoint cannot be written to {folder}: {first_line(error)}. "
            "Make room there, and the same command goes on."
        ) from error


class _OnOneDevice(TrainingArguments):
    """Trainer would give every GPU that it sees a batch of its own, and so train on more tokens than were asked."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


class _Trainer(Trainer):
    """Validates with evalkit's own measures, not on a data set of examples."""

    validate: Validate
    units: tuple[int, str]  # What one step trains on, such as (8192, "tokens").
    loss_of: Loss | None
    progress: Progress

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self.loss_of:
            return self.loss_of(model, inputs["input_ids"])
        return super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.progress.advance(1 / self.state.max_steps, self.units[0])
        return loss

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        step, (each_step, unit) = self.state.global_step, self.units
        loss, sample = self.validate()
        training = next((entry["loss"] for entry in reversed(self.state.log_history) if "loss" in entry), math.nan)
        seen = f"{step * each_step:,} {unit}"
        log.info("Step %d, %s: training loss %.4f, validation loss %.4f\n  %s", step, seen, training, loss, sample)
        self.log(metrics := {"eval_loss": loss})
        self.control.should_evaluate = False
        return metrics


class _EndWithEvaluation(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == state.max_steps:
            control.should_log = control.should_evaluate = True
            control.should_save = False  # Trainer would go on from such a checkpoint for one step too many.


def fit(
    model: nn.Module,
    examples: Any,
    options: TrainOptions,
    folder: Path,
    validate: Validate,
    units: tuple[int, str],
    callbacks: tuple[Any, ...] = (),
    loss_of: Loss | None = None,
) -> list[dict[str, float]]:
    """Train, or go on from the folder's last whole checkpoint. Returns the log. `units` is what one step sees."""
    if options.warmup and options.warmup >= options.steps:
        raise EvalkitError(
            f"A warm-up of {options.warmup} steps never ends in {options.steps}. Use a shorter --warmup."
        )
    interval = options.eval_every or max(1, options.steps // 10)
    arguments = _OnOneDevice(
        output_dir=str(folder),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.peak_lr,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=LARGEST_GRADIENT_NORM,
        logging_steps=max(1, interval // _LOGS_PER_EVALUATION),
        logging_nan_inf_filter=False,
        eval_strategy="steps",
        eval_steps=interval,
        save_steps=interval,
        save_total_limit=2,
        seed=options.seed,
        use_cpu=choose_devices(options.device)[0].type == "cpu",
        dataloader_drop_last=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
    )
    if len(examples) < options.batch_size:
        raise EvalkitError(f"The text makes only {len(examples)} examples. Use a smaller --ctx or --batch-size.")
    trainer = _Trainer(
        model, arguments, train_dataset=examples, eval_dataset=[], callbacks=[_EndWithEvaluation(), *callbacks]
    )
    trainer.validate, trainer.units, trainer.loss_of = validate, units, loss_of
    trainer.remove_callback(PrinterCallback)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.create_optimizer(), lambda step: learning_rate(step, options) / options.peak_lr
    )
    last, done = _last_checkpoint(folder)
    with Progress(folder.name, options.progress, units[1]) as trainer.progress:
        if last:
            log.info("Going on from %s.", last)
            _load_renamed_weights(model, last)
            trainer.progress.advance(done / options.steps, 0, resumed=True)
        with saving_to(folder):
            trainer.train(resume_from_checkpoint=last)
    write_atomically(folder / "training.png", figures.as_bytes(plots.training(trainer.state.log_history, folder.name)))
    return trainer.state.log_history


def _last_checkpoint(folder: Path) -> tuple[str | None, int]:
    """The last complete checkpoint and its step. Trainer writes its state last, so a readable one proves the rest."""
    for state in sorted(folder.glob("checkpoint-*/trainer_state.json"), key=natural_order, reverse=True):
        with suppress(ValueError):
            return str(state.parent), json.loads(state.read_bytes())["global_step"]
    return None, 0


def _load_renamed_weights(model: nn.Module, checkpoint: str) -> None:
    """`save_pretrained` gives some tensors older names, which Trainer skips on resuming and `from_pretrained` maps."""
    if isinstance(model, PreTrainedModel):
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=torch.float32).state_dict())
