"""`evalkit.token_losses`: each scored token beside its loss."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalkit.backends.requests import Losses
from evalkit.errors import EvalkitError
from evalkit.measures.score import Score
from evalkit.measures.walk import reading_of, windows_of
from evalkit.measures.windows import Window
from evalkit.models.tokens import Encoded
from evalkit.options import ScoreOptions
from evalkit.run.budget import CHUNK_BYTES


@dataclass(frozen=True)
class ScoredDocument:
    """Each array has a value for each token that was scored."""

    number: int  # From 1.
    name: str
    document: Encoded
    special: dict[int, str]  # The tokenizer's marks, by id.
    positions: NDArray[np.int64]
    window_starts: NDArray[np.int64]
    has_bos: NDArray[np.int64]  # 1 where its window began with a BOS.
    starts: NDArray[np.int64]  # In bytes. A character of several tokens goes with the first.
    stops: NDArray[np.int64]
    losses: Losses

    def text(self, index: int) -> str:
        """A chat's marks, such as the one that ends a turn, cover no bytes of its text."""
        covered = self.document.data[self.starts[index] : self.stops[index]].decode(errors="replace")
        return covered or self.special.get(int(self.document.ids[self.positions[index]]), "")

    def window_of(self, index: int) -> Window:
        """Its window, as far as the model had read it."""
        position = int(self.positions[index])
        return Window(int(self.window_starts[index]), position, range(position, position), bool(self.has_bos[index]))


def scored_documents(score: Score, losses: Losses) -> Iterator[ScoredDocument]:
    """A score keeps its losses, but not its text. So the text is tokenised again, and joined to them."""
    settings, corpus, tokenizer = score.wanted[0].settings, score.session.corpus, score.session.backend.tokenizer
    special, done = tokenizer.special_tokens(), 0
    documents = (each for chunk in corpus.chunks(CHUNK_BYTES) for each in tokenizer.encode(chunk, reading_of(settings)))
    for number, (name, document) in enumerate(zip(corpus.names, documents, strict=True), 1):
        windows = list(windows_of(document, settings))
        positions = np.concatenate(
            [np.arange(0), *(np.arange(each.scored.start, each.scored.stop) for each in windows)]
        )
        of_windows = np.array([(each.start, each.bos) for each in windows], int).reshape(-1, 2)
        window_starts, has_bos = np.repeat(of_windows, [len(each.scored) for each in windows], axis=0).T
        characters = np.flatnonzero(np.frombuffer(document.data + b" ", np.uint8) & 0xC0 != 0x80)
        starts, stops = (characters[characters.searchsorted(document.edges[positions + side])] for side in (0, 1))
        own = losses[done : (done := done + len(positions))]
        yield ScoredDocument(number, name, document, special, positions, window_starts, has_bos, starts, stops, own)


def token_table(model: Any, tokenizer: Any, options: ScoreOptions) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        score = Score(model, tokenizer, options.model_copy(update={"out": options.out or Path(scratch)}))
        if len(score.wanted) > 1 or score.left_out:
            raise EvalkitError("Token losses are those of one set-up. Give one `ctx`, `extend`, `cache` and `weights`.")
        if (losses := _stored_losses(score)) is None:  # The record came without them, as it does from git.
            score.session.options = score.session.options.model_copy(update={"force": True})
            losses = _stored_losses(score)

    columns = dict[str, list[Any]]()
    for each in scored_documents(score, losses):
        count = len(each.positions)
        found = {"document": np.full(count, each.number), "document_name": np.full(count, each.name, object)}
        found |= {"position": each.positions, "token_id": each.document.ids[each.positions]}
        found["token"] = np.array(list(map(each.text, range(count))), object)
        found |= {"context": each.positions - each.window_starts + each.has_bos, "loss": each.losses}
        for name, values in found.items():
            columns.setdefault(name, []).append(values)
    return pd.DataFrame({name: np.concatenate(parts) for name, parts in columns.items()})


def _stored_losses(score: Score) -> Any:
    (record,), store = score.run(), score.session.store
    return score.session.ranks.from_leader(store.losses(record) if store else None)
