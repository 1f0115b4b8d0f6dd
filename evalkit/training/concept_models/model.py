"""A small concept model: a projection in, a causal decoder, a projection out; and its loss."""

from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

from evalkit.errors import EvalkitError, first_line
from evalkit.records.store import slug, write_atomically

DEFAULT_NAME = "concept-model"
MSE_SHARE = 0.7
NORM_WEIGHTS = (0.1, 0.2, 0.3, 0.4, 0.5)  # The norm error's weight in each fifth of training. Results use the last.
_CONFIG, _WEIGHTS = "concept_config.json", "model.safetensors"


def concept_losses(predicted: Tensor, true: Tensor, norm_weight: float = NORM_WEIGHTS[-1]) -> dict[str, Tensor]:
    """The loss and its three terms, for each sentence."""
    mse = (predicted - true).square().mean(-1)
    cosine = F.cosine_similarity(predicted, true, dim=-1)
    norm_error = (predicted.norm(dim=-1) - true.norm(dim=-1)).abs()
    loss = MSE_SHARE * mse + (1 - MSE_SHARE) * (1 - cosine) + norm_weight * norm_error
    return {"mse": mse, "cosine": cosine, "norm_error": norm_error, "loss": loss}


class ConceptConfig(BaseModel):
    encoder: str
    embedding_width: int
    ctx: int
    name: str = DEFAULT_NAME
    width: int = 256
    layers: int = 2
    trained_on: str | None = None
    encoder_fingerprint: str | None = None


class ConceptModel(nn.Module):
    """[batch, sentences, width] embeddings to a prediction of each one's successor."""

    scale: Tensor

    def __init__(self, settings: ConceptConfig, scale: float = 1.0) -> None:
        super().__init__()
        self.settings, self.norm_weight = settings, NORM_WEIGHTS[0]
        decoder = LlamaConfig(
            vocab_size=1,
            hidden_size=settings.width,
            intermediate_size=2 * settings.width,
            num_hidden_layers=settings.layers,
            num_attention_heads=max(1, settings.width // 64),
            max_position_embeddings=settings.ctx,
            bos_token_id=None,
            eos_token_id=None,
            use_cache=False,
        )
        # The size of a typical coordinate, so that the network works on values near 1 for any encoder.
        self.register_buffer("scale", torch.tensor(scale))
        self.project_in = nn.Linear(settings.embedding_width, settings.width)
        self.decoder = LlamaModel(decoder)
        self.project_out = nn.Linear(settings.width, settings.embedding_width)

    def forward(self, embeddings: Tensor, labels: Tensor | None = None) -> Any:
        """With `labels`, the training loss over those that are not padding (all zeros)."""
        hidden = self.decoder(inputs_embeds=self.project_in(embeddings / self.scale)).last_hidden_state
        predicted = self.project_out(hidden) * self.scale
        if labels is None:
            return predicted
        real = labels.any(-1)
        return {"loss": concept_losses(predicted[real], labels[real], self.norm_weight)["loss"].mean()}

    @property
    def source(self) -> str:
        """The folder that `train` would save it to by default. Records give this, as the real path may be private."""
        return f"{slug(self.settings.name)}/final"

    def save(self, folder: Path) -> None:
        write_atomically(folder / _CONFIG, self.settings.model_dump_json(indent=1))
        save_model(self, str(folder / _WEIGHTS))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            model = cls(ConceptConfig.model_validate_json((folder / _CONFIG).read_bytes()))
            load_model(model, folder / _WEIGHTS)
        except Exception as error:
            raise EvalkitError(
                f"{folder} is no concept model: {first_line(error)}. Give the final folder of "
                "`evalkit train --concepts`, or file.py:factory."
            ) from error
        return model
