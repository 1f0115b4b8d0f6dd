"""Watch any `transformers.Trainer` with the same scorer."""

from typing import Any

from transformers import TrainerCallback

from evalkit.errors import EvalkitError
from evalkit.measures.score import Score, corpus_of
from evalkit.methods.treatments import Treatments
from evalkit.options import ScoreOptions


class ScoreCallback(TrainerCallback):
    """At each evaluation, logs `eval_sliding_loss` and `eval_bits_per_byte`. The options are those of `score`.

    It takes the trainer because only `trainer.log` reaches TensorBoard and the like:
    `trainer.add_callback(ScoreCallback(trainer, tokenizer, limit=5))`.
    """

    def __init__(self, trainer: Any, tokenizer: Any = None, **options: Any) -> None:
        self._trainer, self._tokenizer = trainer, tokenizer or trainer.processing_class
        self._options = ScoreOptions.parse({"out": None, "progress": False} | options)
        contexts = self._options.ctx if isinstance(self._options.ctx, tuple) else ()
        if len(list(Treatments(self._options))) > 1 or len(contexts) > 1:
            raise EvalkitError("The callback logs one loss. Give it one context, and one value for each other option.")
        self._corpus = corpus_of(self._options)  # Now, so that a fault in it does not end the training midway.
        if (trainer.args.metric_for_best_model or "").endswith("bits_per_byte"):
            trainer.args.greater_is_better = False  # Trainer assumes it of any name that does not end in "loss".

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        (record,) = Score(given["model"], self._tokenizer, self._options, self._corpus).run()
        found = {"eval_sliding_loss": record.metrics.loss, "eval_bits_per_byte": record.metrics.bits_per_byte}
        given["metrics"].update(found)  # So that `metric_for_best_model` can name them.
        wanted_log = control.should_log
        self._trainer.log(found)
        control.should_log = wanted_log
