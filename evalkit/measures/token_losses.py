"""`evalkit.token_losses`: each scored token beside its loss."""

import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evalkit.errors import EvalkitError
from evalkit.measures.score import Score
from evalkit.measures.walk import reading_of, windows_of
from evalkit.options import ScoreOptions
from evalkit.run.budget import CHUNK_BYTES


def token_table(model: Any, tokenizer: Any, options: ScoreOptions) -> pd.DataFrame:
    """A score keeps its losses, but not its text. So the text is tokenised again, and joined to them."""
    with tempfile.TemporaryDirectory() as scratch:
        score = Score(model, tokenizer, options.model_copy(update={"out": options.out or Path(scratch)}))
        if len(score.wanted) > 1 or score.left_out:
            raise EvalkitError("Token losses are those of one set-up. Give one `ctx`, `extend`, `cache` and `weights`.")
        if (losses := _stored_losses(score)) is None:  # The record came without them, as it does from git.
            score.session.options = score.session.options.model_copy(update={"force": True})
            losses = _stored_losses(score)

    settings, corpus, tokenizer = score.wanted[0].settings, score.session.corpus, score.session.backend.tokenizer
    special, columns = tokenizer.special_tokens(), dict[str, list[Any]]()
    documents = (each for chunk in corpus.chunks(CHUNK_BYTES) for each in tokenizer.encode(chunk, reading_of(settings)))
    for number, document in enumerate(documents, 1):
        # A character of several tokens goes with the first, so each edge moves on to the start of a character.
        starts = np.flatnonzero(np.frombuffer(document.data + b" ", np.uint8) & 0xC0 != 0x80)
        for window in windows_of(document, settings):
            positions = np.arange(window.scored.start, window.scored.stop)
            ids, edges = document.ids[positions], document.edges[window.scored.start : window.scored.stop + 1]
            bounds = pairwise(starts[starts.searchsorted(edges)].tolist())
            texts = (document.data[start:stop].decode(errors="replace") for start, stop in bounds)
            found = {"document": np.full(len(ids), number), "position": positions, "token_id": ids}
            # A chat's marks, such as the one that ends a turn, cover no bytes of its text.
            tokens = [text or special.get(id, "") for text, id in zip(texts, ids, strict=True)]
            found |= {"token": np.array(tokens, object), "context": window.first_context + np.arange(len(ids))}
            for name, values in found.items():
                columns.setdefault(name, []).append(values)
    frame = pd.DataFrame({name: np.concatenate(parts) for name, parts in columns.items()} | {"loss": losses})
    frame.insert(1, "document_name", np.array(corpus.names, object)[frame["document"] - 1])
    return frame


def _stored_losses(score: Score) -> Any:
    (record,), store = score.run(), score.session.store
    try:
        losses = np.load(store.local(f"{record.key}.npy")) if store else None
    except (OSError, ValueError, EOFError):
        losses = None
    is_whole = losses is not None and np.isclose(losses.mean(dtype=np.float64), record.metrics.loss, rtol=1e-9, atol=0)
    return score.session.ranks.from_leader(losses if is_whole else None)
