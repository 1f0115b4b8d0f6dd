"""The hot path of `score`: requests to per-token losses, in batches of like length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from evalkit.backends.local.engine import Engine
from evalkit.backends.requests import Batch, ScoreRequest, Scores
from evalkit.kernels.eviction import evicting_after
from evalkit.kernels.operators import upload


@dataclass
class _Row:
    """One sequence through the model. It serves every request whose tokens are a prefix of its own."""

    requests: list[int]  # The first of them has the row's own tokens.
    length: int
    first: int  # The earliest position that any of them scores.
    length_class: tuple[int, int]


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, requests: Sequence[ScoreRequest]) -> list[Scores]:
        hidden, targets, places = self.predictions(requests)  # [predictions, width] and [predictions]
        losses = self.engine.head.losses(hidden, targets)  # [predictions], from one tile of logits at a time
        return [Scores(losses[indexes]) for indexes in places]

    def predictions(self, requests: Sequence[ScoreRequest]) -> tuple[Tensor, Tensor, list[np.ndarray]]:
        """The hidden state and target of each distinct prediction in a batch, and each request's indexes into them."""
        rows, vocabulary = self._rows(requests), self.engine.head.vocabulary
        length, first = max(row.length for row in rows), min(row.first for row in rows)

        # Padding goes on the right, where causal attention never looks, so it needs no mask.
        ids = np.zeros((len(rows), length), np.int64)
        # Requests that share a row often ask for the same predictions. Each prediction is coded as one integer,
        # (row, position, target), so that the head computes it once.
        codes: list[np.ndarray] = [np.empty(0)] * len(requests)
        for number, row in enumerate(rows):
            ids[number, : row.length] = requests[row.requests[0]].tokens
            for index in row.requests:
                self.engine.require_known_tokens(request := requests[index])
                positions = number * length + request.first + np.arange(len(request.targets))
                codes[index] = positions * vocabulary + request.targets
        distinct, places = np.unique(np.concatenate(codes), return_inverse=True)
        flat, targets = upload(torch.from_numpy(np.stack(np.divmod(distinct, vocabulary))), self.engine.plan.device)

        with evicting_after(self.engine.context_of(requests[0])):
            hidden = self.engine.body.hidden(torch.from_numpy(ids), first)  # [rows, length - first, width]
        wanted = hidden[flat // length, flat % length - first]  # [predictions, width]
        return wanted, targets, np.split(places, np.cumsum([len(part) for part in codes])[:-1])

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        """Rows go in from the longest down. A batch ends when it is full, or the next row would be mostly padding."""
        plan, fast_paths = self.engine.plan, self.engine.body.fast_paths
        # A processor pays for every padded token. A GPU pays more for a small batch.
        allowed_padding = 0.04 if plan.device.type == "cpu" else 0.2
        rows = sorted(self._rows(requests), key=lambda row: (-row.length, -row.first))
        groups: list[list[_Row]] = []
        for _, alike in groupby(rows, key=lambda row: (row.length_class, fast_paths.pads or row.length)):
            group: list[_Row] = []
            filled = 0
            for row in alike:
                padded = (len(group) + 1) * group[0].length if group else 0
                too_ragged = padded - filled - row.length > max(64, allowed_padding * padded)
                if not group or not fast_paths.batches or padded > plan.batch_tokens or too_ragged:
                    groups.append(group := [])
                    filled = 0
                group.append(row)
                filled += row.length
        batches = [Batch([index for row in group for index in row.requests], self._cost(group)) for group in groups]
        return sorted(batches, key=lambda batch: -batch.cost)

    def _rows(self, requests: Sequence[ScoreRequest]) -> list[_Row]:
        body = self.engine.body
        classes = {length: body.length_class(length) for length in {len(request.tokens) for request in requests}}
        keys = [
            ((classes[len(request.tokens)], self.engine.context_of(request)), request.tokens.tobytes(), index)
            for index, request in enumerate(requests)
        ]
        rows: list[_Row] = []
        carrier = b""
        # In descending order, a sequence comes right after one that it is a prefix of, and can ride on that row.
        for length_class, tokens, index in sorted(keys, reverse=True):
            rides = carrier == tokens or (body.fast_paths.pads and carrier.startswith(tokens))
            if rides and rows[-1].length_class == length_class:
                rows[-1].requests.append(index)
                rows[-1].first = min(rows[-1].first, requests[index].first)
            else:
                rows.append(_Row([index], len(requests[index].tokens), requests[index].first, length_class))
                carrier = tokens
        return rows

    def _cost(self, group: list[_Row]) -> float:
        """About the multiplications: by the layers' weights, in attention, and by the head."""
        shape, length = self.engine.footprint.shape, group[0].length
        each_token = sum(shape.layers) + len(shape.layers) * shape.width * length + 1
        return len(group) * length * each_token + sum(row.length - row.first for row in group) * shape.head
