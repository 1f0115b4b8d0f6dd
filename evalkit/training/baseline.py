"""`evalkit train`: a known architecture, trained on your text, ending in a leaderboard row."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from transformers import set_seed

from evalkit.backends.interface import resolve
from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError
from evalkit.keywords import TrainKeywords
from evalkit.measures.score import Score
from evalkit.methods.interface import Target
from evalkit.methods.treatments import Treatment
from evalkit.models.spec import ModelSpec, default_ctx
from evalkit.models.tokens import Tokenizer
from evalkit.models.weights import materialise
from evalkit.options import ScoreOptions, TrainOptions
from evalkit.records.schema import ConceptRecord, ScoreRecord, TextInfo
from evalkit.records.store import atomic_file
from evalkit.run.progress import Progress
from evalkit.training.loss import takes_tiled_loss, tiled_loss
from evalkit.training.recipe import TOKENS, fit, run_folder, saving_to
from evalkit.training.texts import split_texts
lazy from evalkit.training.concept_models.train import train_concepts

_DEFAULT_CTX, _SAMPLE_PROMPT, _SAMPLE_LENGTH = 1024, 8, 24
_WATCHED_BYTES = 60_000


@dataclass(frozen=True)
class Trained:
    folder: Path  # The final checkpoint.
    record: ScoreRecord | ConceptRecord
    history: list[dict[str, float]]


def train(model: Any = None, **options: Unpack[TrainKeywords]) -> Trained:
    """Train a baseline from a model's config or weights; or, with `concepts=True`, a concept model."""
    asked = TrainOptions.parse(options)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise EvalkitError("`train` runs in one process. For more, use ScoreCallback in a Trainer of your own.")
    if asked.concepts == (model is not None):
        raise EvalkitError("Give either --model, whose config or weights to start from, or --concepts.")
    if asked.concepts:
        asked.refuse(["pretrained", "revision", "tokenizer", "trust_remote_code"], "with --concepts")
    else:
        asked.refuse(["encoder"], "without --concepts")
    training, validation = split_texts(asked)
    if asked.concepts:
        return Trained(*train_concepts(asked, training, validation))
    return _train_baseline(str(model), asked, training, validation)


def _train_baseline(name: str, options: TrainOptions, training: Corpus, validation: Corpus) -> Trained:
    shared = options.model_dump(include={"revision", "tokenizer", "trust_remote_code", "device"})
    spec = ModelSpec(name, None, ScoreOptions(**shared), None)
    ctx = options.ctx or default_ctx(spec.info, ScoreOptions(), _DEFAULT_CTX)
    # This also refuses a context that is longer than the model has positions for.
    bos = resolve(spec.info, Target(ctx, None, None), Treatment(), "f32", "auto").settings.bos
    tokenizer = spec.tokenizer
    run_name = options.name or f"{spec.info.name}-{'continued' if options.pretrained else 'scratch'}"
    folder = run_folder(options, run_name, training, validation, model=spec.info.fingerprint)
    tokens = _tokenised(training, tokenizer, folder / TOKENS, options.progress)
    examples = Blocks(tokens, ctx, tokenizer.bos_id() if bos else None)
    set_seed(options.seed)
    model = _trainable(spec, options)
    spec.require_unchanged()
    config = model.config.get_text_config()
    config.trained_ctx = max(ctx, spec.info.trained_ctx or 0) if options.pretrained else ctx
    watched = Corpus.survey(validation.name, None, None, lambda: _first_bytes(validation))
    scoring = {"ctx": ctx, "dtype": "f32", "bos": bos, "device": options.device}

    def validate() -> tuple[float, str]:
        quietly = ScoreOptions.parse(scoring | {"out": None, "progress": False})
        (record,) = Score(model, tokenizer.inner, quietly, watched).run()
        return record.metrics.loss, _sample(model, tokenizer, watched, ctx)

    loss_of = tiled_loss if takes_tiled_loss(model, torch.arange(2, 2 + min(ctx, 16))[None]) else None
    history = fit(model, examples, options, folder, validate, (options.batch_size * ctx, "tokens"), loss_of=loss_of)
    text = TextInfo.of(training).label
    seen = f"{options.steps * options.batch_size * ctx:,} tokens of {text}"
    config.trained_on = f"{seen}, after {spec.info.name}'s own" if options.pretrained else seen
    final = folder / "final"
    with saving_to(final):
        model.save_pretrained(final)
        tokenizer.inner.save_pretrained(final)
    carried_over = options.model_dump(include={"out", "trust_remote_code", "progress"})
    for_the_row = ScoreOptions.parse(scoring | {"name": run_name} | carried_over)
    return Trained(final, Score(str(final.resolve()), None, for_the_row, validation).run()[0], history)


def _trainable(spec: ModelSpec, options: TrainOptions) -> Any:
    config: Any = copy.deepcopy(spec.source.structure.config)
    tokens, known = len(spec.tokenizer.inner), config.get_text_config().vocab_size
    if options.pretrained:
        if options.tokenizer and tokens > known:
            raise EvalkitError(f"The tokenizer has {tokens:,} tokens, and the model knows {known:,}. Use its own.")
        return materialise(spec.source.load(False, torch.device("cpu")), torch.device("cpu")).requires_grad_()
    config.get_text_config().vocab_size = max(known, tokens)
    return spec.source.new_model(config, torch.float32)


class Blocks(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Consecutive blocks of a token stream, each with a BOS first if the model uses one."""

    def __init__(self, tokens: np.ndarray, ctx: int, bos_id: int | None) -> None:
        self._tokens, self._start = tokens, np.array([] if bos_id is None else [bos_id], np.int64)
        self._size = ctx - len(self._start)

    def __len__(self) -> int:
        return len(self._tokens) // self._size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.from_numpy(np.concatenate([self._start, self._tokens[index * self._size :][: self._size]]))
        return {"input_ids": ids, "labels": ids}


def _tokenised(corpus: Corpus, tokenizer: Tokenizer, path: Path, shown: bool) -> np.ndarray:
    """The documents one after another, each ended by an EOS. On disk, because a corpus may be large."""
    eos = tokenizer.inner.eos_token_id
    if not path.exists():
        with atomic_file(path) as file, Progress("Tokenising", shown) as progress:
            for chunk in corpus.chunks(2**21):
                for encoded in tokenizer.encode(chunk):
                    file.write(np.append(encoded.ids, [] if eos is None else [eos]).astype("<i4").tobytes())
                    progress.advance(int(encoded.edges[-1]) / corpus.bytes, len(encoded.ids))
    return np.memmap(path, "<i4", "r")


def _first_bytes(corpus: Corpus) -> Iterator[str]:
    """Enough of the validation text to watch, and little enough to score often."""
    left = _WATCHED_BYTES
    for text in corpus.texts():
        if left > 0:
            yield text[:left]
        left -= len(text)


@torch.no_grad()
def _sample(model: Any, tokenizer: Tokenizer, corpus: Corpus, ctx: int) -> str:
    """A greedy continuation, which draws no random number that training would have had."""
    prompt = tokenizer.encode([next(corpus.texts())[:200]])[0].ids[: min(_SAMPLE_PROMPT, ctx - 1)].tolist()
    ids = torch.tensor([prompt], device=model.device)
    model.eval()
    for _ in range(min(_SAMPLE_LENGTH, ctx - len(prompt))):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    model.train()
    return f"{tokenizer.decode(prompt)!r} goes on {tokenizer.decode(ids[0, len(prompt) :].cpu())!r}"
