"""`evalkit train --concepts`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import TrainerCallback, set_seed

from evalkit.backends.local.devices import choose_devices
from evalkit.corpus.documents import Corpus
from evalkit.measures.protocols import sliding
from evalkit.options import ConceptOptions, TrainOptions
from evalkit.records.schema import ConceptRecord, TextInfo
from evalkit.training.concept_models.measure import DEFAULT_CTX, evaluate, record_of, through_windows
from evalkit.training.concept_models.model import DEFAULT_NAME, NORM_WEIGHTS, ConceptConfig, ConceptModel
from evalkit.training.concept_models.sentences import Embeddings, Encoder
from evalkit.training.recipe import fit, run_folder, saving_to

_WATCHED_DOCUMENTS = 20


class _StepNormWeight(TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["model"].norm_weight = NORM_WEIGHTS[state.global_step * len(NORM_WEIGHTS) // state.max_steps]


class _Windows(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, documents: list[Embeddings], ctx: int) -> None:
        self._ctx = ctx
        self._windows = [
            document[window.start : window.stop]
            for document in documents
            for window in sliding(len(document), ctx, ctx // 2, False)
        ]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = self._windows[index]
        padded = F.pad(torch.from_numpy(window), (0, 0, 0, self._ctx - len(window)))
        return {"embeddings": padded[:-1], "labels": padded[1:]}


def fit_concepts(
    settings: ConceptConfig,
    options: TrainOptions,
    folder: Path,
    training: list[Embeddings],
    validation: list[Embeddings],
) -> tuple[ConceptModel, list[dict[str, float]]]:
    set_seed(options.seed)
    scale = float(np.sqrt(np.mean([np.square(document).mean() for document in training])))
    model, ctx = ConceptModel(settings, scale), settings.ctx

    def validate() -> tuple[float, str]:
        predictor = through_windows(model.eval(), ctx, ctx // 2, model.scale.device)
        metrics = evaluate(predictor, validation[:_WATCHED_DOCUMENTS])
        model.train()
        collapse = ", collapsed" if metrics.collapsed else ""
        return metrics.loss, f"cosine {metrics.cosine:.3f}, picks the next sentence in {metrics.accuracy:.1%}{collapse}"

    units = options.batch_size * ctx, "sentences"
    return model, fit(model, _Windows(training, ctx), options, folder, validate, units, (_StepNormWeight(),))


def train_concepts(
    options: TrainOptions, training: Corpus, validation: Corpus
) -> tuple[Path, ConceptRecord, list[dict[str, float]]]:
    name, encoder = options.name or DEFAULT_NAME, Encoder(options.encoder, choose_devices(options.device)[0])
    folder = run_folder(options, name, training, validation, model=encoder.location.fingerprint())
    ctx = options.ctx or DEFAULT_CTX
    embedded = encoder.embed(training, options.progress, enough=options.steps * options.batch_size * ctx)
    held_out = encoder.embed(validation, options.progress)
    settings = ConceptConfig(
        encoder=encoder.location.path,
        encoder_fingerprint=encoder.location.fingerprint(),
        embedding_width=embedded[0].shape[1],
        ctx=ctx,
        name=name,
        trained_on=f"{sum(map(len, embedded)):,} sentences of {TextInfo.of(training).label}",
    )
    model, history = fit_concepts(settings, options, folder, embedded, held_out)
    with saving_to(folder):
        model.save(folder / "final")
    scoring = ConceptOptions(name=name, out=options.out, device=options.device)
    return folder / "final", record_of(model, model.source, scoring, validation, encoder, held_out), history
