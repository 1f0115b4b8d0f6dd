"""Two models on the same jobs: their losses, and how far their predictions lie apart. No logits are kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evalkit.engine.engine import Engine
from evalkit.engine.jobs import Batch, Job, Values
from evalkit.engine.scorer import Scorer

_LOGITS_AT_ONCE = 2**22
# Each model's logits and log-probabilities, and two temporaries.
WORKING_BYTES = 6 * 4 * _LOGITS_AT_ONCE


class Comparer:
    """A job's result is four runs of values: each model's losses, the KL divergence, and top-1 agreement."""

    def __init__(self, first: Engine, second: Engine) -> None:
        self.engine = second  # Planned last, so its prediction covers both.
        self._scorers = Scorer(first), Scorer(second)

    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        """Batches that suit both models: the first's, cut again by the second."""
        first, second = self._scorers
        return [
            Batch([batch.jobs[index] for index in part.jobs], part.cost)
            for batch in first.batches(jobs)
            for part in second.batches([jobs[index] for index in batch.jobs])
        ]

    def run(self, jobs: Sequence[Job]) -> list[Values]:
        (hidden, targets, places), (other_hidden, _, other_places) = (one.predictions(jobs) for one in self._scorers)
        rows, other_rows = (torch.from_numpy(np.concatenate(its)) for its in (places, other_places))
        first, second = (scorer.engine.head for scorer in self._scorers)
        step = max(16, _LOGITS_AT_ONCE // max(first.vocabulary, second.vocabulary))
        parts = [
            divergence(first.logits(hidden[mine]), second.logits(other_hidden[theirs]), targets[mine])
            for mine, theirs in zip(rows.split(step), other_rows.split(step), strict=True)
        ]
        values = torch.cat(parts, dim=1).cpu().numpy()
        return [part.ravel() for part in np.split(values, np.cumsum([len(its) for its in places])[:-1], axis=1)]


def divergence(logits: Tensor, other_logits: Tensor, targets: Tensor) -> Tensor:
    """[4, rows]: both losses, KL(first || second), and 1 where the likeliest tokens agree."""
    log_p, log_q = logits.log_softmax(1), other_logits.to(logits.device).log_softmax(1)
    losses = [-side.gather(1, targets[:, None])[:, 0] for side in (log_p, log_q)]
    agree = (log_p.argmax(1) == log_q.argmax(1)).float()
    if log_p.shape != log_q.shape:  # One head is padded further, with rows that are no tokens.
        shared = min(log_p.shape[1], log_q.shape[1])
        log_p, log_q = log_p[:, :shared].log_softmax(1), log_q[:, :shared].log_softmax(1)
    kl = log_p.exp().mul_(log_q.neg_().add_(log_p)).nan_to_num_(0.0, torch.inf).sum(1)
    return torch.stack([*losses, kl.clamp_(min=0), agree])
