"""Jobs to per-token losses, in batches of like length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from evalkit.engine.engine import Engine
from evalkit.engine.jobs import Batch, Job, Values
from evalkit.errors import EvalkitError


@dataclass
class _Pass:
    """One sequence through the model. It serves every job whose tokens are a prefix of its own."""

    jobs: list[int]
    length: int
    first: int
    length_class: int


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        plan, shortcuts = self.engine.plan, self.engine.body.shortcuts
        # A processor pays for every padded token. A GPU pays more for a small batch.
        allowed_padding = 0.04 if plan.device.type == "cpu" else 0.2
        passes = sorted(self._passes(jobs), key=lambda one: (-one.length, -one.first))
        groups: list[list[_Pass]] = []
        for _, alike in groupby(passes, key=lambda one: one.length_class if shortcuts.pads else one.length):
            group: list[_Pass] = []
            filled = 0
            for one in alike:
                padded = (len(group) + 1) * group[0].length if group else 0
                too_ragged = padded - filled - one.length > max(64, allowed_padding * padded)
                if not group or not shortcuts.batches or padded > plan.batch_tokens or too_ragged:
                    groups.append(group := [])
                    filled = 0
                group.append(one)
                filled += one.length
        batches = [Batch([job for one in group for job in one.jobs], self._cost(group)) for group in groups]
        return sorted(batches, key=lambda batch: -batch.cost)

    def run(self, jobs: Sequence[Job]) -> list[Values]:
        hidden, targets, places = self.predictions(jobs)
        losses = self.engine.head.losses(hidden, targets)
        return [losses[its] for its in places]

    def predictions(self, jobs: Sequence[Job]) -> tuple[Tensor, Tensor, list[np.ndarray]]:
        """The hidden state and target of each distinct prediction in a batch, and each job's places among them."""
        passes, vocabulary = self._passes(jobs), self.engine.head.vocabulary
        length, first = max(one.length for one in passes), min(one.first for one in passes)
        # Padding goes on the right, where causal attention never looks, so it needs no mask.
        ids = np.zeros((len(passes), length), np.int64)
        codes: list[np.ndarray] = [np.empty(0)] * len(jobs)
        for row, one in enumerate(passes):
            ids[row, : one.length] = jobs[one.jobs[0]].tokens
            for index in one.jobs:
                job = jobs[index]
                require_known_tokens(job, vocabulary)
                codes[index] = (row * length + job.first + np.arange(len(job.targets))) * vocabulary + job.targets
        distinct, places = np.unique(np.concatenate(codes), return_inverse=True)
        positions, targets = torch.from_numpy(np.stack(np.divmod(distinct, vocabulary))).to(self.engine.plan.device)
        hidden = self.engine.body.hidden(torch.from_numpy(ids), first)
        wanted = hidden[positions // length, positions % length - first]
        return wanted, targets, np.split(places, np.cumsum([len(its) for its in codes])[:-1])

    def _passes(self, jobs: Sequence[Job]) -> list[_Pass]:
        body = self.engine.body
        classes = {length: body.length_class(length) for length in {len(job.tokens) for job in jobs}}
        # In this order, a sequence comes right after one that it is a prefix of.
        order = sorted(((classes[len(j.tokens)], j.tokens.tobytes(), i) for i, j in enumerate(jobs)), reverse=True)
        passes: list[_Pass] = []
        carrier = b""
        for length_class, tokens, index in order:
            rides = carrier == tokens or (body.shortcuts.pads and carrier.startswith(tokens))
            if rides and passes[-1].length_class == length_class:
                passes[-1].jobs.append(index)
                passes[-1].first = min(passes[-1].first, jobs[index].first)
            else:
                passes.append(_Pass([index], len(jobs[index].tokens), jobs[index].first, length_class))
                carrier = tokens
        return passes

    def _cost(self, group: list[_Pass]) -> float:
        shape, length = self.engine.footprint.shape, group[0].length
        each_token = sum(shape.layers) + len(shape.layers) * shape.width * length + 1
        return len(group) * length * each_token + sum(one.length - one.first for one in group) * shape.head


def require_known_tokens(job: Job, vocabulary: int) -> None:
    largest = max(job.tokens.max(), job.targets.max())
    if largest >= vocabulary:
        raise EvalkitError(
            f"The text has token {largest}, but the model knows only {vocabulary}. Use the model's own tokenizer."
        )
