"""Counts the work in a run's requests as the local back end does it, with what they share read only once."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from torch import nn

from evalkit.backends.interface import Capability, Work, Workload
from evalkit.backends.prompt_order import shared_length
from evalkit.backends.requests import GenerateRequest, ScoreRequest
from evalkit.models.rope import frequency_class

# Inputs share a pass or a cache only if this gives the same for their lengths.
LengthClass = Callable[[int], int]


def counter(structure: nn.Module, workload: Workload) -> Callable[[Sequence[Any]], Work]:
    """What counts the requests that are sent together. It supposes that every fast path will hold."""
    if Capability.GENERATE in workload.needs:
        return partial(_total, partial(_prompts, _length_class(structure, workload)))
    return partial(_total, partial(_windows, _length_class(structure, workload), bool(workload.piece)))


def _total(each: Callable[[Sequence[Any]], Iterable[Work]], requests: Sequence[Any]) -> Work:
    return sum(each(requests), Work())


def _length_class(structure: nn.Module, workload: Workload) -> LengthClass:
    method, settings = workload.set_up.method, workload.set_up.settings
    if method.adds_users_code:
        return lambda length: 0 if method.supports_padding else length
    if not (settings.extension.is_unpatched or method.replaces_attention):  # It may make RoPE depend on the length.
        method.install(structure := copy.deepcopy(structure), settings.trained_ctx)
    return cache(partial(frequency_class, structure))


def _windows(length_class: LengthClass, in_pieces: bool, requests: Sequence[ScoreRequest]) -> Iterator[Work]:
    """A window rides on a longer one that begins with it. A document in pieces is read up to its last prediction."""
    rows: list[list[ScoreRequest]] = []
    carrier = 0, b""
    keyed = [((length_class(len(request.tokens)), request.tokens.tobytes()), request) for request in requests]
    for key, request in sorted(keyed, key=lambda pair: pair[0], reverse=True):
        if not (key == carrier or (not in_pieces and key[0] == carrier[0] and carrier[1].startswith(key[1]))):
            rows.append([])
            carrier = key
        rows[-1].append(request)
    for row in rows:
        is_predicted = np.zeros(len(row[0].tokens), bool)
        for request in row:
            is_predicted[request.first : request.first + len(request.targets)] = True
        last = max(request.first + len(request.targets) for request in row)
        yield Work.of(last if in_pieces else len(is_predicted), int(is_predicted.sum()))


def _prompts(length_class: LengthClass, requests: Sequence[GenerateRequest]) -> Iterator[Work]:
    """Each is read with its right answer, from where it parts from the one before it."""
    before, class_before = np.empty(0, np.int32), 0
    for request in sorted(requests, key=lambda request: (length_class(len(request.tokens)), request.tokens.tobytes())):
        prompt, answer, own_class = request.tokens, len(request.targets), length_class(len(request.tokens))
        known = shared_length(before, prompt[:-1]) if own_class == class_before else 0
        yield Work.of(len(prompt) + answer, answer, known, request.most_written)
        before, class_before = prompt, own_class
