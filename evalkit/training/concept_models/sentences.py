"""Documents to sentences, and sentences to embeddings."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
lazy from sentence_transformers import SentenceTransformer
lazy from sentencex import segment

from evalkit.corpus.documents import Corpus
from evalkit.errors import EvalkitError, first_line
from evalkit.kernels import operators
from evalkit.models.adapted import require_package
from evalkit.models.location import locate
from evalkit.records.schema import TextInfo
from evalkit.run.progress import Progress

Embeddings = NDArray[np.float32]  # [sentences, width], for one document.
# In characters. Shorter ones are mostly headings and fragments; longer ones, lists that no encoder holds whole.
SHORTEST, LONGEST = 20, 500
_FEWEST_SENTENCES = 4
_AT_ONCE = 1024  # The encoder sorts these by length, so that its batches hold little padding.


def split_sentences(text: str) -> list[str]:
    require_package("sentencex", "concepts", "Splitting sentences")
    sentences = (" ".join(sentence.split()) for sentence in segment("en", text))
    return [sentence for sentence in sentences if SHORTEST <= len(sentence) <= LONGEST]


class Encoder:
    def __init__(self, name: str, device: torch.device) -> None:
        require_package("sentence_transformers", "concepts", "A sentence encoder")
        self.location = locate(name if "/" in name or Path(name).is_dir() else f"sentence-transformers/{name}")
        try:
            self._model: Any = SentenceTransformer(
                self.location.load_path, revision=self.location.commit, device=str(device)
            )
        except Exception as error:
            raise EvalkitError(f"{name} cannot be loaded as a sentence encoder: {first_line(error)}.") from error
        for layer in self._model.modules():
            if type(layer) is nn.Linear and operators.has_onednn(device, layer.weight.dtype):
                packed = operators.pack(layer.weight.detach())
                layer.forward = partial(operators.linear, weight=packed, bias=layer.bias)  # type: ignore[method-assign]

    def embed(self, corpus: Corpus, shown: bool, enough: float = math.inf) -> list[Embeddings]:
        """Documents with too few sentences to choose among are left out, as are those after `enough` sentences."""
        sentences: list[str] = []
        ends = []
        for text in corpus.texts():
            if len(document := split_sentences(text)) >= _FEWEST_SENTENCES:
                sentences += document
                ends.append(len(sentences))
            if len(sentences) >= enough:
                break
        if not sentences:
            raise EvalkitError(f"No document of {corpus.name} has {_FEWEST_SENTENCES} sentences. Give longer ones.")
        parts = []
        with Progress(f"Embedding {TextInfo.of(corpus).label}", shown, "sentences") as progress:
            for start in range(0, len(sentences), _AT_ONCE):
                parts.append(self._model.encode(sentences[start : start + _AT_ONCE], show_progress_bar=False))
                progress.advance(len(parts[-1]) / len(sentences), len(parts[-1]))
        return np.split(np.concatenate(parts, dtype=np.float32), ends[:-1])
