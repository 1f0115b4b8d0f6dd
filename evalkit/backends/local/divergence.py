"""Two models on the same requests: their losses, and how far their predictions lie apart. No logits are kept."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from evalkit.backends.local.engine import Engine
from evalkit.backends.local.head import Head, RunningSoftmax, log_sums_and_losses
from evalkit.backends.local.scorer import Scorer
from evalkit.backends.requests import Batch, Divergences, ScoreRequest
from evalkit.kernels.operators import upload

_LOGITS_AT_ONCE = 2**22
# Besides each model's own tile: their difference, and the rows whose likeliest token is looked for.
WORKING_BYTES = 2 * 4 * _LOGITS_AT_ONCE


class Comparer:
    def __init__(self, first: Engine, second: Engine) -> None:
        self._scorers = Scorer(first), Scorer(second)

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        """Batches that suit both models: the first's, cut again by the second."""
        first, second = self._scorers
        return [
            Batch([batch.requests[index] for index in part.requests], part.cost)
            for batch in first.batches(requests)
            for part in second.batches([requests[index] for index in batch.requests])
        ]

    def run(self, requests: Sequence[ScoreRequest]) -> list[Divergences]:
        (hidden, targets, places), (other_hidden, _, other_places) = (s.predictions(requests) for s in self._scorers)
        rows = upload(torch.from_numpy(np.concatenate(places)), hidden.device)
        other_rows = upload(torch.from_numpy(np.concatenate(other_places)), other_hidden.device)
        first, second = (scorer.engine.head for scorer in self._scorers)
        (height, width), (other_height, other_width) = first.tile_shape, second.tile_shape
        width, shared = min(width, other_width), min(first.vocabulary, second.vocabulary)
        step = min(height, other_height)
        if hidden.is_cpu:  # A GPU takes whole tiles, and the plan of each model there allows for a spare one.
            step = min(step, max(16, _LOGITS_AT_ONCE // width))
        parts = [
            _divergence(
                _Side(first, hidden[mine], targets[mine], width, shared),
                _Side(second, other_hidden[theirs], targets[mine], width, shared),
                math.ceil(shared / width),
            )
            for mine, theirs in zip(rows.split(step), other_rows.split(step), strict=True)
        ]
        values = _finished(torch.cat(parts, dim=1)).float().numpy()  # [4, predictions]
        by_request = np.split(values, np.cumsum([len(indexes) for indexes in places])[:-1], axis=1)
        return [Divergences(losses, second_losses, kl, agrees > 0) for losses, second_losses, kl, agrees in by_request]


class _Side:
    """One model's logits for some rows, in strips that are cut at the same columns as the other's."""

    def __init__(self, head: Head, hidden: Tensor, targets: Tensor, width: int, shared: int) -> None:
        self.softmax, self.likeliest = RunningSoftmax(targets), torch.zeros_like(targets[:, None])
        self._top = torch.full_like(self.softmax.total, -torch.inf)
        self.strips: Iterator[tuple[int, Tensor]] = (
            (start, tile[:, start - columns.start : stop - columns.start].to(targets.device))
            for _, columns, tile in head.tiles(hidden)
            for start, stop in pairwise(_cuts(columns, width, shared))
        )

    def add(self, start: int, logits: Tensor) -> Tensor:
        if logits.is_cpu:  # `argmax` is slow there, and after the first strips few rows need it.
            top = logits.amax(1, keepdim=True)
            higher = (top > self._top).nonzero()[:, 0]
            self.likeliest[higher], self._top[higher] = start + logits[higher].argmax(1, keepdim=True), top[higher]
        else:  # Finding those rows would make the host wait.
            top, place = logits.max(1, keepdim=True)
            self.likeliest = torch.where(top > self._top, start + place, self.likeliest)
            self._top = torch.maximum(self._top, top)
        return self.softmax.add(slice(None), start, logits, top)


def _cuts(columns: slice, width: int, shared: int) -> list[int]:
    inside = [shared] if columns.start < shared < columns.stop else []
    return sorted({*range(columns.start, columns.stop, width), *inside, columns.stop})


def _divergence(first: _Side, second: _Side, shared_strips: int) -> Tensor:
    """The sums that `_finished` needs, [15, rows].

    With p the first model's probabilities, KL = sum(p * (logits - other logits)) - log-sum-exp + other log-sum-exp.
    Each term can be summed strip by strip.
    """
    weighted = torch.zeros_like(first.softmax.total)
    for (start, logits), (_, other_logits) in islice(zip(first.strips, second.strips, strict=False), shared_strips):
        apart = logits - other_logits
        if not start:  # One model's logits may all lie far above the other's, which would cost the sum its digits.
            offset = (logits.amax(1, keepdim=True) - other_logits.amax(1, keepdim=True)).nan_to_num(0, 0, 0)
        apart.sub_(offset)
        second.add(start, other_logits)
        weighted.mul_(first.add(start, logits)).add_(apart.mul_(logits).nansum(1, keepdim=True))
        del logits, other_logits, apart  # Before the next tiles are made.
    over_shared = [first.softmax.state(), second.softmax.state()]
    mean = weighted / first.softmax.total
    for side in (first, second):  # One head may be padded further, with rows that are no tokens.
        for strip in side.strips:
            side.add(*strip)
    others = torch.cat([mean, offset, (first.likeliest == second.likeliest).float()], dim=1).T
    return torch.cat([*over_shared, first.softmax.state(), second.softmax.state(), others])


def _finished(sums: Tensor) -> Tensor:
    """[4, rows]: both losses, KL(first || second), and 1 where the likeliest tokens agree."""
    *states, (mean, offset, agree) = sums.cpu().double().split(3)
    (log_sums, _), (other_log_sums, _), (_, losses), (_, other_losses) = map(log_sums_and_losses, states)
    return torch.stack([losses, other_losses, (mean + offset - log_sums + other_log_sums).clamp_(min=0), agree])
