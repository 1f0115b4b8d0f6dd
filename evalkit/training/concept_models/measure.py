"""`evalkit concepts`: how well a model predicts the next sentence's embedding, beside baselines."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evalkit.backends.local import devices
from evalkit.backends.local.memory.meter import PeakMeter
from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError, first_line
from evalkit.keywords import ConceptKeywords
from evalkit.measures.protocols import sliding
from evalkit.models.factory import call_factory
from evalkit.models.limits import parameter_count
from evalkit.models.live import LiveModel
from evalkit.options import DEFAULT_ENCODER, ConceptOptions
from evalkit.records.schema import ConceptMetrics, ConceptRecord, ConceptSettings, ModelInfo, TextInfo, digest
from evalkit.records.store import Store
from evalkit.training.concept_models.model import ConceptModel, concept_losses
from evalkit.training.concept_models.sentences import Embeddings, Encoder
from evalkit.units import parse_path
from evalkit.usercode import names_function, without_folders

DEFAULT_CTX = 32
# Predictions that vary less than this share of what the true embeddings do count as one prediction.
_COLLAPSED_UNDER = 0.01
_RANKED_AT_ONCE = 1024
# From a document's embeddings to a prediction for each but its first.
Predictor = Callable[[Tensor], Tensor]


def concepts(model: Any, **options: Unpack[ConceptKeywords]) -> ConceptRecord:
    """`model` is the folder of a trained concept model, `file.py:factory`, or a live module."""
    asked = ConceptOptions.parse(options)
    corpus, source = open_corpus(asked), None
    if isinstance(model, str | Path) and names_function(str(model)):
        source, model = without_folders(str(model)), call_factory(str(model), asked.model_arg)[0]
    else:
        asked.refuse(["model_arg"], "without a factory")
        if isinstance(model, str | Path):
            model = ConceptModel.load(parse_path(model).resolve())
            source = model.source
    own = model.settings if isinstance(model, ConceptModel) else None
    device = devices.choose_devices(asked.device)[0]
    encoder = Encoder(asked.encoder or (own.encoder if own else DEFAULT_ENCODER), device)
    if own and own.encoder_fingerprint not in (None, encoder.location.fingerprint()) and not asked.encoder:
        raise EvalkitError(f"{own.encoder} has changed since the model was trained. To use it anyway, give --encoder.")
    return record_of(model, source, asked, corpus, encoder, encoder.embed(corpus, asked.progress))


def record_of(
    model: nn.Module,
    source: str | None,
    options: ConceptOptions,
    corpus: Corpus,
    encoder: Encoder,
    documents: list[Embeddings],
) -> ConceptRecord:
    own = model.settings if isinstance(model, ConceptModel) else None
    ctx, device = options.ctx or (own.ctx if own else DEFAULT_CTX), devices.choose_devices(options.device)[0]
    stride = options.stride or ctx // 2
    if ctx < 2 or stride > ctx:
        raise EvalkitError("Give a --ctx of at least 2 sentences, and a --stride of no more than it.")
    fingerprint, source = LiveModel(model).fingerprint(), source or type(model).__name__
    if own is None:  # Users' own code can differ where its weights do not.
        fingerprint = digest(fingerprint, options.name, options.model_arg)
    settings = ConceptSettings(
        encoder=encoder.location.public_name, encoder_fingerprint=encoder.location.fingerprint(), ctx=ctx, stride=stride
    )
    start = time.perf_counter()
    with PeakMeter((device,)) as peak:
        metrics = evaluate(
            through_windows(copy.deepcopy(model).to(device, torch.float32).eval(), ctx, stride, device), documents
        )
        baselines = {name: evaluate(predictor, documents) for name, predictor in baseline_predictors(documents).items()}
        run = devices.describe_run(time.perf_counter() - start, device, peak_memory_bytes=peak.read())
    record = ConceptRecord(
        key=digest("concepts", fingerprint, source, corpus.sha256, settings),
        model=ModelInfo(
            name=options.name or source.removesuffix("/final"),
            source=source,
            fingerprint=fingerprint,
            architecture=type(model).__name__,
            parameters=parameter_count(model),
            trained_on=own.trained_on if own else None,
        ),
        text=TextInfo.of(corpus),
        run=run,
        settings=settings,
        metrics=metrics,
        baselines=baselines,
    )
    if options.out:
        store = Store(parse_path(options.out))
        store.save(record := record if own else store.beside_earlier(record))
    return record


def baseline_predictors(documents: list[Embeddings]) -> dict[str, Predictor]:
    """The scored text's mean is the best constant by MSE. The loss also counts the norm, so it is tried rescaled."""
    embeddings = torch.from_numpy(np.concatenate(documents))
    mean = embeddings.mean(0)
    stretched = F.normalize(mean, dim=0) * embeddings.norm(dim=1).median()
    return {
        "mean embedding": lambda sentences: mean.expand_as(sentences[1:]),
        "mean, at full length": lambda sentences: stretched.expand_as(sentences[1:]),
        "previous sentence": lambda sentences: sentences[:-1],
    }


def through_windows(model: nn.Module, ctx: int, stride: int, device: torch.device) -> Predictor:
    """A predictor that runs the model over a document's sentences in the `sliding` protocol's windows."""
    checked = False

    def run(sentences: Tensor) -> Tensor:
        try:
            with devices.exact_arithmetic(device):
                predicted = model(sentences[None].to(device))
        except RuntimeError as error:
            raise EvalkitError(f"The model failed: {first_line(error)}. Check --encoder and --ctx.") from error
        if not isinstance(predicted, Tensor) or predicted.shape[1:] != sentences.shape:
            raise EvalkitError("A concept model must give one embedding for each that it reads, of the same width.")
        return predicted[0].float().cpu()

    def predict(sentences: Tensor) -> Tensor:
        nonlocal checked
        if not checked:
            _require_causal(run, sentences[:ctx])
            checked = True
        windows = sliding(len(sentences), ctx, stride, bos=False)
        predicted = [run(sentences[window.start : window.stop])[window.first_context - 1 : -1] for window in windows]
        return torch.cat(predicted)

    return predict


def _require_causal(run: Predictor, sentences: Tensor) -> None:
    expected, changed = run(sentences)[:-1], run(torch.cat([sentences[:-1], -sentences[-1:]]))[:-1]
    if (changed - expected).norm() > 1e-4 * expected.norm():
        raise EvalkitError("The model sees the future: changing the last sentence changed its earlier predictions.")


def evaluate(predictor: Predictor, documents: list[Embeddings]) -> ConceptMetrics:
    sentences = [torch.from_numpy(document) for document in documents]
    predictions = [predictor(document) for document in sentences]
    predicted, true = torch.cat(predictions).double(), torch.cat([document[1:] for document in sentences]).double()
    if not predicted.isfinite().all():
        raise EvalkitError("The model's predictions are not finite, so there is no record.")
    ranks = torch.cat([_ranks(*pair) for pair in zip(predictions, sentences, strict=True)])
    spread = float(predicted.var(0).sum() / true.var(0).sum().clamp_min(1e-30))
    return ConceptMetrics(
        **{name: float(values.mean()) for name, values in concept_losses(predicted, true).items()},
        accuracy=float((ranks == 1).double().mean()),
        mean_reciprocal_rank=float(ranks.reciprocal().mean()),
        chance=len(sentences) / len(true),  # A document's n predictions each have n candidates.
        spread=spread,
        collapsed=spread < _COLLAPSED_UNDER,
        sentences_scored=len(true),
    )


def _ranks(predicted: Tensor, sentences: Tensor) -> Tensor:
    """The true next sentence's place among the document's, by cosine. Ties count against it.

    The sentence just read is no candidate, or repeating it would never pick anything else.
    """
    candidates, ranks = F.normalize(sentences.double(), dim=1), []
    for rows in torch.arange(len(predicted)).split(_RANKED_AT_ONCE):
        similarity = (predicted[rows].double() @ candidates.T).scatter_(1, rows[:, None], -torch.inf)
        ranks.append((similarity >= similarity.gather(1, rows[:, None] + 1)).sum(1))
    return torch.cat(ranks).double()
