"""How often intervals cover the truth, and equal rows share a rank, in simulation on the committed losses.

WikiText's 60 validation articles stand for all texts, and each draw takes a few of them, with replacement.
"""

from pathlib import Path

import numpy as np

from evalkit.records.statistics import Resampled
from evalkit.records.store import Store

_RESULTS = Path(__file__).parent.parent / "results"


def real_losses() -> tuple[np.ndarray, np.ndarray]:
    """[rows, articles] nats and bytes, of ten runs in F32."""
    scores = [one for one in Store(_RESULTS).records() if one.kind == "score" and one.settings.dtype == "f32"]
    whole = [one.blocks for one in scores if (one.text.name, one.text.documents) == ("wikitext-103", 60)][:10]
    return np.array([one.nats for one in whole]), np.array([one.bytes for one in whole])


def simulate(nats: np.ndarray, sizes: np.ndarray, documents: int, draws: int) -> dict[str, float]:
    random, truth = np.random.default_rng(documents), nats.sum(axis=1) / sizes.sum(axis=1)
    # Each row keeps its own ups and downs from article to article, but over all articles the rows are equal.
    levelled = nats - (truth - truth.mean())[:, None] * sizes
    rows, covered, differences, one_rank = range(len(nats)), [], [], []
    for _ in range(draws):
        drawn = random.integers(nats.shape[1], size=documents)
        found = Resampled(levelled[:, drawn], sizes[:, drawn])
        covered += [abs(one.value - truth.mean()) <= one.margin for one in map(found.estimate, rows)]
        differences += [not found.difference(row - 1, row).is_significant for row in rows]
        one_rank.append(set(found.ranks()) == {1})
    return {
        "Value covered": np.mean(covered),
        "Difference covered": np.mean(differences),
        "One rank": np.mean(one_rank),
    }


if __name__ == "__main__":
    from benchmarks.common import show

    losses = real_losses()
    results = {documents: simulate(*losses, documents, 4000) for documents in (3, 4, 5, 10, 19, 20, 60)}
    table = [{"Documents": n} | {name: f"{share:.1%}" for name, share in its.items()} for n, its in results.items()]
    show("4,000 draws", table)
